"""A callback that models of Keras 2 and of Keras 3 both accept, in one process."""

from oomguard._compat.keras.version import keras


class CallbackForAnyKeras(keras.callbacks.Callback):
    """Has hooks for every batch, and reads no batch's logs."""

    def __init__(self) -> None:
        super().__init__()
        # Keras 2 would otherwise copy every step's logs to the host for this callback.
        self._supports_tf_logs = True

    def _has_hooks(self) -> bool:
        return True

    # Keras 2 asks these of each callback, and Keras 3's base class has none of them.
    _implements_train_batch_hooks = _has_hooks
    _implements_test_batch_hooks = _has_hooks
    _implements_predict_batch_hooks = _has_hooks
