"""The traces that one step needs for batches of one signature. Each is made on first use."""

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property

import tensorflow as tf

from oomguard._compat.keras.object_state import ObjectState
from oomguard._compat.tensorflow.replicas import NeedsPeersError
from oomguard._compat.tensorflow.unknown_sizes import unknown_sizes_read
from oomguard._compat.tensorflow.variables import InitialisedByStepError
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._execution.batch import Batch
from oomguard._execution.deferral import ends_with_updates
from oomguard._execution.journal import Journal
from oomguard._execution.signature import Signature, is_any_size
from oomguard._execution.step import Step
from oomguard._execution.trace import NestedUpdateError, TracedStep, Updates
from oomguard._footprint.peak import StepMemory
from oomguard._graph.digest import function_digest

_SEEDS = "seed", "seed2"  # Keras 2's dropout takes the next ones in each trace.


class Traces:
    """The traces of a step. `usual_size` is the size of the run's first batch.

    A step that ends with its updates needs one, `deferred`, which is also `whole` and `with_calls`.
    For a step that `goes_on`, `whole` is `as_written`, `marked` runs in its place with offload, and
    `with_calls` only says what its optimizers are called with.
    """

    def __init__(self, step: Step, signature: Signature, example: Batch, usual_size: int) -> None:
        self.step, self.signature, self.usual_size = step, signature, usual_size
        # An eager step has no graph, so it is watched as it runs on one sample.
        self._example = example.slice(0, 1) if step.eager else None
        self._of_other_sizes: list[Traces] = []
        self.journal = Journal()
        self._heaviest: dict[Hashable, int] = {}
        self._size, self._has_read_a_size = example.size, False

    @cached_property
    def deferred(self) -> TracedStep:
        """The step with its updates deferred; with them left in, if they are out of reach."""
        trace = self._without_updates
        return self.as_written if not trace or (trace.calls and trace.updates_by_itself) else trace

    @cached_property
    def _without_updates(self) -> TracedStep | None:
        try:
            return self._trace(Updates.DEFERRED)
        except NestedUpdateError:
            return None

    @cached_property
    def as_written(self) -> TracedStep:
        return self._trace(Updates.AS_WRITTEN)

    @property
    def with_calls(self) -> TracedStep:
        """The trace that lists the step's calls of its optimizers, even if it cannot run alone."""
        return self._without_updates or self.as_written

    @cached_property
    def can_defer(self) -> bool:
        """Whether `deferred` gives the step's result. Tracing the update may yet disprove that."""
        return ends_with_updates(self.deferred)

    @property
    def goes_on(self) -> bool:
        """Whether the step has calls of its optimizers that must keep their place within it."""
        trace = None if self.step.eager else self._without_updates
        return bool(trace and trace.calls and (trace.updates_by_itself or not self.can_defer))

    @cached_property
    def marked(self) -> TracedStep:
        """What such a step runs with offload."""
        return self._trace(Updates.MARKED)

    @cached_property
    def whole(self) -> TracedStep:
        """What runs a whole batch. A step that goes on after an update is left as written."""
        return self.deferred if self.can_defer else self.as_written

    @cached_property
    def before_update(self) -> TracedStep | None:
        """The step as far as its last call of an optimizer; None if it makes none within reach."""
        trace = self._without_updates
        if not (trace and trace.calls):
            return None
        return trace if trace is self.whole else self._trace(Updates.DEFERRED, len(trace.calls))

    def would_trace_alike(self, size: int | None = None) -> bool:
        """Whether the step's Python still gives the same graph, constants and variables.

        Args:
            size: What that Python is told in place of each size that the signature leaves open.
        """

        def identity(trace: TracedStep) -> Hashable:
            resources = (it for it in trace.original.captured_inputs if it.dtype == tf.resource)
            digest = function_digest(trace.original, ignored=_SEEDS)
            return digest, *map(id, (*resources, *trace.weights))

        updates = Updates.DEFERRED if self._without_updates else Updates.AS_WRITTEN
        return identity(self._trace(updates, size=size)) == identity(self.with_calls)

    @cached_property
    def depends_on_open_size(self) -> bool:
        """Whether the step's Python would act otherwise if it saw a size that is left open.

        `x.shape[0] or 1` does, and raises no error. `_, width = x.shape` does not.
        """
        if self.step.eager or not (self.with_calls and self._has_read_a_size):
            return False
        try:
            return not self.would_trace_alike(self._size)
        except Exception:
            return True

    def forget(self, *, all_traces: bool) -> None:
        """Has `whole` chosen again, or has every deferred trace made again."""
        stale = ("deferred", "_without_updates", "can_defer") if all_traces else ()
        for name in ("whole", "before_update", *stale):
            vars(self).pop(name, None)

    def for_micro_batch(self, micro_batch: Batch) -> TracedStep:
        """Returns the trace that runs `micro_batch` as if it were a batch, with its own effects."""
        traces = self
        if not self.signature.has_any_size:
            traces = traces_for(self.step, micro_batch, self._of_other_sizes)
            if traces not in self._of_other_sizes:
                self._of_other_sizes.append(traces)
        traces.journal.clear()
        return traces.deferred

    def heaviest_length(self, batch: Batch) -> int:
        """Returns that of the batch's first dimensions which most of the computed bytes share."""
        if batch.shapes not in self._heaviest:
            sizes = Counter[int | None]()
            with suppress(Exception):  # With no estimate, the first is as good as any.
                memory = StepMemory(self.with_calls.program, len(batch.components))
                for value, fact in memory.sized(batch.shapes_at(batch.size)).facts.items():
                    if fact.shape and value.producer:
                        sizes[fact.shape[0]] += fact.elements * value.dtype.size
            # One row cannot be split.
            self._heaviest[batch.shapes] = max(batch.lengths, key=lambda it: (it > 1, sizes[it]))
        return self._heaviest[batch.shapes]

    @cached_property
    def waits_for_peers(self) -> bool:
        """Whether other processes may join the step before its update, and so count its runs."""
        if not (self.step.has_peers or "horovod" in sys.modules):
            return False
        return self.step.eager or self.deferred.has_collectives

    @property
    def has_peers(self) -> bool:
        return self.step.has_peers or self.waits_for_peers

    @property
    def may_assume_padding(self) -> bool:
        """Whether a rewrite could keep cuDNN by an assumption that has not been tried."""
        step = self.step
        is_alone = not (self.has_peers or step.local_replicas)  # Replicas share their traces.
        return step.is_right_padded is None and is_alone and self.deferred.has_masked_loop

    @property
    def why_not_split(self) -> str | None:
        if self.waits_for_peers:
            return "other workers take part in the step before its update"
        return self.step.why_not_split

    def _trace(
        self, updates: Updates, ends_after: int | None = None, size: int | None = None
    ) -> TracedStep:
        shared = self.step, self.signature, self.usual_size, self._example, self.journal
        with unknown_sizes_read(answer=size) as shapes:
            trace = TracedStep(*shared, updates, ends_after)
        self._has_read_a_size |= bool(shapes)
        return trace


def traces_for(step: Step, batch: Batch, known: Sequence[Traces]) -> Traces:
    """Returns the one of `known` that serves `batch`, or else the most general that traces."""
    exact, general = batch.signature(any_size=False), batch.signature(any_size=True)
    for earlier in known:
        if earlier.signature.admits(exact):
            return earlier

    # What a trace has set up before it meets such a variable must be set up again with it.
    before = ObjectState([] if known or step.eager else [step.function])

    def traced_for(signature: Signature) -> Traces:
        traces = Traces(step, signature, batch, known[0].usual_size if known else batch.size)
        try:
            _ = step.eager or traces.with_calls
        except InitialisedByStepError:
            before.restore()
            raise
        return traces

    def tried(signature: Signature | None) -> Traces | None:
        try:
            return traced_for(signature) if signature else None
        except (NeedsPeersError, InitialisedByStepError):
            raise
        except Exception as error:
            # Code that needs static shapes fails in any number of ways on unknown ones.
            if is_out_of_memory(error):
                raise
            return None

    last, declared = known[-1].signature if known else None, step.element_spec()
    widest = last and last.widened(general), general.with_any_length(declared), general
    traces = next(filter(None, map(tried, widest)), None)
    if traces and not is_any_size(declared) and traces.depends_on_open_size:
        # It must see what it would unguarded, where Keras opens only the sizes that have varied.
        traces = tried(last.widened(exact)) if last and step.relaxes_shapes else None
    return traces or traced_for(exact)
