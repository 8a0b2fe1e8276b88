"""Real shortages inside the test process: a capped allocator, and ballast to fill it."""

import gc
from contextlib import contextmanager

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

    def in_use(self):
        gc.collect()
        return self._tf.config.experimental.get_memory_info("CPU:0")["current"]

    def take(self, size):
        """Allocates `size` bytes without touching them."""
        return self._tf.raw_ops.Empty(shape=[size // 4], dtype=self._tf.float32)

    @contextmanager
    def leaving(self, mib):
        """Holds all of the pool but `mib` MiB."""
        ballast = self.take(POOL_MIB * MIB - self.in_use() - int(mib * MIB))
        try:
            yield
        finally:
            del ballast
