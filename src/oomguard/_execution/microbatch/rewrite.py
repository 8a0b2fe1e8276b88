"""Tracing the nodes of a stage or a pass, so that split ones work on a micro-batch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.operations import copy_handle_data, copy_operation
from oomguard._coupling.layout import Body, Layout, Rows, Size, Split, Total
from oomguard._coupling.operations import DRAWS
from oomguard._footprint import kernels
from oomguard._footprint.program import Node, Tensor
from oomguard._types import ConcreteFunction

_Value: TypeAlias = tf.compat.v1.AttrValue
_STATELESS = {
    "RandomStandardNormal": tf.random.stateless_normal,
    "RandomUniform": tf.random.stateless_uniform,
    "TruncatedNormal": tf.random.stateless_truncated_normal,
}


@dataclass(frozen=True)
class Rewriter:
    """Copies nodes into the function that is being traced.

    Attributes:
        counts: How many rows the micro-batch has, and the batch: by mask, or for None, of samples.
        seed: Two numbers, for the batch and for the micro-batch, which are the same in each pass.
    """

    counts: Mapping[Tensor | None, Sequence[tf.Tensor | int]] = field(default_factory=dict)
    seed: tf.Tensor = None
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def run(
        self,
        nodes: Mapping[Node, Split | None],
        given: Mapping[tuple[Tensor, Layout], tf.Tensor],
        wanted: Sequence[tuple[Tensor, Layout]],
    ) -> list[tf.Tensor]:
        values = dict(given)
        for node, split in nodes.items():
            operands = split.operands if split else [None] * len(node.inputs)
            inputs = [values[need] for need in zip(node.inputs, operands, strict=True)]
            if node.operation is None:  # It only ordered others, which tracing does anew.
                continue
            outputs = self._split(node, split, inputs) if split else _copy(node, inputs)
            results = split.results if split else [None] * len(outputs)
            for tensor, layout, output in zip(node.outputs, results, outputs, strict=True):
                if tensor.dtype != tf.resource:
                    output.set_shape(spec_of(tensor, layout).shape)
                values.setdefault((tensor, layout), output)
        return [values[need] for need in wanted]

    def _split(self, node: Node, split: Split, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        for size in split.sizes:
            if size.slot < len(inputs):
                inputs[size.slot] = self._scaled(inputs[size.slot], size, to_batch=False)
        if node.op in _STATELESS:
            seed = self.seed + tf.constant([node.position, 0], tf.int64)
            return [_STATELESS[node.op](inputs[0], seed, dtype=node.outputs[0].dtype)]
        if node.op in DRAWS:
            inputs[1] = tf.bitwise.bitwise_xor(inputs[1], tf.cast(self.seed[1], inputs[1].dtype))
        if node.op == "Squeeze" and isinstance(split.results[0], Rows):
            return [tf.squeeze(inputs[0], split.squeezed) if split.squeezed else inputs[0]]
        if node.op == "EnsureShape":
            return [tf.identity(inputs[0])]

        outputs = _copy(node, inputs, self._attributes(node, split))
        for size in split.sizes:
            if (index := size.slot - len(inputs)) >= 0:
                outputs[index] = self._scaled(outputs[index], size, to_batch=True)
        if node.op == "Mean" and split.results[0] is Total.SUM:
            part, batch = (tf.cast(it, tf.float64) for it in self.counts[split.selection])
            # The mean of no rows is NaN, and must count for nothing.
            return [tf.math.multiply_no_nan(outputs[0], tf.cast(part / batch, outputs[0].dtype))]
        return outputs

    def _scaled(self, shape: tf.Tensor, size: Size, *, to_batch: bool) -> tf.Tensor:
        """Returns `shape` for the micro-batch's rows in place of the batch's, or the reverse.

        A transformer has thousands of shapes, so each gets few operations. A length of -1 stays
        open, because the division rounds down.
        """
        # On a GPU, int64 lives on the device and a shape on the host: each would cost a copy back.
        with tf.device("CPU"):
            return self._scale(shape, size, to_batch)

    def _scale(self, shape: tf.Tensor, size: Size, to_batch: bool) -> tf.Tensor:
        form = tuple(shape.shape) if shape.shape.is_fully_defined() else shape.name
        kind = shape.graph, form, size.entries, size.selection, to_batch
        if kind not in self._made:
            new, old = self.counts[None][::-1] if to_batch else self.counts[size.selection]
            positions = tf.reshape(tf.range(tf.size(shape)), tf.shape(shape))
            is_count = tf.reduce_any(positions[..., None] == np.array(size.entries, np.int32), -1)
            factors = tf.cast(new, tf.int64), tf.maximum(tf.cast(old, tf.int64), 1)
            self._made[kind] = [tf.where(is_count, factor, 1) for factor in factors]
        if (key := (kind, shape.name)) not in self._made:
            times, over = self._made[kind]
            product = tf.raw_ops.Mul(x=tf.raw_ops.Cast(x=shape, DstT=tf.int64), y=times)
            quotient = tf.raw_ops.FloorDiv(x=product, y=over)
            if to_batch:  # Scaling up takes an open length below -1.
                quotient = tf.maximum(quotient, -1)
            self._made[key] = tf.raw_ops.Cast(x=quotient, DstT=shape.dtype)
        return self._made[key]

    def _attributes(self, node: Node, split: Split) -> dict[str, _Value]:
        """Those that hold the whole batch's shapes, or name functions traced with them."""
        changed = {}
        if "output_shapes" in node.attributes:
            specs = map(spec_of, node.outputs, split.results)
            changed["output_shapes"] = _Value(list={"shape": [it.shape.as_proto() for it in specs]})
        names = [{"name": self._function(body).name} for body in split.bodies]
        if "branches" in node.attributes:
            return changed | {"branches": _Value(list={"func": names})}
        keys = ("cond", "body") if node.op in kernels.LOOPS else ("else_branch", "then_branch")
        keys_ = ("f",) if node.op in kernels.CALLS else keys
        return changed | {key: _Value(func=name) for key, name in zip(keys_, names, strict=False)}

    def _function(self, body: Body) -> ConcreteFunction:
        program, inner = body.program, replace(self, counts={None: self.counts[None]})
        arguments = list(zip(program.inputs, body.arguments, strict=True))
        made = dict(arguments)
        for node, split in body.splits.items():
            made.update(zip(node.outputs, split.results, strict=True))

        def run(*values: tf.Tensor) -> list[tf.Tensor]:
            nodes = {node: body.splits.get(node) for node in program.nodes}
            wanted = [(tensor, made.get(tensor)) for tensor in program.outputs]
            return inner.run(nodes, dict(zip(arguments, values, strict=True)), wanted)

        specs = [spec_of(*argument) for argument in arguments]
        function = tf.function(run, autograph=False).get_concrete_function(*specs)
        function.add_to_graph(tf.compat.v1.get_default_graph())
        return function


def spec_of(tensor: Tensor, layout: Layout) -> tf.TensorSpec:
    shape = None if tensor.traced_shape is None else list(tensor.traced_shape)
    if shape and isinstance(layout, Rows) and not tensor.is_container:
        shape[layout.axis] = None
    return tf.TensorSpec(shape, tensor.dtype)


def _copy(
    node: Node, inputs: list[tf.Tensor], attributes: Mapping[str, _Value] | None = None
) -> list[tf.Tensor]:
    outputs = list(copy_operation(node.operation, inputs, (), attributes).outputs)
    for original, output in zip(node.operation.outputs, outputs, strict=True):
        if attributes is None or original.dtype == tf.resource:
            copy_handle_data(original, output)
    return outputs
