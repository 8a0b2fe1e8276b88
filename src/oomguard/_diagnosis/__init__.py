"""Whether a failure is out of memory, and why. Imports no TensorFlow."""
