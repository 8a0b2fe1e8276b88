"""The error for when no remedy is left."""

import dataclasses
import gc
import logging
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from oomguard._devices.facts import live_facts
from oomguard._diagnosis.explain import diagnose
from oomguard._errors import OutOfMemoryError
from oomguard._footprint.variables import Variables
from oomguard._report import Report, record

# No word in a `Policy` helps against the others.
_CAUSES_OF_SIZE = ("model-too-large", "batch-too-large", "unknown-oom", "fragmentation")


def final_error(
    cause: BaseException | None,
    report: Report,
    *,
    device: str | None = None,
    advice: Sequence[str] = (),
    weights_intact: bool = True,
    phase: str = "setup",
    step: int = 0,
    **facts: Any,
) -> OutOfMemoryError:
    """Diagnoses the shortage and ends `report` with it.

    Args:
        cause: TensorFlow's error, or None when stopping ahead of one.
        advice: What else the caller could have allowed.
        facts: Fields of `LiveFacts`.
    """
    diagnosis = diagnose(cause, live_facts(device, **facts))
    if diagnosis.cause in _CAUSES_OF_SIZE or cause is None:
        diagnosis = dataclasses.replace(diagnosis, remedies=[*diagnosis.remedies, *advice])
    message = f"stopping, with nothing left to try ({diagnosis.cause})"
    record(report, "stop", message, phase=phase, step=step, level=logging.ERROR)
    error = OutOfMemoryError(diagnosis, report, weights_intact)
    error.__cause__ = cause
    return error


def facts_of(variables: Variables, optimizer: object) -> dict[str, Any]:
    """Returns a model's sizes as fields of `LiveFacts`."""
    return {
        "parameters": variables.parameters,
        "optimizer_slots": variables.optimizer_slots,
        "gradients": variables.gradients,
        "optimizer": type(optimizer).__name__ if optimizer else None,
        "largest_layers": tuple((layer.name, layer.parameters) for layer in variables.layers[:3]),
    }


def release_tensors(error: BaseException) -> None:
    """Frees what the failed attempt's frames still hold, and keeps the traceback readable."""
    link: BaseException | None = error
    while link is not None:
        for innermost, _ in traceback.walk_tb(link.__traceback__):
            # Keras hides its frames from the traceback, but those that they called refer to them.
            with suppress(RuntimeError):  # Raised by the first frame that is still running.
                for frame, _ in traceback.walk_stack(innermost):
                    frame.clear()
        link = link.__cause__ or link.__context__
    gc.collect()
