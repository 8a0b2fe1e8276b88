"""For each kind of operation, the axes along which it can run on one micro-batch at a time."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import product
from typing import TypeAlias

from oomguard._coupling import indexing, operations
from oomguard._coupling.factors import Call, Counts, Factor, Labels
from oomguard._coupling.operations import names
from oomguard._footprint import kernels
from oomguard._ir.layout import Total
from oomguard._ir.slices import sliced_axes

Rule: TypeAlias = Callable[[Call], Iterable[Factor]]


def _but(labels: Labels, *whole: Hashable) -> Labels:
    return [None if label in whole else label for label in labels]


def _from_the_right(call: Call, slot: int) -> list[int]:
    """Labels the axes as broadcasting aligns them."""
    return list(range(-len(call.axes(slot)), 0))


# Operations that keep their axes


def _elementwise(call: Call) -> Iterable[Factor]:
    labels = [_from_the_right(call, slot) for slot in range(len(call.tensors))]
    return call.factors(labels[: call.result], labels[call.result :])


def _from_the_left(call: Call) -> Iterable[Factor]:
    return call.factors([call.axes(slot) for slot in range(call.result)], [call.axes(call.result)])


def _bitcast(call: Call) -> Iterable[Factor]:
    axes = min(call.axes(0), call.axes(1), key=len)
    return call.factors([axes], [axes])


def _row_by_row(letters: str, results: int | None = None) -> Rule:
    """The rule for an operation that treats each row alone. `letters` is as in `ROW_BY_ROW`.

    Only the first `results` outputs (by default all) have rows. The others are sums over them.
    """
    operands = [{"r": [0], "s": Counts([0]), "-": []}[letter] for letter in letters]
    if results is None:
        return lambda call: call.factors(operands, [[0]] * len(call.node.outputs))
    return lambda call: call.factors(operands, [[0]] * results, Total.SUM)


def _on_last_axes(count: int) -> Rule:
    def rule(call: Call) -> Iterable[Factor]:
        leading = call.axes(0)[:-count]
        has_weights = call.node.op == "DenseBincount" and len(call.axes(2)) > 1
        return call.factors(
            [leading, [], leading if has_weights else []], [leading] * len(call.node.outputs)
        )

    return rule


def _along(slot: int) -> Rule:
    """For an operation that works along the axes that the operand `slot` names."""

    def rule(call: Call) -> Iterable[Factor]:
        others = _but(call.axes(0), *call.named_axes(slot))
        return call.factors([others], [others])

    return rule


def _bias(call: Call) -> Iterable[Factor]:
    axes = call.axes(0)
    others = _but(axes, 1 if call.node.attributes["data_format"] == b"NCHW" else axes[-1])
    return call.factors([others], [others if call.node.op == "BiasAdd" else []], Total.SUM)


def _batch_norm(call: Call) -> Iterable[Factor]:
    """In training, only the channel axis splits. Keras 2's LayerNorm puts the samples on it."""
    is_gradient = "Grad" in call.node.op
    if not call.node.attributes["is_training"]:
        return _row_by_row("rr", 1)(call) if is_gradient else call.factors([[0]], [[0]])
    is_first = call.node.attributes["data_format"].startswith(b"NC")
    image = [None] * (1 if is_first else len(call.axes(0)) - 1) + ["channel"]
    vector = ["channel"]
    if is_gradient:
        return call.factors([image, image, *[vector] * 3], [image, vector, vector])
    is_moving = call.shape(3) != (0,)
    return () if is_moving else call.factors([image, vector, vector], [image, *[vector] * 4])


def _cudnn_rnn(call: Call) -> Iterable[Factor]:
    """The reserve space has no label: `Placement` sees that it stays within a micro-batch."""
    node = call.node
    is_time_major = "time_major" not in node.attributes or node.attributes["time_major"]
    rows = [None, "batch"] if is_time_major else ["batch"]
    # A GRU has no cell state, and is given a scalar in its place.
    states = [rows, rows, rows if node.attributes["rnn_mode"] == b"lstm" else []]
    operands = [*states, [], *[["batch"]] * node.op.endswith("V3")]
    if node.op in kernels.CUDNN_RNNS:
        return call.factors(operands, states)
    return call.factors([*operands, *states, *states], states, Total.SUM)


def _reverse_sequence(call: Call) -> Iterable[Factor]:
    axis = call.node.attributes["batch_dim"]
    return [Factor({0: axis, 1: 0, 2: axis})]


def _pad(call: Call) -> Iterable[Factor]:
    widths = call.constant(1)
    unpadded = [None if any(widths[2 * axis : 2 * axis + 2]) else axis for axis in call.axes(0)]
    return call.factors([unpadded], [unpadded])


# Reductions and products


def _reduction(call: Call) -> Iterable[Factor]:
    axes, reduced, op = call.axes(0), call.named_axes(1), call.node.op
    kept = _but(axes, *reduced)
    keeps_rank = len(call.axes(call.result)) == len(axes)
    result = kept if keeps_rank else [axis for axis in kept if axis is not None]
    if op.startswith("Arg") or (op == "Mean" and not call.tensors[0].dtype.is_floating):
        return call.factors([kept], [result])
    # Each micro-batch's mean is weighted by its share of the rows, which makes it a partial sum.
    return call.factors([axes], [result], Total.SUM if op == "Mean" else Total(op))


def _matrix_product(call: Call) -> Iterable[Factor]:
    flags = ("transpose_a", "transpose_b") if call.node.op == "MatMul" else ("adj_x", "adj_y")
    matrices = [
        it[::-1] if call.node.attributes[flag] else it
        for it, flag in zip(("ik", "kj"), flags, strict=True)
    ]
    labels = [[*_from_the_right(call, slot)[:-2], *it] for slot, it in enumerate([*matrices, "ij"])]
    return call.factors(labels[:2], labels[2:], Total.SUM)


def _einsum(call: Call) -> Iterable[Factor]:
    terms = call.node.attributes["equation"].decode().replace("->", ",").split(",")
    diagonals = [letter for term in terms for letter in term if term.count(letter) > 1]
    labels = []
    for slot, term in enumerate(terms):
        before, _, after = term.partition("...")
        broadcast = range(len(before) + len(after) - len(call.axes(slot)), 0)
        labels.append(_but([*before, *broadcast, *after], *diagonals))
    return call.factors(labels[:-1], labels[-1:], Total.SUM)


# Changes of shape


def _reshape(call: Call) -> Iterator[Factor]:
    """A reshape keeps the elements' order, so the batch axis maps to an axis of the result."""
    old, new, result = call.shape(0), call.shape(call.result), call.result
    squeezed: tuple[int, ...] = ()
    if call.node.op == "Squeeze":
        ones = (axis for axis, length in enumerate(old) if length == 1)
        squeezed = tuple(call.node.attributes["squeeze_dims"] or ones)
    for source, target in product(range(len(old)), range(len(new))):
        runs = math.prod(old[:source]), math.prod(new[:target])
        if all(runs) and min(old[source], new[target]) >= call.shapes.samples:
            counts = {1: (target,)} if call.node.op == "Reshape" else {}
            spans = {0: Fraction(1, runs[0]), result: Fraction(1, runs[1])}
            yield Factor({0: source, result: target}, counts, spans=spans, squeezed=squeezed)


def _transpose(call: Call) -> Iterable[Factor]:
    return call.factors([call.axes(0)], [call.named_axes(1)])


def _stack(call: Call) -> Iterable[Factor]:
    is_pack = call.node.op == "Pack"
    axes = call.axes(call.result if is_pack else 0)
    stacked = _but(axes, axes[call.node.attributes["axis"]])
    part = [axis for axis in stacked if axis is not None]
    if is_pack:
        return call.factors([part] * call.result, [stacked])
    return call.factors([stacked], [part] * len(call.node.outputs))


def _concatenate(call: Call) -> Iterator[Factor]:
    """Any axis splits. Concatenating along the batch axis adds up the parts' `Rows.blocks`."""
    parts = [*range(call.result - 1), call.result]
    return (Factor(dict.fromkeys(parts, axis)) for axis in call.axes(0))


def _split(call: Call) -> Iterator[Factor]:
    data, named = (1, 0) if call.node.op == "Split" else (0, 2)
    parts = [data, *range(call.result, len(call.tensors))]
    for axis in call.axes(data):
        has_sizes = data == 0 and [axis] == call.named_axes(named)
        yield Factor(dict.fromkeys(parts, axis), {1: tuple(range(len(parts)))} if has_sizes else {})


def _slice(call: Call) -> Iterator[Factor]:
    begins = call.shapes.value(call.tensors[1])
    for axis, (old, new) in enumerate(zip(call.shape(0), call.shape(3), strict=True)):
        if old == new or begins is not None:
            offset = 0 if begins is None else int(begins[axis])
            yield Factor({0: axis, 3: axis}, {1: (axis,), 2: (axis,)}, offset=offset)


def _strided_slice(call: Call) -> Iterator[Factor]:
    whole, part = (0, 4) if call.node.op == "StridedSlice" else (5, 4)
    old, new, strides = call.shape(whole), call.shape(part), call.constant(3)
    begins = call.shapes.value(call.tensors[1])
    axes = sliced_axes(call.node.attributes, len(strides), len(old))
    for entry, source, target, has_begin, _ in axes:
        if source is None or target is None:
            continue
        factor = Factor({whole: source, part: target}, {0: (source,)} if whole else {})
        if entry is None:
            yield factor
        elif strides[entry] == 1:
            factor.counts = {**factor.counts, 1: (entry,), 2: (entry,)}
            if not has_begin or old[source] == new[target]:
                yield factor
            elif begins is not None:
                yield replace(factor, offset=max(int(begins[entry]), -old[source]))


def _tile(call: Call) -> Iterator[Factor]:
    for axis, length in enumerate(call.shape(0)):
        yield Factor({2: axis}, {1: (axis,)}) if length == 1 else Factor({0: axis, 2: axis})


def _broadcast(call: Call) -> Iterable[Factor]:
    axes = _from_the_right(call, 2)
    return call.factors([_from_the_right(call, 0), Counts(axes)], [axes])


def _from_a_shape(call: Call) -> Iterable[Factor]:
    axes = call.axes(call.result)
    return call.factors([Counts(axes)], [axes])


# TensorLists, in which loops keep a tensor for each iteration


def _list(letters: str) -> Rule:
    """One letter per slot: `e` element or list, `s` element shape, `t` stacked, `-` whole."""

    def rule(call: Call) -> Iterable[Factor]:
        axes = call.axes(letters.rindex("e"))
        # An element shape of -1 leaves even the rank open, and has no entry to scale.
        counts = Counts(axes if "s" in letters and call.axes(letters.index("s")) else ())
        labels = [{"e": axes, "s": counts, "t": [None, *axes], "-": []}[it] for it in letters]
        return call.factors(labels[: call.result], labels[call.result :])

    return rule


def _each(kinds: str | frozenset[str], rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names(kinds) if isinstance(kinds, str) else kinds, rule)


RULES: dict[str, Rule] = {
    **_each(operations.ELEMENTWISE, _elementwise),
    **{op: _row_by_row(letters) for letters, ops in operations.ROW_BY_ROW.items() for op in ops},
    **{op: _on_last_axes(count) for count, ops in operations.ON_LAST_AXES.items() for op in ops},
    **_each(operations.FILTER_GRADIENTS, _row_by_row("r-r", 0)),
    **_each(operations.DRAWS | {"Fill"}, _from_a_shape),
    **_each(kernels.REDUCTIONS | {"ArgMax", "ArgMin"}, _reduction),
    **_each("BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul", _matrix_product),
    **_each("BiasAdd BiasAddGrad", _bias),
    **_each("Cumprod Cumsum CumulativeLogsumexp ReverseV2", _along(1)),
    **_each("ExpandDims Reshape Squeeze", _reshape),
    **_each("FusedBatchNormGradV3 FusedBatchNormV3", _batch_norm),
    **_each("GatherV2 ResourceGather", indexing.gather),
    **_each("MirrorPad MirrorPadGrad Pad PadV2", _pad),
    **_each("Pack Unpack", _stack),
    **_each("Split SplitV", _split),
    **_each("StridedSlice StridedSliceGrad", _strided_slice),
    **_each(kernels.CUDNN_RNNS | kernels.CUDNN_RNN_GRADIENTS, _cudnn_rnn),
    **_each(kernels.NEW_LISTS, _list("s-e")),
    "Bitcast": _bitcast,
    "BroadcastTo": _broadcast,
    "ConcatV2": _concatenate,
    "Einsum": _einsum,
    "GatherNd": indexing.gather_nd,
    "L2Loss": lambda call: call.factors([call.axes(0)], [[]], Total.SUM),
    "LookupTableFindV2": indexing.look_up,
    "OneHot": indexing.one_hot,
    "ReverseSequence": _reverse_sequence,
    "Roll": _along(2),
    "ScatterNd": indexing.scatter_nd,
    "Select": _from_the_left,
    "Slice": _slice,
    "TensorListFromTensor": _list("tse"),
    "TensorListGetItem": _list("e-se"),
    "TensorListPopBack": _list("esee"),
    "TensorListPushBack": _list("eee"),
    "TensorListSetItem": _list("e-ee"),
    "TensorListStack": _list("est"),
    "Tile": _tile,
    "Transpose": _transpose,
    "UnsortedSegmentSum": indexing.segment_sum,
}
