"""Every use of a private TensorFlow interface. `tests/tf_private/` fails when one changes."""
