"""Finding the loops over time that keep something from every step for their gradient."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oomguard._ir.effects import is_repeatable, resources_of
from oomguard._ir.program import LOOPS, Node, Program, Value, origin_of, producers
from oomguard._ops.recurrent import CUDNN_RNN_GRADIENTS, CUDNN_RNNS

# The operands that every `tf.while_loop` begins with. A gradient's has its forward count next.
COUNTER, MOST_ITERATIONS, FORWARD_COUNT = 0, 1, 2


class Recurrence(NamedTuple):
    """A `While` or a cuDNN layer, with the nodes that compute its gradients.

    Attributes:
        kept: The places of its results that only those nodes read: lists, or the reserve space.
    """

    forward: Node
    gradients: tuple[Node, ...]
    kept: tuple[int, ...]


def find_recurrences(program: Program) -> list[Recurrence]:
    """Returns those that can run again a segment at a time, from the state at its start."""
    candidates = (it for it in program.nodes if it.op in LOOPS | CUDNN_RNNS)
    found = (_of_loop(node) if node.op in LOOPS else _of_cudnn(node) for node in candidates)
    return [it for it in found if it and it.gradients and _can_run_again(it, program)]


def _can_run_again(recurrence: Recurrence, program: Program) -> bool:
    """Whether it has no effect, and its variables keep their values until its last gradient."""
    forward, order = recurrence.forward, program.traced
    if not all(map(is_repeatable, (forward, *recurrence.gradients))):
        return False
    handles = set(resources_of(forward))
    between = order[order.index(forward) : max(map(order.index, recurrence.gradients))]
    return all(it.producer is None for it in handles) and all(
        is_repeatable(node) for node in between if not handles.isdisjoint(resources_of(node))
    )


def segment_length(steps: int, state_bytes: int, kept_bytes: int, most: int) -> int:
    """Returns the steps in a segment that keeps up to `most` bytes.

    It is never so short that the saved states take more than that saves. It is a power of two, so
    that sequences of similar length share a trace.

    >>> [segment_length(4000, 2, kept_bytes=32 * 4000, most=most) for most in (1, 5000)]
    [8, 128]
    """
    leanest = math.sqrt(max(state_bytes, 1) / max(kept_bytes, 1))
    share = min(max(leanest, most / max(kept_bytes, 1)), 1)
    return 2 ** int(math.log2(max(steps * share, 1)))


def changing(loop: Node) -> list[int]:
    """Returns the places of the loop's variables that an iteration does not just pass on."""
    body = loop.bodies[1]
    return [at for at, it in enumerate(body.outputs) if origin_of(it) is not body.inputs[at]]


def pushed_item(loop: Node, place: int) -> Value:
    """Returns what each iteration adds to one of the lists that a recurrence keeps."""
    (push,) = producers([origin_of(loop.bodies[1].outputs[place])])
    return push.inputs[1]


def state_of(recurrence: Recurrence) -> list[int]:
    """Returns the places of the operands that a segment must start from."""
    forward = recurrence.forward
    if forward.op in CUDNN_RNNS:
        return [1, 2]
    return [place for place in changing(forward) if not forward.inputs[place].is_container]


def _of_loop(loop: Node) -> Recurrence | None:
    body, lists = loop.bodies[1], [it for it in changing(loop) if loop.inputs[it].is_container]
    readers = {place: list(_readers(loop.outputs[place])) for place in lists}
    kept = [it for it in lists if _is_kept(loop, it) and all(_is_gradient(loop, readers[it]))]
    # A segment runs again without the other lists' items, so the body may only write to those.
    if not all(_is_only_written(body, place) for place in lists if place not in kept):
        return None
    gradients = dict.fromkeys(node for place in kept for node in readers[place])
    is_plain = all(_only_pops(it, loop.outputs[place]) for place in kept for it in readers[place])
    return Recurrence(loop, tuple(gradients), tuple(kept)) if is_plain else None


def _is_only_written(body: Program, place: int) -> bool:
    """Whether that list goes through the body by writes alone, with no other reader on the way."""
    items, result = body.inputs[place], origin_of(body.outputs[place])
    while items is not result:
        readers = list(_readers(items))
        if [node.op for node in readers] != ["TensorListSetItem"]:
            return False
        (items,) = readers[0].outputs
    returns = sum(origin_of(it) is result for it in body.outputs)
    return returns == 1 and not any(_readers(result))


def _is_kept(loop: Node, place: int) -> bool:
    """Whether that variable starts as an empty list, and gains one item in each iteration."""
    body, start = loop.bodies[1], origin_of(loop.inputs[place]).producer
    push, uses = origin_of(body.outputs[place]).producer, list(_readers(body.inputs[place]))
    is_pushed = push is not None and push.op == "TensorListPushBack" and uses == [push]
    return is_pushed and start is not None and start.op == "EmptyTensorList"


def _is_gradient(loop: Node, nodes: Sequence[Node]) -> Iterator[bool]:
    for node in nodes:
        is_loop = node.op in LOOPS and len(node.inputs) > FORWARD_COUNT
        yield is_loop and origin_of(node.inputs[FORWARD_COUNT]) is loop.outputs[COUNTER]


def _only_pops(gradient: Node, items: Value) -> bool:
    """Whether each iteration takes one of `items`, and nothing reads what is left."""
    places = [at for at, it in enumerate(gradient.inputs) if origin_of(it) is items]
    uses = [node.op for at in places for node in _readers(gradient.bodies[1].inputs[at])]
    is_read = any(node for at in places for node in _readers(gradient.outputs[at]))
    return uses == ["TensorListPopBack"] and not is_read


def _of_cudnn(layer: Node) -> Recurrence | None:
    kept = tuple(range(3, len(layer.outputs)))
    readers = tuple(dict.fromkeys(it for place in kept for it in _readers(layer.outputs[place])))
    is_one_way = layer.attributes["direction"] == b"unidirectional"
    is_plain = is_one_way and all(node.op in CUDNN_RNN_GRADIENTS for node in readers)
    return Recurrence(layer, readers, kept) if is_plain else None


def _readers(value: Value) -> Iterator[Node]:
    for node in value.consumers:
        yield from _readers(node.outputs[0]) if node.op == "Identity" else [node]
