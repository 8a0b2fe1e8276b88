"""The messages with which TensorFlow, from 0.x on, reports an OOM, and those that look like one.

Exceptions and logs share these tables. They say what failed; `from_log` works out why.
"""

import enum
import re
from dataclasses import dataclass

from oomguard._diagnosis.log import Log


class Kind(enum.Enum):
    POOL = "TensorFlow's allocator refused a request"
    DATA_SOURCE = "the input pipeline or a generator ran out"
    HOST = "the machine's memory ran out"
    CONTEXT = "CUDA had too little free memory to start"
    OUTSIDE_POOL = "a CUDA library found no free memory outside TensorFlow's pool"
    LIBRARY = "a CUDA library did not start, and gave no reason"
    UNREAD = "the message is missing"
    DRIVER = "the driver refused TensorFlow a region"
    KILLED = "the process was killed"
    PLACEMENT = "an operation asked for a device that cannot run it"
    OTHER = "something other than memory"


@dataclass(frozen=True)
class Symptom:
    """What failed, the words that show it, and where in the log they end."""

    kind: Kind
    phrase: str = ""
    position: int = 0

    @property
    def is_oom(self) -> bool:
        return self.kind not in (Kind.PLACEMENT, Kind.OTHER)


ALLOCATOR_WARNING = "ran out of memory trying to allocate"
# The text after a failed request that is not fatal: for optional scratch space, or for 0 bytes.
OPTIONAL = r".{0,40}(?:freed_?by_?count|caller indicates)|.{0,90}not a failure|for convolution red"
_NOTHING = r"(?:when allocating)?0(?:B|\.See)"
FATAL = f"(?!{OPTIONAL}|{_NOTHING})"
COPY = "Dst tensor is not initialized"
BATCHING = "Failed to allocate memory for the batch of component"
ABORT = "EigenAllocator for GPU ran out of memory"
OWN_VERDICT = "OutOfMemoryError: Out of memory:"

_POOL = (
    "OOM when allocating",
    ALLOCATOR_WARNING,
    "Out of memory while trying to allocate",
    "Out of memory allocating",
    "Failed to allocate request for",
    "Ran out of GPU memory when allocating",
    "Ran out of memory in memory space",
    "Error allocating device buffer",
    "That was not possible. There are",
    "cuMemAllocAsync failed to allocate",
    COPY,
    "unable to allocate output tensor",
    "CUDNN failed to allocate the scratch space",
    "Failed to allocate the requested memory size",
    ABORT,
    "failed to allocate memory",
    "CUDA out of memory",
    OWN_VERDICT,
    "ExhaustedError: OOM",
    "ExhaustedError: Out of memory",
    "RESOURCE_EXHAUSTED: Out of memory",
)
_DATA_SOURCE = (
    BATCHING,
    "Error in user-defined function passed to",
    "in generator_py_func",
    "[[IteratorGetNext]]",
    "node IteratorGetNext}}",
    "[Op:IteratorGetNext]",
)
_HOST = (
    "could not allocate pinned host memory",
    "on host: CUDA_ERROR_OUT_OF_MEMORY",
    "for an array with shape",
    "std::bad_alloc",
    "Cannot allocate memory",
    "The paging file is too small",
    "OOMKilled",
    "oom-kill",
    "oom_kill event",
    "Out of memory: Kill",
    "Out of memory: the machine's own",
    "crashed after using all available RAM",
    "tried to allocate more memory than is available",
    "Exceeded job memory limit",
)
_CONTEXT = (
    "failed. Status: out of memory",
    "PrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY",
    "cuCtxCreate: CUDA_ERROR_OUT_OF_MEMORY",
    "cuInit: CUDA_ERROR_OUT_OF_MEMORY",
)
_OUTSIDE_POOL = (
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "CUFFT_ALLOC_FAILED",
    "DEVICE_ALLOCATION_FAILED",
    "bytes for new constant",
    "Failed to allocate scratch buffer for device",
    "Cuda failure 'out of memory'",
    "Cuda failure 2 'out of memory'",
)
_LIBRARY = (
    "Could not create cudnn handle",
    "failed to create cublas handle",
    "Failed to get convolution algorithm",
    "DNN library initialization failed",
    "No DNN support for stream",
    "No DNN in stream executor",
    "No blas support for stream",
    "without BLAS support",
    "Failed to initialize BLAS support",
    "GEMM launch failed",
    "cuSolverDN instance",
)
_PLACEMENT = (
    "Cannot assign a device",
    "Could not satisfy explicit device specification",
    "Could not satisfy device specification",
    "Cannot colocate nodes",
    "unknown device.",
)
BROKEN_INSTALLATION = (
    "Loaded runtime CuDNN library",
    "Possibly insufficient driver version",
    "driver version is insufficient",
    "no kernel image is available",
    "Could not load library libcu",
    "Could not load library cudnn",
    "Could not locate zlibwapi",
)
POISONED_CONTEXT = (
    "CUDA_ERROR_ILLEGAL_ADDRESS",
    "illegal memory access",
    "CUDA_ERROR_LAUNCH_FAILED",
    "unspecified launch failure",
    "CUDA_ERROR_MISALIGNED_ADDRESS",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION",
    "Unexpected Event status",
)
# When memory is the reason for these, the log also has one of the phrases above.
NO_REASON_GIVEN = (
    "No algorithm worked",
    "Autotuning failed for HLO",
    "Failed to determine best cudnn convolution algorithm",
    "Failed to create cuFFT batched plan",
)
FULL_DISK = ("No space left on device", "Disk quota exceeded", "not enough space on the disk")
TOO_MANY_FILES = ("Too many open files", "Too many links")
MESSAGE_SIZE = ("message larger than max", "exceeds maximum size", "cannot be larger than 2GB")

_PROGRESS = r"loss[:=]|accuracy|s/step|step\d"
_KILLED = re.compile(r"\bKilled\b|SIGKILL|(?:code|status):? (?:137|-9)\b|signal 9\b")
_CUT_OFF = re.compile(r"(ResourceExhaustedError)(:?$|:? +(Graph execution error|Traceback))")


def find_symptom(log: Log) -> Symptom:
    """Returns the failure that a log or an error shows. A root cause outranks later errors."""
    pool = _find(log, Kind.POOL, _POOL, FATAL)
    host = _find(log, Kind.HOST, _HOST, "(?!in static TLS)") or _python_memory_error(log)
    source = (pool or host) and not log.has(COPY) and _find(log, Kind.DATA_SOURCE, _DATA_SOURCE)
    # The allocator's messages also follow an OOM on the host, so they win only if they name a GPU.
    names_a_gpu = log.match("allocator", r"\(?GPU_?\d")
    return (
        source
        or (names_a_gpu and pool)
        or host
        or pool
        or _find(log, Kind.CONTEXT, _CONTEXT)
        or _find(log, Kind.PLACEMENT, _PLACEMENT)
        or _find(log, Kind.OUTSIDE_POOL, _OUTSIDE_POOL)
        or _find(log, Kind.OTHER, BROKEN_INSTALLATION)
        or _find(log, Kind.LIBRARY, _LIBRARY)
        or _find(log, Kind.OTHER, FULL_DISK + TOO_MANY_FILES + MESSAGE_SIZE)
        or _driver(log)
        or _find(log, Kind.OTHER, POISONED_CONTEXT + NO_REASON_GIVEN)
        or _find(log, Kind.POOL, ("Sum Total of in-use chunks", "MaxAllocSize:", "MaxInUse:"))
        or _killed(log)
        or _cut_off(log)
        or Symptom(Kind.OTHER)
    )


def _find(log: Log, kind: Kind, phrases: tuple[str, ...], then: str = "") -> Symptom | None:
    """Returns the earliest of `phrases` that the pattern `then` follows."""
    matches = ((phrase, log.match(phrase, then)) for phrase in phrases)
    found = (Symptom(kind, phrase, match.start()) for phrase, match in matches if match)
    return min(found, key=lambda symptom: symptom.position, default=None)


def _python_memory_error(log: Log) -> Symptom | None:
    for position in log.positions("MemoryError"):
        if not log.near(position, "(?:OutOf|except|raise)MemoryError$", reach=-20):
            return Symptom(Kind.HOST, "MemoryError", position)
    return None


def _driver(log: Log) -> Symptom | None:
    """Finds a refusal by the driver. The allocator survives one, if training goes on after it."""
    found = None
    for position in log.positions("CUDA_ERROR_OUT_OF_MEMORY"):
        if not log.near(position, "from device:", reach=-60):
            return Symptom(Kind.OUTSIDE_POOL, "CUDA_ERROR_OUT_OF_MEMORY", position)
        found = Symptom(Kind.DRIVER, "CUDA_ERROR_OUT_OF_MEMORY", position)
    if found and log.near(found.position, _PROGRESS):
        return None
    return found


def _killed(log: Log) -> Symptom | None:
    match = _KILLED.search(log.ending)
    return Symptom(Kind.KILLED, match[0]) if match else None


def _cut_off(log: Log) -> Symptom | None:
    """Finds a ResourceExhaustedError whose message is cut off, which is most often an OOM."""
    match = _CUT_OFF.search(log.ending)
    return Symptom(Kind.UNREAD, match[1]) if match else None
