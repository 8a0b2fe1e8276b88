"""The optimizer's update, which is the one part of a step that cannot be undone."""

from collections.abc import Iterator
from contextlib import contextmanager

from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._execution.trace import TracedStep
from oomguard._types import ConcreteFunction


class UpdateCutShortError(Exception):
    """Memory ran out after writing had begun. The out-of-memory error is the `__cause__`."""


@contextmanager
def cut_short_on_oom() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise UpdateCutShortError from error
        raise


def trace_update(trace: TracedStep) -> ConcreteFunction:
    """Returns a function of the flat gradients that makes the calls which `trace` deferred."""
    return trace.compile(trace.apply, trace.gradient_specs, xla=True)
