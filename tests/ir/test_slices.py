"""The decoded axes of a strided slice agree with NumPy's indexing."""

import random

import numpy as np
import pytest

from oomguard._ir.slices import sliced_axes


@pytest.mark.parametrize("seed", range(20))
def test_each_axis_lands_where_numpy_puts_it(seed):
    choices, shape = random.Random(seed), (2, 3, 4, 5)
    index = choices.choices([None, 0, slice(None), slice(0, None)], k=choices.randint(0, 4))
    if choices.random() < 0.5:
        index.insert(choices.randint(0, len(index)), ...)
    kinds = {"ellipsis": ..., "new_axis": None, "shrink_axis": 0, "begin": slice(None), "end": "no"}
    masks = {
        f"{name}_mask": sum(1 << at for at, it in enumerate(index) if it == kind)
        for name, kind in kinds.items()
    }

    axes = list(sliced_axes(masks, len(index), len(shape)))
    found = {it.target: 1 if it.source is None else shape[it.source] for it in axes}
    found.pop(None, None)

    assert found == dict(enumerate(np.zeros(shape)[tuple(index)].shape))
    assert [it.source for it in axes if it.source is not None] == [0, 1, 2, 3]
