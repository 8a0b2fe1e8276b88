"""A copy of a traced forward pass that takes a tile of any size, in place of the whole input.

The model's Python is not run again. So it does not matter that a model or a SavedModel fixes the
size of its input, and nothing that the code derives from that size can change.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from oomguard._coupling.factors import Call
from oomguard._coupling.operations import SHAPE_READERS
from oomguard._execution.tiling.windows import Windows
from oomguard._ir.program import Node
from oomguard._locality.analysis import Locality
from oomguard._locality.rules import is_grouped, repetition, resizes_regularly
from oomguard._runtime.emit import Emitted, emit, emit_node
from oomguard._types import ConcreteFunction


def trace_tile(
    original: ConcreteFunction, locality: Locality, jit_compile: bool
) -> ConcreteFunction:
    """Returns a function of the flat arguments' tiles and of where the largest's starts."""
    program, captured = locality.program, original.captured_inputs
    specs = []
    for tensor in program.inputs[: len(program.inputs) - len(captured)]:
        cut = {it.tracks[tensor].axis for it in locality.courses if tensor in it.tracks}
        whole = enumerate(locality.shapes.of(tensor) or ())
        specs.append(tf.TensorSpec([None if i in cut else n for i, n in whole], tensor.dtype))

    def tile(arguments: list[tf.Tensor], starts: tf.Tensor) -> list[tf.Tensor]:
        copier = _Copier(locality, arguments[locality.largest], starts)

        def lower(node: Node, inputs: list[tf.Tensor], _after: object) -> Emitted:
            return Emitted(copier.copy(node, inputs))  # Nothing in it has an effect to order.

        return emit(program, [*arguments, *captured], lower)

    function = tf.function(tile, autograph=False, jit_compile=jit_compile)
    return function.get_concrete_function(specs, tf.TensorSpec([len(locality.courses)], tf.int64))


class _Copier:
    """Copies operations into the function that is being traced, with a tile's sizes."""

    def __init__(self, locality: Locality, tile: tf.Tensor, starts: tf.Tensor) -> None:
        self._courses, self._shapes = locality.courses, locality.shapes
        self._windows = Windows(locality, tile, starts)
        self._repeated: dict[Node, tf.Tensor] = {}

    def copy(self, node: Node, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        if node in self._repeated:
            return [self._repeated.pop(node)]
        shape = partial(self._windows.shape, node)
        if any(tensor in course.tracks for course in self._courses for tensor in node.inputs):
            if node.op in SHAPE_READERS:
                return [tf.constant(self._shapes.value(it), it.dtype) for it in node.outputs]
            inputs = list(map(partial(self._windows.cropped, node), node.inputs, inputs))
            if repeated := repetition(Call(node, self._shapes)):
                join, axis, times = repeated
                source = tf.reshape(inputs[1], shape(node.inputs[1]))
                self._repeated[join] = tf.repeat(source, times, axis)
                return [None] * len(node.outputs)
            if node.op == "EnsureShape":
                return inputs
            if node.op == "Squeeze":  # It may be set to drop every axis of length 1.
                return [tf.reshape(inputs[0], shape(node.outputs[0]))]
            is_resize = node.op in ("ResizeBilinear", "ResizeNearestNeighbor")
            if is_resize and not resizes_regularly(Call(node, self._shapes)):
                return [self._resample(node, inputs[0])]

        for course in self._courses:
            for edit in course.edits.get(node, ()):
                length = shape(node.outputs[0])[course.tracks[node.outputs[0]].axis]
                operand, value = inputs[edit.slot], edit.offset + edit.scale * length
                is_entry = np.arange(Call(node, self._shapes).shape(edit.slot)[0]) == edit.entry
                inputs[edit.slot] = tf.where(is_entry, tf.cast(value, operand.dtype), operand)
        if node.op in ("Conv2D", "Conv3D") and is_grouped(Call(node, self._shapes)):
            # As in Keras: the CPU's own kernels lack groups, in 3D and once a bias is fused in.
            return tf.function(partial(_copy, node), autograph=False, jit_compile=True)(inputs)
        return _copy(node, inputs)

    def _resample(self, node: Node, images: tf.Tensor) -> tf.Tensor:
        """Resizes a tile at the positions where the whole input would be sampled."""
        source, (result,), call = node.inputs[0], node.outputs, Call(node, self._shapes)
        shape, start = partial(self._windows.shape, node), partial(self._windows.start, node)
        images = tf.cast(images, result.dtype)
        for axis in (2, 1):
            # The operation itself shows those positions, by what it makes of a ramp.
            ramp = tf.reshape(tf.range(call.shape(0)[axis], dtype=tf.float32), [1, -1, 1, 1])
            resized = getattr(tf.raw_ops, node.op)(
                images=ramp,
                size=[call.shape(call.result)[axis], 1],
                align_corners=node.attributes["align_corners"],
                half_pixel_centers=node.attributes["half_pixel_centers"],
            )
            wanted = [start(result)[axis]], [shape(result)[axis]]
            positions = tf.slice(tf.reshape(resized, [-1]), *wanted)
            below, last = tf.floor(positions), shape(source)[axis] - 1
            indices = tf.cast(below, tf.int64) - start(source)[axis]
            nearest = tf.gather(images, tf.clip_by_value(indices, 0, last), axis=axis)
            if node.op == "ResizeBilinear":
                beyond = tf.gather(images, tf.clip_by_value(indices + 1, 0, last), axis=axis)
                weights = tf.reshape(positions - below, [-1] + [1] * (3 - axis))
                nearest += (beyond - nearest) * weights
            images = nearest
        return images


def _copy(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    return list(emit_node(node, inputs).results)
