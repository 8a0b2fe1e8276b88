"""Real out-of-memory errors inside the test process: a capped allocator, and ballast to fill it."""

import gc
from contextlib import contextmanager

MIB = 2**20
POOL_MIB = 768
CRUMBS = MIB // 2

CAPPED_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "TF_CPU_ALLOCATOR_USE_BFC": "true",
    "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(POOL_MIB),
    "TF_ENABLE_ONEDNN_OPTS": "0",
}


def take(size):
    """Allocates `size` bytes without touching them."""
    import tensorflow as tf

    return tf.raw_ops.Empty(shape=[size // 4], dtype=tf.float32)


def fill(free, leaving, for_data=0, crumbs=CRUMBS, blocks=16):
    """Returns tensors that take the `free()` bytes, but for one block and some crumbs.

    Without a GPU, the input pipeline shares the pool, and fails if the step takes that block
    first. `for_data` leaves it a second one. The free memory may be in about so many `blocks`.
    """
    gc.collect()
    # TensorFlow crashes if a scalar cannot be allocated, so leave holes too small for the rest.
    specks = [take(1024) for _ in range(128)]
    held = specks[::2]

    def block(size):
        """A request for over half of a free block is given all of it. Such a one stays ballast."""
        while True:
            before, tensor = free(), take(size)
            if before - free() < size + CRUMBS / 8:
                return tensor
            held.append(tensor)

    spared = []
    if for_data:
        spared.append(block(for_data))
        held.append(block(leaving))  # Keeps the two apart.
    spared.append(block(leaving))
    while (left := free()) > crumbs:
        held.append(take(left // blocks))
    return held


class Pool:
    """A job runs once with the whole pool, as the reference, and again with most of it taken."""

    def __init__(self):
        import tensorflow as tf

        self._tf = tf
        # The allocator grows by regions, and a tensor cannot span two. Claiming all but the first,
        # 2 MiB one in a single request leaves a pool that ballast can fill.
        self.take((POOL_MIB - 2) * MIB)
        gc.freeze()  # Each collection would otherwise walk all of TensorFlow's modules.

    def in_use(self):
        gc.collect()
        return self._current()

    def _current(self):
        return self._tf.config.experimental.get_memory_info("CPU:0")["current"]

    take = staticmethod(take)

    def ballast(self, *, leaving, for_data=0):
        """Returns tensors that fill the pool but for `leaving` MiB."""
        return fill(lambda: POOL_MIB * MIB - self._current(), int(leaving * MIB), for_data * MIB)

    @contextmanager
    def leaving(self, mib, for_data=0):
        ballast = self.ballast(leaving=mib, for_data=for_data)
        try:
            yield
        finally:
            ballast.clear()
