"""Creating a variable on the host when its device has no room for it, or for its initialiser."""

from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

import tensorflow as tf

from oomguard._compat.tensorflow.host import HOST, large_fills_on_host
from oomguard._compat.tensorflow.variables import keep_on_cpu, present_placement
from oomguard._devices.memory import (
    grows_within_a_limit,
    measure,
    take_as_one_region,
    training_device,
)
from oomguard._execution.offload.slots import (
    bring_to_device,
    is_on_host,
    send_to_host,
    spare_host_memory,
    why_not_offload_from,
)
from oomguard._execution.offload.weights import SMALLEST_STREAMED, same_device
from oomguard._execution.rollback import size_of
from oomguard._sizes import MIB

# A random initialiser holds its draw, the scaled draw and the result.
COPIES_IN_AN_INITIALISER = 3
_FOR_SMALL_VARIABLES, _FIRST_REGION = MIB, 2 * MIB
_SHARE_FOR_A_REGION = 1 / 2

_in_the_pool = WeakValueDictionary[int, tf.Variable]()
_initialised_on_host = WeakValueDictionary[int, tf.Variable]()


def created_where_it_fits(size: int, create: Callable[[], tf.Variable]) -> None:
    """Calls `create`, for a variable of `size` bytes. With room on the device, that is all."""
    if size < SMALLEST_STREAMED:
        create()
        return
    if not same_device(device := present_placement(), training_device()):
        # Keras asks for each slot beside its weight, which may be on the host.
        if "CPU" in (variable := create()).device:
            keep_on_cpu(variable, lambda _: None)
        return

    def has_room(needed: int) -> bool:
        memory = measure(device)
        # A loader may pass a value through the GPU, and convert it there, as `transformers` does.
        sizes = (size_of([variable]) for variable in _initialised_on_host.values())
        for_loading = 2 * max((it for it in sizes if it < memory.capacity), default=0)
        return memory.available >= needed + for_loading + _FOR_SMALL_VARIABLES

    def can_initialise() -> bool:
        return has_room(COPIES_IN_AN_INITIALISER * size)

    has_a_place = can_initialise() and _has_a_block(device, COPIES_IN_AN_INITIALISER * size)
    if has_a_place or why_not_offload_from(device) or spare_host_memory() < size:
        variable = create()
    elif "CPU" in device:  # Any initialiser runs within the limit, so earlier variables make room.
        while _in_the_pool and not can_initialise():
            send_to_host(_in_the_pool.pop(next(iter(_in_the_pool))))
        with large_fills_on_host():
            variable = create()
        if is_on_host(variable, device):
            send_to_host(variable)
    else:
        with tf.device(HOST):
            variable = create()
        send_to_host(variable, device)
        if not _initialised_on_host and grows_within_a_limit(device):
            _take_the_rest(device)
        _initialised_on_host[id(variable)] = variable
        if has_room(size):
            with suppress(tf.errors.ResourceExhaustedError, tf.errors.InternalError):
                bring_to_device(variable, device)
    if "CPU" in device:
        _in_the_pool[id(variable)] = variable


def _has_a_block(device: str, size: int) -> bool:
    """Grows the pool by one region for a large initialiser. Doubling ones might not hold it."""
    if not grows_within_a_limit(device) or size < measure(device).available * _SHARE_FOR_A_REGION:
        return True
    return take_as_one_region(device, size + _FOR_SMALL_VARIABLES)


def _take_the_rest(device: str) -> None:
    """Grows a pool that has hardly begun to in one region, since no copy could span two."""
    memory = measure(device)
    # Each region is twice the last, so those so far hold up to twice the peak.
    rest = memory.capacity - 2 * max(memory.peak or 0, _FIRST_REGION)
    if rest > memory.capacity / 2:
        take_as_one_region(device, rest)
