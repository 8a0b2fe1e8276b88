"""The batch that a TF1 graph reads, and a slice of it whose bounds are fed at run time."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._graph.walk import ancestors, consumers
from oomguard._types import AnyTensor, Nest

Feeds = dict[tf.Tensor, Any]

_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)
_SOURCES = re.compile(r"IteratorGetNext\w*|QueueDequeue\w*")
_BATCHING = re.compile(r"(Padded|Parallel|MapAnd|DenseToSparse)?BatchDataset(V2)?")


class GraphBatch:
    """What an `input_fn` returned: dense, sparse and ragged tensors, nested in any way.

    Attributes:
        lengths: The first dimension of each tensor that has one.
    """

    def __init__(self, data: Nest) -> None:
        self.data = data
        self.tensors = [leaf for leaf in tf.nest.flatten(data) if _has_rows(leaf)]
        self.components = _components([x for x in tf.nest.flatten(data) if isinstance(x, _TENSORS)])
        self._sources = [op for op in ancestors(self.components) if _SOURCES.fullmatch(op.type)]
        with tf.device("/cpu:0"), tf.name_scope("oomguard/"):
            self.lengths = [_length(tensor) for tensor in self.tensors]

    @property
    def declared_size(self) -> int | None:
        """The number of samples, if a shape or the input pipeline gives it away."""
        sizes = {tf.compat.dimension_value(x.shape[0]) for x in self.tensors if x.shape.rank}
        declared = next(iter(known)) if len(known := sizes - {None}) == 1 else None
        if (declared and len(sizes) == 1) or len(self._sources) != 1:
            return declared
        # If other first dimensions are dynamic, a static one may be a table's and not the batch's.
        return _size_given_to(self._sources[0]) or declared

    @property
    def held(self) -> list[tf.Tensor]:
        """What to fetch once and then feed, for several runs to see the same batch."""
        # A summary made in `input_fn` may read the source directly, which would take a new batch.
        tensors = [*self.components, *(tensor for op in self._sources for tensor in op.outputs)]
        usable = (t for t in tensors if t.dtype != tf.variant and t.graph.is_feedable(t))
        return list(dict.fromkeys(usable))


class Window:
    """A slice of a batch's samples. It is the whole batch unless its bounds are fed.

    Args:
        fixed_size: The number of samples, for a model that must know it when it is built.

    Attributes:
        data: The samples, nested like the batch.
        inputs: The operations that they come from.
    """

    def __init__(self, batch: GraphBatch, fixed_size: int | None) -> None:
        self._fixed_size = fixed_size
        with tf.device("/cpu:0"), tf.name_scope("oomguard/"):
            everything = np.array([0, np.iinfo(np.int32).max], np.int64)
            self._bounds = tf.compat.v1.placeholder_with_default(everything, [2], "bounds")
            self.data = tf.nest.map_structure(self._cut, batch.data)
        cut = [leaf for leaf in tf.nest.flatten(self.data) if _has_rows(leaf)]
        self.inputs = {tensor.op for tensor in _components(cut)}

    def at(self, bounds: tuple[int, int]) -> Feeds:
        return {self._bounds: bounds}

    def _cut(self, leaf: AnyTensor) -> AnyTensor:
        if isinstance(leaf, np.ndarray):
            leaf = tf.constant(leaf)
        if not _has_rows(leaf):
            return leaf
        start, stop = tf.unstack(self._bounds)
        if isinstance(leaf, tf.SparseTensor):
            rest = leaf.dense_shape[1:]
            first = tf.concat([[start], tf.zeros_like(rest)], 0)
            rows = tf.sparse.slice(leaf, first, tf.concat([[stop - start], rest], 0))
            rows.set_shape(tf.TensorShape([None]).concatenate(leaf.shape[1:]))
            return rows
        rows = leaf[start:stop]
        if self._fixed_size and isinstance(rows, tf.Tensor) and rows.shape.rank:
            return tf.ensure_shape(rows, [self._fixed_size, *rows.shape[1:]])
        return rows


def _has_rows(leaf: AnyTensor) -> bool:
    return isinstance(leaf, _TENSORS) and leaf.shape.rank != 0


def _length(tensor: AnyTensor) -> tf.Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.nrows()
    # A tensor of unknown rank may turn out to be a scalar.
    return tf.reduce_sum(tf.shape(tensor)[:1])


def _components(tensors: list[AnyTensor]) -> list[tf.Tensor]:
    return tf.nest.flatten(tensors, expand_composites=True)


def _size_given_to(source: tf.Operation) -> int | None:
    """Reads the argument of the pipeline's last `batch`, or of the queue's `dequeue_up_to`."""
    size = None
    if source.type.startswith("QueueDequeueUpTo"):
        size = source.inputs[1]
    starts = [op for op in consumers(source.inputs[0].op) if op.type == "MakeIterator"]
    stage = starts[0].inputs[0].op if starts else None
    while stage is not None and size is None and stage.type != "UnbatchDataset":
        if _BATCHING.fullmatch(stage.type):
            size = stage.inputs[-3 if stage.type == "MapAndBatchDataset" else 1]
        has_input = stage.inputs and stage.inputs[0].dtype == tf.variant
        stage = stage.inputs[0].op if has_input else None
    value = None if size is None else tf.get_static_value(size)
    return None if value is None else int(value)
