"""A Keras model's three steps, guarded, in the form that its `train_function` and the like have."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from oomguard._compat.keras import models, optimizers
from oomguard._compat.tensorflow.functions import unwrapped
from oomguard._compat.tensorflow.replicas import real_strategy
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._diagnosis.facts import Facts
from oomguard._errors import OutOfMemoryError
from oomguard._execution.guard import GuardedStep
from oomguard._execution.microbatch.outputs import to_host
from oomguard._execution.monitor import Monitor
from oomguard._execution.predictions import join_all, mark_batch_axes
from oomguard._execution.replicas import DistributedStep, why_unguardable_under
from oomguard._execution.step import Phase, Step
from oomguard._execution.stop import facts_of
from oomguard._footprint.variables import size_model
from oomguard._images.scaling import Scaling
from oomguard._integrations.placing import build_slots_that_cannot_fit, device_of
from oomguard._messages import logger
from oomguard._policy import Policy
from oomguard._types import Model, Nest

PHASES: dict[str, Phase] = {"train": "train", "test": "evaluate", "predict": "predict"}
"""By the word in the names of Keras' methods, which this module calls the mode."""


def why_unguardable(model: Model, mode: str) -> str | None:
    if models.overrides(model, f"make_{mode}_function"):
        return f"the model has a `make_{mode}_function` of its own"
    strategy = real_strategy(model.distribute_strategy)
    return why_unguardable_under(strategy) if strategy else None


def build_slots_ahead(model: Model) -> None:
    """Builds those that cannot fit, before a callback that restores a backup would."""
    is_plain = not (models.overrides(model, "train_step") or model.run_eagerly)
    if model.built and is_plain and not real_strategy(model.distribute_strategy):
        build_slots_that_cannot_fit(model.optimizer, model.trainable_variables)


class GuardedFunction:
    """Stands in for `model.{mode}_function`."""

    def __init__(
        self,
        model: Model,
        mode: str,
        policy: Policy,
        monitor: Monitor,
        scaling: Scaling,
        *,
        is_validation: bool,
    ) -> None:
        self._model, self._mode = model, mode
        self._element_spec: Nest = None
        step = describe_step(model, mode, scaling, is_validation, lambda: self._element_spec)
        self._step: GuardedStep | DistributedStep
        self._is_first_call = True
        self._steps_per_call = models.counting_steps_per_call(model, mode)
        if strategy := real_strategy(model.distribute_strategy):
            self._step = DistributedStep(strategy, step, policy, monitor, scaling)
            self._join_logs = models.logs_across_replicas(model)
        else:
            # Kept with Keras' own function's traces: for later runs, until the next `compile`.
            kept = vars(getattr(model, f"{mode}_function")).setdefault("_oomguard_executors", {})
            executors = kept.setdefault(step.eager, [])
            self._step = GuardedStep(step, policy, monitor, scaling, executors)
        self.reporter, self.release = self._step.reporter, self._step.release

    def __call__(self, source: Any) -> Nest:
        outputs = []
        if self._is_first_call:
            self._element_spec = models.traced_spec(self._model, source)
        try:
            for batch in models.batches_of(self._model, self._mode, source, self._steps_per_call()):
                outputs.append(self._run(batch))
        except Exception as error:
            if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
                raise
            # The data source ran out of memory. The batch is lost, and no split would help.
            self._step.stop(error)
        if not outputs:
            raise StopIteration
        if self._mode == "train" and self._is_first_call:
            models.lend_graph_to_tensorboard(self._model, self._step.graph)
        is_one_of_several, self._is_first_call = len(outputs) > 1 or not self._is_first_call, False
        if self._mode != "predict":
            return outputs[-1]
        if is_one_of_several and isinstance(self._step, GuardedStep):
            mark_batch_axes(outputs[-1], self._step.batch_axes())
        return join_all(outputs) if len(outputs) > 1 else outputs[0]

    def _run(self, batch: Nest) -> Nest:
        if self._mode == "predict":
            outputs = to_host(self._step(batch))
            return join_all(outputs) if isinstance(self._step, DistributedStep) else outputs
        outputs = self._step(batch)
        if isinstance(self._step, GuardedStep):
            return outputs
        running = self._step.running_outputs or [False] * len(tf.nest.flatten(outputs[0]))
        return self._join_logs(outputs, running)


def describe_step(
    model: Model, mode: str, scaling: Scaling, is_validation: bool, element_spec: Callable[[], Nest]
) -> Step:
    """Returns `model.{mode}_step`, with what the guard needs to know about it."""
    method = getattr(model, f"{mode}_step")
    function, wants_xla = unwrapped(method)
    overridden = [f"{mode}_step"] + (["compute_loss"] if mode != "predict" else [])
    overridden = [name for name in overridden if models.overrides(model, name)]

    stateful = models.stateful_layers(model)
    found = models.optimizers_of(model) if mode == "train" else []
    return Step(
        function=function,
        name=overridden[-1] if overridden else "compile",
        phase=PHASES[mode],
        optimizers=found,
        jit_compile=bool(model.jit_compile or wants_xla),
        is_validation=is_validation,
        eager=bool(model.run_eagerly or tf.config.functions_run_eagerly()),
        autograph=function is not method or models.uses_autograph(model),
        why_not_split=f"`{stateful[0]}` keeps a state for each row" if stateful else None,
        device=device_of(models.weights_of(model) if model.built else []),
        has_peers=any(map(optimizers.reduces_across_processes, found)),
        element_spec=element_spec,
        relaxes_shapes=True,
        output_meters=lambda: models.output_meters(model),
        layer_names=lambda: [layer.name for layer in models.layers_of(model)],
        surroundings=lambda: models.any_input_size(model) if scaling.scale else nullcontext(),
        model_facts=lambda: _model_facts(model, mode),
    )


def _model_facts(model: Model, mode: str) -> Facts:
    try:
        facts = facts_of(size_model(model), getattr(model, "optimizer", None))
    except Exception:
        logger.debug("could not size the model", exc_info=True)
        return {}
    return facts if mode == "train" else {**facts, "optimizer_slots": 0, "gradients": 0}
