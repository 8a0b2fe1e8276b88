"""Chooses GPUs and their memory limits, as pure functions of a request and NVML's figures."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace

from oomguard._devices.nvml import Gpu
from oomguard._devices.visibility import VARIABLE, with_uuid
from oomguard._diagnosis.result import Diagnosis
from oomguard._sizes import GIB, MIB, Size, format_size, parse_size

Gpus = int | Sequence[int | str]

_LEAST_USEFUL_LIMIT = 256 * MIB
# The memory that TensorFlow itself leaves for cuDNN and cuBLAS, by compute capability. On a GPU
# with under 2 GiB free it leaves the smaller amount.
_LIBRARIES = {6: 500 * MIB, 7: 1050 * MIB, 8: 1536 * MIB, 9: 1800 * MIB}
_LIBRARIES_WHEN_TIGHT = 225 * MIB
_MPS_SERVER = "nvidia-cuda-mps-server"
_HOSTS_SHARE_OF_UNIFIED = 1 / 4


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `configure`, checked."""

    gpus: Gpus | None = None
    memory_limit: Size | None = None
    min_free: Size | None = None
    wait: float = 0
    allow_growth: bool = True
    soft_placement: bool = True

    def __post_init__(self) -> None:
        _check_gpus(self.gpus)
        if self.min_free is not None:
            parse_size(self.min_free, total=GIB, name="min_free")
        limit = self.memory_limit
        if limit is not None and parse_size(limit, total=2**40, name="memory_limit") < MIB:
            raise ValueError(
                f"`memory_limit` should be at least 1 MiB. Received: {limit!r}. "
                'A bare number is bytes: add a unit, as in "4096MiB", or give a share, as in "80%".'
            )
        if isinstance(self.wait, bool) or not isinstance(self.wait, numbers.Real):
            raise TypeError(f"`wait` should be a number of seconds. Received: {self.wait!r}")
        if not self.wait >= 0:
            raise ValueError(f"`wait` should be 0 or more seconds. Received: {self.wait!r}")
        for name in ("allow_growth", "soft_placement"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"`{name}` should be True or False. Received: {value!r}")


@dataclass(frozen=True)
class Candidates:
    """The GPUs to choose from, and how many to take. A `count` of None takes all usable ones."""

    gpus: list[Gpu]
    count: int | None
    freest_first: bool = True

    def refreshed(self, reading: list[Gpu]) -> "Candidates":
        """The same GPUs, with their figures from a newer reading."""
        latest = {gpu.uuid: gpu for gpu in reading}
        return replace(self, gpus=[latest.get(gpu.uuid, gpu) for gpu in self.gpus])


def candidates(request: Request, visible: list[Gpu], rank: int | None = None) -> Candidates:
    """Narrows the visible GPUs to those that `request.gpus` and the local rank allow."""
    wanted = request.gpus
    if wanted is None or isinstance(wanted, int):
        pool, count = visible, wanted
    else:
        pool = [_find(name, visible) for name in wanted]
        count = len(pool) if rank is None else min(1, len(pool))
        if len({gpu.uuid for gpu in pool}) < len(pool):
            raise ValueError(f"`gpus` should name each GPU once. Received: {wanted!r}")
    if count is not None and count > len(pool):
        raise ValueError(
            f"`gpus={wanted}` asks for more GPUs than this process may use: {_list(visible)}. "
            f"Check `oomguard status` and {VARIABLE}, or leave `gpus` out to use what there is."
        )
    if rank is None and (count or 0) > 1 and any(gpu.is_mig for gpu in pool):
        pool = [gpu for gpu in pool if not gpu.is_mig]
        if len(pool) < (count or 0):
            raise ValueError(
                "CUDA gives a process one MIG instance, or whole GPUs, and never more. "
                f"Received: gpus={wanted!r}, of {_list(visible)}. Ask for one instance."
            )
    if rank is None or not pool or count == 0:
        return Candidates(pool, count, freest_first=not isinstance(wanted, Sequence))

    # Ranks start together and cannot coordinate, so their GPUs must not depend on free memory.
    count = count or 1
    already_assigned = len(pool) == count
    share = pool if already_assigned else pool[rank * count : (rank + 1) * count]
    if len(share) < count:
        raise ValueError(
            f"Local rank {rank} has no GPU of its own: ranks take {count} each from "
            f"{_list(pool)}. Start fewer processes on this machine, or set {VARIABLE} for each."
        )
    return Candidates(share, count, freest_first=False)


def choose(request: Request, among: Candidates) -> list[Gpu] | None:
    """Returns the GPUs to take, or None if too few of them are usable."""
    usable = [gpu for gpu in among.gpus if is_usable(request, gpu)]
    if among.freest_first:
        usable.sort(key=lambda gpu: -(gpu.free or 0))
    if usable and among.count is None:  # CUDA gives a process one MIG instance, or whole GPUs.
        return usable[:1] if usable[0].is_mig else [gpu for gpu in usable if not gpu.is_mig]
    needed = min(1, len(among.gpus)) if among.count is None else among.count
    return usable[: among.count] if len(usable) >= needed else None


def is_met_by(wanted: Gpus | None, gpus: list[Gpu]) -> bool:
    """Whether the GPUs that are already in use are what `gpus=` asks for."""
    if wanted is None or isinstance(wanted, int):
        return wanted in (None, len(gpus))
    return len(wanted) == len(gpus) and all(_named(name, gpus) for name in wanted)


def is_usable(request: Request, gpu: Gpu) -> bool:
    # Exclusive mode limits CUDA contexts only, and an MPS server shares its one with all clients.
    is_shared = any(_MPS_SERVER in (process.command or "") for process in gpu.processes)
    computing = any(process.computes for process in gpu.processes)
    taken = gpu.compute_mode == "exclusive" and computing and not is_shared
    if taken or gpu.compute_mode == "prohibited":
        return False
    return gpu.free is None or gpu.free >= needed_free(request, gpu)


def needed_free(request: Request, gpu: Gpu) -> int:
    """The free memory below which a GPU is not used."""
    total = gpu.total or 0
    overhead = reserve(gpu, free=0)
    if request.min_free is not None:
        return max(parse_size(request.min_free, total=total), overhead + MIB)
    least = min(_LEAST_USEFUL_LIMIT, total // 4)
    return overhead + min(least, asked_limit(request, gpu) or least)


def reserve(gpu: Gpu, free: int) -> int:
    """The bytes to leave outside TensorFlow's pool, for the CUDA context and the libraries."""
    generation = min(max(gpu.compute_capability[0], 6), 9) if gpu.compute_capability else 7
    context = 600 * MIB if generation == 9 else 300 * MIB
    # TensorFlow's reserve jumps at 2 GiB. A ramp keeps the limit rising with free memory.
    gradual = _LIBRARIES_WHEN_TIGHT + max(0, free - context - 2 * GIB)
    return min(context + min(gradual, _LIBRARIES[generation]), (gpu.total or 0) // 2)


def largest_limit(gpu: Gpu) -> int | None:
    """The largest safe limit, in whole MiB as TensorFlow takes it."""
    if gpu.free is None:
        return None
    return max(0, gpu.free - reserve(gpu, gpu.free)) // MIB * MIB


def default_limit(gpu: Gpu) -> int | None:
    """The limit when none is asked for. With unified memory, it leaves a share for the host."""
    largest = largest_limit(gpu)
    if largest and gpu.unified:
        return int(largest * (1 - _HOSTS_SHARE_OF_UNIFIED)) // MIB * MIB
    return largest


def pool_size(before: Gpu, free: int, own: int | None, highest: int) -> int:
    """Estimates what TensorFlow's growing pool has taken, which TensorFlow does not tell.

    Args:
        before: The GPU as it was before this process used it.
        own: NVML's figure for this process, which includes CUDA's own use.
        highest: The most that the pool's tensors have taken at once.
    """
    if own is not None:
        return max(highest, own - reserve(before, own + free))
    # Memory taken since the start may be another process's. The pool's regions double in size, so
    # at most twice its peak use is counted as its own.
    gone = (before.free or 0) - free
    return max(highest, min(gone - reserve(before, free=0), 2 * highest))


def asked_limit(request: Request, gpu: Gpu | None) -> int | None:
    if request.memory_limit is None:
        return None
    size = parse_size(request.memory_limit, total=gpu.total if gpu else None, name="memory_limit")
    return max(MIB, size // MIB * MIB)


def busy_diagnosis(request: Request, among: Candidates) -> Diagnosis:
    """Names each GPU that is too full, its free memory and the processes using it."""
    full = [gpu for gpu in among.gpus if not is_usable(request, gpu)]
    evidence = [
        f"{describe_usage(gpu)}. It needs {format_size(needed_free(request, gpu))} free."
        for gpu in full
    ]
    if request.wait:
        evidence.append(f"Nothing came free in {request.wait:g} s.")
    remedies = [
        f"Wait {'longer ' if request.wait else ''}for memory with "
        "`oomguard.configure(wait=SECONDS)`.",
        "End one of those processes if it is yours, or ask its owner.",
    ]
    if request.min_free is not None:
        remedies.append("Lower `min_free`.")
    if len(full) < len(among.gpus):
        remedies.append("Ask for fewer GPUs with `gpus=`.")
    remedies.append("Train on the CPU with `oomguard.configure(gpus=0)`.")
    return Diagnosis(cause="gpu-busy", evidence=evidence, remedies=remedies)


def describe_usage(gpu: Gpu, most: int = 3) -> str:
    users = [str(process) for process in gpu.processes[:most]]
    if len(gpu.processes) > most:
        users.append(f"{len(gpu.processes) - most} more hold the rest")
    return "; ".join([str(gpu), *(users or ["no process using it is visible from here"])])


def _check_gpus(gpus: object) -> None:
    expected = "`gpus` should be a count, or a list of indices or UUIDs from `oomguard status`"
    names = gpus if isinstance(gpus, list | tuple | range) else [gpus or 0]
    if isinstance(gpus, str | bool) or not all(type(name) in (int, str) for name in names):
        hint = " Write [0, 1] for those two GPUs, or 2 for any two."
        raise TypeError(f"{expected}. Received: {gpus!r}.{hint}")
    if any(isinstance(name, int) and name < 0 for name in names):
        raise ValueError(f"{expected}. Received: {gpus!r}. For no GPU, pass 0.")


def _named(name: int | str, gpus: list[Gpu]) -> list[Gpu]:
    text = str(name).strip()
    if text.isdecimal():
        return [gpu for gpu in gpus if gpu.index == int(text)]
    return with_uuid(text, gpus)


def _find(name: int | str, visible: list[Gpu]) -> Gpu:
    matches = _named(name, visible)
    if len(matches) != 1:
        problem = "matches several" if matches else "is not one"
        raise ValueError(
            f"{name!r} in `gpus` {problem} of the GPUs that this process may use: "
            f"{_list(visible)}. Name one of those, or change {VARIABLE}."
        )
    return matches[0]


def _list(gpus: list[Gpu]) -> str:
    return ", ".join(f"GPU {gpu.index} ({gpu.uuid})" for gpu in gpus) or "none"
