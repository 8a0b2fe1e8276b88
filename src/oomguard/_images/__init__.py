"""Downscaling images, for steps that do not fit even one sample at a time."""
