"""Keeping optimizer slots and gradients in host memory."""
