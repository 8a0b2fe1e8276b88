"""Logs in TensorFlow's wordings, put together from the numbers that a test wants."""

import math

MIB, GIB = 2**20, 2**30
TASK = "/job:localhost/replica:0/task:0"
STAMP = "2024-05-06 07:08:09.101112:"


def human(size):
    return f"{size / GIB:.2f}GiB" if size >= GIB else f"{size / MIB:.2f}MiB"


def found(total, free, index=0):
    """How 1.x lists a GPU."""
    return (
        f"{STAMP} I gpu_device.cc:1] Found device {index} with properties:\n"
        "name: Some GPU major: 6 minor: 1\n"
        f"totalMemory: {human(total)} freeMemory: {human(free)}\n"
    )


def created(limit, name="NVIDIA GeForce RTX 3090"):
    return (
        f"{STAMP} I gpu_device.cc:2] Created device {TASK}/device:GPU:0 with {limit // MIB} MB "
        f"memory:  -> device: 0, name: {name}, pci bus id: 0000:01:00.0\n"
    )


def dump(request, limit, in_use, allocator="GPU_0_bfc", operation="Op"):
    return (
        f"{STAMP} W bfc_allocator.cc:3] Allocator ({allocator}) ran out of memory trying to "
        f"allocate {human(request)} (rounded to {request})requested by op {operation}\n"
        "If the cause is memory fragmentation maybe the environment variable "
        "'TF_GPU_ALLOCATOR=cuda_malloc_async' will improve the situation.\n"
        f"{STAMP} I bfc_allocator.cc:4] InUse at 7f0000000000 of size 1280 next 1\n"
        f"{STAMP} I bfc_allocator.cc:5] Stats:\n"
        f"Limit:        {limit}\nInUse:        {in_use}\nMaxInUse:     {in_use}\n"
        f"NumAllocs:    321\nMaxAllocSize: {request}\n\n"
        f"{STAMP} W bfc_allocator.cc:6] *****____\n"
    )


def oom(shape, node, allocator="GPU_0_bfc"):
    return (
        "tensorflow.python.framework.errors_impl.ResourceExhaustedError: OOM when allocating "
        f"tensor with shape[{','.join(map(str, shape))}] and type float on {TASK}/device:GPU:0 "
        f"by allocator {allocator}\n\t [[{{{{node {node}}}}}]]\n"
    )


def failure(shape, node, limit, in_use, allocator="GPU_0_bfc"):
    request = 4 * math.prod(shape)
    return dump(request, limit, in_use, allocator, node) + oom(shape, node, allocator)


def activation(limit, in_use, **options):
    """512 MiB of one."""
    return failure([128, 64, 128, 128], "model/conv2d/Conv2D", limit, in_use, **options)


def epochs(count):
    return "".join(f"Epoch {n + 1}/50\n10/10 - 1s - loss: 0.5\n" for n in range(count))


HARMLESS = (
    f"{STAMP} W bfc_allocator.cc:7] Allocator (GPU_0_bfc) ran out of memory trying to allocate "
    "3.11GiB with freed_by_count=0. The caller indicates that this is not a failure, but this may "
    "mean that there could be performance gains if more memory were available.\n"
)
COPY = (
    f"InternalError: Failed copying input tensor from {TASK}/device:CPU:0 to {TASK}/device:GPU:0 "
    "in order to run _EagerConst: Dst tensor is not initialized.\n"
)
REFUSED = (
    f"{STAMP} E cuda_driver.cc:8] failed to allocate 4.00G (4294967296 bytes) from device: "
    "CUDA_ERROR_OUT_OF_MEMORY: out of memory\n"
)

BY_CAUSE = {
    "gpu-busy": found(16 * GIB, 900 * MIB) + activation(675 * MIB, 400 * MIB),
    "limit-too-low": found(8 * GIB, 7 * GIB)
    + failure([3, 3, 512, 512], "conv9/kernel/Initializer/zeros", 800 * MIB, 799 * MIB),
    "model-too-large": HARMLESS
    + failure([4000000, 256], "dense/kernel/Adam_1/Assign", 10 * GIB, 8 * GIB),
    "batch-too-large": created(22 * GIB) + epochs(1) + activation(22 * GIB, 22 * GIB - 99 * MIB),
    "dataset-on-device": dump(12 * GIB, 10 * GIB, 50 * MIB, operation="_EagerConst") + COPY,
    "host-memory": oom([64, 4096, 4096], "model/einsum", allocator="cpu"),
    "fragmentation": activation(10 * GIB, 5 * GIB),
    "leak": epochs(23) + activation(10 * GIB, 10 * GIB - MIB),
    "library-init": f"{STAMP} E cuda_blas.cc:9] failed to create cublas handle: "
    "CUBLAS_STATUS_ALLOC_FAILED\n",
    "unknown-oom": "ResourceExhaustedError: failed to allocate memory\n",
    "placement": "InvalidArgumentError: Cannot assign a device for operation w: Operation was "
    f"explicitly assigned to /job:ps/task:0 but available devices are [ {TASK}/device:CPU:0, "
    f"{TASK}/device:GPU:0 ]. Make sure the device specification refers to a valid device.\n",
    "not-oom": HARMLESS + epochs(3),
}


def frames(*calls):
    """A traceback, from "file:function" pairs."""
    pairs = (call.split(":") for call in calls)
    lines = (f'  File "/srv/{file}", line 7, in {name}\n    go()\n' for file, name in pairs)
    return "Traceback (most recent call last):\n" + "".join(lines)


def eager(operation, shape=None):
    """An operation that failed outside any graph. Some kernels do not give the shape."""
    what = "failed to allocate memory"
    if shape:
        what = oom(shape, "").partition(": ")[2].partition("\n")[0]
    where = f"{{{{function_node __wrapped__{operation}_device_{TASK}/device:GPU:0}}}}"
    return f"ResourceExhaustedError: {where} {what} [Op:{operation}]\n"


def in_a_generator(error):
    return (
        f"UnknownError: {error}{frames('data_adapter.py:generator_py_func', 'data.py:__getitem__')}"
        f"{error}\t [[{{{{node PyFunc}}}}]]\n\t [[IteratorGetNext]] [Op:__inference_train_9]\n"
    )


def xla(request, parameters, temporaries, *buffers):
    """XLA's dump. A buffer is a shape, or ("parameter", shape)."""
    text = (
        f"Out of memory while trying to allocate {request} bytes.\n"
        "BufferAssignment OOM Debugging.\nBufferAssignment stats:\n"
        f"  parameter allocation: {human(parameters)}\n  constant allocation: 4B\n"
        f"  preallocated temp allocation: {human(temporaries)}\nPeak buffers:\n"
    )
    for number, buffer in enumerate(buffers, 1):
        label, shape = (
            ("Entry Parameter Subshape", buffer[1])
            if buffer[0] == "parameter"
            else ("Shape", buffer)
        )
        text += (
            f"\tBuffer {number}:\n\t\tSize: {human(4 * math.prod(shape))}\n"
            f'\t\tOperator: op_name="some/op"\n\t\t{label}: f32{shape}\n\t\t==========\n\n'
        )
    return text
