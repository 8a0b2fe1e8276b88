"""Cutting an optimizer's traced update into stages that each need only a few variables.

The update's writes keep their order, and everything else runs just before the first write that
needs it. So global clipping becomes one pass over the gradients for the norm, and each gradient is
scaled only when its variable's turn comes. Large values, such as a clipped gradient, are computed
again by each stage that needs them. Small ones, such as the norm, are computed once and passed on.
"""

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import tensorflow as tf

from oomguard._compat.tensorflow.graphs import called_graph
from oomguard._compat.tensorflow.operations import held_spec
from oomguard._graph.walk import each_after_its_needs
from oomguard._sizes import KIB

LARGE = 4 * KIB
"""A tensor of fewer bytes is not worth moving."""

_READ = "ReadVariableOp"
# Random draws depend on the device and on XLA, and a call or a loop may hide some.
_NOT_PORTABLE = re.compile(r"^(Stateless|Xla)|(Call|While|Case)$")
_BRANCHES = ("then_branch", "else_branch")


@dataclass(frozen=True)
class Stage:
    """Operations that run as one function.

    Attributes:
        outputs: The results that later stages read.
        weights: The names of the inputs that are large variables, and not the optimizer's.
        slots: The names of those that are the optimizer's.
    """

    operations: list[tf.Operation]
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]
    weights: set[str]
    slots: set[str]

    @property
    def large_inputs(self) -> list[tf.Tensor]:
        return [tensor for tensor in self.inputs if bytes_of(tensor) >= LARGE]

    @property
    def is_summary(self) -> bool:
        """Whether all it does is reduce gradients, as for their norm, which any device can do."""
        large = self.large_inputs
        # A long sum of 16-bit floats comes out differently on each kind of device.
        is_precise = all(tensor.dtype in (tf.float32, tf.float64) for tensor in large)
        is_plain = not any(
            _has_effect(op) or _NOT_PORTABLE.search(op.type) for op in self.operations
        )
        is_reduced = all(bytes_of(tensor) < LARGE for tensor in self.outputs)
        return bool(large) and is_precise and is_plain and is_reduced


@dataclass(frozen=True)
class Branch:
    """A `tf.cond`, which holds the whole update under loss scaling or gradient accumulation."""

    operation: tf.Operation
    if_true: "StagedUpdate"
    if_false: "StagedUpdate"


@dataclass(frozen=True)
class StagedUpdate:
    graph: tf.Graph
    steps: list[Stage | Branch]

    def stages(self) -> Iterator[Stage]:
        """Yields every stage, of both sides of each branch."""
        for step in self.steps:
            if isinstance(step, Stage):
                yield step
            else:
                yield from (*step.if_true.stages(), *step.if_false.stages())


def cut_update(graph: tf.Graph, slots: set[str], stage_bytes: int) -> StagedUpdate:
    """Ends each stage soon after it has touched `stage_bytes` of variables and gradients.

    Args:
        slots: The names of the graph's inputs that are the optimizer's state.
    """
    turns = _Turns(graph)
    groups = list(_group(turns, slots, stage_bytes))
    needs = [{t.name: t for op in group for t in turns.needs(op)} for group in groups]
    last_use = {name: place for place, needed in enumerate(needs) for name in needed}
    last_use.update({tensor.name: len(groups) for tensor in map(origin, graph.outputs)})

    steps: list[Stage | Branch] = []
    for place, (group, needed) in enumerate(zip(groups, needs, strict=True)):
        if _is_branch(group[0]):
            steps.append(_cut_branch(group[0], slots, stage_bytes))
            continue
        own = set(group)
        operations = dict.fromkeys(op for turn in group for op in (*turns.repeated(turn), turn))
        inputs = [tensor for tensor in needed.values() if tensor.op not in own]
        outputs = [t for op in group for t in op.outputs if last_use.get(t.name, place) > place]
        variables = {t.name for t in inputs if t.dtype == tf.resource and bytes_of(t) >= LARGE}
        steps.append(Stage(list(operations), inputs, outputs, variables - slots, variables & slots))
    return StagedUpdate(graph, steps)


def side_by_side(update: StagedUpdate, lanes: int) -> list[list[Stage] | Branch]:
    """Returns the update's steps, with up to `lanes` consecutive stages in each list."""
    steps: list[list[Stage] | Branch] = []
    for step in update.steps:
        last = steps[-1] if steps else None
        if isinstance(step, Branch):
            steps.append(step)
        elif isinstance(last, list) and len(last) < lanes:
            last.append(step)
        else:
            steps.append([step])
    return steps


def origin(tensor: tf.Tensor) -> tf.Tensor:
    """Skips identities. Keras passes all gradients through one, which would keep them all alive."""
    while tensor.op.type in ("Identity", "IdentityN"):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def inputs_of(op: tf.Operation) -> list[tf.Tensor]:
    return list(map(origin, op.inputs))


def bytes_of(tensor: tf.Tensor, rows: int = LARGE) -> int:
    """Returns the size of a tensor, or of the variable behind a handle.

    Args:
        rows: Stands for an unknown dimension, such as the rows of a sparse gradient.
    """
    spec = held_spec(tensor) if tensor.dtype == tf.resource else tensor
    known = [rows if size is None else size for size in spec.shape] if spec.shape else [rows]
    return int(tf.TensorShape(known).num_elements() * spec.dtype.size)


class _Turns:
    """The update's "turns": the operations that run exactly once, in order, and their inputs."""

    def __init__(self, graph: tf.Graph) -> None:
        operations = graph.get_operations()
        results = list(map(origin, graph.outputs))
        passed_on = [*results, *(t for op in operations if _is_branch(op) for t in inputs_of(op))]
        self._once = {op for op in operations if _runs_once(op)} | {t.op for t in passed_on}
        ends = [*filter(_has_effect, operations), *(tensor.op for tensor in results)]
        needed = each_after_its_needs(ends, self._earlier)
        self.order = [op for op in needed if op in self._once and op.type != "Placeholder"]
        self._repeated = {turn: self._find_repeated(turn) for turn in self.order}

    def repeated(self, turn: tf.Operation) -> list[tf.Operation]:
        """The operations that its stage must run for it, in order."""
        return self._repeated[turn]

    def needs(self, turn: tf.Operation) -> list[tf.Tensor]:
        """The graph's inputs, and the results of other turns, that it reads."""
        read = [tensor for op in (*self._repeated[turn], turn) for tensor in inputs_of(op)]
        return [tensor for tensor in read if tensor.op in self._once]

    def _earlier(self, op: tf.Operation) -> list[tf.Operation]:
        # Only control edges between stateful operations order a variable's reads and writes.
        controls = op.control_inputs if op.op_def.is_stateful else ()
        after = [other for other in controls if other.op_def.is_stateful]
        return [*(tensor.op for tensor in inputs_of(op)), *after]

    def _find_repeated(self, turn: tf.Operation) -> list[tf.Operation]:
        def sources(op: tf.Operation) -> list[tf.Operation]:
            return [tensor.op for tensor in inputs_of(op) if tensor.op not in self._once]

        return each_after_its_needs(sources(turn), sources)


def _group(turns: _Turns, slots: set[str], stage_bytes: int) -> Iterator[list[tf.Operation]]:
    """Yields the turns of each stage. A branch is alone in its group."""
    touched = [[t for t in turns.needs(op) if bytes_of(t) >= LARGE] for op in turns.order]
    unfinished = _amid_a_variable(turns.order, touched, slots)
    group: list[tf.Operation] = []
    load: dict[str, int] = {}
    for place, turn in enumerate(turns.order):
        is_full = sum(load.values()) >= stage_bytes and bool(touched[place])
        must_end = any(map(_is_branch, [turn, *group[:1]]))
        if group and (must_end or (is_full and place not in unfinished)):
            yield group
            group, load = [], {}
        group.append(turn)
        load.update({t.name: bytes_of(t) for t in touched[place] if t.op.type != _READ})
    if group:
        yield group


def _amid_a_variable(
    turns: Sequence[tf.Operation], touched: Sequence[list[tf.Tensor]], slots: set[str]
) -> set[int]:
    """Returns the places before which a cut would make a tensor cross to the device twice.

    Those lie between two uses of the tensor, with at most one weight and one gradient in between.
    """
    subjects = [
        {t.name for t in tensors if t.op.type == "Placeholder" and not t.dtype.is_integer} - slots
        for tensors in touched
    ]

    def is_one_variable(first: int, last: int) -> bool:
        seen = accumulate((subjects[place] for place in range(first, last + 1)), operator.or_)
        return all(len(names) <= 2 for names in seen)

    places: set[int] = set()
    last_use: dict[str, int] = {}
    for place, turn in enumerate(turns):
        for tensor in touched[place]:
            if tensor.name in last_use and is_one_variable(last_use[tensor.name], place):
                places.update(range(last_use[tensor.name] + 1, place + 1))
        last_use.update({tensor.name: place for tensor in (*touched[place], *turn.outputs)})
    return places


def _cut_branch(operation: tf.Operation, slots: set[str], stage_bytes: int) -> Branch:
    def cut(side: str) -> StagedUpdate:
        graph = called_graph(operation, operation.get_attr(side).name)
        pairs = zip(graph.inputs, inputs_of(operation)[1:], strict=True)
        return cut_update(graph, {own.name for own, t in pairs if t.name in slots}, stage_bytes)

    return Branch(operation, *map(cut, _BRANCHES))


def _is_branch(op: tf.Operation) -> bool:
    return op.type in ("If", "StatelessIf")


def _has_effect(op: tf.Operation) -> bool:
    return bool(op.op_def.is_stateful and op.type != _READ)


def _runs_once(op: tf.Operation) -> bool:
    if op.op_def.is_stateful or op.type == "Placeholder" or _is_branch(op):
        return True
    is_small = all(t.dtype != tf.resource and bytes_of(t) < LARGE for t in op.outputs)
    return is_small and op.type != "Const"
