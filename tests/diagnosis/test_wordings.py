"""One line for each way in which a failure is worded. The tables are in `wordings.py`."""

import pytest

import oomguard
from tests.diagnosis import logs
from tests.diagnosis.logs import GIB, MIB

SHUFFLING = "Filling up shuffle buffer (this may take a while): 9 of 99999\n"
NO_CAUSE = "No cause is shown"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("go.sh: line 4: 812 killed  python3 fit.py", "host-memory"),
        ("zsh: killed     python fit.py\n% ", "host-memory"),
        ("Killed: 9", "host-memory"),
        ("Epoch 1/9\nGetötet", "host-memory"),
        ("Epoch 1/9\n已杀死", "host-memory"),
        ("trainer exited with code 137", "host-memory"),
        (logs.REFUSED + "Killed", "host-memory"),
        (SHUFFLING + "^C", "host-memory"),
        ("tcmalloc: large alloc 9000000000 bytes == 0x1\nrestarting kernel (1/5)", "host-memory"),
        ("LLVM ERROR: out of memory", "host-memory"),
        ("TERM_MEMLIMIT: job reached its limit", "host-memory"),
        ("MemoryError", "host-memory"),
        ("srun: error: n4: tasks 0-3: Out Of Memory", "host-memory"),
        ("The replica chief 0 ran out-of-memory and exited", "host-memory"),
        ("Container stopped for exceeding memory limits", "host-memory"),
        ("ClientError: Please use an instance type with more memory", "host-memory"),
        ("Error R15 (Memory quota vastly exceeded)", "host-memory"),
        ("Memory limit of 2048 MiB exceeded with 2100 MiB used", "host-memory"),
        ("InternalError: Could not allocate ndarray", "host-memory"),
        ("cv2.error: (-4:Insufficient memory) Failed to allocate 900 bytes", "host-memory"),
        ("OpenBLAS error: Memory allocation still failed after 10 retries", "host-memory"),
        ("F launch.h:9] Check failed: err == cudaSuccess (2 vs. 0)", "unknown-oom"),
        ("F heap.cc:9] HRESULT failed with 0x8007000e", "unknown-oom"),
        ("CreateHeap returned E_OUTOFMEMORY", "unknown-oom"),
        ("Allocation (size=9000) would exceed memory (size=8000)", "unknown-oom"),
        ("Failed to allocate RNN reserve space of 9000 bytes.", "unknown-oom"),
        ("what(): table_op.cu.cc:9: CUDA error 2: out of memory", "unknown-oom"),
        ("my_op.cc:12 cudaMalloc gave cudaErrorMemoryAllocation", "unknown-oom"),
        ("F my_op.cc:12] Check failed: hipErrorOutOfMemory", "unknown-oom"),
        ("InternalError: Failed to allocate work area.", "unknown-oom"),
        (
            "cudaSetDevice() on GPU:1 failed. Status: device(s) is/are busy or unavailable",
            "gpu-busy",
        ),
        ("cuDevicePrimaryCtxRetain: CUDA_ERROR_DEVICE_UNAVAILABLE", "gpu-busy"),
        ("cuDevicePrimaryCtxRetain: CUDA_ERROR_INVALID_DEVICE", "gpu-busy"),
        (
            "failed initializing StreamExecutor for ordinal 0: X: CUDA_ERROR_OUT_OF_MEMORY",
            "gpu-busy",
        ),
        (
            "failed to allocate 2.00G (2147483648 bytes) from device: HIP_ERROR_OutOfMemory",
            "gpu-busy",
        ),
        ("cusparseCreate gave CUSPARSE_STATUS_ALLOC_FAILED", "library-init"),
        ("InternalError: Blas xGEMV launch failed : a.shape=[1,4,4]", "library-init"),
        ("could not load the module: CUDA_ERROR_OUT_OF_MEMORY", "library-init"),
    ],
)
def test_wordings_that_give_a_cause(text, cause):
    assert oomguard.explain(text).cause == cause


@pytest.mark.parametrize(
    ("text", "requested"),
    [
        ("Ran out of memory trying to allocate 39.50MiB.  See logs for memory", 39.5 * MIB),
        ("OOM when allocating tensor of shape [10,20] and type half", 400),
        ("OOM when allocating tensor with shape[3] and type int64 on", 24),
        ("OOM when allocating tensor with shapedim { size: 9 } dim { size: 2 }", None),
        ("Out of memory while trying to allocate 123456789 bytes.", 123456789),
        ("Out of memory while trying to allocate 1.50GiB with allocator GPU_0_bfc", 1.5 * GIB),
        ("Failed to allocate request for 1.00GiB (1073741999B) on device ordinal 0", 1073741999),
        ("cuMemAllocAsync failed to allocate 4096 bytes: CUDA error: out of memory", 4096),
        ("F EigenAllocator for GPU ran out of memory when allocating 5120. See error", 5120),
        ("MemoryError: Unable to allocate 184. MiB for an array with shape (9,)", 184 * MIB),
        ("could not allocate pinned host memory of size: 8589934592", 8 * GIB),
        ("terminate called after throwing an instance of 'std::bad_alloc'", None),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch", None),
        ("failed call to cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY", None),
        ("ResourceExhaustedError: Graph execution error:\n\nDetected at node", None),
    ],
)
def test_wordings_of_an_oom(text, requested):
    diagnosis = oomguard.explain(text)
    assert diagnosis.is_oom
    assert diagnosis.requested_bytes == requested


@pytest.mark.parametrize(
    "text",
    [
        "ResourceExhaustedError: ckpt/part-0; No space left on device",
        "ResourceExhaustedError: data/7.tfrecord; Too many open files",
        "ResourceExhaustedError: runs/model.data-00000-of-00001.tempstate123",
        "RESOURCE_EXHAUSTED: Received message larger than max (9 vs. 4)",
        "Loaded runtime CuDNN library: 8.0.5 but source\nFailed to get convolution algorithm.",
        "CUDA_ERROR_ILLEGAL_ADDRESS\nF gpu_event_mgr.cc:1] Unexpected Event status: 1",
        "Allocation of 188160000 exceeds 10% of free system memory.\n" + logs.epochs(2),
        "Failed to allocate memory for convolution redzone checking; skipping this check.",
        "Ran out of GPU memory when allocating 0 bytes for",
        "EigenAllocator for GPU ran out of memory when allocating 0. See error logs",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        logs.REFUSED + logs.epochs(2),
    ],
)
def test_look_alikes_and_harmless_warnings(text):
    diagnosis = oomguard.explain(text)
    assert (diagnosis.is_oom, diagnosis.cause) == (False, "not-oom")
    assert diagnosis.requested_bytes is None


@pytest.mark.parametrize(
    ("text", "evidence"),
    [
        ("ValueError: Shapes (4, 1) and (4, 9) differ", "Shapes (4, 1)"),
        ("Node: 'x'\nindex 9 is not in [0, 4)\n\t [[{{node x}}]]", "index 9"),
        ("JOB 7 CANCELLED DUE TO TIME LIMIT\nKilled", "TIME LIMIT"),
        ("JOB 7 CANCELLED DUE TO PREEMPTION\nKilled", "PREEMPTION"),
        ("Epoch 1/2\rNode: 'x'\rindex\xa09 is too large\r\t [[{{node x}}]]", "index 9"),
        ("ResourceExhaustedError: runs/model.tempstate1", "path"),
        ("FileNotFoundError: no runs/killed/model.h5", "FileNotFoundError"),
        (
            "Loaded runtime CuDNN library: 8.2.4 but source was compiled with: 8.9.4.",
            "cuDNN 8.2.4 was loaded, and this TensorFlow was built for 8.9.4.",
        ),
        ("Loaded runtime CuDNN library: 7004 (as 7000) but source was compiled with 7102", "7102"),
    ],
)
def test_not_memory_is_said_with_the_other_cause(text, evidence):
    diagnosis = oomguard.explain(text)
    assert str(diagnosis).startswith("Not out of memory")
    assert evidence in diagnosis.evidence[0]
    assert diagnosis.other_causes == []


@pytest.mark.parametrize(
    "text",
    [
        logs.epochs(2),
        "Epoch 1/5\nSegmentation fault (core dumped)",
        "Epoch 1/5\n^C",
        "InternalError: Failed to call DoRnnBackward with model config: [rnn_mode]: 2",
        "NotFoundError: No algorithm worked!",
        "RuntimeError: the arena has no memory for this graph",
        "BrokenProcessPool: a worker ended\nBrokenPipeError: [Errno 32] Broken pipe",
        logs.HARMLESS + logs.REFUSED + logs.epochs(1),
    ],
)
def test_a_log_that_shows_no_cause_does_not_rule_memory_out(text):
    diagnosis = oomguard.explain(text)
    assert str(diagnosis).startswith(NO_CAUSE)
    assert (diagnosis.is_oom, diagnosis.other_causes[0]) == (False, "unknown-oom")
