"""The rules for operations that take indices.

Indices into the batch axis can reach any sample. Those from `tf.where` or `tf.range` usually stay
within their own sample, as in `tf.boolean_mask`. That is assumed, and checked on every batch.
"""

from collections.abc import Iterable, Iterator

from oomguard._coupling.factors import Call, Factor, Labels
from oomguard._coupling.shapes import mask_of
from oomguard._ir.layout import Total
from oomguard._ir.program import Node, Value
from oomguard._ir.walk import reach

_PASS_INDICES_ON = "AddV2 Cast ConcatV2 ExpandDims Mul Pack Squeeze"
_REARRANGE = "BroadcastTo Identity Reshape StridedSlice Tile"


def gather(call: Call) -> Iterator[Factor]:
    shared, indices = call.node.attributes["batch_dims"], call.axes(1)
    shared += len(indices) if shared < 0 else 0
    if call.node.op == "ResourceGather":
        yield from call.factors([[], indices], [indices]) if shared == 0 else ()
        return
    table, (axis,) = call.axes(0), call.named_axes(2)
    picked: Labels = [("picked", it) for it in indices[shared:]]
    before, after = table[:axis], table[axis + 1 :]
    operands: list[Labels] = [[*before, None, *after], [*table[:shared], *picked]]
    if indices and not shared:
        yield from _within_samples(call, {0: axis, 1: 0, call.result: axis}, indices=1, table=0)
    yield from call.factors(operands, [[*before, *picked, *after]])


def gather_nd(call: Call) -> Iterator[Factor]:
    if picked := call.axes(1)[:-1]:
        yield from _within_samples(call, {0: 0, 1: 0, 2: 0}, indices=1, table=0)
        yield from call.factors([[], picked], [picked])


def scatter_nd(call: Call) -> Iterator[Factor]:
    if placed := call.axes(0)[:-1]:
        yield from _within_samples(call, {0: 0, 1: 0, 3: 0}, indices=0, table=3)
        yield from call.factors([placed, placed], [], Total.SUM)


def segment_sum(call: Call) -> Iterator[Factor]:
    placed, data = call.axes(1), call.axes(0)
    if placed:
        yield from _within_samples(call, {0: 0, 1: 0, 3: 0}, indices=1, table=3)
    yield from call.factors([data, placed], [[None, *data[len(placed) :]]], Total.SUM)


def look_up(call: Call) -> Iterable[Factor]:
    is_one_to_one = call.shape(1) == call.shape(3) and not call.axes(2)
    return call.factors([[], call.axes(1)], [call.axes(1)]) if is_one_to_one else ()


def one_hot(call: Call) -> Iterable[Factor]:
    indices = call.axes(0)
    axis = call.node.attributes["axis"] % (len(indices) + 1)
    return call.factors([indices], [[*indices[:axis], None, *indices[axis:]]])


def _within_samples(call: Call, axes: dict[int, int], indices: int, table: int) -> Iterator[Factor]:
    if call.node in call.shapes.distrusted:
        return
    sources = reach(_producers([call.tensors[indices]]), _passed_on)
    masks = {mask_of(node) for node in sources if node.op == "Where"}
    if len(masks) == 1 or (not masks and any(node.op == "Range" for node in sources)):
        counts = {2: (0,)} if table >= call.result else {}
        yield Factor(axes, counts, indices=(indices, table), selection=next(iter(masks), None))


def _producers(tensors: Iterable[Value]) -> list[Node]:
    return [tensor.producer for tensor in tensors if tensor.producer]


def _passed_on(node: Node) -> list[Node]:
    if node.op in _REARRANGE.split():
        return _producers(node.inputs[:1])
    return _producers(node.inputs) if node.op in _PASS_INDICES_ON.split() else []
