"""Reads GPU and host memory, chooses GPUs, and applies the choice to TensorFlow."""
