"""Markers for test suites that run on GPUs."""
