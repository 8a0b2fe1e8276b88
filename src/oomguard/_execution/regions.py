"""Making a GPU's pool safe to grow.

With memory growth, the allocator takes regions of doubling size, and a tensor cannot span two. The
free end of one region and the memory that is not yet taken then count as free, but hold no large
block. So a plan's memory is taken in one region, before the first step scatters tensors over it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import tensorflow as tf

from oomguard._compat.tensorflow.host import to_host_memory
from oomguard._compat.tensorflow.variables import move_variable, restore_value, shared_value
from oomguard._devices.memory import take_as_one_region
from oomguard._execution.offload.slots import spare_host_memory
from oomguard._execution.rollback import size_of


def reserve(device: str, size: int, variables: Sequence[tf.Variable]) -> None:
    """Tries to give the pool a free block of `size`, if need be by moving `variables` beside it.

    The allocator returns a region to the driver when it is empty and a request needs its memory.
    """
    if take_as_one_region(device, size):
        return
    movable = [it for it in variables if "GPU" in it.device and it.dtype.is_floating]
    if movable and size_of(movable) <= spare_host_memory():
        with ExitStack() as stack:
            for variable in movable:
                stack.enter_context(_parked_on_host(variable))
            take_as_one_region(device, size + size_of(movable))


@contextmanager
def _parked_on_host(variable: tf.Variable) -> Iterator[None]:
    value = to_host_memory(shared_value(variable))
    try:
        with tf.device(variable.device):
            restore_value(variable, tf.zeros([0], variable.dtype))
        yield
    finally:
        try:
            restore_value(variable, value)
        except tf.errors.OpError:  # Another process has taken the memory. Keep the value safe.
            move_variable(variable, "CPU:0")
            restore_value(variable, value)
            raise
