"""A Keras model's three steps, guarded, in the form that its `train_function` and the like have."""

from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from oomguard._compat.keras import models, optimizers
from oomguard._compat.keras.version import keras_of
from oomguard._compat.tensorflow.functions import unwrapped
from oomguard._compat.tensorflow.replicas import real_strategy
from oomguard._devices.memory import training_device
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._errors import OutOfMemoryError
from oomguard._execution.guard import GuardedStep
from oomguard._execution.microbatch.outputs import concatenate, to_host
from oomguard._execution.monitor import Monitor
from oomguard._execution.replicas import DistributedStep, can_guard
from oomguard._execution.step import Phase, Step
from oomguard._execution.stop import facts_of
from oomguard._footprint.variables import size_model
from oomguard._images.scaling import Scaling
from oomguard._messages import logger
from oomguard._policy import Policy

PHASES: dict[str, Phase] = {"train": "train", "test": "evaluate", "predict": "predict"}
"""By the word in the names of Keras' methods, which this module calls the mode."""


def why_unguardable(model: Any, mode: str) -> str | None:
    if models.overrides(model, f"make_{mode}_function"):
        return f"the model has a `make_{mode}_function` of its own"
    strategy = real_strategy(model.distribute_strategy)
    if strategy and not can_guard(strategy):
        return f"batches cannot be split safely under {type(strategy).__name__}"
    return None


class GuardedFunction:
    """Stands in for `model.{mode}_function`."""

    def __init__(
        self,
        model: Any,
        mode: str,
        policy: Policy,
        monitor: Monitor,
        scaling: Scaling,
        *,
        is_validation: bool,
    ) -> None:
        self._model, self._mode = model, mode
        step = _describe(model, mode, scaling, is_validation)
        self._step: GuardedStep | DistributedStep
        self._synchronised_logs, self._is_first_call = None, True
        if strategy := real_strategy(model.distribute_strategy):
            self._step = DistributedStep(strategy, step, policy, monitor, scaling)
            if read_logs := models.synchronised_logs(model):
                self._synchronised_logs = tf.function(read_logs)
        else:
            # Kept with the stock function's traces: for later runs, until the next `compile`.
            kept = vars(getattr(model, f"{mode}_function")).setdefault("_guarded_programs", {})
            programs = kept.setdefault(step.eager, [])
            self._step = GuardedStep(step, policy, monitor, scaling, programs)
        self.narrator, self.release = self._step.narrator, self._step.release

    def __call__(self, source: Any) -> Any:
        outputs = []
        try:
            for batch in models.batches_of(self._model, self._mode, source):
                outputs.append(self._run(batch))
        except Exception as error:
            if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
                raise
            # The data source's own shortage: the batch is lost, and no split would have helped.
            raise self.narrator.stop(error, None, None) from error
        if not outputs:
            raise StopIteration
        if self._mode == "train" and self._is_first_call:
            models.lend_graph_to_tensorboard(self._model, self._step.graph)
        self._is_first_call = False
        return _joined(outputs) if self._mode == "predict" else outputs[-1]

    def _run(self, batch: Any) -> Any:
        if self._mode == "predict":
            outputs = to_host(self._step(batch))
            return _joined(outputs) if isinstance(self._step, DistributedStep) else outputs
        outputs = self._step(batch)
        if isinstance(self._step, GuardedStep):
            return outputs
        logs = tf.nest.map_structure(lambda *values: sum(values) / len(values), *outputs)
        if self._synchronised_logs:
            logs.update({k: v for k, v in self._synchronised_logs().items() if k in logs})
        return logs


def _joined(outputs: list[Any]) -> Any:
    return tf.nest.map_structure(lambda *parts: concatenate(parts), *outputs)


def _describe(model: Any, mode: str, scaling: Scaling, is_validation: bool) -> Step:
    method = getattr(model, f"{mode}_step")
    function, wants_xla = unwrapped(method)
    overridden = [f"{mode}_step"] + (["compute_loss"] if mode != "predict" else [])
    overridden = [name for name in overridden if models.overrides(model, name)]

    doubts = [f"the model's own `{name}` may depend on the whole batch" for name in overridden]
    if mode == "train" and (normalizations := models.batch_normalizations(model)):
        doubts.append(
            f"BatchNorm (`{normalizations[0]}`) sees each piece's statistics, not the batch's"
        )
    doubts += [
        f"`{name}` pads to each piece's longest text; give it an `output_sequence_length`"
        for name in models.batch_padders(model)
    ]
    stateful = models.stateful_layers(model)
    found = models.optimizers_of(model) if mode == "train" else []
    return Step(
        function=function,
        phase=PHASES[mode],
        keras=keras_of(model),
        optimizers=found,
        jit_compile=bool(model.jit_compile or wants_xla),
        is_validation=is_validation,
        eager=bool(model.run_eagerly or tf.config.functions_run_eagerly()),
        autograph=function is not method or models.uses_autograph(model),
        is_stock=not overridden,
        keeps_samples_apart=models.keeps_samples_apart(model),
        doubts=doubts,
        unsplittable=f"`{stateful[0]}` keeps a state for each row" if stateful else None,
        device=_device_of(model),
        has_peers=any(map(optimizers.reduces_across_processes, found)),
        metrics=lambda: model.metrics,
        loss_meters=lambda: models.loss_meters(model),
        output_meters=lambda: models.output_meters(model),
        surroundings=lambda: models.any_input_size(model) if scaling.scale else nullcontext(),
        sizes=lambda: _sizes(model, mode),
    )


def _device_of(model: Any) -> str:
    weights = [optimizers.raw(weight) for weight in model.weights] if model.built else []
    largest = max(weights, key=lambda weight: weight.shape.num_elements(), default=None)
    return training_device() if largest is None else largest.device


def _sizes(model: Any, mode: str) -> dict[str, Any]:
    try:
        facts = facts_of(size_model(model), getattr(model, "optimizer", None))
    except Exception:
        logger.debug("could not size the model", exc_info=True)
        return {}
    return facts if mode == "train" else {**facts, "optimizer_slots": 0, "gradients": 0}
