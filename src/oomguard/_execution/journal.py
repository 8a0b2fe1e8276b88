"""Making each effect happen once for a batch, however many attempts the batch takes.

A rollback restores variables. It cannot put an element back into an iterator, or undo a call of
Python. So each such operation records its results, and a later attempt replays those in its place.
"""

from collections import Counter
from collections.abc import Container, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import tensorflow as tf

from oomguard._compat.tensorflow.functions import packed_outputs
from oomguard._compat.tensorflow.host import HOST
from oomguard._compat.tensorflow.operations import copy_handle_data
from oomguard._compat.tensorflow.replicas import copies_of
from oomguard._compat.tensorflow.variables import (
    BareVariable,
    restore_value,
    shared_value,
    temporary_variable,
)
from oomguard._ir import effects
from oomguard._ir.program import LOOPS, Node, Program, Value
from oomguard._ir.walk import reach
from oomguard._messages import Caveat, caveat
from oomguard._runtime.emit import Emitted, emit, emit_node, with_traced_shapes
from oomguard._types import ConcreteFunction, Nest

_NONE = -1


class _Entry(NamedTuple):
    """One operation's place in the journal.

    Attributes:
        record: An optional, which has the results once the operation has run.
        states: Optionals with the variables that it has left, by their ids. Traces differ in what
            they write, and so in what their rollback takes back.
        follows_a_draw: Whether they depend on random numbers that no other attempt will draw.
    """

    number: int
    node: Node
    record: BareVariable
    states: dict[tuple[int, ...], BareVariable]
    follows_a_draw: bool


class Journal:
    """The effects that the present batch has had. All traces of a step share one."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._variables: dict[int, tf.Variable] = {}

    def copy_of(
        self,
        function: ConcreteFunction,
        program: Program,
        written: Sequence[tf.Variable],
        used_by_python: Sequence[tf.Variable],
        arguments: Nest,
    ) -> Nest:
        """Traces `function` again, with its outside effects in program order and recorded.

        A record includes those `written` variables that the effect may change, since a rollback
        takes that change back.
        """
        graph = tf.compat.v1.get_default_graph()
        flat = tf.nest.flatten(arguments, expand_composites=True)
        outer = dict(zip(program.inputs[len(flat) :], function.captured_inputs, strict=True))
        by_handle = {id(variable.handle): variable for variable in copies_of(function.variables)}
        variables = {it: by_handle[id(outer[it])] for it in outer if id(outer[it]) in by_handle}
        for variable in variables.values():
            graph.watch_variable(variable)
        changing = set(map(id, written))
        entries = self._entries_for(program.traced, set(variables))

        def lower(node: Node, inputs: list[tf.Tensor], after: Sequence[tf.Operation]) -> Emitted:
            if node in entries:
                used = [variables.get(handle) for handle in effects.resources_of(node)]
                used += used_by_python if effects.calls_python(node) else ()
                writes = [variable for variable in used if id(variable) in changing]
                with tf.control_dependencies(after):
                    emitted = self._once(node, inputs, writes, entries[node])
            else:
                emitted = emit_node(node, inputs, after)
            for value, result in zip(node.outputs, emitted.results, strict=True):
                copy_handle_data(value.source, result)
            return with_traced_shapes(node, emitted)

        given = [*flat, *map(graph.capture, outer.values())]
        waits = effects.running_alone(program.traced, entries)
        return packed_outputs(function, emit(program, given, lower, waits))

    def doubts(self, error: Exception) -> list[Caveat]:
        """Returns why another attempt could not go on from the effects of one that has failed."""
        found = []
        for number, node, record, _, follows_a_draw in self._entries.values():
            # Python code that has raised the error itself has not done its work.
            has_raised = "PyFunc" in node.op and "Traceback (most recent call last)" in str(error)
            if number == int(shared_value(self._running)) and not has_raised:
                reason = "the step failed while it ran"
                found.append(caveat("repeated-effect", name=node.name, reason=reason))
            elif follows_a_draw and _is_filled(record):
                reason = "its result depends on random numbers that cannot be drawn again"
                found.append(caveat("repeated-effect", name=node.name, reason=reason))
        return found

    def clear(self) -> None:
        """Forgets the effects, so that the next call has them anew."""
        if self._entries:
            with tf.device(HOST):
                restore_value(self._running, tf.constant(_NONE, tf.int64))
                nothing = tf.raw_ops.OptionalNone()
                for entry in self._entries.values():
                    for record in (entry.record, *entry.states.values()):
                        restore_value(record, nothing)

    @cached_property
    def _running(self) -> BareVariable:
        """The number of the entry whose operation has begun and not ended."""
        with tf.init_scope(), tf.device(HOST):
            return temporary_variable(tf.constant(_NONE, tf.int64))

    def _entries_for(self, nodes: Sequence[Node], variables: set[Value]) -> dict[Node, _Entry]:
        """Returns one for each outside effect, and for each read of what those change."""
        # A loop's record would keep all that it made alive, which its prints are not worth.
        outside = {
            node
            for node in filter(effects.has_outside_effect, nodes)
            if not (node.op in LOOPS and effects.only_logs(node))
        }
        changed = {it for node in outside for it in effects.resources_of(node) if not it.producer}
        changed -= variables
        drawn = reach(
            filter(effects.draws_in_kernel, nodes),
            lambda node: [later for tensor in node.outputs for later in tensor.consumers],
        )
        entries, seen = {}, Counter[Hashable]()
        for node in nodes:
            if node in outside or changed.intersection(effects.resources_of(node)):
                # Another trace of the step has the same operations, perhaps under other names.
                kind = node.op, *(tensor.dtype for tensor in node.outputs)
                seen[kind] += 1
                if (key := (kind, seen[kind])) not in self._entries:
                    matters = node in drawn and bool(node.outputs) and not effects.only_logs(node)
                    self._entries[key] = _Entry(len(self._entries), node, _blank(), {}, matters)
                entries[node] = self._entries[key]
        return entries

    def _once(
        self, node: Node, inputs: list[tf.Tensor], writes: list[tf.Variable], entry: _Entry
    ) -> Emitted:
        """Traces a branch that runs the operation and records it, unless it has a record."""
        kept = [place for place, value in enumerate(node.outputs) if not value.is_resource]
        # A print or a read that may come twice is no reason to stop a run.
        number = _NONE if effects.only_logs(node) else entry.number
        running, own = self._running, {id(variable): variable for variable in writes}
        if own and tuple(own) not in entry.states:
            entry.states[tuple(own)] = _blank()
            self._variables |= own

        def run() -> list[tf.Tensor]:
            begun = restore_value(running, tf.constant(number, tf.int64))
            capture = tf.compat.v1.get_default_graph().capture
            made, finished = emit_node(node, list(map(capture, inputs)), [begun])
            results = [tf.constant(True), *(made[place] for place in kept)]
            with tf.control_dependencies(finished):
                stored = [_store(entry.record, results)]
                if own:
                    stored += [
                        _store(entry.states[tuple(own)], list(map(shared_value, own.values())))
                    ]
            with tf.control_dependencies(stored):
                ended = restore_value(running, tf.constant(_NONE, tf.int64))
            with tf.control_dependencies([ended]):
                return list(map(tf.identity, results))

        def replay() -> list[tf.Tensor]:
            specs = [tf.TensorSpec([], tf.bool), *(node.outputs[it].source for it in kept)]
            restored = [self._restore(state, ids, own) for ids, state in entry.states.items()]
            with tf.control_dependencies(restored):
                return list(map(tf.identity, _contents(entry.record, specs)))

        end, *results = tf.cond(_is_filled(entry.record), replay, run)
        # Only a loop returns resources, and those are its own operands.
        made = dict(zip(kept, results, strict=True))
        outputs = [made[at] if at in made else inputs[at] for at in range(len(node.outputs))]
        return Emitted(outputs, [tf.identity(end).op])

    def _restore(self, state: BareVariable, ids: Sequence[int], own: Container[int]) -> tf.Tensor:
        """Traces a branch that sets the variables with `own` ids to `state`, if it has a value."""
        variables = [self._variables[it] for it in ids]

        def restore() -> tf.Tensor:
            pairs = zip(variables, _contents(state, variables), strict=True)
            with tf.control_dependencies([restore_value(*it) for it in pairs if id(it[0]) in own]):
                return tf.identity(True)

        return tf.cond(_is_filled(state), restore, lambda: tf.constant(False))


def _blank() -> BareVariable:
    with tf.init_scope(), tf.device(HOST):
        return temporary_variable(tf.raw_ops.OptionalNone())


def _is_filled(record: BareVariable) -> tf.Tensor:
    return tf.raw_ops.OptionalHasValue(optional=shared_value(record))


def _store(record: BareVariable, tensors: Sequence[tf.Tensor]) -> tf.Operation:
    return restore_value(record, tf.raw_ops.OptionalFromValue(components=tensors))


def _contents(record: BareVariable, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    types, shapes = [it.dtype for it in like], [it.shape for it in like]
    optional = shared_value(record)
    return tf.raw_ops.OptionalGetValue(optional=optional, output_types=types, output_shapes=shapes)
