"""`@oomguard.step`: the same guard around a hand-written `GradientTape` step."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import tensorflow as tf

from oomguard._compat.keras import optimizers as optimizer_tools
from oomguard._compat.keras.data import as_tensor
from oomguard._compat.tensorflow.functions import unwrapped
from oomguard._compat.tensorflow.replicas import per_replica, real_strategy
from oomguard._devices.memory import training_device
from oomguard._execution.guard import GuardedStep
from oomguard._execution.monitor import Monitor
from oomguard._execution.replicas import DistributedStep
from oomguard._execution.signature import constants_of
from oomguard._execution.step import Step
from oomguard._images.scaling import Scaling
from oomguard._policy import Policy, policy_or_default
from oomguard._report import Report
from oomguard._types import Function, Optimizer


def step(
    *optimizers: Optimizer, policy: Policy | None = None, jit_compile: bool = False
) -> Callable[[Function], "GuardedLoopStep"]:
    """Guards a function that computes gradients from a batch and applies them with `optimizers`.

    It takes the place of `@tf.function`. The first axis of the tensor or array arguments is the
    batch. If that has to be split, the step still returns what it would for the whole batch.

    With no optimizer, it guards a forward pass, and runs an input that is too large in tiles.

    >>> weight, optimizer = tf.Variable(0.0), tf.keras.optimizers.SGD(0.25)
    >>> @step(optimizer)
    ... def train_step(targets):
    ...     with tf.GradientTape() as tape:
    ...         loss = tf.reduce_mean((weight - targets) ** 2)
    ...     optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    ...     return loss
    >>> float(train_step(tf.constant([1.0, 3.0]))), float(weight), train_step.report.exact
    (5.0, 1.0, True)
    """
    if not all(hasattr(given, "apply_gradients") for given in optimizers):
        raise TypeError(
            "`oomguard.step` takes the optimizers that the step calls, as in "
            f"`@oomguard.step(optimizer)`, or `@oomguard.step()` for none. Received: {optimizers!r}"
        )
    chosen = policy_or_default(policy)
    return lambda function: GuardedLoopStep(function, optimizers, chosen, jit_compile)


class GuardedLoopStep:
    """A guarded step function.

    Attributes:
        report: What has been done over all its calls.
    """

    def __init__(
        self,
        function: Function,
        optimizers: tuple[Optimizer, ...],
        policy: Policy,
        jit_compile: bool,
    ) -> None:
        python, wants_xla = unwrapped(function)
        functools.update_wrapper(self, python)
        self.report = Report()
        self._python, self._optimizers = python, optimizers
        self._policy, self._jit_compile = policy, jit_compile or wants_xla
        self._strategy = real_strategy(
            optimizer_tools.strategy_of(optimizers[0])
            if optimizers
            else tf.distribute.get_strategy()
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f"`{self._python.__name__}` was called inside a `tf.function`, where no error can "
                "be caught. Call it from Python: it compiles itself, and runs on every replica."
            )
        if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
            self._strategy = self._strategy or replica.strategy
            return replica.merge_call(lambda _, *a, **k: self(*a, **k), args, kwargs)

        data = tf.nest.map_structure(as_tensor, (args, kwargs))
        outputs = self._guarded(data, constants_of(data))
        return per_replica(outputs) if self._strategy else outputs

    @functools.cached_property
    def _guarded(self) -> GuardedStep | DistributedStep:
        python = self._python
        described = Step(
            function=lambda data: python(*data[0], **data[1]),
            name=python.__name__,
            phase="train" if self._optimizers else "predict",
            device=training_device(),
            optimizers=self._optimizers,
            jit_compile=self._jit_compile,
            eager=tf.config.functions_run_eagerly(),
            has_peers=any(map(optimizer_tools.reduces_across_processes, self._optimizers)),
        )
        scaling = Scaling(refusal="`@oomguard.step` cannot tell which arguments are images")
        arguments = described, self._policy, Monitor(self.report), scaling
        return (
            DistributedStep(self._strategy, *arguments)
            if self._strategy
            else GuardedStep(*arguments)
        )
