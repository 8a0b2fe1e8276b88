"""Following each axis of the largest input through a graph, to its receptive field and stride."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import product

from oomguard._ir.program import Node, Value
from oomguard._locality.crops import with_crops
from oomguard._locality.tiling import Tiling
from oomguard._ops.factors import KnownShapes, UnknownError
from oomguard._ops.halos import NotLocalError, Tiled
from oomguard._planning.tiles import Axis, Crop
from oomguard._types import Shape

Box = tuple[slice, ...]


class Locality:
    """How the program of `shapes` can run on tiles, given the shapes of its first `inputs`.

    Attributes:
        largest: The position of the input in whose elements tiles are measured.
        tilings: One for each of its axes, the batch axis included.
    """

    def __init__(self, shapes: KnownShapes, inputs: Sequence[Shape]) -> None:
        self.shapes, self.program, self._inputs = shapes, shapes.program, inputs
        self.largest = max(range(len(inputs)), key=lambda position: math.prod(inputs[position]))
        whole = inputs[self.largest]
        tilings = [self._follow(axis, length) for axis, length in enumerate(whole)]
        self.tilings = [with_crops(tiling, tilings, self.shapes) for tiling in tilings]

    def is_cut(self, tensor: Value) -> bool:
        return any(tensor in tiling.layouts for tiling in self.tilings)

    def starts(self, tile: Shape) -> Iterator[Shape]:
        """Yields where each tile begins in the largest input."""
        return product(*(it.axis.starts(n) for it, n in zip(self.tilings, tile, strict=True)))

    def crops(self, tensor: Value, reader: Node | None) -> tuple[Crop, ...]:
        return tuple(it.crop_at(reader) for it in self.tilings if tensor in it.layouts)

    def box(self, tensor: Value, reader: Node | None, tile: Shape, starts: Shape) -> Box:
        """Returns the part of the whole input's `tensor` that `reader` sees in one tile."""
        box = [slice(0, length) for length in self.shapes.of(tensor) or ()]
        for tiling, length, start in zip(self.tilings, tile, starts, strict=True):
            if tiled := tiling.layouts.get(tensor):
                window = tiling.axis.window(length, start, tiling.crop_at(reader))
                part = tiled.part(window.start, tiling.axis.length - window.stop)
                # Other axes may have been merged into this one, and then only its length counts.
                merged = box[tiled.axis].stop - box[tiled.axis].start
                size = merged * (part.stop - part.start) // tiled.length
                box[tiled.axis] = slice(part.start, part.start + size)
        return tuple(box)

    def correct(self, tensor: Value, tile: Shape, starts: Shape) -> Box:
        """Returns the part of the whole input's `tensor` that a tile has outside its halo."""
        box = [slice(0, length) for length in self.shapes.of(tensor) or ()]
        for tiling, length, start in zip(self.tilings, tile, starts, strict=True):
            if tiled := tiling.layouts.get(tensor):
                part = tiled.part(start, tiling.axis.length - start - length)
                first, last = tiling.axis.outermost_starts(length)
                begin = 0 if start == first else part.start + tiled.halo[0]
                end = tiled.length if start == last else part.stop - tiled.halo[1]
                box[tiled.axis] = slice(*(max(min(it, tiled.length), 0) for it in (begin, end)))
        return tuple(box)

    def _follow(self, index: int, length: int) -> Tiling:
        """Returns the tiling of axis `index`, with an obstacle if that axis has to stay whole."""
        if length <= 1:
            return Tiling(Axis(length))
        tiling = Tiling.starting_at(self._arguments(index, length), length)
        for node in self.program.nodes:
            try:
                tiling.follow(node, self.shapes)
            except (NotLocalError, UnknownError):
                return Tiling(Axis(length), obstacle=node)
            if tiling.axis.most_cut < tiling.axis.stride:  # The receptive field spans the axis.
                return Tiling(Axis(length), obstacle=node)

        overlap = 0
        for output in self.program.outputs:
            shape = self.shapes.of(output)
            if tiled := tiling.layouts.get(output):
                if shape is None or shape[tiled.axis] != tiled.length:
                    return Tiling(Axis(length), obstacle=output.producer)
                overlap = max(overlap, math.ceil(length - tiled.correct / tiled.rate))
        tiling.axis = replace(tiling.axis, overlap=overlap)
        return tiling

    def _arguments(self, index: int, length: int) -> dict[Value, Tiled]:
        """Guesses which inputs share the axis, perhaps at a lower resolution, as a mask might.

        A wrong guess is safe: the axis is found not to be local where the two inputs are combined.
        """
        rank, layouts = len(self._inputs[self.largest]), {}
        for tensor, shape in zip(self.program.inputs, self._inputs, strict=False):
            own = shape[index] if index < len(shape) else 0
            if tensor.consumers and (own == length or (len(shape) == rank and 1 < own < length)):
                layouts[tensor] = Tiled(index, own, Fraction(1, round(length / own)))
        return layouts
