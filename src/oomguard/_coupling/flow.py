"""Following the batch axis through a graph, from operands to results and back again.

It must flow backwards too: a gradient starts as a scalar, and is broadcast over the batch before it
is combined with any tensor that came from the samples.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from oomguard._coupling.shapes import Shapes
from oomguard._coupling.splits import split_along
from oomguard._ir.effects import is_repeatable
from oomguard._ir.layout import Body, Layout, Rows, Size, Split, Total
from oomguard._ir.program import BRANCHES, CALLS, LOOPS, Node, Value
from oomguard._ops.factors import Call, UnknownError
from oomguard._ops.recurrent import CUDNN_RNN_GRADIENTS, CUDNN_RNNS
from oomguard._ops.rules import rule_of

_IDLE = frozenset({"Const", "Identity", "NoOp"})


class Flow:
    """Finds a split for each node that the batch axis reaches, and that a rule allows.

    Each split is valid by itself. Where a tensor's producer and consumer disagree on its layout,
    the micro-batches must be joined.

    Args:
        positions: Whether to follow the factors for which a chunk must know where it lies.

    Attributes:
        layouts: What each tensor's producer gives or, failing that, what a consumer asked for.
    """

    def __init__(self, shapes: Shapes, *, is_body: bool = False, positions: bool = False) -> None:
        self._positions = positions
        self.shapes, self.program, self._is_body = shapes, shapes.program, is_body
        self.layouts: dict[Value, Layout] = {}
        self.splits: dict[Node, Split] = {}
        self._tried: dict[Node, list[Layout]] = {}

    def spread(self, known: Iterable[tuple[Value, Layout]]) -> None:
        """Propagates the `known` layouts forwards and backwards, until no node gains a split."""
        self._suggest(known)
        nodes, has_changed = self.program.nodes, True
        while has_changed:
            has_changed = False
            for node in (*nodes, *reversed(nodes)):
                if self._is_open(node) and (split := self._split(node)):
                    self.splits[node], has_changed = split, True
                    self._suggest(zip(node.inputs, split.operands, strict=True))
                    if not self._is_open(node):
                        self.layouts.update(zip(node.outputs, split.results, strict=True))

    def _is_open(self, node: Node) -> bool:
        """Whether `node` has no split yet, or one that a consumer may still improve.

        A call that reads only the shape of its rows has whole results, until they are asked for by
        rows. The gradient of a mean is such a call, where Keras compiles it.
        """
        split = self.splits.get(node)
        return split is None or (node.op in CALLS and not any(split.results))

    def _suggest(self, layouts: Iterable[tuple[Value, Layout]]) -> None:
        for tensor, layout in layouts:
            if layout and not (isinstance(layout, Rows) and layout.indexes):
                self.layouts.setdefault(tensor, layout)

    def _split(self, node: Node) -> Split | None:
        known = [self.layouts.get(tensor) for tensor in node.inputs + node.outputs]
        if not any(known) or self._tried.get(node) == known:
            return None
        self._tried[node] = known
        return self.split_with(node, known)

    def split_with(self, node: Node, known: list[Layout]) -> Split | None:
        """Returns a split that has one of the `known` layouts of its operands and results."""
        if node.op == "OptionalNone":
            return Split((), tuple(known))
        if known[0] is Total.ALL and is_check(node):
            return Split(tuple(known[: len(node.inputs)]), (Total.ALL,))
        if node.bodies:
            return self._through_bodies(node, known)
        if self._is_body and node.op in CUDNN_RNNS | CUDNN_RNN_GRADIENTS:
            return None  # Its reserve space could not be followed out of the body.
        if Total.SUM in known[: len(node.inputs)] and (split := self._split_on_partial_sums(node)):
            return split
        with suppress(UnknownError):
            found = rule_of(node).factors(Call(node, self.shapes))
            factors = [it for it in found if self._positions or not it.needs_position]
            given = [(slot, rows) for slot, rows in enumerate(known) if isinstance(rows, Rows)]
            for slot, rows in given:
                for factor in factors:
                    with suppress(UnknownError):
                        if split := split_along(node, self.shapes, factor, slot, rows):
                            return split
        return None

    def _split_on_partial_sums(self, node: Node) -> Split | None:
        """Returns the split that applies a linear node to partial sums, or None.

        A shared weight's gradients then add up within each micro-batch, so one total is kept.
        """
        slots = range(len(node.inputs))[rule_of(node).linear_in]
        terms = [node.inputs[slot] for slot in slots]
        if self._is_body:  # A loop's running total gets its layout from here.
            is_linear = any(self.layouts.get(term) is Total.SUM for term in terms)
        else:  # A float16 sum is cast only when complete, so that it overflows as the batch's does.
            is_linear = node.op != "Cast" and all(
                self.layouts.get(term) is Total.SUM and len(term.consumers) == 1 for term in terms
            )
        if not (terms and is_linear and node.outputs[0].dtype.is_floating):
            return None
        if any(term.is_container or isinstance(self.layouts.get(term), Rows) for term in terms):
            return None
        operands = [Total.SUM if slot in slots else None for slot in range(len(node.inputs))]
        return Split(_without_zeros(node.inputs, operands), (Total.SUM,))

    def _through_bodies(self, node: Node, known: list[Layout]) -> Split | None:
        """Returns the split of a loop, branch or call, or None if it has a batch reduction."""
        if not is_repeatable(node):
            return None
        count, flows = len(node.inputs), [Flow(it, is_body=True) for it in self.shapes.bodies(node)]
        # Which tensors of each body stand for which slots. A loop's results are its operands.
        first, is_loop = int(node.op in BRANCHES), node.op in LOOPS
        ports = [list(enumerate(flow.program.inputs, first)) for flow in flows]
        for flow, its_ports in list(zip(flows, ports, strict=True))[is_loop:]:
            its_ports += enumerate(flow.program.outputs, 0 if is_loop else count)
        slots: list[Layout] = [
            it if isinstance(it, Rows) and not it.subset else None for it in known
        ]
        if is_loop:
            slots = [a or b for a, b in zip(slots[:count], slots[count:], strict=True)]

        before = None
        while before != slots:
            before = list(slots)
            for flow, its_ports in zip(flows, ports, strict=True):
                flow.spread((tensor, slots[slot]) for slot, tensor in its_ports)
                for slot, tensor in its_ports:
                    slots[slot] = slots[slot] or flow.layouts.get(tensor)

        operands, results = slots[:count], slots[-len(node.outputs) :]
        expected = [[None] if is_loop and flow is flows[0] else results for flow in flows]
        bodies = [
            flow._consistent_body(operands[first:], it)
            for flow, it in zip(flows, expected, strict=True)
        ]
        if not any(slots) or any(operands[:first]) or None in bodies:
            return None
        operands_ = _without_zeros(node.inputs, operands)
        return Split(operands_, tuple(results), bodies=tuple(filter(None, bodies)))

    def _consistent_body(
        self, arguments: Sequence[Layout], results: Sequence[Layout]
    ) -> Body | None:
        """Returns the split body, or None if a tensor's producer and consumer differ in layout."""
        program = self.program
        made = dict(zip(program.inputs, arguments, strict=True))
        for node in program.nodes:
            given = tuple(made[tensor] for tensor in node.inputs)
            if rule_of(node).returns_shapes and any(given):
                self.splits[node] = reading_shapes(node, given)
            split = self.splits.get(node) or whole(node)
            # A random op cannot be split here: every micro-batch would draw the same numbers.
            if (
                split.operands != given
                or split.selection
                or (rule_of(node).draws and any(split.results))
            ):
                return None
            made.update(zip(node.outputs, split.results, strict=True))
        if tuple(map(made.get, program.outputs)) != _without_zeros(program.outputs, results):
            return None
        return Body(program, tuple(arguments), self.splits)


def whole(node: Node) -> Split:
    """Returns the split in which each micro-batch repeats all of the node's work."""
    return Split((None,) * len(node.inputs), (None,) * len(node.outputs))


def reading_shapes(node: Node, operands: Sequence[Layout]) -> Split:
    """Returns the split in which a node reads a micro-batch's shapes, and gives the batch's."""
    sizes = [
        Size(len(operands) + index, (0 if node.op == "Size" else layout.axis,), layout.subset)
        for index, layout in enumerate(operands)
        if isinstance(layout, Rows) and node.op not in ("Rank", "TensorListLength")
    ]
    return Split(tuple(operands), whole(node).results, tuple(sizes))


def is_check(node: Node) -> bool:
    """Whether it only asserts its predicate, which holds for a batch if it does for each part."""
    if node.op not in ("If", "StatelessIf") or len(node.outputs) != 1:
        return False
    if_false, if_true = ({inner.op for inner in body.nodes} for body in node.bodies)
    is_read = any(
        it.op != "Identity" or it.outputs[0].consumers for it in node.outputs[0].consumers
    )
    return not is_read and if_false - _IDLE == {"Assert"} and if_true <= _IDLE


def layout_of(tensor: Value, splits: Mapping[Node, Split]) -> Layout:
    """Returns the layout in which `tensor` is made."""
    node = tensor.producer
    return splits[node].results[node.outputs.index(tensor)] if node and node in splits else None


def _without_zeros(tensors: Sequence[Value], layouts: Sequence[Layout]) -> tuple[Layout, ...]:
    """Drops the `Total.SUM` layout of all-zero tensors: every micro-batch can add them whole."""
    pairs = zip(tensors, layouts, strict=True)
    return tuple(None if it is Total.SUM and _is_zero(tensor) else it for tensor, it in pairs)


def _is_zero(tensor: Value) -> bool:
    node = tensor.producer
    if node is None or not tensor.dtype.is_floating:
        return False
    if node.op in ("Fill", "Identity"):
        return _is_zero(node.inputs[-1])
    constant = node.attributes["value"] if node.op == "Const" else None
    return (constant is not None and not constant.any()) or node.op == "ZerosLike"
