"""Cutting inputs into tiles, and joining the correct parts of the tiles' results on the host."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.functions import call_flat
from oomguard._compat.tensorflow.host import host_tensor
from oomguard._execution.tiling.trace import trace_tile
from oomguard._footprint.peak import StepMemory
from oomguard._graph.names import layer_namer
from oomguard._ir.program import Value
from oomguard._locality.analysis import Locality
from oomguard._planning.tiles import Tileable
from oomguard._runtime.read import read_function
from oomguard._types import Array, ConcreteFunction, Nest, Shape

_Box = tuple[slice, ...]


class Tiler:
    """Runs the traced forward pass `original` in tiles, on flat arguments of the given shapes.

    Args:
        layers: The names of its layers, for messages.
    """

    def __init__(
        self,
        original: ConcreteFunction,
        shapes: Sequence[Shape],
        layers: Sequence[str] = (),
        *,
        jit_compile: bool = False,
    ) -> None:
        self._original, self._jit_compile, self._layers = original, jit_compile, layers
        # Read as compiled, so that the calls of compiled functions are inlined too.
        self._locality = Locality(read_function(original.graph, compiled=True), shapes)
        self._arguments = self._locality.program.inputs[: len(shapes)]

    @cached_property
    def tileable(self) -> Tileable:
        courses = self._locality.courses
        axes, obstacle = [course.axis for course in courses], None
        # No layer is local along the channels, which the shortest axis is taken to be.
        spatial = sorted(range(1, len(axes)), key=lambda index: -axes[index].length)
        for index in spatial[:-1]:
            if obstacle is None and (node := courses[index].obstacle):
                names = (it.name for it in self._locality.program.nodes)
                layer = layer_namer(names, self._layers)(node.name)
                obstacle = f"`{layer}` ({node.op}) is not local along axis {index} of the input"
        return Tileable(axes, obstacle)

    @cached_property
    def function(self) -> ConcreteFunction:
        return trace_tile(self._original, self._locality, self._jit_compile)

    @cached_property
    def memory(self) -> StepMemory:
        # Tiles run so often that some will meet a bad overlap of the CPU's threads.
        return StepMemory.of(
            self.function, jit_compile=self._jit_compile, cautious=True, fragments=True
        )

    def argument_shapes(self, tile: Shape) -> list[Shape]:
        """Returns the shapes that `function` is called with."""
        boxes = (self._box(tensor, tile, [0] * len(tile)) for tensor in self._arguments)
        return [*(tuple(part.stop for part in box) for box in boxes), (len(tile),)]

    def __call__(self, arguments: Sequence[tf.Tensor], tile: Shape) -> Nest:
        """Returns what `original` would, in host memory."""
        outputs, courses = self._locality.program.outputs, self._locality.courses
        arrays = {
            tensor: np.asarray(argument)
            for tensor, argument in zip(self._arguments, arguments, strict=True)
            if self._is_cut(tensor)
        }
        joined: dict[Value, Array] = {}
        along = (it.axis.starts(length) for it, length in zip(courses, tile, strict=True))
        for starts in itertools.product(*along):
            parts = [
                host_tensor([arrays[it][self._box(it, tile, starts)]]) if it in arrays else argument
                for it, argument in zip(self._arguments, arguments, strict=True)
            ]
            results = call_flat(self.function, [*parts, tf.constant(starts, tf.int64)])
            for tensor, values in zip(outputs, map(np.asarray, results), strict=True):
                if not self._is_cut(tensor):
                    joined[tensor] = values
                    continue
                if tensor not in joined:
                    joined[tensor] = np.empty(self._whole(tensor), values.dtype)
                has, correct = self._box(tensor, tile, starts), self._correct(tensor, tile, starts)
                within = (
                    slice(part.start - whole.start, part.stop - whole.start)
                    for part, whole in zip(correct, has, strict=True)
                )
                joined[tensor][correct] = values[tuple(within)]
            del results, values  # The next tile needs their memory.

        flat = (host_tensor([joined[tensor]]) for tensor in outputs)
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else next(flat),
            self._original.structured_outputs,
            expand_composites=True,
        )

    def _is_cut(self, tensor: Value) -> bool:
        return any(tensor in course.tracks for course in self._locality.courses)

    def _whole(self, tensor: Value) -> Shape:
        return self._locality.shapes.of(tensor) or ()

    def _box(self, tensor: Value, tile: Shape, starts: Sequence[int]) -> _Box:
        """Returns the part of the whole input's `tensor` that a tile has."""
        box = [slice(0, length) for length in self._whole(tensor)]
        for course, length, start in zip(self._locality.courses, tile, starts, strict=True):
            if track := course.tracks.get(tensor):
                window = course.axis.window(length, start, course.crop_at(tensor.producer))
                box[track.axis] = track.part(window.start, course.axis.length - window.stop)
        return tuple(box)

    def _correct(self, tensor: Value, tile: Shape, starts: Sequence[int]) -> _Box:
        """Returns the part of the whole input's `tensor` that a tile gets right."""
        box = [slice(0, length) for length in self._whole(tensor)]
        for course, length, start in zip(self._locality.courses, tile, starts, strict=True):
            if track := course.tracks.get(tensor):
                part = track.part(start, course.axis.length - start - length)
                first, last = course.axis.outermost_starts(length)
                begin = 0 if start == first else part.start + track.halo[0]
                end = track.length if start == last else part.stop - track.halo[1]
                box[track.axis] = slice(*np.clip([begin, end], 0, track.length))
        return tuple(box)
