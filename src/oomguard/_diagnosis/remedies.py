"""What to do about each cause, in the figures of the case at hand."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from oomguard._diagnosis.clues import Clues
from oomguard._diagnosis.facts import LiveFacts
from oomguard._diagnosis.from_facts import USABLE
from oomguard._diagnosis.result import Cause
from oomguard._diagnosis.roles import Role, layer_of
from oomguard._diagnosis.symptoms import Kind
from oomguard._sizes import GIB, MIB, format_size

_NOT_THE_BATCH = "A smaller batch will not help."
_CHECKS: dict[Cause, str] = {
    "gpu-busy": "see who holds the GPU with `oomguard status`",
    "limit-too-low": "look for a memory_limit or memory fraction that can be raised",
    "model-too-large": "size the model with `oomguard.estimate(model)`",
    "batch-too-large": "see whether a batch of 1 fits",
    "dataset-on-device": "see whether a tenth of the data fits",
    "fragmentation": "try TF_GPU_ALLOCATOR=cuda_malloc_async",
    "leak": "see whether it also fails at once in a fresh process",
    "library-init": "try TF_FORCE_GPU_ALLOW_GROWTH=true",
}
_CHECKS_FOR_NOT_OOM = {
    Kind.KILLED: "confirm the kill in `dmesg` or the scheduler's record",
    Kind.UNREAD: "read the error's last lines",
    Kind.LIBRARY: "check that CUDA and cuDNN are the versions that this TensorFlow was built for",
}


@dataclass(frozen=True)
class Case:
    clues: Clues
    role: Role
    facts: LiveFacts

    @property
    def before_any_batch(self) -> bool:
        if self.facts.model and self.facts.budget is not None:
            return self.facts.model > self.facts.budget
        return self.role in (Role.WEIGHT, Role.SLOT)


def remedies_for(cause: Cause, other_causes: list[Cause], case: Case) -> list[str]:
    """Returns the fixes for `cause`, then one line on how to rule out the others."""
    remedies = list(_REMEDIES[cause](case))
    if "limit-too-low" in other_causes and case.facts.limit_is_users:
        remedies.append(f"Or raise the limit{_a_limit_that_fits(case)}.")
        other_causes = [other for other in other_causes if other != "limit-too-low"]
    if case.facts.micro_batch_size == 1:  # that check has been made
        other_causes = [other for other in other_causes if other != "batch-too-large"]
    not_oom = _CHECKS_FOR_NOT_OOM.get(case.clues.symptom.kind)
    checks = [(other, _CHECKS.get(other, not_oom)) for other in other_causes]
    if lines := [f"{check} ({other})" for other, check in checks if check]:
        remedies.append(f"To tell the causes apart: {'; '.join(lines)}.")
    return remedies


def _gpu_busy(case: Case) -> Iterator[str]:
    yield (
        "Stop what holds the GPU, or choose another with CUDA_VISIBLE_DEVICES. "
        "`oomguard status` lists the processes using it: often a notebook or an earlier run."
    )
    wanted = _rounded_up(case.facts.need) if case.facts.need else "80%"
    yield f'Or take the freest GPU, or wait: `oomguard.configure(min_free="{wanted}", wait=600)`.'
    if case.before_any_batch or case.clues.symptom.kind is Kind.CONTEXT:
        yield _NOT_THE_BATCH


def _limit_too_low(case: Case) -> Iterator[str]:
    yield (
        "Remove the limit (memory_limit or per_process_gpu_memory_fraction), "
        f"or raise it{_a_limit_that_fits(case)}. A lower limit never saves memory."
    )
    yield "To share the GPU, let the pool grow as needed instead, as `oomguard.configure()` does."
    if case.before_any_batch:
        yield f"{_NOT_THE_BATCH} The variables alone exceed the limit."


def _a_limit_that_fits(case: Case) -> str:
    card, facts = case.clues.card, case.facts
    if facts.limit_needed or facts.need > USABLE * (facts.budget or 0):
        wanted = facts.limit_needed or (facts.need + facts.other_tensors) / USABLE
        if facts.on_gpu and facts.total:
            wanted = min(wanted, USABLE * facts.total - (facts.others or 0))
        return f' to memory_limit="{_rounded_up(wanted)}" or more'
    total = card.total or (facts.total if facts.on_gpu else None)
    free = card.free or (total and facts.others is not None and total - facts.others)
    if not (total and free):
        return ""
    usable = min(USABLE * free, free - 225 * MIB)
    return f" to {format_size(usable)}, a fraction of {math.floor(100 * usable / total) / 100}"


def _model_too_large(case: Case) -> Iterator[str]:
    facts, shape = case.facts, case.clues.shape or []
    layer = facts.largest_layers[0][0] if facts.largest_layers else layer_of(case.clues)
    if len(shape) == 2 and shape[0] >= 50_000 and case.role is not Role.ACTIVATION:
        yield (
            f"Shrink {layer or 'that layer'}, which takes {shape[0]:,} inputs: downscale the "
            "images or use global pooling in place of Flatten; for an embedding, cut the rows."
        )
    else:
        yield (
            f"Shrink {layer or 'the largest layers'}: fewer units, "
            "or, after a Flatten, a smaller input or global pooling."
        )
    if facts.optimizer_slots and facts.budget is not None:
        lighter = (facts.parameters or 0) + (facts.gradients or 0)
        if lighter < facts.budget:
            yield (
                "Or use a lighter optimizer: SGD without momentum keeps no slots and Adafactor "
                f"few, so the model would need about {format_size(lighter)}."
            )
    elif not facts.model:
        thrice = f", {format_size(3 * case.clues.requested)} here" if case.clues.requested else ""
        yield (
            f"Adam holds each weight three times{thrice}. "
            "SGD without momentum, or Adafactor, holds it about once."
        )
    enough = facts.limit_needed or facts.need / USABLE
    yield _NOT_THE_BATCH + (f" A device with {_rounded_up(enough)} would do." if enough else "")


def _batch_too_large(case: Case) -> Iterator[str]:
    clues, facts = case.clues, case.facts
    smaller_samples = (
        "smaller images or shorter sequences, narrower layers, or "
        '`keras.mixed_precision.set_global_policy("mixed_float16")`.'
    )
    if clues.symptom.kind is Kind.DATA_SOURCE:
        yield from _data_source()
    elif facts.micro_batch_size == 1 or (
        not facts.micro_batch_size and clues.shape and clues.shape[0] == 1
    ):
        yield f"The batch is already one sample, so make each one cheaper: {smaller_samples}"
    elif facts.micro_batch_size:
        yield f"Run fewer than {facts.micro_batch_size} samples at a time."
        yield f"Or make each sample cheaper: {smaller_samples}"
    else:
        factor = math.ceil(clues.demand / clues.limit) if clues.limit else 0
        first = (
            f"Divide the batch size by {factor} or more" if factor > 2 else "Halve the batch size"
        )
        yield f"{first} until it fits; evaluate and predict in batches too."
        yield "Or keep the batch: `oomguard.fit` and `oomguard run` run it as micro-batches."


def _data_source() -> Iterator[str]:
    yield (
        "Make the data source hold less: smaller batches in the pipeline or generator itself, "
        "smaller shuffle and prefetch buffers, fewer workers, no cache()."
    )
    yield "Splitting a batch after it is made will not help."


def _dataset_on_device(case: Case) -> Iterator[str]:
    if case.role is Role.PREDICTIONS:
        yield "Gather the outputs on the host: `oomguard.predict`, or predict a slice at a time."
    else:
        yield (
            'Keep the arrays on the host: build a tf.data.Dataset under `with tf.device("CPU"):`, '
            "also in place of validation_split, or pass them to `oomguard.fit`, which does that."
        )
    yield _NOT_THE_BATCH


def _host_memory(case: Case) -> Iterator[str]:
    log = case.clues.log
    if case.clues.symptom.kind is Kind.DATA_SOURCE:
        yield from _data_source()
        return
    if log.has("shuffle buffer"):
        yield "Make the shuffle buffer smaller, or shuffle file names before decoding them."
    if log.has("pinned host", "_host_bfc"):
        yield (
            "Prefetch less, and keep large tensors out of the pipeline. Pinned memory is capped by "
            "TF_GPU_HOST_MEM_LIMIT_IN_MB, and tightly by WSL."
        )
    if "OneHot" in case.clues.operation and (case.clues.shape or [0])[-1] == 30:
        yield "This is the shape of a TensorBoard histogram's 30 buckets: set histogram_freq=0."
    yield "Hold less in RAM: stream the data, keep it as uint8 or float32, and drop cache()."
    yield "Or give the job more RAM: check a container's or scheduler's limit."


def _fragmentation(case: Case) -> Iterator[str]:
    if case.clues.on_gpu:
        yield "Set TF_GPU_ALLOCATOR=cuda_malloc_async, or turn memory growth off."
    yield "Pad batches to a few fixed shapes, or lower the batch size so that smaller blocks do."


def _leak(case: Case) -> Iterator[str]:
    yield (
        "Between models, drop every reference and call `keras.backend.clear_session()`, "
        "or train each in a process of its own."
    )
    yield "Within a run, keep no tensors in lists, and build no layers or tf.functions in the loop."
    yield "A smaller batch only delays the failure."


def _library_init(case: Case) -> Iterator[str]:
    yield (
        "Leave the libraries room: set TF_FORCE_GPU_ALLOW_GROWTH=true, or call "
        '`oomguard.configure(memory_limit="80%")` first. Then restart the process.'
    )


def _unknown(case: Case) -> Iterator[str]:
    clues = case.clues
    if (
        clues.limit
        and clues.in_use is not None
        and 1000 * clues.in_use < clues.limit < clues.demand
    ):
        yield "The pool was all but empty: check that the shape which was asked for is intended."
    elif not clues.limit:
        yield "Give `oomguard explain` the whole log: its start and the dump hold the numbers."
    yield "Run the script with `oomguard run`, which measures the GPU and the model."


def _rounded_up(size: float) -> str:
    """Returns a size to type, which is no smaller than `size`."""
    if size < GIB:
        return f"{math.ceil(size / MIB)}MiB"
    return f"{math.ceil(10 * size / GIB) / 10:g}GiB"


_REMEDIES: dict[Cause, Callable[[Case], Iterator[str]]] = {
    "gpu-busy": _gpu_busy,
    "limit-too-low": _limit_too_low,
    "model-too-large": _model_too_large,
    "batch-too-large": _batch_too_large,
    "dataset-on-device": _dataset_on_device,
    "host-memory": _host_memory,
    "fragmentation": _fragmentation,
    "leak": _leak,
    "library-init": _library_init,
    "callback": _host_memory,
    "unknown-oom": _unknown,
}
