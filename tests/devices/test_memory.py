import pytest

from oomguard._devices import memory
from tests.support.memory import MIB, POOL_MIB


@pytest.mark.parametrize(
    "name", [None, "", "cpu", "/CPU:0", "/job:worker/replica:0/task:1/device:CPU:0", "GPU:3"]
)
def test_names_of_a_cpu_that_the_user_capped(name):
    reading = memory.measure(name)
    assert reading.device == memory.training_device() == "CPU:0"
    assert reading.capacity == reading.limit == POOL_MIB * MIB


def test_available_follows_live_tensors_on_every_logical_cpu(pool):
    with pool.leaving(20):
        assert memory.measure("CPU:1").available == pytest.approx(20 * MIB, abs=MIB)


def test_a_reset_lowers_the_peak_but_the_mark_remembers_it(pool):
    with pool.in_one_block():
        start = memory.mark()["CPU:0"]
        pool.take(50 * MIB)
        memory.reset_peak()

        assert memory.measure().peak - start < MIB
        assert memory.highest_since_mark()["CPU:0"] - start == pytest.approx(50 * MIB, abs=MIB)
