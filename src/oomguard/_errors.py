"""The error that ends a run which no remedy could save."""

from typing import Any

import tensorflow as tf

from oomguard._diagnosis.result import Diagnosis
from oomguard._report import Report


class OutOfMemoryError(tf.errors.ResourceExhaustedError):
    """Nothing is left to try. TensorFlow's own error, if there was one, is the `__cause__`.

    Attributes:
        diagnosis: The cause, the evidence and the remedies.
        report: What was tried.
        weights_intact: False only if an update was cut short. Otherwise the model holds the
            weights of the last good step.
    """

    __module__ = "oomguard"

    def __init__(
        self, diagnosis: Diagnosis, report: Report | None = None, weights_intact: bool = True
    ) -> None:
        message = str(diagnosis)
        if not weights_intact:
            message += "\nAn update was cut short: discard this model and load a checkpoint."
        super().__init__(None, None, message)
        self.diagnosis = diagnosis
        self.report = report or Report()
        self.weights_intact = weights_intact

    # Keras re-raises every error `from None`, which does not go through this property.
    @property
    def __cause__(self) -> BaseException | None:
        return vars(self).get("_cause") or super().__cause__

    @__cause__.setter
    def __cause__(self, cause: BaseException | None) -> None:
        self._cause = cause
        BaseException.__cause__.__set__(self, cause)  # type: ignore[union-attr]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.diagnosis, self.report, self.weights_intact)
