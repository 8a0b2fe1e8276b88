"""Running a `TileLoop`: cutting tiles on the host, and joining their correct parts there."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.host import host_tensor
from oomguard._ir.program import Node, Value
from oomguard._passes.tile import Tiles
from oomguard._types import Array


def run_tiles(
    loop: Node, body: Callable[[list[Any]], Sequence[tf.Tensor]], operands: list[Any]
) -> list[tf.Tensor]:
    """Calls `body` on each tile of `operands`, and returns the whole input's results."""
    tiles: Tiles = loop.attributes["tiles"]
    (locality, tile, corners), program = tiles, tiles.locality.program
    given = dict(zip(program.inputs, operands, strict=True))
    arrays = {it: np.asarray(given[it]) for it in given if locality.is_cut(it)}
    joined: dict[Value, Array] = {}

    def place(result: Value, part: tf.Tensor) -> None:
        values = np.asarray(part)
        if not locality.is_cut(result):
            joined[result] = values
            return
        if result not in joined:
            joined[result] = np.empty(locality.shapes.of(result) or (), values.dtype)
        correct = locality.correct(result, tile, starts)
        pairs = zip(correct, locality.box(result, result.producer, tile, starts), strict=True)
        within = (slice(own.start - box.start, own.stop - box.start) for own, box in pairs)
        joined[result][correct] = values[tuple(within)]

    for starts in locality.starts(tile):
        cut = {it: host_tensor([arrays[it][locality.box(it, None, tile, starts)]]) for it in arrays}
        boxes = (locality.box(value, reader, tile, starts) for value, reader in corners)
        places = (tf.constant([part.start for part in box], tf.int64) for box in boxes)
        # Within one statement, so that nothing of this tile is held during the next.
        list(map(place, program.outputs, body([*(given | cut).values(), *places])))
    return [host_tensor([joined[result]]) for result in program.outputs]
