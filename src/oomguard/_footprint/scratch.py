"""The temporaries that kernels allocate while they run."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

from oomguard._footprint import kernels
from oomguard._footprint.facts import Fact
from oomguard._footprint.processor import threads_per_operation
from oomguard._ir.program import Node
from oomguard._sizes import KIB, MIB

# The CPU's convolution gradients run im2col on as many images at a time as fit in this.
_UNFOLDING_TARGET = 30 * MIB
# The input gradient takes one image at a time if that gives each thread this many elements.
_ELEMENTS_WORTH_A_THREAD = 64 * KIB


def temporary_bytes(
    node: Node, inputs: Sequence[Fact], result: Fact, on_cpu: bool, compiled: bool
) -> int:
    """Returns a kernel's scratch space. cuDNN's is left out, as it adapts to the free memory."""
    rule = _ANY_DEVICE.get(node.op) or (
        (_XLA_CPU if compiled else _CPU).get(node.op) if on_cpu else None
    )
    if rule is None or not all(fact.known and fact.elements for fact in (*inputs, result)):
        return 0
    return int(rule(node, *inputs, result) * node.outputs[0].dtype.size)


# Each rule returns a number of elements of the result's type.


def _reduction(_node: Node, tensor: Fact, axes: Fact, _result: Fact) -> int:
    """Reduced and kept axes that alternate more than twice are transposed first."""
    shape = tensor.shape or ()
    if axes.value is None or not shape:
        return 0
    reduced = {int(axis) % len(shape) for axis in axes.value.flat}
    runs = groupby(axis in reduced for axis, size in enumerate(shape) if size != 1)
    return tensor.elements if len(list(runs)) > 3 else 0


def _einsum(node: Node, *tensors: Fact) -> int:
    """Einsum copies each operand or result that is not laid out for a batched matrix product."""
    operands, _, result = node.attributes["equation"].decode().replace("...", ".").partition("->")
    if "," not in operands:
        return 0
    left, right = operands.split(",")
    labels = list(dict.fromkeys(left + right))
    shared = [label for label in labels if label in left and label in right]
    batch = "".join(label for label in shared if label in result)
    summed = "".join(label for label in shared if label not in result)
    free = ["".join(label for label in side if label not in shared) for side in (left, right)]
    layouts = [(batch + own + summed, batch + summed + own) for own in free]
    layouts.append((batch + free[0] + free[1],) * 2)
    return sum(
        tensor.elements
        for tensor, written, usable in zip(tensors, (left, right, result), layouts, strict=True)
        if written not in usable
    )


def _unfolded(kernel: Fact, gradient: Fact, one_at_a_time: Callable[[int], bool]) -> int:
    *window, filters = (size or 1 for size in kernel.shape or ())
    positions = math.prod(size or 1 for size in (gradient.shape or ())[1:3])
    patch = math.prod(window)
    per_image = positions * patch + patch * filters + positions * filters
    images = 1 if one_at_a_time(per_image) else math.ceil(_UNFOLDING_TARGET / 4 / per_image)
    return images * positions * patch


def _filter_gradient(_node: Node, _images: Fact, _sizes: Fact, gradient: Fact, kernel: Fact) -> int:
    return _unfolded(kernel, gradient, lambda _: False)


def _input_gradient(_node: Node, _sizes: Fact, kernel: Fact, gradient: Fact, _images: Fact) -> int:
    threads = threads_per_operation()
    alone = (gradient.shape or (1,))[0] == 1
    return _unfolded(
        kernel, gradient, lambda work: alone or work >= threads * _ELEMENTS_WORTH_A_THREAD
    )


def _max_pool_gradient(node: Node, _images: Fact, pooled: Fact, *_others: Fact) -> float:
    """The kernel repeats the pooling, and keeps each maximum's 8-byte position."""
    return pooled.elements * (1 + 8 / node.outputs[0].dtype.size)


def _matrix_product(node: Node, *matrices: Fact) -> int:
    """16-bit products go through float32 copies of all three."""
    return 2 * sum(matrix.elements for matrix in matrices) * (node.outputs[0].dtype.size == 2)


def _transposed_operands(_node: Node, images: Fact, _sizes: Fact, gradient: Fact, _: Fact) -> int:
    return images.elements + gradient.elements


def _scatter_indices(_node: Node, images: Fact, pooled: Fact, *_others: Fact) -> int:
    """XLA finds each maximum by pooling one array of coordinates for each axis."""
    return len(images.shape or ()) * (images.elements + 2 * pooled.elements)


_XLA_CPU: dict[str, Callable[..., float]] = {
    "BatchMatMulV2": _matrix_product,
    "Conv2DBackpropFilter": _transposed_operands,
    "MatMul": _matrix_product,
    "MaxPoolGrad": _scatter_indices,
    "SparseSoftmaxCrossEntropyWithLogits": lambda _node, logits, *_others: 2 * logits.elements,
}
_ANY_DEVICE: dict[str, Callable[..., float]] = {
    "Einsum": _einsum,
    **dict.fromkeys(kernels.REDUCTIONS, _reduction),
}
_CPU: dict[str, Callable[..., float]] = {
    "BatchMatMulV2": _matrix_product,
    "Conv2DBackpropFilter": _filter_gradient,
    "Conv2DBackpropInput": _input_gradient,
    "MatMul": _matrix_product,
    "MaxPoolGrad": _max_pool_gradient,
}
OPERATIONS = frozenset([*_ANY_DEVICE, *_CPU, *_XLA_CPU])
