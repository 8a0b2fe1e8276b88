"""Finding along which axes a forward pass is local, from its graph alone. No TensorFlow.

A tile goes through the same operations as the whole input, so each tensor of the tile is a part of
the whole input's tensor. Only its ends, the halo, differ: there a window met padding instead of the
next tile's values.

`analysis` follows each axis from the input to the outputs, as a `tiling`. An operation with no rule
is not local. `crops` then finds the halo that later layers need not compute.
"""
