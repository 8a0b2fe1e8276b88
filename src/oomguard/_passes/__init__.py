"""Functions from `Program` to `Program`. No TensorFlow."""
