"""Making a GPU's pool safe to grow.

With memory growth, the allocator takes regions of doubling size, and a tensor cannot span two. The
free end of one region and the memory that is not yet taken then count as free, but hold no large
block. So a plan's memory is taken in one region, before the first step scatters tensors over it.
"""

import threading
from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from oomguard._compat.tensorflow.host import to_host_memory
from oomguard._compat.tensorflow.variables import move_variable, restore_value, shared_value
from oomguard._devices.memory import take_as_one_region
from oomguard._execution.interrupts import uninterrupted
from oomguard._execution.offload.slots import spare_host_memory
from oomguard._execution.rollback import size_of
from oomguard._messages import logger

largest_tried: Counter[str] = Counter()
"""The largest block that has been asked for on each device. Its regions outlast any run."""

_ONE_AT_A_TIME = threading.Lock()
_Parked = list[tuple[tf.Variable, tf.Tensor]]


def reserve(device: str, size: int, variables: Sequence[tf.Variable]) -> None:
    """Tries to give the pool a free block of `size`, if need be by moving `variables` beside it.

    The allocator returns a region to the driver when it is empty and a request needs its memory.
    """
    largest_tried[device] = size
    with _ONE_AT_A_TIME:
        if take_as_one_region(device, size):
            return
        movable = [it for it in variables if it.device.endswith(device) and it.dtype.is_floating]
        if not movable or size_of(movable) > spare_host_memory():
            return
        parked = [(variable, to_host_memory(shared_value(variable))) for variable in movable]
        with uninterrupted():  # For a while, `parked` has their only values.
            try:
                with tf.device(device):
                    for variable in movable:
                        restore_value(variable, tf.zeros([0], variable.dtype))
                take_as_one_region(device, size + size_of(movable))
            finally:
                _bring_back(parked)


def _bring_back(parked: _Parked) -> None:
    try:
        while parked:
            restore_value(*parked[-1])
            parked.pop()
    except tf.errors.OpError:
        logger.error("another process took the GPU's memory; compile the model again to use it")
        for variable, value in parked:
            move_variable(variable, "CPU:0")
            restore_value(variable, value)
        raise
