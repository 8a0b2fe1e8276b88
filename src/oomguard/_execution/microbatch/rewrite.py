"""Tracing the nodes of a stage or a pass, so that split ones work on a micro-batch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from oomguard._coupling.layout import Body, Layout, Rows, Share, Size, Split, Total
from oomguard._coupling.operations import DRAWS
from oomguard._execution.microbatch.draws import draw_part, stream_of
from oomguard._execution.step import Step
from oomguard._ir.effects import has_outside_effect, running_alone
from oomguard._ir.program import CALLS, LOOPS, Node, Value
from oomguard._runtime.emit import emit_node
from oomguard._types import ConcreteFunction

_Attribute: TypeAlias = tf.compat.v1.AttrValue
_STATELESS = {
    "RandomStandardNormal": tf.random.stateless_normal,
    "RandomUniform": tf.random.stateless_uniform,
    "TruncatedNormal": tf.random.stateless_truncated_normal,
}


@dataclass(frozen=True)
class Rewriter:
    """Copies nodes into the function that is being traced.

    Attributes:
        shares: The micro-batch's share of the rows that each mask selects; for None, of samples.
        seed: A number for the batch, which is the same in each pass.
    """

    step: Step
    shares: Mapping[Value | None, Share] = field(default_factory=dict)
    seed: tf.Tensor = None
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def run(
        self,
        nodes: Mapping[Node, Split | None],
        given: Mapping[tuple[Value, Layout], tf.Tensor],
        wanted: Sequence[tuple[Value, Layout]],
    ) -> list[tf.Tensor]:
        values, effects = dict(given), set(filter(has_outside_effect, nodes))
        order = running_alone(list(nodes), effects) if effects else {}
        finished: dict[Node, Sequence[tf.Operation]] = {}
        for node, split in nodes.items():
            operands = split.operands if split else [None] * len(node.inputs)
            inputs = [values[need] for need in zip(node.inputs, operands, strict=True)]
            if node.operation is None:  # It only ordered others, which tracing does anew.
                continue
            if split:
                outputs: Sequence[tf.Tensor] = self._split(node, split, inputs)
            else:
                after = [operation for it in order.get(node, ()) for operation in finished[it]]
                outputs, finished[node] = emit_node(node, inputs, after)
            results = split.results if split else [None] * len(outputs)
            for tensor, layout, output in zip(node.outputs, results, outputs, strict=True):
                if not tensor.is_resource:
                    output.set_shape(spec_of(tensor, layout).shape)
                values.setdefault((tensor, layout), output)
        return [values[need] for need in wanted]

    def _split(self, node: Node, split: Split, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        of_batch = list(inputs)
        for size in split.sizes:
            if size.slot < len(inputs):
                inputs[size.slot] = self._scaled(inputs[size.slot], size, to_batch=False)
        if node.op in DRAWS and isinstance(rows := split.results[0], Rows):
            return [self._draw(node, rows, inputs[0], of_batch)]
        if node.op == "Squeeze" and isinstance(split.results[0], Rows):
            return [tf.squeeze(inputs[0], split.squeezed) if split.squeezed else inputs[0]]
        if node.op == "EnsureShape":
            return [tf.identity(inputs[0])]

        outputs = list(emit_node(node, inputs, (), self._attributes(node, split)).results)
        for size in split.sizes:
            if (index := size.slot - len(inputs)) >= 0:
                outputs[index] = self._scaled(outputs[index], size, to_batch=True)
        if node.op == "Mean" and split.results[0] is Total.SUM:
            part, batch = (tf.cast(it, tf.float64) for it in self.shares[split.selection][1:])
            # The mean of no rows is NaN, and must count for nothing.
            return [tf.math.multiply_no_nan(outputs[0], tf.cast(part / batch, outputs[0].dtype))]
        return outputs

    def _draw(self, node: Node, rows: Rows, shape: tf.Tensor, inputs: list[tf.Tensor]) -> tf.Tensor:
        """Draws the micro-batch's part of the batch's numbers or, failing that, its own."""
        step, start = self.step, self.shares[None].start
        if stream := stream_of(node, rows, step):
            share = self.shares[rows.selection]
            return tf.reshape(draw_part(node, inputs, rows, share, stream, step.jit_compile), shape)
        if node.op in _STATELESS:  # Each pass must draw the same.
            seed = tf.stack([self.seed + node.position, start])
            return _STATELESS[node.op](shape, seed, dtype=node.outputs[0].dtype)
        key = tf.bitwise.bitwise_xor(inputs[1], tf.cast(start, inputs[1].dtype))
        return emit_node(node, [shape, key, *inputs[2:]]).results[0]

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
            share = self.shares[None if to_batch else size.selection]
            new, old = (share.total, share.size) if to_batch else (share.size, share.total)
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

    def _attributes(self, node: Node, split: Split) -> dict[str, _Attribute]:
        """Those that hold the whole batch's shapes, or name functions traced with them."""
        changed = {}
        if "output_shapes" in node.attributes:
            specs = map(spec_of, node.outputs, split.results)
            changed["output_shapes"] = _Attribute(
                list={"shape": [it.shape.as_proto() for it in specs]}
            )
        names = [{"name": self._function(body).name} for body in split.bodies]
        if "branches" in node.attributes:
            return changed | {"branches": _Attribute(list={"func": names})}
        keys = ("cond", "body") if node.op in LOOPS else ("else_branch", "then_branch")
        keys_ = ("f",) if node.op in CALLS else keys
        return changed | {
            key: _Attribute(func=name) for key, name in zip(keys_, names, strict=False)
        }

    def _function(self, body: Body) -> ConcreteFunction:
        program, inner = body.program, replace(self, shares={None: self.shares[None]})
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


def spec_of(tensor: Value, layout: Layout) -> tf.TensorSpec:
    shape = None if tensor.traced_shape is None else list(tensor.traced_shape)
    if shape and isinstance(layout, Rows) and not tensor.is_container:
        shape[layout.axis] = None
    return tf.TensorSpec(shape, tensor.dtype)
