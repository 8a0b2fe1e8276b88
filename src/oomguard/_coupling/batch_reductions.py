"""Finding the operations that a message about coupled samples should name."""

from oomguard._coupling.placement import Placement
from oomguard._ir.layout import Rows
from oomguard._ir.program import Node, Value
from oomguard._ops.rules import rule_of


def first_batch_reduction(placement: Placement) -> Node | None:
    """Returns the first operation that combines samples, upstream of the largest whole tensor."""
    shapes, splits = placement.shapes, placement.splits
    origins: dict[Node, Node | None] = {}
    from_samples = set(placement.start)
    for node in placement.nodes:
        reads = [it for it in node.inputs if it in from_samples and it not in placement.sizes]
        if reads and not rule_of(node).returns_shapes:
            from_samples.update(it for it in node.outputs if not it.is_resource)
            earlier = [origins.get(it.producer) for it in reads if it.producer]
            own = None if node in placement.separable else node
            origins[node] = min(filter(None, earlier), key=lambda it: it.position, default=own)
    whole = [node for node, origin in origins.items() if origin and node not in splits]
    largest = max(whole, key=lambda node: sum(map(shapes.bytes, node.outputs)), default=None)
    return largest and origins[largest]


def outer_product(placement: Placement) -> Node | None:
    """Returns an operation that broadcasts predictions against labels, to samples by samples.

    That is usually a shape bug, such as labels of shape (N, 2) against predictions of (N, 1, 2). A
    real pairwise loss compares predictions with predictions, and labels with labels.
    """

    def batch_axis(tensor: Value) -> int | None:
        """Returns the only axis of the batch's length, counted from the right as in broadcasts."""
        shape, rows = placement.shapes.of(tensor) or (), placement.layouts.get(tensor)
        is_clear = isinstance(rows, Rows) and shape.count(placement.shapes.samples) == 1
        return shape.index(placement.shapes.samples) - len(shape) if is_clear else None

    for node in placement.nodes:
        if rule_of(node).is_elementwise and len(node.inputs) == 2 and "gradient" not in node.name:
            first, second = map(batch_axis, node.inputs)
            is_learned = {tensor.producer in placement.learned for tensor in node.inputs}
            if first and second and first != second and len(is_learned) == 2:
                return node
    return None
