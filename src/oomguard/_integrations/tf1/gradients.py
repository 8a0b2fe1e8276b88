"""Gradient accumulation for TF1: replaces a graph's gradients with sums, as it is built.

Whatever the model does with its gradients, be it clipping or any optimizer, then happens once for
each batch. The sums are in no collection, so no checkpoint holds them.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from oomguard._compat.tensorflow import estimator as private
from oomguard._graph.operations import RANDOM
from oomguard._graph.walk import ancestors, consumers, names_of, written_by
from oomguard._integrations.tf1.reductions import OpaqueLossError, Reduction, find_reductions
from oomguard._ir.walk import reach
from oomguard._messages import Caveat, caveat
from oomguard._types import Gradient, Nest, Variable


@dataclass(frozen=True)
class Measured:
    """A reduction, its value and count on a micro-batch, and its gradient's scale factor."""

    reduction: Reduction
    value: tf.Tensor
    count: tf.Tensor
    factor: tf.Tensor

    @property
    def output(self) -> tf.Tensor:
        return self.reduction.op.outputs[0]


class GradientSums:
    """The operations that add up one graph's gradients.

    Args:
        inputs: Where a micro-batch's samples enter the graph.

    Attributes:
        share: To be fed with a micro-batch's share of the samples, and with 0 to clear `sums`.
        additions: Each adds that share of a micro-batch's dense gradient to one of `sums`.
        sparse: For each sparse gradient, a micro-batch's rows and placeholders for the batch's.
    """

    def __init__(self, inputs: Collection[tf.Operation], fixed_size: int | None) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._inputs, self._fixed_size = inputs, fixed_size
        self.share = _feedable(1.0)
        self.totals: dict[tf.Operation, Measured] = {}
        self.sums: list[tf.Variable] = []
        self.additions: list[tf.Operation] = []
        self.sparse: list[tuple[tf.IndexedSlices, tf.IndexedSlices]] = []
        self._results: set[tf.Operation] = set()
        self._mixing: list[tf.Operation] = []
        self._opaque: str | None = None
        self._busy = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with private.gradients_through(self._gradients):
            yield

    @property
    def micro_batch_ends(self) -> list[Any]:
        """Everything that runs for each micro-batch."""
        rows = [tensor for own, _ in self.sparse for tensor in (own.values, own.indices)]
        return [*self.additions, *rows]

    @property
    def draws(self) -> list[tf.Operation]:
        """The random operations that run for each micro-batch."""
        each_time = ancestors(self.micro_batch_ends, self._inputs)
        return [op for op in each_time if RANDOM.fullmatch(op.type)]

    def obstacle(self, train_op: tf.Operation) -> str | None:
        """Why these sums cannot make `train_op` the update of a whole batch, if they cannot."""
        if self._opaque:
            return self._opaque
        if not self._results & ancestors([train_op], control=True):
            return "the update uses no gradients that can be added up"
        weights = names_of(tf.compat.v1.trainable_variables())
        if raw := self._written_from_samples(train_op) & weights:
            return f"`{min(raw)}` is updated from the samples themselves"
        each_time = ancestors(self.micro_batch_ends, self._inputs, control=True)
        step = names_of([tf.compat.v1.train.get_global_step()])
        if each_time & self._results or self._written_each_time() & (weights | step):
            return "the gradients wait for an update or for other gradients"
        return None

    @property
    def follows_the_step(self) -> bool:
        """Whether a micro-batch's gradients depend on the global step."""
        step = tf.compat.v1.train.get_global_step()
        return step is not None and step.op in ancestors(self.micro_batch_ends, self._inputs)

    def caveats(self, train_op: tf.Operation) -> list[Caveat]:
        """Returns each reason, in the graph, why micro-batches may not add up to the batch."""
        kept = names_of(tf.compat.v1.global_variables())
        each_time = sorted(ancestors(self.micro_batch_ends, self._inputs), key=lambda op: op.name)
        caveats = []
        if self._fixed_size:
            is_mean = any(total.reduction.is_mean for total in self.totals.values())
            kind = "mean" if is_mean else "sum"
            caveats.append(caveat("assumed-reduction", reduction=kind, reason="the size is fixed"))
        if self._mixing:
            caveats.append(caveat("batch-statistics", name=self._mixing[0].name))
        elif fused := [op for op in each_time if _normalises_by_batch(op)]:
            caveats.append(caveat("batch-statistics", name=fused[0].name))
        if any(op.get_attr("seed") or op.get_attr("seed2") for op in self.draws):
            caveats.append(caveat("random-draws"))
        if python := [op for op in each_time if op.type in ("EagerPyFunc", "PyFunc")]:
            reason = "every micro-batch calls it"
            caveats.append(caveat("repeated-effect", name=python[0].name, reason=reason))
        if repeated := self._written_each_time() & kept:
            caveats.append(caveat("moving-state", name=min(repeated), how="by every micro-batch"))
        if partial := self._written_from_samples(train_op) & kept - repeated:
            how = "from a batch's last micro-batch alone"
            caveats.append(caveat("moving-state", name=min(partial), how=how))
        return caveats

    def _gradients(self, differentiate: Callable[[], Nest], targets: Nest, sources: Nest) -> Nest:
        variables, losses = tf.nest.flatten(sources), tf.nest.flatten(targets)
        is_for_weights = all(map(_is_variable, variables))
        if self._busy or not is_for_weights or private.is_in_control_flow(self._graph):
            return differentiate()
        try:
            reductions, mixing = find_reductions(losses, self._inputs, self._fixed_size)
        except OpaqueLossError as error:
            self._opaque = str(error)
            return differentiate()
        self._mixing += mixing

        # What the caller runs ahead of its update, such as UPDATE_OPS, must run once a batch.
        with tf.control_dependencies(None):
            factors = {(r.op.type, r.op.inputs[0].ref()): self._total(r).factor for r in reductions}
            self._busy = True
            try:
                with private.gradients_scaled(factors):
                    gradients = differentiate()
            finally:
                self._busy = False
            pairs = zip(tf.nest.flatten(gradients), variables, strict=True)
            stores = [
                None if gradient is None else self._store(gradient, v) for gradient, v in pairs
            ]
        # The loss that is reported must be that of the weights before the update.
        with tf.control_dependencies([tf.identity(loss) for loss in losses]):
            results = [None if store is None else _read(store) for store in stores]
        self._results |= {result.op for result in results if result is not None}
        return tf.nest.pack_sequence_as(gradients, results)

    def _total(self, reduction: Reduction) -> Measured:
        if reduction.op not in self.totals:
            with tf.name_scope("oomguard/"), tf.compat.v1.colocate_with(reduction.op):
                self.totals[reduction.op] = Measured(
                    reduction, *reduction.measures(), _feedable(1.0)
                )
        return self.totals[reduction.op]

    def _store(self, gradient: Gradient, variable: Variable) -> Variable | tf.IndexedSlices:
        share = tf.cast(self.share, gradient.dtype)
        if isinstance(gradient, tf.IndexedSlices):
            # Kept sparse: a dense gradient would also update the rows and slots of unused indices.
            rows = tf.IndexedSlices(gradient.values * share, gradient.indices)
            values = tf.compat.v1.placeholder(gradient.dtype, [None, *variable.shape[1:]])
            indices = tf.compat.v1.placeholder(gradient.indices.dtype, [None])
            self.sparse.append((rows, tf.IndexedSlices(values, indices, gradient.dense_shape)))
            return self.sparse[-1][1]
        with tf.name_scope("oomguard/"), tf.device(variable.device):
            total = tf.compat.v1.Variable(
                # Plain zeros would be folded into a constant: one more copy for the session to
                # keep, and a crash if it does not fit.
                lambda: tf.fill(variable.shape, share),
                trainable=False,
                collections=[],
                use_resource=True,
                name="gradient_sum",
            )
            self.sums.append(total)
            self.additions.append(total.assign_add(gradient * share, read_value=False))
        return total

    def _written_each_time(self) -> set[str]:
        return written_by(ancestors(self.micro_batch_ends, self._inputs, control=True))

    def _written_from_samples(self, train_op: tf.Operation) -> set[str]:
        fed = {*self._results, *self.totals}
        from_samples = reach(self._inputs, lambda op: [x for x in consumers(op) if x not in fed])
        return written_by(from_samples & ancestors([train_op], fed, control=True))


def _normalises_by_batch(op: tf.Operation) -> bool:
    """Keras 2's LayerNorm uses the same operation, with a channel for each sample."""
    if not (op.type == "FusedBatchNormV3" and op.get_attr("is_training")):
        return False
    return bool(op.inputs[1].shape.is_fully_defined())


def _is_variable(source: Any) -> bool:
    # An optimizer asks for a TF1 reference variable's gradient by way of its tensor.
    is_reference = isinstance(source, tf.Tensor) and source.op.type in ("Variable", "VariableV2")
    return is_reference or isinstance(source, tf.Variable)


def _feedable(default: float) -> tf.Tensor:
    return tf.compat.v1.placeholder_with_default(tf.constant(default, tf.float64), [])


def _read(store: Variable | tf.IndexedSlices) -> Gradient:
    if isinstance(store, tf.IndexedSlices):
        return tf.IndexedSlices(tf.identity(store.values), store.indices, store.dense_shape)
    return store.read_value()
