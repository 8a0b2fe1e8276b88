"""Choosing which activations to recompute, so that a step fits a memory budget."""
