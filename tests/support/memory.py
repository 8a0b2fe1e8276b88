"""Real out-of-memory errors inside the test process: a capped allocator, and ballast to fill it."""

import gc
from contextlib import contextmanager

from oomguard._devices.allocation import take
from oomguard._doctor.ballast import fill

MIB = 2**20
POOL_MIB = 768

CAPPED_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "TF_CPU_ALLOCATOR_USE_BFC": "true",
    "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(POOL_MIB),
    "TF_ENABLE_ONEDNN_OPTS": "0",
}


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

    def in_one_block(self):
        """For measuring a peak: a tensor gets, and counts as, any hole of under twice its size."""
        return self.leaving(200)
