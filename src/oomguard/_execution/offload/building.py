"""Creating a variable on the host when its device has no room for it, or for its initialiser."""

import weakref
from collections.abc import Callable
from contextlib import suppress

import tensorflow as tf

from oomguard._compat.tensorflow.host import large_fills_on_host
from oomguard._compat.tensorflow.variables import keep_on_cpu, temporary_variable
from oomguard._devices.memory import measure, training_device
from oomguard._execution.offload.slots import (
    bring_to_device,
    is_on_host,
    send_to_host,
    spare_host_memory,
    why_not_offload_from,
)
from oomguard._execution.offload.weights import SMALLEST_STREAMED, same_device
from oomguard._planning.pool import WORTH_KEEPING
from oomguard._sizes import MIB

# A random initialiser holds its draw, the scaled draw and the result.
COPIES_IN_AN_INITIALISER = 3
_FOR_SMALL_VARIABLES = MIB

_in_the_pool: list["weakref.ref[tf.Variable]"] = []


def created_where_it_fits(size: int, create: Callable[[], tf.Variable]) -> None:
    """Calls `create`, for a variable of `size` bytes. With room on the device, that is all."""
    if size < SMALLEST_STREAMED:
        create()
        return
    if not same_device(device := _asked_for(), training_device()):
        # Keras asks for each slot beside its weight, which may be on the host.
        if "CPU" in (variable := create()).device:
            keep_on_cpu(variable, lambda _: None)
        return

    def has_room(needed: int) -> bool:
        return measure(device).available >= needed + _FOR_SMALL_VARIABLES

    def can_initialise() -> bool:
        return has_room(COPIES_IN_AN_INITIALISER * size)

    if can_initialise() or why_not_offload_from(device) or spare_host_memory() < size:
        variable = create()
    elif "CPU" in device:  # Any initialiser runs within the limit, so earlier variables make room.
        while _in_the_pool and not can_initialise():
            if (earlier := _in_the_pool.pop(0)()) is not None:
                send_to_host(earlier)
        with large_fills_on_host():
            variable = create()
        if is_on_host(variable, device):
            send_to_host(variable)
    else:
        with tf.device("CPU"):
            variable = create()
        send_to_host(variable, device)
        # The allocator would give it all that is left, if too little remained.
        if has_room(size + min(size, WORTH_KEEPING)):
            with suppress(tf.errors.ResourceExhaustedError, tf.errors.InternalError):
                bring_to_device(variable, device)
    if "CPU" in device:
        _in_the_pool[:] = [it for it in _in_the_pool if it() is not None] + [weakref.ref(variable)]


def _asked_for() -> str:
    """Returns the device on which TensorFlow would create a variable now."""
    return temporary_variable(tf.zeros([])).handle.device
