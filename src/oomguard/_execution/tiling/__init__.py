"""Tiled inference: running one large input in overlapping parts, for the whole input's result."""
