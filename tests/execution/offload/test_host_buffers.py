"""Host memory is used again only when nothing can still read it."""

import tracemalloc

import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from oomguard._compat.tensorflow.host import to_host_memory
from oomguard._runtime.host_buffers import HostBuffers

KIB = 2**10


def address(tensor):
    return np.asarray(memoryview(tensor)).ctypes.data


def test_memory_comes_back_only_after_the_last_tensor_that_shares_it():
    buffers, ones = HostBuffers(), tf.ones([64, 64])
    first = to_host_memory(ones, buffers.lend)
    where, rows = address(first), first[:32]
    del first

    second = to_host_memory(2 * ones, buffers.lend)
    assert address(second) != where
    assert np.all(rows.numpy() == 1)

    del rows
    decoy = np.empty(64 * 64 * 4 + 64, np.uint8)  # It would get memory that was really freed.
    assert address(to_host_memory(ones, buffers.lend)) == where != decoy.ctypes.data


def numpy_bytes():
    only_arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    return sum(it.size for it in tracemalloc.take_snapshot().filter_traces(only_arrays).traces)


@given(st.lists(st.sampled_from([None, None, KIB, 3 * KIB, 8 * KIB]), max_size=40))
def test_it_holds_no_more_than_was_once_on_loan_and_nothing_after_a_release(sizes):
    buffers, loans, most = HostBuffers(), [], 0
    tracemalloc.start()
    try:
        for size in sizes:
            loans[:] = [*loans, buffers.lend(size)] if size else loans[1:]
            most = max(most, sum(map(len, loans)))
        assert numpy_bytes() <= most
        buffers.release()
        loans.clear()
        assert numpy_bytes() == 0
    finally:
        tracemalloc.stop()
