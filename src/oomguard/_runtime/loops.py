"""Running a `Loop`, and the two nodes that go with it. Its extents are known only at run time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.host import host_tensor
from oomguard._compat.tensorflow.variables import BareVariable, shared_value, temporary_variable
from oomguard._ir.layout import Chunks, Layout, Rows, Subset, Total
from oomguard._ir.program import Node, Space, Value
from oomguard._runtime.parts import COMBINE, cut, join
from oomguard._types import Array


class WrongGuessError(Exception):
    """This batch breaks what was assumed of a node. The argument is that node."""


def run_loop(
    loop: Node, body: Callable[[list[Any]], Sequence[tf.Tensor]], operands: list[Any]
) -> list[tf.Tensor]:
    """Calls `body` on each chunk of `operands`, and returns the whole batch's results."""
    chunks: Chunks = loop.attributes["chunks"]
    edges_of_samples, seed, *rest = operands
    samples = np.asarray(edges_of_samples)
    # For the samples, and for each subset of them: where each chunk starts, and the last ends.
    edges: dict[Subset, Array] = {None: samples}
    for mask in chunks.masks:
        selected = np.count_nonzero(np.reshape(rest.pop(0), (samples[-1], -1)), axis=1)
        edges[mask] = np.concatenate([[0], np.cumsum(selected)])[samples]
    for trim in chunks.trims:
        edges[trim] = np.clip(samples - trim.rows * trim.from_start, 0, samples[-1] - trim.rows)
    lengths = {place: int(rest.pop(0)) for place in chunks.indexing}
    parts = list(map(partial(_parts, edges), rest, chunks.operands))
    for place, node in chunks.indexing.items():
        bounds = pairwise(samples * (lengths[place] // samples[-1]))
        parts[place] = map(partial(_rebased_indices, node), parts[place], bounds)

    joins = list(map(_Join, loop.outputs, chunks.results))
    for place in chunks.sums:
        joins[place].adds_on_host = True
    table = np.array(list(edges.values()))
    try:
        for starts, stops in pairwise(table.T):
            with tf.device("CPU"):
                sizes = tf.constant(np.stack([stops - starts, table[:, -1]], 1), tf.int32)
                numbers = sizes, tf.constant(np.array([seed, *starts]), tf.int64)
            # Within one statement, so that nothing of this chunk is held during the next.
            list(map(_Join.add, joins, body([*map(next, parts), *numbers])))
        return [it.result() for it in joins]
    finally:
        joins.clear()  # A traceback would keep the tensors alive during the next attempt.


def count_selected(node: Node, shape: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns `shape`, which is that for a full mask, for the rows that `mask` does select."""
    lengths, selects = np.array(shape), np.asarray(mask)
    entry = node.attributes["axis"] if lengths.ndim else ()
    lengths[entry] = lengths[entry] // selects.size * np.count_nonzero(selects)
    return tf.constant(lengths)


def check_rows(node: Node, tensor: tf.Tensor, edges: tf.Tensor) -> None:
    """Raises `WrongGuessError` unless `tensor` has a row for each sample."""
    if tensor.shape[0] != np.asarray(edges)[-1]:
        raise WrongGuessError(node.attributes["guess"])


class _Join:
    """Gathers one result of each chunk."""

    def __init__(self, value: Value, layout: Layout) -> None:
        self._value, self._layout, self.adds_on_host = value, layout, False
        self._parts: list[Any] = []
        self._total: BareVariable | None = None

    def add(self, part: tf.Tensor) -> None:
        parts, value = self._parts, self._value
        if isinstance(self._layout, Rows):
            parts.append(np.array(part) if value.space is Space.HOST else part)
        elif self.adds_on_host and parts:
            parts[0] += np.asarray(part)
        elif self.adds_on_host:
            parts.append(np.array(part, np.float32 if value.dtype.size < 4 else value.dtype.numpy))
        elif self._layout is Total.SUM and value.dtype.is_floating:
            # In place, and in at least 32 bits: there may be hundreds of terms.
            term = part if value.dtype.size >= 4 else tf.cast(part, tf.float32)
            if self._total:
                tf.raw_ops.AssignAddVariableOp(resource=self._total.handle, value=term)
            else:
                self._total = temporary_variable(term)
        else:
            parts[:] = [COMBINE[self._layout](parts[0], part) if self._layout and parts else part]

    def result(self) -> tf.Tensor:
        parts, total, self._parts, self._total = self._parts, self._total, [], None
        if total:
            return tf.cast(shared_value(total), self._value.dtype)
        if self.adds_on_host:
            return host_tensor([parts[0].astype(self._value.dtype.numpy, copy=False)])
        return join(parts, self._layout)


def _parts(edges: dict[Subset, Array], tensor: tf.Tensor, rows: Layout) -> Iterator[tf.Tensor]:
    return cut(tensor, rows, edges[rows.subset]) if isinstance(rows, Rows) else repeat(tensor)


def _rebased_indices(node: Node, part: tf.Tensor, bounds: tuple[int, int]) -> tf.Tensor:
    """Makes `node`'s indices into the whole batch's rows point into those within `bounds`."""
    indices, (start, stop) = np.array(part), map(int, bounds)
    along_batch = indices[..., 0] if node.op.endswith("Nd") else indices
    along_batch -= start
    if np.any((along_batch < 0) | (along_batch >= stop - start)):
        raise WrongGuessError(node)
    return tf.constant(indices)
