"""The user's step with its updates held back: a function from a piece to its gradients."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from oomguard._compat.keras import optimizers
from oomguard._compat.keras.optimizers import ApplyCall
from oomguard._compat.tensorflow import functions, registry
from oomguard._compat.tensorflow.variables import variables_created_eagerly
from oomguard._execution.batch import Batch
from oomguard._execution.microbatch.loss_factors import WEIGHTS_SPEC, Weighing, piece_weights
from oomguard._execution.rollback import Snapshot, is_tally
from oomguard._execution.signature import Signature
from oomguard._execution.step import Step

# Tracing patches Keras' classes, so replicas take turns.
TRACING = threading.RLock()
_COLLECTIVES = ("Collective", "Nccl", "HorovodAll", "HorovodBroadcast", "HorovodGrouped")
_RANDOM_OPERATIONS = {
    "Multinomial",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "TruncatedNormal",
}


class NestedUpdateError(Exception):
    """The step updates inside a loop, a branch or another function, out of reach."""


class PieceResult(NamedTuple):
    """`gradients` is flat, and leaves out the weights that have none."""

    gradients: list[Any]
    outputs: Any


@dataclass
class _Observed:
    """What the latest call or trace of the step did."""

    weighing: Weighing
    calls: list[ApplyCall] = field(default_factory=list)
    gradients: list[list[Any]] = field(default_factory=list)
    operations_before: list[int] = field(default_factory=list)
    sparse_rows: list[tf.Tensor] = field(default_factory=list)
    output_count: int = 0


class Piece:
    """Traces the step once for all sizes of piece or, if it is eager, watches one call.

    Attributes:
        traced: The concrete function of (tensors, weights); None for an eager step.
        written: The variables that a call may change.
    """

    def __init__(
        self,
        step: Step,
        signature: Signature,
        usual_size: int,
        example: Batch | None,
        hold_updates: bool,
    ) -> None:
        self.step, self.signature = step, signature
        self._hold_updates = hold_updates
        self._usual_size = usual_size
        self.traced: functions.ConcreteFunction | None = None
        if example:
            snapshot = Snapshot()
            with snapshot.restored(), snapshot.growing(step.optimizers):
                self._call(example.tensors, piece_weights())
            self.written = snapshot.variables
        else:
            self.traced = self.compile(self._call, signature.specs, WEIGHTS_SPEC, xla=True)
            self.written = functions.written_variables(self.traced)

    def __call__(self, tensors: list[Any], weights: tf.Tensor) -> PieceResult:
        return PieceResult(*(self.traced or self._call)(tensors, weights))

    def compile(self, function: Callable[..., Any], *specs: Any, xla: bool = False) -> Any:
        """Traces `function`, with XLA if asked and the step uses it. Eager steps stay eager."""
        if self.step.eager:
            return function
        compiled = tf.function(function, autograph=False, jit_compile=xla and self.step.jit_compile)
        with TRACING:
            known = registry.registered_gradients()
            traced = compiled.get_concrete_function(*specs)
            registry.forget_all_reduce_gradients(keeping=known)
        return traced

    def _call(self, tensors: list[Any], weights: tf.Tensor) -> PieceResult:
        step, graph = self.step, tf.compat.v1.get_default_graph()
        seen = _Observed(Weighing(step, weights, tensors, self._usual_size))

        def hold(call: ApplyCall, gradients: list[Any]) -> None:
            if tf.compat.v1.get_default_graph() is not graph:
                raise NestedUpdateError
            seen.calls.append(call)
            seen.gradients.append(gradients)
            seen.operations_before.append(len(graph.get_operations()))

        holding: AbstractContextManager[None] = nullcontext()
        if self._hold_updates:
            holding = optimizers.held_updates(step.optimizers, hold)
        function = step.function
        if step.autograph and not step.eager:
            function = functions.with_autograph(function)
        with variables_created_eagerly(), step.surroundings(), seen.weighing.applied(), holding:
            outputs = function(self.signature.nest(tensors))

        gradients = [_bare(g) for listed in seen.gradients for g in listed if g is not None]
        # Only their kinds are needed later, and an eager step's must not stay in memory.
        seen.gradients = [[_spec(g) for g in listed] for listed in seen.gradients]
        seen.output_count = len(tf.nest.flatten(outputs))
        seen.sparse_rows = [
            tf.size(g.indices) for g in gradients if isinstance(g, tf.IndexedSlices)
        ]
        self._seen = seen  # Only now: an eager call that fails has seen half a step.
        return PieceResult(gradients, outputs)

    @property
    def weighing(self) -> Weighing:
        return self._seen.weighing

    @property
    def calls(self) -> list[ApplyCall]:
        return self._seen.calls

    @property
    def gradient_specs(self) -> list[tf.TypeSpec]:
        return [spec for _, spec in self.gradient_owners]

    @property
    def gradient_owners(self) -> list[tuple[ApplyCall, tf.TypeSpec]]:
        pairs = zip(self.calls, self._seen.gradients, strict=True)
        return [(call, spec) for call, specs in pairs for spec in specs if spec is not None]

    @property
    def weights(self) -> list[tf.Variable]:
        """The variable of each gradient."""
        return [
            optimizers.raw(variable)
            for call, specs in zip(self.calls, self._seen.gradients, strict=True)
            for variable, spec in zip(call.variables, specs, strict=True)
            if spec is not None
        ]

    def apply(self, gradients: Sequence[Any]) -> None:
        """Makes the calls that were held back."""
        remaining = iter(gradients)
        for call, specs in zip(self.calls, self._seen.gradients, strict=True):
            pairs = zip(call.variables, specs, strict=True)
            call.replay(
                [spec and _with_shape_of(weight, next(remaining)) for weight, spec in pairs]
            )

    @property
    def updates_by_itself(self) -> bool:
        """Whether it trains weights by some means that could not be held back."""
        held = {id(part.handle) for part in _components(self.weights)}
        return any(v.trainable and id(v.handle) not in held for v in self.written)

    @cached_property
    def ends_with_updates(self) -> bool:
        """Whether the updates can wait until the end: nothing after one uses what it changes."""
        if self.traced is None or self.step.is_stock:
            return True
        operations = self.traced.graph.get_operations()
        position = {op: index for index, op in enumerate(operations)}
        for call, before in zip(self.calls, self._seen.operations_before, strict=True):
            changed = [*map(optimizers.raw, call.variables), *optimizers.state_of(call.optimizer)]
            users = functions.operations_using(self.traced, _components(changed))
            if any(position[op] >= before for op in users):
                return False
        return True

    @cached_property
    def divisors(self) -> Callable[[Batch], list[tf.Tensor]]:
        """Computes what a piece adds to each loss's divisor."""
        return self._only(lambda: self.weighing.divisors)

    @cached_property
    def sparse_rows(self) -> Callable[[Batch], list[tf.Tensor]]:
        """Computes how many rows a piece gives each sparse gradient."""
        return self._only(lambda: self._seen.sparse_rows)

    def _only(self, wanted: Callable[[], list[tf.Tensor]]) -> Callable[[Batch], list[tf.Tensor]]:
        """Cuts the step down to the `wanted` tensors, which seldom need the model."""
        weights = piece_weights()
        if self.traced is None:
            return lambda piece: self(piece.tensors, weights) and wanted()
        with TRACING:
            function = functions.pruned(self.traced, wanted())
        return lambda piece: functions.call_flat(function, [*piece.components, weights])

    @cached_property
    def running_outputs(self) -> list[bool]:
        """For each output, whether it is a metric's running result rather than the piece's own."""
        tallies = [variable for variable in self.written if is_tally(variable)]
        if self.traced is None:
            return [bool(tallies)] * self._seen.output_count
        return self._outputs_after(functions.operations_using(self.traced, tallies))

    @cached_property
    def outputs_of_batch(self) -> list[bool]:
        """For each output, whether the batch can affect it."""
        if self.traced is None:
            return [True] * self._seen.output_count
        arguments = tf.nest.flatten(self.signature.specs, expand_composites=True)
        return self._outputs_after([t.op for t in self.traced.graph.inputs[: len(arguments)]])

    def _outputs_after(self, sources: list[tf.Operation]) -> list[bool]:
        assert self.traced
        reached = set(sources)
        for op in self.traced.graph.get_operations():
            if any(tensor.op in reached for tensor in op.inputs):
                reached.add(op)
        outputs = tf.nest.flatten(self.traced.graph.structured_outputs[1])
        return [isinstance(output, tf.Tensor) and output.op in reached for output in outputs]

    @property
    def has_collectives(self) -> bool:
        return any(kind.startswith(_COLLECTIVES) for kind in self.operation_types)

    @property
    def has_random_kernels(self) -> bool:
        """Whether it draws numbers from a state that lives in its trace, and in no variable."""
        return bool(self.operation_types & _RANDOM_OPERATIONS)

    @cached_property
    def operation_types(self) -> set[str]:
        if self.traced is None:
            return set()
        graph = self.traced.graph.as_graph_def()
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        return {node.op for nodes in bodies for node in nodes}


def _spec(gradient: Any) -> tf.TypeSpec | None:
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        rows = [None, *gradient.values.shape[1:]]
        return tf.IndexedSlicesSpec(rows, gradient.dtype, gradient.indices.dtype, None, [None])
    return tf.TensorSpec(gradient.shape, gradient.dtype)


def _bare(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values, gradient.indices)
    return tf.convert_to_tensor(gradient)


def _with_shape_of(weight: Any, gradient: Any) -> Any:
    """Optimizers need a sparse gradient's dense shape as a constant, which no argument is."""
    if isinstance(gradient, tf.IndexedSlices):
        shape = tf.constant(list(weight.shape), gradient.indices.dtype)
        return tf.IndexedSlices(gradient.values, gradient.indices, shape)
    return gradient


def _components(variables: Sequence[Any]) -> list[tf.Variable]:
    """A distributed variable has one for each replica."""
    return [part for variable in variables for part in getattr(variable, "values", [variable])]
