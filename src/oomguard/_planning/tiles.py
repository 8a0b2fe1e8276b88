"""Covering an input with overlapping tiles, all of one shape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oomguard._types import Shape

MOST_WORK = 20
"""The largest `work_ratio` allowed. With more overlap, the call would seem to hang."""


@dataclass(frozen=True)
class Axis:
    """How tiles may be cut along one axis of the input.

    A tile is shorter than the axis by a multiple of `stride`, and starts at one. Every layer then
    pads and rounds it just as it would the whole input, whatever the input's length.

    Attributes:
        stride: The model's total downsampling.
        overlap: What neighbours must share for their correct results to meet: the receptive field.
        most_cut: How much shorter than the axis a tile may be; 0 if the model is not local here.
    """

    length: int
    stride: int = 1
    overlap: int = 0
    most_cut: int = 0

    @property
    def _strides(self) -> int:
        """How many strides the tiles must advance through between them."""
        return (self.length - self.overlap) // self.stride

    def _advance(self, tile: int) -> int:
        """How many strides lie between the starts of two neighbours."""
        return self._strides - (self.length - tile) // self.stride

    def starts(self, tile: int) -> list[int]:
        """Returns where each tile begins. The last one is moved back, to end with the axis.

        >>> Axis(101, stride=4, overlap=20, most_cut=76).starts(49)
        [0, 28, 52]
        """
        last = self.length - tile
        return [*range(0, last, self._advance(tile) * self.stride), last] if last else [0]

    def shorter(self, tile: int) -> int | None:
        """Returns the next shorter tile length: the shortest that needs the next higher count."""
        if (advance := self._advance(tile)) <= 1:
            return None
        count = math.ceil(self._strides / (advance - 1))
        cut = (self._strides - math.ceil(self._strides / count)) * self.stride
        cut = min(cut, self.most_cut // self.stride * self.stride)
        return self.length - cut if self.length - cut < tile else None


class Tileable(NamedTuple):
    """What a forward pass allows, for each axis of its largest input.

    Attributes:
        obstacle: Why a long axis has to stay whole, if one does.
    """

    axes: Sequence[Axis] = ()
    obstacle: str | None = None


def tile_shapes(axes: Sequence[Axis]) -> Iterator[Shape]:
    """Yields ever smaller tiles, each time cutting the axis whose overlap wastes the least.

    >>> axes = [Axis(2, most_cut=1), Axis(10, overlap=2, most_cut=7), Axis(3)]
    >>> list(tile_shapes(axes))
    [(1, 10, 3), (1, 6, 3), (1, 5, 3), (1, 4, 3), (1, 3, 3)]
    """
    shape = [axis.length for axis in axes]
    while options := [
        (axis.overlap / shape[index], index, shorter)
        for index, axis in enumerate(axes)
        if (shorter := axis.shorter(shape[index]))
    ]:
        _, index, shape[index] = min(options)
        yield tuple(shape)


def tile_count(axes: Sequence[Axis], shape: Shape) -> int:
    return math.prod(len(axis.starts(tile)) for axis, tile in zip(axes, shape, strict=True))


def work_ratio(axes: Sequence[Axis], shape: Shape) -> float:
    """Returns how many times the whole input's work the tiles do, because they overlap."""
    return tile_count(axes, shape) * math.prod(shape) / math.prod(axis.length for axis in axes)
