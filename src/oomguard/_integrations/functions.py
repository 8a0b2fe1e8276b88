"""Guarding the traced functions that a script calls from Python.

Each is sized once for each shape of its inputs. While that leaves memory to spare, a call is
TensorFlow's own. Otherwise a copy of the graph runs as a `GuardedStep`.
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from oomguard._compat.interfaces import why_unsupported
from oomguard._compat.keras import optimizers
from oomguard._compat.keras.updates import taken_apart
from oomguard._compat.tensorflow import calls
from oomguard._compat.tensorflow.calls import may_guard_here
from oomguard._compat.tensorflow.functions import packed_outputs
from oomguard._compat.tensorflow.graphs import operation_types
from oomguard._compat.tensorflow.variables import present_handle
from oomguard._devices.memory import Memory, measure
from oomguard._diagnosis.classify import is_out_of_memory, is_recoverable
from oomguard._execution.batch import Batch
from oomguard._execution.guard import GuardedStep
from oomguard._execution.monitor import Monitor
from oomguard._execution.offload.slots import Moves, home_of
from oomguard._execution.replay import Update, note_update, settings_of, step_of, updates_in
from oomguard._execution.rollback import Snapshot, size_of
from oomguard._execution.stop import release_tensors
from oomguard._footprint.peak import StepMemory
from oomguard._images.scaling import Scaling
from oomguard._integrations.placing import build_slots_that_cannot_fit, device_of
from oomguard._integrations.settings import Settings
from oomguard._ir.effects import COLLECTIVES, is_log
from oomguard._messages import caveat, logger
from oomguard._patching import is_overridden
from oomguard._planning.calibration import Calibration
from oomguard._planning.unguarded_calls import room_to_run_unguarded
from oomguard._report import Reporter, report_or_new
from oomguard._runtime.read import may_have_outside_effect
from oomguard._sizes import KIB
from oomguard._types import ConcreteFunction, Function, Gradient, Nest, Optimizer

_WATCH = "_oomguard_watch"
_MOST_SHAPES = 1024
_MOST_BINDINGS = 4  # Each keeps its variables alive.
_TOO_SMALL_TO_HELP = 64 * KIB
_SECONDS_BETWEEN_READINGS = 0.25  # A GPU's driver takes longer to answer than a small call does.

_Shapes = tuple[tf.TensorShape, ...]
_readings: dict[str, tuple[Memory, float]] = {}


def call_function(
    settings: Settings,
    original: Function,
    function: ConcreteFunction,
    tensor_inputs: list[tf.Tensor],
    captured_inputs: list[tf.Tensor],
) -> Nest:
    """Returns what `original` does for the last three arguments, on the memory that there is."""
    if Moves.count:
        captured_inputs = list(map(present_handle, captured_inputs))
    watch = getattr(function, _WATCH, None)
    if watch is None or watch.settings is not settings:
        if not may_guard_here():
            return original(function, tensor_inputs, captured_inputs)
        watch = _Watch(settings, function, [*tensor_inputs, *captured_inputs])
        setattr(function, _WATCH, watch)
    if not watch.can_guard:
        return original(function, tensor_inputs, captured_inputs)
    return watch.call(original, function, tensor_inputs, captured_inputs)


def call_optimizer(
    settings: Settings,
    name: str,
    original: Function,
    optimizer: Optimizer,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Makes the call. Within a script's own trace, it notes where in the graph the call lies."""
    is_traced = tf.inside_function() and not tf.distribute.has_strategy()
    if not is_traced or is_overridden(optimizer, name, original) or calls.is_within_a_step():
        return original(optimizer, *args, **kwargs)
    args, kwargs = tuple(map(_listed, args)), {key: _listed(it) for key, it in kwargs.items()}
    try:
        gradients, variables, again = taken_apart(name, optimizer, *args, **kwargs)
    except (TypeError, ValueError):
        variables = []
    if not variables:  # Keras says best what is wrong with the arguments.
        return original(optimizer, *args, **kwargs)

    def repeat(others: list[Gradient]) -> object:
        return again(getattr(optimizer, name), others)

    if settings.policy.offload:
        with tf.init_scope():
            build_slots_that_cannot_fit(optimizer, variables)
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())
    result = original(optimizer, *args, **kwargs)
    if added := range(start, len(graph.get_operations())):
        state = settings_of(optimizer, variables)
        note_update(graph, Update(optimizer, variables, gradients, repeat, added, state))
    return result


def _listed(argument: object) -> object:
    return list(argument) if isinstance(argument, Iterator) else argument


class _Watch:
    """Decides how each call of one function runs. It is kept with the function.

    Attributes:
        can_guard: False for a function that replicas take part in, or that creates state.
    """

    def __init__(
        self, settings: Settings, function: ConcreteFunction, inputs: Sequence[tf.Tensor]
    ) -> None:
        self.settings, self.can_guard = settings, False
        self._needs: dict[Hashable, int] = {}
        self._by_ranks = defaultdict[Hashable, Calibration](Calibration)
        self._memory: StepMemory | None = None
        self._guarded: dict[Hashable, GuardedStep] = {}  # By the variables that it is passed.
        self._has_drawn_elsewhere = self._is_seeded = False
        self._lock = threading.RLock()
        try:
            self.can_guard = not why_unsupported() and self._look_into(function, inputs)
        except Exception:
            logger.debug("could not look into the function", exc_info=True)

    def _look_into(self, function: ConcreteFunction, inputs: Sequence[tf.Tensor]) -> bool:
        """Notes what the function uses and changes. Returns whether it can be guarded."""
        graph, kinds = function.graph, operation_types(function.graph)
        has_collectives = any(kind.startswith(COLLECTIVES) for kind in kinds)
        makes_a_resource = any(output.dtype == tf.resource for output in graph.outputs)
        if has_collectives or makes_a_resource or any(map(calls.is_distributed, graph.variables)):
            return False
        self._bind(function, inputs)
        self._has_effects = any(may_have_outside_effect(it) and not is_log(it) for it in kinds)
        self._device = device_of(list(self._variables.values()))
        places = (place for place in range(len(inputs)) if place not in self._variables)
        self._varying = [it for it in places if not graph.inputs[it].shape.is_fully_defined()]
        are_tensors = all(isinstance(it, tf.Tensor) for it in inputs)
        return are_tensors and all(calls.has_a_value(it.handle) for it in self._written)

    def _bind(self, function: ConcreteFunction, inputs: Sequence[tf.Tensor]) -> None:
        """Notes the variables of this call. One that is an argument can differ in the next."""
        updates = updates_in(function.graph)
        state = [it for update in updates for it in optimizers.state_of(update.optimizer)]
        self._variables, self._written = calls.variables_among(function, inputs, state)
        self._bound_to = self._passed(function, inputs)

    def _passed(self, function: ConcreteFunction, inputs: Sequence[tf.Tensor]) -> Hashable:
        count = len(inputs) - len(function.captured_inputs)
        return tuple(id(inputs[place]) for place in self._variables if place < count)

    def _rebind(self, function: ConcreteFunction, inputs: Sequence[tf.Tensor]) -> None:
        if self._bound_to != self._passed(function, inputs):
            self._bind(function, inputs)

    def call(
        self,
        original: Function,
        function: ConcreteFunction,
        arguments: list[tf.Tensor],
        captures: list[tf.Tensor],
    ) -> Nest:
        inputs, before = arguments + captures, None
        shapes = tuple([inputs[place].shape for place in self._varying]) if self._varying else ()
        need = self._needs.get(shapes)
        is_small = need is not None and need <= _TOO_SMALL_TO_HELP
        free = sys.maxsize if is_small else _free_memory(self._device)
        if need is None and not self._sized(shapes).surely_fits(shapes, free) and may_guard_here():
            need = self._need(function, inputs, shapes)
            self._rebind(function, inputs)
            # Only the first call tests the estimate. A snapshot for each would copy every weight.
            before = Snapshot(self._written) if need + size_of(self._written) <= free else None
        is_offloaded = Moves.count and any(map(home_of, self._variables.values()))
        needs_a_guard = (need or 0) > free or is_offloaded or self._is_seeded
        if not (needs_a_guard and (guarded := self._guard(function, inputs))):
            try:
                outputs = original(function, arguments, captures)
                self._has_drawn_elsewhere = True
                return outputs
            except tf.errors.OpError as error:
                if not (is_recoverable(error) and (guarded := self._guard(function, inputs))):
                    raise
                self._needs[shapes] = sys.maxsize
                self._undo(guarded, error, before, inputs)
        del before
        return self._run(guarded, function, inputs)

    def _undo(
        self,
        guarded: GuardedStep,
        error: Exception,
        before: Snapshot | None,
        inputs: list[tf.Tensor],
    ) -> None:
        """Takes back a call that failed with no guard around it, or stops if that is impossible."""
        release_tensors(error)
        if before:
            before.restore()
        with self._lock:
            guarded.note_failure(self._data(inputs))
        is_intact = bool(before or not self._written)
        if self._has_effects or not is_intact:
            guarded.stop(error, weights_intact=is_intact)

    def _sized(self, shapes: _Shapes) -> Calibration:
        """Returns what the last estimate says of other shapes, so that few need their own."""
        return self._by_ranks[tuple(map(len, shapes))] if all(shapes) else Calibration()

    def _need(self, function: ConcreteFunction, inputs: list[tf.Tensor], shapes: _Shapes) -> int:
        """Returns, and remembers, the free bytes with which a call may go unguarded."""
        policy, peak, pool = self.settings.policy, 0, 0
        with self._lock:
            try:
                if policy.plan_ahead:
                    peak, pool = self._estimate(function, inputs)
            except Exception:
                logger.debug("could not estimate the function's memory", exc_info=True)
            if len(self._needs) == _MOST_SHAPES:
                self._needs.clear()
            is_repeatable = not (self._written or self._has_effects)
            need = room_to_run_unguarded(
                peak, pool, policy, is_repeatable, calls.is_compiled(function)
            )
            self._sized(shapes).note_fit(shapes, need)
            return self._needs.setdefault(shapes, need)

    def _estimate(self, function: ConcreteFunction, inputs: list[tf.Tensor]) -> tuple[int, int]:
        memory = self._memory or StepMemory.of(function, jit_compile=calls.is_compiled(function))
        self._memory = memory if self._varying else None
        arguments = Batch(inputs[: len(inputs) - len(function.captured_inputs)])
        peak, pool = memory.peak_and_pool(arguments.shapes, arguments.size)
        there = size_of([it for it in arguments.tensors if self._device in it.backing_device])
        return peak - there, pool - there

    def _guard(self, function: ConcreteFunction, inputs: list[tf.Tensor]) -> GuardedStep | None:
        """Returns what runs the function within the memory, or None if nothing can here."""
        if not may_guard_here():
            return None
        with self._lock:
            self._rebind(function, inputs)
            if self._bound_to not in self._guarded:
                report = report_or_new(self.settings.report)
                scaling = Scaling(refusal="a `tf.function` does not say which inputs are images")
                try:
                    step = step_of(function, self._variables, self._written, self._device)
                    guarded = GuardedStep(step, self.settings.policy, Monitor(report), scaling)
                    trace = guarded.executor_for(Batch(self._data(inputs))).traces.deferred
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    logger.debug("could not copy the function", exc_info=error)
                    reason = f"`{function.graph.name}` cannot be copied ({type(error).__name__})"
                    Reporter(report).event("unguarded", reason=reason)
                    self.can_guard = False
                    return None
                # The copy's kernels have sequences of their own, so all calls must now use it.
                self._is_seeded = trace.has_seeded_kernel
                self._has_drawn_elsewhere |= bool(self._guarded)
                if len(self._guarded) == _MOST_BINDINGS:
                    del self._guarded[next(iter(self._guarded))]
                self._guarded[self._bound_to] = guarded
            return self._guarded[self._bound_to]

    def _run(
        self, guarded: GuardedStep, function: ConcreteFunction, inputs: list[tf.Tensor]
    ) -> Nest:
        with self._lock:
            if self._is_seeded and self._has_drawn_elsewhere:
                guarded.accept(caveat("random-draws"))
            return packed_outputs(function, guarded(self._data(inputs)))

    def _data(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return [tensor for place, tensor in enumerate(inputs) if place not in self._variables]


def _free_memory(device: str) -> int:
    memory, read_at = _readings.get(device, (None, 0.0))
    if memory is None or time.monotonic() - read_at > _SECONDS_BETWEEN_READINGS:
        _readings[device] = (memory := measure(device)), time.monotonic()
    if memory.in_use is None:
        return memory.capacity
    allocator = "CPU:0" if "CPU" in memory.device else memory.device
    return memory.capacity - calls.bytes_in_use(allocator)
