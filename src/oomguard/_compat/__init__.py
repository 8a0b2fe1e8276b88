"""Every private TensorFlow or Keras call. `tests/compat/` fails when one changes."""
