"""Where a tile's tensors lie in the whole input's, computed inside the tile's graph."""

import tensorflow as tf

from oomguard._footprint.program import Node, Tensor
from oomguard._locality.analysis import Locality
from oomguard._locality.tracks import Track
from oomguard._planning.tiles import NO_CROP, Crop


class Windows:
    """Each operation sees the tile after its own crop, so each method is told who is asking.

    Sizes follow from the tile's shape alone, so XLA compiles once for all the tiles.
    """

    def __init__(self, locality: Locality, tile: tf.Tensor, starts: tf.Tensor) -> None:
        self._courses, self._shapes = locality.courses, locality.shapes
        whole = tf.constant([course.axis.length for course in self._courses], tf.int64)
        cuts = tf.unstack(whole - tf.shape(tile, tf.int64))
        self._windows = [
            {crop: _window(start, cut, crop) for crop in sorted({NO_CROP, *course.crops.values()})}
            for course, start, cut in zip(self._courses, tf.unstack(starts), cuts, strict=True)
        ]
        self._cropped: dict[tuple[Tensor, tuple[Crop, ...]], tf.Tensor] = {}

    def shape(self, node: Node | None, tensor: Tensor) -> list[tf.Tensor]:
        shape = [tf.constant(length, tf.int64) for length in self._shapes.of(tensor) or ()]
        for track, _, cut in self._along_tracks(node, tensor):
            # Several axes may have been merged into this one, so each scales it.
            run = track.length - _at_rate(cut, track)
            shape[track.axis] = shape[track.axis] * run // track.length
        return shape

    def start(self, node: Node | None, tensor: Tensor) -> list[tf.Tensor]:
        start = [tf.constant(0, tf.int64) for _ in self._shapes.of(tensor) or ()]
        for track, first, _ in self._along_tracks(node, tensor):
            start[track.axis] = _at_rate(first, track)
        return start

    def cropped(self, node: Node, tensor: Tensor, value: tf.Tensor) -> tf.Tensor:
        """Returns what `node` reads of `value`, which is the tile's copy of `tensor`."""
        crops = self._crops(node, tensor)
        if crops == self._crops(tensor.producer, tensor):
            return value
        if (tensor, crops) not in self._cropped:
            begin = tf.stack(self.start(node, tensor)) - self.start(tensor.producer, tensor)
            self._cropped[tensor, crops] = tf.slice(value, begin, self.shape(node, tensor))
        return self._cropped[tensor, crops]

    def _crops(self, node: Node | None, tensor: Tensor) -> tuple[Crop, ...]:
        return tuple(course.crop_at(node) for course in self._courses if tensor in course.tracks)

    def _along_tracks(
        self, node: Node | None, tensor: Tensor
    ) -> list[tuple[Track, tf.Tensor, tf.Tensor]]:
        return [
            (course.tracks[tensor], *windows[course.crop_at(node)])
            for course, windows in zip(self._courses, self._windows, strict=True)
            if tensor in course.tracks
        ]


def _window(start: tf.Tensor, cut: tf.Tensor, crop: Crop) -> tuple[tf.Tensor, tf.Tensor]:
    """As `Axis.window`. Returns where it starts, and how much shorter than the axis it is."""
    cut += tf.minimum(cut, 1) * sum(crop)
    return tf.maximum(tf.minimum(start + crop.before, cut), 0), cut


def _at_rate(elements: tf.Tensor, track: Track) -> tf.Tensor:
    return elements * track.rate.numerator // track.rate.denominator
