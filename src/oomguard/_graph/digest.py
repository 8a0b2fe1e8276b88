"""Digests of what a traced graph computes, which are the same in every trace and process."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from oomguard._compat.tensorflow.replicas import copies_of
from oomguard._ir.walk import each_after_its_needs
from oomguard._types import Array, ConcreteFunction

# The attributes that hold a name which TensorFlow or Keras makes up.
_NAMES = frozenset(
    [
        "_class",
        "_gradient_op_type",
        "_user_specified_name",
        "_XlaScope",
        "api_implements",
        "backward_function_name",
        "debug_name",
        "forward_function_name",
        "metadata",
        "shared_name",
        "token",
    ]
)
# Two operations with one of these have a state each, so they differ even if they look alike.
_OWN_STATE = ("seed", "shared_name", "token")
_CHUNK_BYTES = 2**22


def function_digest(function: ConcreteFunction, ignored: Collection[str] = ()) -> str:
    """Returns a digest of a trace's operations, attributes, constants and captured tensors.

    Generated names do not count, nor does the Python behind a `py_function`. Variables and other
    resources count by position, shape and type, and not by value. See `graph_digest` for `ignored`.
    """
    graph = function.graph
    captured = [
        array_digest(tensor.numpy())
        for tensor in function.captured_inputs
        if tensor.dtype not in (tf.resource, tf.variant) and not tf.is_symbolic_tensor(tensor)
    ]
    variables = {id(it.handle): (it.shape, it.dtype) for it in copies_of(graph.variables)}
    return digest_of(
        graph_digest(graph.as_graph_def(), graph.inputs, graph.outputs, ignored),
        captured,
        [variables.get(id(tensor)) for tensor in function.captured_inputs],
        tf.nest.map_structure(lambda _: None, graph.structured_outputs),
        function.function_def.attr.get("_XlaMustCompile", tf.compat.v1.AttrValue()).b,
    )


def graph_digest(
    definition: tf.compat.v1.GraphDef,
    inputs: Sequence[tf.Tensor] = (),
    outputs: Sequence[tf.Tensor] = (),
    ignored: Collection[str] = (),
) -> str:
    """Returns a digest of a graph and the functions that it calls.

    Args:
        ignored: Attributes to leave out. "device" leaves out where operations are placed.
    """
    names = [tensor.op.name for tensor in inputs], [tensor.name for tensor in outputs]
    return _Library(definition, ignored).body(definition.node, *names)


def array_digest(array: Array) -> str:
    """Returns a digest of an array's shape, type and elements. It copies one chunk at a time."""
    if not getattr(array, "shape", None):
        array = np.asarray(array)
    digest = hashlib.sha256(repr((array.shape, str(array.dtype))).encode())
    rows = array if array.shape else array[None]
    step = max(_CHUNK_BYTES * len(rows) // max(rows.size * rows.dtype.itemsize, 1), 1)
    for start in range(0, len(rows), step):
        chunk = np.asarray(rows[start : start + step])
        digest.update(repr(chunk.tolist()).encode() if chunk.dtype.hasobject else chunk.tobytes())
    return digest.hexdigest()


def digest_of(*parts: object) -> str:
    """Returns a digest of values whose `repr` says all about them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class _Library:
    """Digests each operation from those of its inputs, so that names and order do not count."""

    def __init__(self, definition: tf.compat.v1.GraphDef, ignored: Collection[str]) -> None:
        self._functions = {it.signature.name: it for it in definition.library.function}
        self._ignored = _NAMES.union(ignored)
        self._digests: dict[str, str] = {}

    def body(self, nodes: Iterable[Any], inputs: Sequence[str], outputs: Sequence[str]) -> str:
        by_name = {node.name: node for node in nodes}
        needs = {name: [_producer(it) for it in node.input] for name, node in by_name.items()}
        positions = {name: position for position, name in enumerate(inputs)}
        digests = {name: str(position) for name, position in positions.items()}
        alike: Counter[str] = Counter()

        def edge(tensor: str) -> tuple[str | None, str]:
            return digests.get(_producer(tensor)), tensor.partition(":")[2]

        for name in each_after_its_needs(by_name, lambda name: needs.get(name, ())):
            if (node := by_name.get(name)) is None:
                continue
            # An assertion's other inputs are its message, which quotes the names of tensors.
            data = [it for it in node.input if it[0] != "^"][: 1 if node.op == "Assert" else None]
            digest = digest_of(
                self._function(node.op),
                positions.get(name),
                "" if "device" in self._ignored else node.device,
                self._attributes(node.attr),
                list(map(edge, data)),
                sorted(digests.get(it[1:], "") for it in node.input if it[0] == "^"),
            )
            if any(key in node.attr for key in _OWN_STATE):
                alike[digest] += 1
                digest += str(alike[digest])
            digests[name] = digest
        used = {name for names in needs.values() for name in names}
        ends = sorted(digests[name] for name in by_name if name not in used)
        return digest_of(len(inputs), list(map(edge, outputs)), ends)

    def _function(self, name: str) -> str:
        """Returns the digest of the function `name`, or `name` if it is a type of operation."""
        if name in self._functions and name not in self._digests:
            function = self._functions[name]
            inputs = [it.name for it in function.signature.input_arg]
            outputs = [function.ret[it.name] for it in function.signature.output_arg]
            body = self.body(function.node_def, inputs, outputs)
            self._digests[name] = digest_of(body, self._attributes(function.attr))
        return self._digests.get(name, name)

    def _attributes(self, attributes: Mapping[str, Any]) -> list[tuple[str, object]]:
        keys = sorted(key for key in attributes if key not in self._ignored)
        return [(key, self._value(attributes[key])) for key in keys]

    def _value(self, value: Any) -> object:
        kind = value.WhichOneof("value")
        called = [value.func] if kind == "func" else value.list.func if kind == "list" else ()
        if called:
            return [(self._function(it.name), self._attributes(it.attr)) for it in called]
        content = value.SerializeToString(deterministic=True)
        return hashlib.sha256(content).digest() if kind == "tensor" else content


def _producer(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]
