"""Filling TensorFlow's pool, so that a small job meets a real out-of-memory error."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from oomguard._devices.allocation import take
from oomguard._diagnosis.classify import is_out_of_memory
from oomguard._sizes import MIB

_CRUMBS = MIB // 2
_FINER = 16


def fill(
    free: Callable[[], int],
    leaving: int,
    for_data: int = 0,
    crumbs: int = _CRUMBS,
    blocks: int = 16,
) -> list[Any]:
    """Returns tensors that take all of the `free()` bytes but one block of `leaving`.

    Args:
        for_data: The size of a second free block. Without a GPU, the input pipeline shares the
            pool, and would fail if the step had taken the only one.
        crumbs: The most that stays free besides, in small holes.
        blocks: About how many pieces the free memory is in now.
    """
    gc.collect()
    # TensorFlow crashes if a scalar cannot be allocated, so leave holes too small for the rest.
    specks = [take(1024) for _ in range(128)]
    held = specks[::2]

    def block(size: int) -> Any:
        """Retries while the allocator hands over a whole free block that is larger than `size`."""
        while True:
            before, tensor = free(), take(size)
            if before - free() < size + _CRUMBS / 8:
                return tensor
            held.append(tensor)

    spared = []
    if for_data:
        spared.append(block(for_data))
        held.append(block(leaving))  # Keeps the two apart.
    spared.append(block(leaving))

    def fill_the_rest(pieces: int) -> None:
        while (left := free()) > crumbs:
            held.append(take(left // pieces))

    with ExitStack() as on_error:
        on_error.callback(held.clear)  # A traceback would keep the pool full.
        try:
            fill_the_rest(blocks)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fill_the_rest(blocks * _FINER)  # The free memory is in more pieces than expected.
        on_error.pop_all()
    return held
