"""Infers causes from a log's numbers: the request, the limit, and the used and free memory."""

import re
from collections.abc import Iterator

from oomguard._diagnosis.clues import Clues
from oomguard._diagnosis.log import SIZE, size_in
from oomguard._diagnosis.result import OOM_CAUSES
from oomguard._diagnosis.roles import Role, layer_of
from oomguard._diagnosis.suspects import Odds, Suspect
from oomguard._diagnosis.symptoms import BROKEN_INSTALLATION, COPY, OWN_VERDICT, Kind
from oomguard._sizes import GIB, MIB, format_size

POSSIBLE, LIKELY, CERTAIN = Odds

# A request this small fails only if something else has already filled the GPU.
_SMALL = 32 * MIB
_HOST_WARNINGS = {
    "Filling up shuffle buffer": "A shuffle buffer was being filled in host memory.",
    "% of system memory": "TensorFlow had warned of requests above 10% of the machine's memory.",
    "% of free system memory": "TensorFlow had warned of requests above 10% of free host memory.",
    "tcmalloc: large alloc": "The process had made very large requests for host memory.",
}


def suspects_in_log(clues: Clues, role: Role) -> Iterator[Suspect]:
    """Yields the causes that the clues support, the more specific first."""
    kind = clues.symptom.kind
    verdict = clues.log.match(OWN_VERDICT, rf"[^(]{{0,80}}\(({'|'.join(OOM_CAUSES)})\)")
    if verdict:
        cause = next(cause for cause in OOM_CAUSES if cause == verdict[1].lower())
        yield Suspect(cause, CERTAIN, "oomguard's own error in this log has the measurements.")
    elif kind is Kind.KILLED:
        yield from _kill(clues)
    elif kind is Kind.DATA_SOURCE:
        yield _data_source(clues)
    elif kind is Kind.HOST or (kind is Kind.POOL and clues.on_host):
        pinned = clues.log.has("pinned host", "_host_bfc")
        memory = "pinned host memory" if pinned else "the machine's RAM"
        yield Suspect("host-memory", CERTAIN, f"The request was for {memory}, not for a GPU's.")
        yield from _growth(clues, role)
    elif kind is Kind.POOL:
        withheld = list(_memory_withheld(clues))
        yield from withheld
        # If TensorFlow got little of the GPU, it does not matter which tensor failed.
        if not any(suspect.odds is CERTAIN for suspect in withheld):
            yield from _growth(clues, role)
            yield from _fragmentation(clues)
            yield from _tensor(clues, role)
    else:
        yield from _memory_withheld(clues)
        yield from _outside_the_pool(clues)


def _kill(clues: Clues) -> Iterator[Suspect]:
    warning = clues.log.first_of(_HOST_WARNINGS)
    killed = "The process was killed with no error, as the kernel does when RAM runs out."
    yield Suspect("host-memory", CERTAIN if warning else LIKELY, killed)
    if warning:
        yield Suspect("host-memory", CERTAIN, _HOST_WARNINGS[warning])
    yield from _growth(clues, Role.UNKNOWN)
    yield Suspect("not-oom", POSSIBLE)


def _data_source(clues: Clues) -> Suspect:
    reason = "It ran out inside the data source (a tf.data pipeline, generator or Sequence)."
    in_a_pool = clues.limit and not clues.on_host and not clues.log.has("MemoryError")
    return Suspect("batch-too-large" if in_a_pool else "host-memory", CERTAIN, reason)


def _memory_withheld(clues: Clues) -> Iterator[Suspect]:
    """Asks whether TensorFlow was given less than the GPU has, and by whom."""
    total, free, limit = clues.card.total, clues.card.free, clues.limit
    if not clues.on_gpu:
        yield Suspect("limit-too-low", POSSIBLE)
        return
    if total and clues.demand > total:
        return
    if total and free is not None:
        found = f"{format_size(free)} of the GPU's {format_size(total)} was free at the start"
        # With no limit set, TensorFlow takes all that is free but 5% or 300 MiB.
        if limit and limit < 0.9 * (free - 300 * MIB) and clues.demand < free:
            odds = CERTAIN if limit < 0.7 * free else POSSIBLE
            reason = f"{found}, but TensorFlow was limited to {limit / total:.0%} of the GPU."
            yield Suspect("limit-too-low", odds, reason)
        if free < 0.75 * total:
            yield Suspect("gpu-busy", CERTAIN if free < total / 2 else POSSIBLE, f"Only {found}.")
    elif limit and limit < _least_default_pool(total):
        of_gpu = f"of a GPU with {format_size(total)}" if total else "in all"
        reason = f"TensorFlow had only {format_size(limit)} {of_gpu}"
        # People choose round figures; what another process leaves over is never round.
        if _is_round(limit, total):
            yield Suspect(
                "limit-too-low", LIKELY, f"{reason}: a round figure, so probably a limit."
            )
        yield Suspect("gpu-busy", LIKELY, f"{reason}; unless limited, it takes all that is free.")
        yield Suspect("limit-too-low", POSSIBLE)
    if clues.card.refused and limit and clues.in_use is not None and clues.demand < 0.7 * limit:
        reason = "The driver refused memory well within the limit, so another process had taken it."
        yield Suspect("gpu-busy", LIKELY, reason)


def _least_default_pool(total: int | None) -> float:
    """Well under what an idle GPU gives, after a desktop's share and TensorFlow's reserve."""
    return 0.6 * (0.85 * total - 1.5 * GIB) if total and total > 4 * GIB else 0.9 * GIB


def _is_round(limit: int, total: int | None) -> bool:
    mib = limit // MIB
    twentieths = 20 * limit / total if total else 0.5
    return mib % 256 == 0 or mib % 100 == 0 or abs(twentieths - round(twentieths)) < 0.01


def _growth(clues: Clues, role: Role) -> Iterator[Suspect]:
    """Suspects a leak if the failure came late: after several runs, epochs or models built."""
    if clues.trial >= 3:
        yield Suspect("leak", LIKELY, f"This was run {clues.trial} in the same process.")
    elif clues.epoch >= 3:
        yield Suspect("leak", LIKELY, f"The same steps had fitted until epoch {clues.epoch}.")
        yield Suspect("fragmentation", POSSIBLE)
    elif name := re.match(r"(?:gradient_tape/)?(([a-z]\w*?)_(\d+))/", clues.operation):
        is_model = name[2] in ("model", "sequential", "functional")
        if int(name[3]) >= (10 if is_model else 200):
            reason = f"The name {name[1]} shows that many were built before it in this process."
            yield Suspect("leak", LIKELY if is_model or role is Role.WEIGHT else POSSIBLE, reason)


def _fragmentation(clues: Clues) -> Iterator[Suspect]:
    if not (clues.limit and clues.requested and clues.in_use) or clues.demand > clues.limit:
        return
    unused = format_size(clues.limit - clues.in_use)
    reason = f"{unused} of the pool was unused, more than the request, but in smaller blocks."
    # A pool that is nearly full always has some gaps.
    yield Suspect("fragmentation", LIKELY if clues.demand < 0.8 * clues.limit else POSSIBLE, reason)


def _tensor(clues: Clues, role: Role) -> Iterator[Suspect]:
    what = f"The tensor that failed is {role.value}"
    small = clues.requested is not None and clues.requested < min(_SMALL, (clues.limit or GIB) / 20)
    if small and not clues.limit and clues.on_gpu:
        odds = POSSIBLE if role is Role.ACTIVATION else LIKELY
        yield Suspect("gpu-busy", odds, "So small a request fails only on a GPU already full.")
    if role in (Role.WEIGHT, Role.SLOT, Role.WEIGHT_SHAPED):
        layer = layer_of(clues)
        dominant = clues.limit and clues.requested and clues.requested > clues.limit / 4
        odds = CERTAIN if dominant and role is not Role.WEIGHT_SHAPED else LIKELY
        yield Suspect("model-too-large", odds, f"{what}{f', in {layer}' if layer else ''}.")
        yield Suspect("batch-too-large" if role is Role.WEIGHT_SHAPED else "leak", POSSIBLE)
    elif role in (Role.ARRAY, Role.DATA_SHAPED, Role.PREDICTIONS):
        if small:
            yield Suspect("leak", LIKELY, "The pool was full before this small array was copied.")
        yield Suspect("dataset-on-device", LIKELY, f"{what}.")
        yield Suspect("batch-too-large" if role is Role.DATA_SHAPED else "leak", POSSIBLE)
    elif role is Role.ACTIVATION:
        yield Suspect("batch-too-large", LIKELY, f"{what}.")
        if clues.shape and len(clues.shape) == 2 and clues.shape[0] >= 1024:
            yield Suspect("model-too-large", POSSIBLE)
    else:
        yield from _unnamed_tensor(clues)
    if not clues.limit and clues.on_gpu:
        yield Suspect("gpu-busy", POSSIBLE)
        yield Suspect("limit-too-low", POSSIBLE)


def _unnamed_tensor(clues: Clues) -> Iterator[Suspect]:
    """XLA asks for a step's activations as one block, when the weights are already in place."""
    inputs = size_in(clues.log.match("parameter allocation:", SIZE)) or clues.in_use
    working = size_in(clues.log.match("preallocated temp allocation:", SIZE)) or clues.requested
    if inputs and working and re.search("PartitionedCall|__inference|cluster_", clues.operation):
        sizes = f"The step's weights and inputs take {format_size(inputs)}"
        if working > 2 * inputs:
            reason = f"{sizes}; its working memory, which grows with the batch, is far more."
            yield Suspect("batch-too-large", LIKELY, reason)
        elif inputs > max(working, (clues.limit or 0) / 2):
            yield Suspect("model-too-large", LIKELY, f"{sizes}, more than its working memory.")
    yield Suspect("batch-too-large", POSSIBLE)
    yield Suspect("model-too-large", POSSIBLE)
    if clues.log.has(COPY):
        yield Suspect("dataset-on-device", POSSIBLE)


def _outside_the_pool(clues: Clues) -> Iterator[Suspect]:
    kind, said = clues.symptom.kind, f'The log says "{clues.symptom.phrase}"'
    if kind is Kind.CONTEXT:
        reason = "CUDA could not even start on the GPU, before TensorFlow had allocated anything."
        yield Suspect("gpu-busy", CERTAIN, reason)
    elif kind is Kind.DRIVER:
        yield Suspect("gpu-busy", LIKELY, "The driver refused memory that the limit allowed.")
    elif kind is Kind.UNREAD:
        yield Suspect("batch-too-large", POSSIBLE, f"{said}, but its message is cut off.")
        yield Suspect("not-oom", POSSIBLE)
    else:
        reason = f"{said}. Such memory must be free on the GPU, outside TensorFlow's pool."
        yield Suspect("library-init", LIKELY, reason)
        yield Suspect("gpu-busy", POSSIBLE)
        if kind is Kind.LIBRARY or clues.log.has(*BROKEN_INSTALLATION):
            yield Suspect("not-oom", POSSIBLE)
