"""Covering an input with overlapping tiles, all of one shape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oomguard._types import Shape

MOST_WORK = 20
"""The largest `work_ratio` allowed. With more overlap, the call would seem to hang."""


class Crop(NamedTuple):
    """How many of the input's elements a part of the model leaves out, at each end of a tile."""

    before: int
    after: int


NO_CROP = Crop(0, 0)


@dataclass(frozen=True)
class Axis:
    """How tiles may be cut along one axis of the input.

    A tile is shorter than the axis by a multiple of `stride`, and starts at one. Every layer then
    pads and rounds it just as it would the whole input, whatever the input's length.

    Attributes:
        stride: The model's total downsampling.
        overlap: What neighbours must share for their correct results to meet: the receptive field.
        most_cut: How much shorter than the axis a tile may be; 0 if the model is not local here.
        crop: The largest crop within the model.
    """

    length: int
    stride: int = 1
    overlap: int = 0
    most_cut: int = 0
    crop: Crop = NO_CROP

    @property
    def _overhang(self) -> Crop:
        """How far the outermost tiles must pass the axis for their crops to reach its ends."""
        return Crop(*(math.ceil(elements / self.stride) * self.stride for elements in self.crop))

    @property
    def _span(self) -> int:
        return self.length + sum(self._overhang)

    @property
    def _strides(self) -> int:
        """How many strides the tiles must advance through between them."""
        return (self._span - self.overlap) // self.stride

    def _advance(self, tile: int) -> int:
        """How many strides lie between the starts of two neighbours."""
        return self._strides - (self._span - tile) // self.stride

    def starts(self, tile: int) -> list[int]:
        """Returns where each tile begins. The last one is moved back, to end with the axis.

        >>> Axis(101, stride=4, overlap=20, most_cut=76).starts(49)
        [0, 28, 52]

        With a crop, tiles begin and end outside the axis. `window` moves them inside.

        >>> Axis(101, stride=4, overlap=20, most_cut=76, crop=Crop(7, 7)).starts(49)
        [-8, 20, 48, 60]
        """
        first, last = self.outermost_starts(tile)
        return [*range(first, last, self._advance(tile) * self.stride), last] if last else [0]

    def outermost_starts(self, tile: int) -> tuple[int, int]:
        before, after = self._overhang
        return (-before, self.length - tile + after) if tile < self.length else (0, 0)

    def window(self, tile: int, start: int, crop: Crop) -> range:
        """Returns the elements that a tile has after `crop`. There are as many for every start.

        >>> axis = Axis(101, stride=4, overlap=20, most_cut=76, crop=Crop(7, 7))
        >>> axis.window(49, 20, axis.crop), axis.window(49, -8, axis.crop)
        (range(27, 62), range(0, 35))
        """
        length = tile if tile == self.length else tile - sum(crop)
        start = max(0, min(start + crop.before, self.length - length))
        return range(start, start + length)

    def shorter(self, tile: int) -> int | None:
        """Returns the next shorter tile length: the shortest that needs the next higher count."""
        if (advance := self._advance(tile)) <= 1:
            return None
        count = math.ceil(self._strides / (advance - 1))
        cut = (self._strides - math.ceil(self._strides / count)) * self.stride
        cut = min(cut - sum(self._overhang), self.most_cut // self.stride * self.stride)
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
    """Returns how many times the whole input's work the tiles do, or would without crops."""
    return tile_count(axes, shape) * math.prod(shape) / math.prod(axis.length for axis in axes)
