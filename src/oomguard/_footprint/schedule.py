"""The order in which TensorFlow's executor runs a program's nodes, and which of them overlap."""

import heapq
import math
import random
from collections import deque
from collections.abc import Mapping, Sequence

from oomguard._footprint import kernels, processor
from oomguard._footprint.liveness import Order, Timeline
from oomguard._footprint.shapes import Sized
from oomguard._ir.program import Node

TYPICAL_BATCH = 128
"""One order, found at this batch size, serves all sizes, so that the peak grows steadily."""

_RACES = 6
# Time is counted in passes over one element. Only rough ratios matter.
_PRODUCTS_PER_PASS = 16
# Against a matrix product. A gradient unfolds its images, and a depthwise filter reuses little.
_GRADIENT_OVERHEAD, _DEPTHWISE_OVERHEAD = 2, 6
_PASSES_PER_RANDOM_NUMBER = 6
_WORTH_A_THREAD = 4000


def spread_over_threads(sized: Sized, cautious: bool = False) -> Order | None:
    """Returns the order in which a CPU would run it. A GPU has one stream, and XLA its own order.

    The threads interleave differently in every step. This simulates a few orders and takes the one
    with the median peak or, if `cautious`, the second highest, since the highest may be an outlier.
    """
    program = sized.program
    if program.compiled or not processor.runs_on_cpu():
        return None
    successors: dict[Node, list[Node]] = {node: [] for node in program.nodes}
    for node in program.nodes:
        for predecessor in node.predecessors():
            successors[predecessor].append(node)
    durations = {node: duration(node, sized) for node in program.nodes}
    orders = [_race(successors, durations, random.Random(seed)) for seed in range(_RACES)]
    orders.sort(key=lambda order: Timeline(sized, order=order).peak)
    return orders[-2 if cautious else (_RACES - 1) // 2]


def _race(
    successors: Mapping[Node, Sequence[Node]], durations: Mapping[Node, float], rng: random.Random
) -> Order:
    """Simulates one run. A thread runs the quick nodes it unblocks, and shares the slow ones."""
    waiting = {node: len(node.predecessors()) for node in successors}
    idle = deque(range(processor.operations_at_once()))
    own: list[deque[Node]] = [deque() for _ in idle]
    offered: list[deque[Node]] = [deque() for _ in idle]
    running: list[tuple[float, int, int]] = []
    schedule: list[tuple[Node, int]] = []
    now = 0.0

    def unblock(node: Node, thread: int) -> None:
        (own if durations[node] < _WORTH_A_THREAD else offered)[thread].append(node)

    def next_for(thread: int) -> Node | None:
        if own[thread]:
            return own[thread].popleft()
        if offered[thread]:
            return offered[thread].pop()
        return next((queue.popleft() for queue in offered if queue), None)

    for root in (node for node in successors if not waiting[node]):
        unblock(root, 0)
    while True:
        while idle and (node := next_for(idle[0])):
            end = now + durations[node] * rng.uniform(0.5, 1.5)
            heapq.heappush(running, (end, len(schedule), idle.popleft()))
            schedule.append((node, 0))
        if not running:
            return dict(schedule)
        now, position, thread = heapq.heappop(running)
        finished, _ = schedule[position]
        schedule[position] = finished, len(schedule) - 1
        for successor in successors[finished]:
            waiting[successor] -= 1
            if not waiting[successor]:
                unblock(successor, thread)
        idle.appendleft(thread)


def duration(node: Node, sized: Sized) -> float:
    """Returns roughly how long `node` takes, in passes over one element."""
    if node.bodies:
        bodies, turns = sized.inner[node]
        return turns * max(sum(duration(n, body) for n in body.program.nodes) for body in bodies)
    if node.op in kernels.INSTANT:
        return 1
    inputs = [sized.facts[tensor] for tensor in node.inputs]
    sizes = [fact.elements for fact in inputs] + [sized.facts[out].elements for out in node.outputs]
    products = 0.0
    if node.op in kernels.MATRIX_PRODUCTS:
        products = math.sqrt(math.prod(sizes))
    elif node.op in kernels.CONVOLUTIONS:
        # Every result of the forward convolution takes one product for each weight of its filter.
        kernel, result = kernels.CONVOLUTIONS[node.op]
        facts = [*inputs, sized.facts[node.outputs[0]]]
        filters = (facts[kernel].shape or (1,))[-1] or 1
        products = facts[result].elements * facts[kernel].elements / filters
        products *= _GRADIENT_OVERHEAD if "Backprop" in node.op else 1
    elif node.op in kernels.DEPTHWISE_CONVOLUTIONS:
        kernel, result = kernels.DEPTHWISE_CONVOLUTIONS[node.op]
        facts = [*inputs, sized.facts[node.outputs[0]]]
        window = math.prod(size or 1 for size in (facts[kernel].shape or ())[:2])
        products = facts[result].elements * window * _DEPTHWISE_OVERHEAD
    elif "Random" in node.op:
        return sum(sizes) * _PASSES_PER_RANDOM_NUMBER
    return sum(sizes) / 2 + products / _PRODUCTS_PER_PASS
