"""The user's step with its updates deferred: a function from samples to their gradients."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple

import tensorflow as tf

from oomguard._compat.keras import optimizers
from oomguard._compat.keras.alive import recurrent_states
from oomguard._compat.keras.cudnn import recurrences_through_cudnn
from oomguard._compat.keras.meters import weighing_like_keras
from oomguard._compat.keras.optimizers import ApplyCall
from oomguard._compat.tensorflow import functions, registry
from oomguard._compat.tensorflow.contents import python_functions
from oomguard._compat.tensorflow.graphs import operation_types
from oomguard._compat.tensorflow.replicas import copies_of
from oomguard._compat.tensorflow.variables import variables_created_eagerly
from oomguard._execution.batch import Batch
from oomguard._execution.collector import collector_paused
from oomguard._execution.gradients import bare, spec_of, with_shape_of
from oomguard._execution.journal import Journal
from oomguard._execution.rollback import Snapshot, State, state_among
from oomguard._execution.signature import Signature
from oomguard._execution.step import Step
from oomguard._graph.objects import is_variable, reached
from oomguard._graph.operations import RANDOM
from oomguard._graph.walk import consumers
from oomguard._ir.effects import COLLECTIVES, has_seeded_kernel
from oomguard._ir.program import Program
from oomguard._ir.walk import reach
from oomguard._passes.stream import UPDATE_MARK
from oomguard._runtime.draws import seeds_for
from oomguard._runtime.read import may_have_outside_effect, read_function
from oomguard._types import AnyTensor, ConcreteFunction, Function, Gradient, Nest, Variable

# Keras' layers and optimizers change as they are traced, so replicas take turns.
TRACING = threading.RLock()


class Updates(Enum):
    """What a trace does with the step's calls of its optimizers."""

    AS_WRITTEN = auto()
    DEFERRED = auto()  # It returns their gradients.
    MARKED = auto()  # A mark stands for each, and only what `stream` makes of the trace can run.


class NestedUpdateError(Exception):
    """The step updates inside a loop, a branch or another function, out of reach."""


class _LastUpdate(BaseException):
    """Ends a trace early. It is no `Exception`, which AutoGraph and Keras would rewrite."""


class StepResult(NamedTuple):
    """`gradients` is flat, and leaves out the weights that have none."""

    gradients: list[Gradient]
    outputs: Nest


@dataclass
class _Observed:
    """What the latest call or trace of the step did."""

    calls: list[ApplyCall] = field(default_factory=list)
    gradients: list[list[Gradient]] = field(default_factory=list)
    operations_before: list[int] = field(default_factory=list)
    output_count: int = 0
    holds_constant_scale: bool = False
    has_masked_loop: bool = False


class TracedStep:
    """Traces the step once for all batch sizes or, if it is eager, watches one call.

    Args:
        ends_after: The number of deferred updates after which to leave out the rest of the step.

    Attributes:
        original: The concrete function of the batch's tensors; None for an eager step.
        function: The same or, if it has effects that no rollback undoes, a copy that records them.
        written: The variables that a call may change.
        substitute: What runs in place of `function` for now. It cannot be traced.
    """

    def __init__(
        self,
        step: Step,
        signature: Signature,
        usual_size: int,
        example: Batch | None,
        journal: Journal,
        updates: Updates,
        ends_after: int | None = None,
    ) -> None:
        self.step, self.signature = step, signature
        self._updates, self._ends_after = updates, ends_after
        self._usual_size = usual_size
        self.original: ConcreteFunction = None
        self.function: ConcreteFunction = None
        self.substitute: Function | None = None
        if example:
            snapshot = Snapshot()
            with snapshot.restored(), snapshot.growing(step.optimizers):
                self._call(example.tensors)
            self.written = snapshot.variables
        else:
            self.original = self.function = self.compile(self._call, signature.specs, xla=True)
            self.written = functions.written_variables(self.function)
            # XLA compiles no such effect, and a step that peers take part in gets one attempt.
            if self.has_outside_effects and not (step.jit_compile or self.has_collectives):
                program = read_function(self.original.graph, compiled=False)
                changing = self.written, self.within_pythons_reach
                recording = partial(journal.copy_of, self.original, program, *changing)
                self.function = self.compile(recording, signature.specs)

    def __call__(self, tensors: list[AnyTensor]) -> StepResult:
        return StepResult(*(self.substitute or self.function or self._call)(tensors))

    @contextmanager
    def run_by(self, substitute: Function) -> Iterator[None]:
        outer, self.substitute = self.substitute, substitute
        try:
            yield
        finally:
            self.substitute = outer

    def compile(self, function: Function, *specs: Nest, xla: bool = False) -> ConcreteFunction:
        """Traces `function`, with XLA if asked and the step uses it. Eager steps stay eager."""
        if self.step.eager:
            return function
        compiled = tf.function(function, autograph=False, jit_compile=xla and self.step.jit_compile)
        with TRACING, collector_paused():
            known = registry.registered_gradients()
            traced = compiled.get_concrete_function(*specs)
            registry.forget_all_reduce_gradients(keeping=known)
        return traced

    def _call(self, tensors: list[AnyTensor]) -> StepResult:
        step, graph = self.step, tf.compat.v1.get_default_graph()
        seen = _Observed()

        def hold(call: ApplyCall, gradients: list[Gradient]) -> None:
            if tf.compat.v1.get_default_graph() is not graph:
                raise NestedUpdateError
            seen.calls.append(call)
            seen.holds_constant_scale |= optimizers.has_constant_scale(call.optimizer)
            # At once: a gradient may be a variable, which the step goes on to change.
            seen.gradients.append([None if it is None else bare(it) for it in gradients])
            if self._updates is Updates.MARKED:
                _mark(seen.gradients[-1])
            seen.operations_before.append(len(graph.get_operations()))
            if len(seen.calls) == self._ends_after:
                raise _LastUpdate

        holding: AbstractContextManager[None] = nullcontext()
        if self._updates is not Updates.AS_WRITTEN:
            holding = optimizers.deferred_updates(step.optimizers, hold)
        function = step.function
        if step.autograph and not step.eager:
            function = functions.with_autograph(function)
        meters = weighing_like_keras(step.output_meters, tensors, self._usual_size)
        cudnn: AbstractContextManager[Sequence[tf.Tensor]] = nullcontext(())
        if "GPU" in step.device and not (step.jit_compile or step.eager):
            # A wrong guess must be undone, which an update as it was written may not be.
            may_guess = self._updates is not Updates.AS_WRITTEN
            cudnn = recurrences_through_cudnn(
                is_right_padded=may_guess and bool(step.is_right_padded)
            )
        outputs = None
        with (
            suppress(_LastUpdate),
            variables_created_eagerly(),
            step.surroundings(),
            meters,
            cudnn as masks,
            holding,
        ):
            outputs = function(self.signature.nest(tensors))

        gradients = [g for listed in seen.gradients for g in listed if g is not None]
        # Only their kinds are needed later, and an eager step's must not stay in memory.
        seen.gradients = [[spec_of(g) for g in listed] for listed in seen.gradients]
        seen.output_count = len(tf.nest.flatten(outputs))
        seen.has_masked_loop = bool(masks)
        self._seen = seen  # Only now: an eager call that fails has seen half a step.
        return StepResult([] if self._updates is Updates.MARKED else gradients, outputs)

    @property
    def holds_constant_scale(self) -> bool:
        """Whether a loss scale was still its initial value, and not yet a variable."""
        return self._seen.holds_constant_scale

    @property
    def has_masked_loop(self) -> bool:
        """Whether a rewrite would cost a recurrent layer with a mask its cuDNN kernel."""
        return self._seen.has_masked_loop

    @property
    def calls(self) -> list[ApplyCall]:
        return self._seen.calls

    def operations_after(self, call: int) -> list[tf.Operation]:
        """Returns those that the step traced after one of its `calls`."""
        return list(self.original.graph.get_operations()[self._seen.operations_before[call] :])

    @property
    def gradient_specs(self) -> list[tf.TypeSpec]:
        return [spec for specs in self._seen.gradients for spec in specs if spec is not None]

    @property
    def weights(self) -> list[tf.Variable]:
        """The variable of each gradient."""
        listed = map(self.variables_of, range(len(self.calls)))
        return [optimizers.raw(variable) for variables in listed for variable in variables]

    def variables_of(self, number: int) -> list[Variable]:
        """Returns those of one call's variables that have a gradient."""
        pairs = zip(self.calls[number].variables, self._seen.gradients[number], strict=True)
        return [variable for variable, spec in pairs if spec is not None]

    def apply(self, gradients: Sequence[Gradient], *, averaged: bool = False) -> None:
        """Makes the calls that were deferred, with gradients that Horovod has `averaged` or not."""
        remaining = iter(gradients)
        for number in range(len(self.calls)):
            self.apply_one(number, remaining, averaged=averaged)

    def apply_one(
        self, number: int, gradients: Iterable[Gradient], *, averaged: bool = False
    ) -> None:
        """Makes one of those calls, with the first of `gradients`."""
        call, remaining = self.calls[number], iter(gradients)
        pairs = zip(call.variables, self._seen.gradients[number], strict=True)
        given = [spec and with_shape_of(weight, next(remaining)) for weight, spec in pairs]
        with functions.one_variable_at_a_time():
            call.replay(
                call.average(given, call.variables) if call.average and not averaged else given
            )

    def gradient_specs_of(self, number: int) -> list[tf.TypeSpec]:
        return [spec for spec in self._seen.gradients[number] if spec is not None]

    @property
    def updates_by_itself(self) -> bool:
        """Whether it trains weights by some means that could not be deferred."""
        held = {id(part.handle) for part in copies_of(self.weights)}
        others = {id(it.handle) for it in self.written if it.trainable} - held
        return bool(others and others - self._recurrent_states)

    @cached_property
    def _recurrent_states(self) -> set[int]:
        return {id(state.handle) for state in copies_of(recurrent_states())}

    @cached_property
    def program(self) -> Program:
        return read_function(self.function.graph, compiled=self.step.jit_compile)

    @cached_property
    def seeds(self) -> Iterator[int]:
        """For the random operations that a loop runs in chunks, a seed for each step."""
        return seeds_for(self.program)

    @cached_property
    def state(self) -> State:
        return state_among(self.written)

    @cached_property
    def running_outputs(self) -> list[bool]:
        """For each output, whether it is a metric's running result, which covers earlier calls."""
        tallies = self.state.tallies
        if self.function is None:
            return [bool(tallies)] * self._seen.output_count
        reached = reach(functions.operations_using(self.original, tallies), consumers)
        outputs = tf.nest.flatten(self.original.graph.structured_outputs[1])
        return [isinstance(output, tf.Tensor) and output.op in reached for output in outputs]

    @property
    def has_collectives(self) -> bool:
        return any(kind.startswith(COLLECTIVES) for kind in self.operation_types)

    @cached_property
    def has_random_kernels(self) -> bool:
        """Whether it has random ops that keep their state in the kernel, and not in a variable."""
        return any(map(RANDOM.fullmatch, self.operation_types))

    @cached_property
    def has_seeded_kernel(self) -> bool:
        """Whether one of those draws a fixed sequence, which a rewritten step would not follow."""
        return self.has_random_kernels and has_seeded_kernel(self.program)

    @property
    def has_outside_effects(self) -> bool:
        return any(map(may_have_outside_effect, self.operation_types))

    @cached_property
    def within_pythons_reach(self) -> list[tf.Variable]:
        """The variables that its `py_function`s may use, which the graph does not show."""
        if not any("PyFunc" in kind for kind in self.operation_types):
            return []
        found = reached(python_functions(self.original.graph.as_graph_def()))
        return copies_of([optimizers.raw(it) for it in found if is_variable(it)])

    @cached_property
    def operation_types(self) -> set[str]:
        return operation_types(self.original.graph) if self.original else set()


def _mark(gradients: Sequence[Gradient]) -> None:
    """Traces an assertion that always fails, so that a trace can never run without its updates."""
    parts = [it for it in tf.nest.flatten(gradients, expand_composites=True) if it is not None]
    tf.raw_ops.Assert(condition=False, data=parts or [0], name=UPDATE_MARK)
