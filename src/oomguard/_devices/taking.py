"""Carries out `configure`: selects the GPUs before TensorFlow does, then sizes its allocators.

TensorFlow is imported as late as possible here, because it reads some variables at import.
"""

import os
import sys
from typing import Any, TypeAlias

from oomguard._devices import choice, cpu_cap, cuda, ranks, waiting
from oomguard._devices.choice import Candidates, Request
from oomguard._devices.configuration import Configuration, ConfiguredGpu
from oomguard._devices.nvml import Gpu, read_gpus
from oomguard._devices.visibility import VARIABLE, visible_gpus
from oomguard._messages import logger
from oomguard._sizes import format_size

Matched: TypeAlias = dict[Any, Gpu | None]  # NVML's record of each `tf.config.PhysicalDevice`.

# Each GPU, by UUID, as it was before this process used it.
earlier: dict[str | None, Gpu] = {}


def carry_out(request: Request, previous: Request | None) -> Configuration:
    problems: list[str] = []
    gpus = read_gpus(problems)
    expected = visible_gpus(gpus)
    chosen = None
    if expected and order_is_open():
        expected = chosen = _take_before_cuda_starts(request, expected)
    if request.memory_limit is not None and not expected:
        cpu_cap.import_without_onednn()

    from oomguard._compat.tensorflow import context
    from oomguard._devices import settings

    notes = []
    matched = settings.match_gpus(gpus)
    if len(matched) < len(expected):
        notes.append(describe_unseen([gpu for gpu in expected if gpu not in matched.values()]))
    elif not matched:
        notes += [problem for problem in problems if not problem.startswith("No NVIDIA driver")]
        if not expected and request.gpus:
            choice.candidates(request, [])  # raises, since there is nothing to choose from

    if matched and context.allocators_exist():
        notes += _configure_late(request, matched) if request != previous else []
    elif matched:
        _size_allocators(request, _make_visible(request, matched, chosen, notes), notes)

    in_use = {device: matched[device] for device in settings.visible_devices()}
    if not in_use and request.memory_limit is not None:
        cpu_cap.cap_cpu(request.memory_limit, notes)
    if not in_use and request.min_free is not None:
        notes.append("min_free is not checked, because no GPU is in use.")
    return Configuration(
        gpus=[_configured(gpu, settings.limit_on(device, gpu)) for device, gpu in in_use.items()],
        cpu_limit=cpu_cap.cpu_cap(),
        allow_growth=settings.growth() if in_use else request.allow_growth,
        soft_placement=settings.set_soft_placement(request.soft_placement, notes),
        notes=notes,
    )


def describe_unseen(gpus: list[Gpu]) -> str:
    import tensorflow as tf

    reason = "Its log says why; often a CUDA library is missing"
    if not tf.test.is_built_with_cuda():
        reason = "This build has no CUDA support"
    return (
        f"TensorFlow does not see {', '.join(gpu.label for gpu in gpus)}, though the driver does. "
        f"{reason}: install `tensorflow[and-cuda]`."
    )


def order_is_open() -> bool:
    """Whether CUDA has yet to read CUDA_VISIBLE_DEVICES."""
    if "tensorflow" in sys.modules:
        from oomguard._compat.tensorflow import context

        if context.devices_listed() or context.allocators_exist():
            return False
    return cuda.gpus_in_this_process() is None


def _take_before_cuda_starts(request: Request, visible: list[Gpu]) -> list[Gpu]:
    """Writes the chosen UUIDs to CUDA_VISIBLE_DEVICES, which orders them and hides the others."""
    rank = ranks.local_rank(os.environ)
    chosen = _take(request, choice.candidates(request, visible, rank))
    # A rank keeps the other ranks' GPUs visible: NCCL uses them, and scripts index them by rank.
    shown = visible if rank is not None and chosen and not chosen[0].is_mig else chosen
    # Not an empty string, which Windows takes for unset.
    os.environ[VARIABLE] = ",".join(gpu.cuda_name for gpu in shown) or "-1"
    return chosen


def _take(request: Request, among: Candidates) -> list[Gpu]:
    """Returns a fresh reading of the GPUs to take, after waiting for them if need be."""
    chosen, among = waiting.wait_for_memory(request, among)
    if chosen is None:
        import tensorflow as tf

        from oomguard._errors import OutOfMemoryError

        if not tf.config.list_physical_devices("GPU"):
            return among.gpus  # this TensorFlow cannot use GPUs, so busy ones do not matter
        if request.min_free is not None and not waiting.could_ever_fit(request, among):
            raise ValueError(
                f"`min_free` should fit on an empty GPU. Received: {request.min_free!r}. "
                f"{'. '.join(map(str, among.gpus))}."
            )
        raise OutOfMemoryError(choice.busy_diagnosis(request, among))
    for gpu in among.gpus:
        earlier[gpu.uuid] = gpu
        if chosen and not choice.is_usable(request, gpu):
            logger.info(f"Leaving out {choice.describe_usage(gpu)}.")
    return chosen


def _make_visible(
    request: Request, matched: Matched, chosen: list[Gpu] | None, notes: list[str]
) -> Matched:
    """Hides the GPUs that are not chosen, choosing first if CUDA had started. Returns the rest."""
    from oomguard._devices import settings

    own = settings.own_visible_devices()
    known = [gpu for device in (matched if own is None else own) if (gpu := matched[device])]
    if None in matched.values():
        notes.append("NVML does not know TensorFlow's GPUs, so their free memory is not checked.")
        if own is None and isinstance(request.gpus, int):
            settings.set_visible_devices(list(matched)[: request.gpus])
        elif request.gpus is not None:
            notes.append(f"gpus={request.gpus!r} is not applied.")
        return dict.fromkeys(settings.visible_devices())

    if own is not None:
        if not choice.is_met_by(request.gpus, known):
            notes.append(f"Your set_visible_devices wins over gpus={request.gpus!r}.")
        chosen = _take(request, Candidates(known, len(known), freest_first=False))
    elif chosen is None:
        chosen = _take(request, choice.candidates(request, known, ranks.local_rank(os.environ)))
    by_uuid = {gpu.uuid: gpu for gpu in chosen}
    kept: Matched = {
        d: by_uuid[gpu.uuid] for d, gpu in matched.items() if gpu and gpu.uuid in by_uuid
    }
    if own is None:
        settings.set_visible_devices(list(kept))
    if kept and chosen[0] in kept.values() and next(iter(kept.values())) != chosen[0]:
        notes.append(
            f"{chosen[0].label} cannot be put first, because the GPUs have been listed already. "
            "Call configure() before that, or pass gpus=1."
        )
    return kept


def _size_allocators(request: Request, matched: Matched, notes: list[str]) -> None:
    from oomguard._devices import settings

    if not matched:
        return
    settings.set_growth(request.allow_growth, notes)
    if own := next(filter(None, map(settings.own_limit, matched)), None):
        # TensorFlow takes one kind of limit for all GPUs, so none is added to the user's.
        if request.memory_limit is not None:
            notes.append(f"Your {own} wins over memory_limit={request.memory_limit!r}.")
    else:
        for device, gpu in matched.items():
            if limit := _limit_for(request, gpu, notes):
                settings.set_limit(device, limit)
    if request.memory_limit and os.environ.get("TF_GPU_ALLOCATOR") == "cuda_malloc_async":
        notes.append("With your TF_GPU_ALLOCATOR=cuda_malloc_async, a limit is not a hard cap.")
    # After a failed allocation TensorFlow waits 10 s, so that copies between devices can finish and
    # free their buffers. With one device and no other workers, that wait gains next to nothing.
    alone = len(settings.logical_devices()) == 1 and not ranks.is_distributed(os.environ)
    settings.set_fail_fast(alone)


def _limit_for(request: Request, gpu: Gpu | None, notes: list[str]) -> int | None:
    asked = choice.asked_limit(request, gpu)
    largest = choice.largest_limit(gpu) if gpu else None
    if gpu and asked and largest and asked > largest:
        notes.append(
            f"memory_limit is lowered from {format_size(asked)} to {format_size(largest)}, which "
            f"leaves memory for CUDA's libraries on {gpu}."
        )
        return largest
    return asked or (choice.default_limit(gpu) if gpu else None)


def _configure_late(request: Request, matched: Matched) -> list[str]:
    """Waits for memory once TensorFlow has started. Returns notes on what it is too late for."""
    from oomguard._devices import settings

    devices = settings.visible_devices()
    known = [gpu for device in devices if (gpu := matched[device])]
    missed = []
    if not choice.is_met_by(request.gpus, known):
        missed.append(f"gpus={request.gpus!r}")
    limits = [
        (settings.limit_on(d, matched[d]), choice.asked_limit(request, matched[d])) for d in devices
    ]
    if any(asked and limit != asked for limit, asked in limits):
        missed.append(f"memory_limit={request.memory_limit!r}")
    if devices and settings.growth() != request.allow_growth:
        missed.append(f"allow_growth={request.allow_growth}")

    notes = []
    if missed:
        notes.append(
            f"Too late to set {', '.join(missed)}: TensorFlow has started. "
            "Restart Python and call configure() first."
        )
    among = Candidates(known, len(known)).refreshed(waiting.read_counting_own_as_free())
    _, among = waiting.wait_for_memory(request, among, waiting.read_counting_own_as_free)
    # Not an error: in a container, this process's own memory looks like another process's.
    full = [gpu for gpu in among.gpus if not choice.is_usable(request, gpu)]
    return notes + [f"Too late to leave out {choice.describe_usage(gpu)}." for gpu in full]


def _configured(gpu: Gpu | None, limit: int | None) -> ConfiguredGpu:
    if gpu is None:
        return ConfiguredGpu(limit=limit)
    return ConfiguredGpu(index=gpu.index, uuid=gpu.uuid, name=gpu.name, limit=limit)
