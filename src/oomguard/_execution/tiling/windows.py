"""Where a tile's tensors lie in the whole input's, computed inside the tile's graph."""

from fractions import Fraction
from functools import cache, partial

import tensorflow as tf

from oomguard._ir.program import Node, Value
from oomguard._locality.analysis import Locality
from oomguard._locality.tracks import Track
from oomguard._planning.tiles import NO_CROP, Crop


class _Window:
    """`Axis.window` as tensors: the part of one axis that a tile has after `crop`."""

    def __init__(self, start: tf.Tensor, cut: tf.Tensor, crop: Crop) -> None:
        cut += tf.minimum(cut, 1) * sum(crop)
        start = tf.maximum(tf.minimum(start + crop.before, cut), 0)
        self.start = cache(partial(_at_rate, start))
        self._length = cache(lambda whole, rate: whole - _at_rate(cut, rate))

    def scaled(self, size: int | tf.Tensor, track: Track) -> tf.Tensor:
        """Returns the tile's share of `size`, into which other axes may have been merged."""
        length = self._length(track.length, track.rate)
        is_alone = not tf.is_tensor(size) and size == track.length
        return length if is_alone else size * length // track.length


class Windows:
    """Each operation sees the tile after its own crop, so each method is told who is asking.

    Sizes follow from the tile's shape alone, so XLA compiles once for all the tiles. Each is
    computed once, or this arithmetic would be most of the graph, and of the time to plan it.
    """

    def __init__(self, locality: Locality, tile: tf.Tensor, starts: tf.Tensor) -> None:
        self._courses, self._shapes = locality.courses, locality.shapes
        whole = tf.constant([course.axis.length for course in self._courses], tf.int64)
        cuts = tf.unstack(whole - tf.shape(tile, tf.int64))
        self._windows = [
            {crop: _Window(start, cut, crop) for crop in sorted({NO_CROP, *course.crops.values()})}
            for course, start, cut in zip(self._courses, tf.unstack(starts), cuts, strict=True)
        ]
        self._constant = cache(partial(tf.constant, dtype=tf.int64))
        self._cropped: dict[tuple[Value, tuple[Crop, ...]], tf.Tensor] = {}

    def shape(self, node: Node | None, tensor: Value) -> list[tf.Tensor]:
        shape: list[int | tf.Tensor] = list(self._shapes.of(tensor) or ())
        for track, window in self._along_tracks(node, tensor):
            shape[track.axis] = window.scaled(shape[track.axis], track)
        return [it if tf.is_tensor(it) else self._constant(it) for it in shape]

    def start(self, node: Node | None, tensor: Value) -> list[tf.Tensor]:
        start = [self._constant(0) for _ in self._shapes.of(tensor) or ()]
        for track, window in self._along_tracks(node, tensor):
            start[track.axis] = window.start(track.rate)
        return start

    def cropped(self, node: Node, tensor: Value, value: tf.Tensor) -> tf.Tensor:
        """Returns what `node` reads of `value`, which is the tile's copy of `tensor`."""
        crops = self._crops(node, tensor)
        if crops == self._crops(tensor.producer, tensor):
            return value
        if (tensor, crops) not in self._cropped:
            begin = tf.stack(self.start(node, tensor)) - self.start(tensor.producer, tensor)
            self._cropped[tensor, crops] = tf.slice(value, begin, self.shape(node, tensor))
        return self._cropped[tensor, crops]

    def _crops(self, node: Node | None, tensor: Value) -> tuple[Crop, ...]:
        return tuple(course.crop_at(node) for course in self._courses if tensor in course.tracks)

    def _along_tracks(self, node: Node | None, tensor: Value) -> list[tuple[Track, _Window]]:
        return [
            (course.tracks[tensor], windows[course.crop_at(node)])
            for course, windows in zip(self._courses, self._windows, strict=True)
            if tensor in course.tracks
        ]


def _at_rate(elements: tf.Tensor, rate: Fraction) -> tf.Tensor:
    return elements if rate == 1 else elements * rate.numerator // rate.denominator
