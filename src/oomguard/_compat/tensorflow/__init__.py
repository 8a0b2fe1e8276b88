"""Every use of a private TensorFlow interface."""
