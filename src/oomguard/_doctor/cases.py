"""Small jobs that each need one remedy. Each runs with plenty of memory, then with too little."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import oomguard
from oomguard._compat.keras.version import keras
from oomguard._devices.memory import measure, reset_peak
from oomguard._doctor.ballast import fill
from oomguard._doctor.result import Check
from oomguard._policy import Policy
from oomguard._report import Report
from oomguard._sizes import MIB, format_size
from oomguard._summary import PlanSummary
from oomguard._types import Array, Model

_SAME_RESULT = 1e-3
_CLOSE_ESTIMATE = 0.25
_STEPS = 2

layers = keras.layers


@dataclass(frozen=True, kw_only=True)
class Case:
    """A job, and the remedy that it should get in `share` of the memory that it usually takes.

    Attributes:
        shape: That of a batch.
        after_a_failure: Whether to turn planning ahead off, so that an allocation really fails.
    """

    body: Callable[[tf.Tensor], tf.Tensor]
    shape: tuple[int, ...] = (64, 256, 8)
    share: float = 0.7
    shows_remedy: Callable[[PlanSummary], object] = lambda plan: plan.micro_batch_size < 64
    after_a_failure: bool = False
    predicts: bool = False
    options: dict[str, object] = field(default_factory=dict)

    def build(self) -> Model:
        keras.utils.set_random_seed(0)
        inputs = keras.Input(self.shape[1:])
        model = keras.Model(inputs, layers.Dense(1, "sigmoid")(self.body(inputs)))
        options = {"loss": "mse", "jit_compile": False, **self.options}
        model.compile(keras.optimizers.Adam(epsilon=1e-4), **options)
        return model

    def data(self) -> tuple[Array, Array]:
        shape = _STEPS * self.shape[0], *self.shape[1:]
        x = np.random.default_rng(0).normal(size=shape).astype("float32")
        return x, (x[..., :1] > 0).astype("float32")

    def run(self, report: Report | None = None) -> Array:
        """Returns the predictions, or how far each weight has moved. Unguarded with no `report`."""
        model, (x, y) = self.build(), self.data()
        options = {"batch_size": self.shape[0], "verbose": 0}
        fit, predict = model.fit, model.predict
        if report is not None:
            policy = Policy(plan_ahead=not self.after_a_failure)
            guard: dict[str, Any] = {"policy": policy, "report": report}
            fit, predict = (partial(it, model, **guard) for it in (oomguard.fit, oomguard.predict))
        if self.predicts:
            return predict(x, **options)
        initial = _weights(model)
        # The first step's peak includes compiling and autotuning.
        second_step = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: reset_peak() if batch == 1 else None
        )
        fit(x, y, shuffle=False, callbacks=[] if report else [second_step], **options)
        return _weights(model) - initial


def _wide(x: tf.Tensor) -> tf.Tensor:
    return layers.Dense(256, "tanh")(layers.Dense(256, "tanh")(x))


def _normalised(x: tf.Tensor) -> tf.Tensor:
    for _ in range(5):
        x = layers.Dense(64, use_bias=False)(x)
        x = layers.Activation("tanh")(layers.BatchNormalization()(x))
    return x


def _heavy(x: tf.Tensor) -> tf.Tensor:
    for _ in range(8):
        x = layers.Dense(1024, "tanh", use_bias=False)(x)
    return x


def _convolutions(x: tf.Tensor) -> tf.Tensor:
    for _ in range(2):
        x = layers.Conv2D(32, 3, padding="same", activation="tanh")(x)
    return x


def _dice(truth: tf.Tensor, predicted: tf.Tensor) -> tf.Tensor:
    return 1 - 2 * tf.reduce_sum(truth * predicted) / tf.reduce_sum(truth + predicted)


CASES = {
    "rollback": Case(body=_wide, after_a_failure=True),
    "rollback-xla": Case(body=_wide, after_a_failure=True, options={"jit_compile": True}),
    "lstm": Case(
        body=lambda x: layers.LSTM(128, return_sequences=True)(x),
        shape=(64, 96, 8),
        after_a_failure=True,
    ),
    "micro-batches": Case(body=_wide, share=0.3),
    "two-passes": Case(
        body=_wide, share=0.3, options={"loss": _dice}, shows_remedy=lambda plan: plan.two_pass
    ),
    "recompute": Case(body=_normalised, shows_remedy=lambda plan: plan.recompute),
    "offload": Case(body=_heavy, shape=(8, 1024), shows_remedy=lambda plan: plan.offload),
    "tiles": Case(
        body=_convolutions,
        shape=(1, 768, 768, 1),
        share=0.3,
        predicts=True,
        shows_remedy=lambda plan: plan.tile,
    ),
}


def check(name: str) -> Check:
    case, report = CASES[name], Report()
    expected, needed = _uncapped(case)
    free = int(needed * case.share)
    ballast = fill(lambda: measure().available, free, for_data=2 * MIB)
    try:
        found = case.run(report)
    finally:
        ballast.clear()
    distance = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    has_remedy = bool(report.plan and case.shows_remedy(report.plan))
    failures = report.failed_allocations
    detail = (
        f"{format_size(needed)} in {format_size(free)}: distance {distance:.0e}, "
        f"failed allocations {failures}{'' if has_remedy else ', but not by this remedy'}"
    )
    holds = distance < _SAME_RESULT and has_remedy and bool(failures) >= case.after_a_failure
    return Check.of(name, holds, "; ".join([detail, *report.caveats]))


def check_estimate() -> Check:
    case = CASES["micro-batches"]
    _, measured = _uncapped(case)
    estimated = oomguard.estimate(case.build(), *case.data(), batch_size=case.shape[0]).peak
    detail = f"{format_size(estimated)} estimated, {format_size(measured)} measured"
    return Check.of("estimate", abs(estimated / measured - 1) <= _CLOSE_ESTIMATE, detail)


def _uncapped(case: Case) -> tuple[Array, int]:
    """Returns plain Keras' result, and the bytes that it took."""
    # TensorFloat-32 rounds differently at each batch size, by about the tolerance.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    keras.backend.clear_session()
    gc.collect()
    before = measure().in_use or 0
    reset_peak()
    result = case.run()
    return result, (measure().peak or 0) - before


def _weights(model: Model) -> Array:
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])
