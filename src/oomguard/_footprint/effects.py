"""Which operations of a step may run twice. Any doubt means once."""

import functools

import tensorflow as tf

from oomguard._footprint.program import Node, Program, Tensor

_READS = frozenset(["ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"])


class Effects:
    """Answers for the nodes of one program, and remembers what it found for each variable."""

    def __init__(self) -> None:
        self._is_only_read = functools.cache(self._is_only_read_afresh)

    def is_repeatable(self, node: Node) -> bool:
        """Whether running `node` again, later in the step, gives the same and changes nothing."""
        handles = [tensor for tensor in node.inputs if tensor.dtype == tf.resource]
        return _only_computes(node) and all(
            handle.producer is None and self._is_only_read(handle) for handle in handles
        )

    def _is_only_read_afresh(self, handle: Tensor) -> bool:
        return all(self._only_reads(node, handle) for node in handle.consumers)

    def _only_reads(self, node: Node, handle: Tensor) -> bool:
        if not (node.bodies or node.op == "Identity"):
            return node.op in _READS
        # The handle goes on under other names: as a parameter of each body, and as a result.
        aliases = [tensor for tensor in node.outputs if tensor.dtype == tf.resource]
        for body in node.bodies:
            arguments = node.inputs[len(node.inputs) - len(body.inputs) :]
            pairs = zip(body.inputs, arguments, strict=True)
            aliases += [parameter for parameter, given in pairs if given is handle]
        return all(map(self._is_only_read, aliases))


def has_seeded_kernel(program: Program) -> bool:
    """Whether an operation draws a fixed sequence, and keeps its place in it in the kernel.

    Each function has kernels of its own, which start at the beginning. XLA ignores these seeds.
    """
    return not program.compiled and any(
        any(name in node.attributes and node.attribute(name) for name in ("seed", "seed2"))
        or any(map(has_seeded_kernel, node.bodies))
        for node in program.nodes
    )


def _only_computes(node: Node) -> bool:
    if node.bodies:
        return all(_only_computes(inner) for body in node.bodies for inner in body.nodes)
    if node.op in _READS or node.op == "NoOp":
        return True
    # Fractional pooling draws from a generator of its own, yet is not declared stateful.
    return node.pure and "seed2" not in node.attributes
