"""Simulating the memory that a program takes on a kind of device. No TensorFlow."""
