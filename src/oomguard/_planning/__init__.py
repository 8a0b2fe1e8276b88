"""Choosing how a batch runs. Pure functions, which import no TensorFlow."""
