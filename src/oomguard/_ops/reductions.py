"""Reductions, products, and other operations that work along some axes and keep the rest."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from oomguard._devices.model import Backend
from oomguard._ir.layout import Total
from oomguard._ir.program import Node
from oomguard._ops.factors import Call, Factor, FactorRule, but, from_the_right, row_by_row
from oomguard._ops.rule import Fusion, Kernel, Lengths, OpRule, Storage, each, matrix_cost, plain
from oomguard._types import Array, Function


def _reduction(call: Call) -> Iterable[Factor]:
    axes, reduced, op = call.axes(0), call.named_axes(1), call.node.op
    kept = but(axes, *reduced)
    keeps_rank = len(call.axes(call.result)) == len(axes)
    result = kept if keeps_rank else [axis for axis in kept if axis is not None]
    if op.startswith("Arg") or (op == "Mean" and not call.tensors[0].dtype.is_floating):
        return call.factors([kept], [result])
    # Each micro-batch's mean is weighted by its share of the rows, which makes it a partial sum.
    return call.factors([axes], [result], Total.SUM if op == "Mean" else Total(op))


def _transposed_first(kernel: Kernel) -> int:
    """Returns the scratch for a transpose, made if reduced and kept axes alternate over twice."""
    tensor, axes, _ = kernel.facts
    shape = tensor.shape or ()
    if axes.value is None or not shape:
        return 0
    reduced = {int(axis) % len(shape) for axis in axes.value.flat}
    runs = groupby(axis in reduced for axis, size in enumerate(shape) if size != 1)
    return tensor.elements if len(list(runs)) > 3 else 0


def _reducing(function: Function | None) -> OpRule:
    def fold(attributes: Mapping[str, Any], value: Array, axes: Array) -> "Array | None":
        options = {"axis": tuple(axes.ravel()), "keepdims": attributes["keep_dims"]}
        return function(value, **options) if function else None

    return OpRule(
        fold=fold,
        storage=Storage.VIEW_IF_SAME_SIZE,
        fusion=Fusion.STORED,
        scratch=dict.fromkeys(Backend, _transposed_first),
        factors=_reduction,
    )


def _on_last_axes(count: int) -> FactorRule:
    """Returns the rule for an operation that works along its last `count` axes."""

    def rule(call: Call) -> Iterable[Factor]:
        leading = call.axes(0)[:-count]
        has_weights = call.node.op == "DenseBincount" and len(call.axes(2)) > 1
        return call.factors(
            [leading, [], leading if has_weights else []], [leading] * len(call.node.outputs)
        )

    return rule


def _along(slot: int) -> FactorRule:
    """Returns the rule for an operation that works along the axes that operand `slot` names."""

    def rule(call: Call) -> Iterable[Factor]:
        others = but(call.axes(0), *call.named_axes(slot))
        return call.factors([others], [others])

    return rule


def _matrix_product(call: Call) -> Iterable[Factor]:
    flags = ("transpose_a", "transpose_b") if call.node.op == "MatMul" else ("adj_x", "adj_y")
    matrices = [
        it[::-1] if call.node.attributes[flag] else it
        for it, flag in zip(("ik", "kj"), flags, strict=True)
    ]
    labels = [[*from_the_right(call, slot)[:-2], *it] for slot, it in enumerate([*matrices, "ij"])]
    return call.factors(labels[:2], labels[2:], Total.SUM)


def _float32_copies(kernel: Kernel) -> int:
    """Returns a CPU's scratch for 16-bit matrices: float32 copies of operands and result."""
    return 2 * sum(kernel.sizes) * (kernel.node.outputs[0].dtype.size == 2)


def _einsum(call: Call) -> Iterable[Factor]:
    terms = call.node.attributes["equation"].decode().replace("->", ",").split(",")
    diagonals = [letter for term in terms for letter in term if term.count(letter) > 1]
    labels = []
    for slot, term in enumerate(terms):
        before, _, after = term.partition("...")
        broadcast = range(len(before) + len(after) - len(call.axes(slot)), 0)
        labels.append(but([*before, *broadcast, *after], *diagonals))
    return call.factors(labels[:-1], labels[-1:], Total.SUM)


def product_terms(einsum: Node) -> list[tuple[str, str]]:
    """Returns each term of a product's equation, as written and as a matrix product needs it.

    The kernel transposes each operand or result for which the two differ.
    """
    equation = einsum.attributes["equation"].decode()
    operands, _, result = equation.replace("...", ".").partition("->")
    if "," not in operands:
        return []
    left, right = operands.split(",")
    labels = list(dict.fromkeys(left + right))
    shared = [label for label in labels if label in left and label in right]
    batch = "".join(label for label in shared if label in result)
    summed = "".join(label for label in shared if label not in result)
    free = ["".join(label for label in side if label not in shared) for side in (left, right)]
    layouts = [(batch + own + summed, batch + summed + own) for own in free]
    layouts.append((batch + free[0] + free[1],) * 2)
    terms = zip((left, right, result), layouts, strict=True)
    return [(written, written if written in usable else usable[0]) for written, usable in terms]


def _einsum_copies(kernel: Kernel) -> int:
    terms = zip(kernel.sizes, product_terms(kernel.node), strict=False)
    return sum(size for size, (written, needed) in terms if written != needed)


_PRODUCT = OpRule(
    scratch=dict.fromkeys((Backend.CPU, Backend.XLA_CPU), _float32_copies),
    cost=matrix_cost,
    factors=_matrix_product,
)
_CROSS_ENTROPY = OpRule(storage=Storage.SECOND_IN_PLACE, factors=row_by_row("rr"))

RULES = {
    **each("ArgMax ArgMin", OpRule(factors=_reduction)),
    **each("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul", _PRODUCT),
    **each("Cumprod Cumsum CumulativeLogsumexp", OpRule(factors=_along(1))),
    **each("LogSoftmax Softmax", OpRule(storage=Storage.IN_PLACE, factors=_on_last_axes(1))),
    **each(
        "DenseBincount FFT HSVToRGB IFFT IRFFT RFFT RGBToHSV TopKV2",
        OpRule(factors=_on_last_axes(1)),
    ),
    **each(
        """
        Cholesky FFT2D IFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant
        MatrixDiagPartV3 MatrixInverse Qr SelfAdjointEigV2
    """,
        OpRule(factors=_on_last_axes(2)),
    ),
    "AdjustContrastv2": OpRule(factors=_on_last_axes(3)),
    "All": _reducing(np.all),
    "Any": _reducing(np.any),
    "Einsum": OpRule(
        scratch={Backend.GPU: _einsum_copies}
        | dict.fromkeys(_PRODUCT.scratch, lambda it: _einsum_copies(it) + _float32_copies(it)),
        cost=matrix_cost,
        factors=_einsum,
    ),
    "InTopKV2": OpRule(factors=row_by_row("rr")),
    "L2Loss": OpRule(factors=lambda call: call.factors([call.axes(0)], [[]], Total.SUM)),
    "Max": _reducing(np.max),
    "Mean": _reducing(None),
    "Min": _reducing(np.min),
    "Prod": _reducing(np.prod).but(lengths=Lengths.POLYNOMIAL),
    "ReverseV2": OpRule(
        fold=plain(lambda value, axes: np.flip(value, tuple(axes))), factors=_along(1)
    ),
    "Roll": OpRule(factors=_along(2)),
    "SoftmaxCrossEntropyWithLogits": _CROSS_ENTROPY,
    "SparseSoftmaxCrossEntropyWithLogits": _CROSS_ENTROPY.but(
        scratch={Backend.XLA_CPU: lambda kernel: 2 * kernel.sizes[0]}
    ),
    "Sum": _reducing(np.sum).but(linear_in=slice(1)),
}
