from tests.support.memory import MIB, POOL_MIB


def test_a_hole_left_by_an_earlier_test_gives_no_extra_memory(pool):
    hole, _after = pool.take(20 * MIB), pool.take(20 * MIB)
    del hole
    with pool.leaving(11):
        assert 11 * MIB <= POOL_MIB * MIB - pool.in_use() < 12 * MIB


def test_a_hole_left_by_an_earlier_test_does_not_pad_a_measurement(pool):
    hole, _after = pool.take(29 * MIB), pool.take(40 * MIB)
    del hole
    with pool.in_one_block():
        before, _tensor = pool.in_use(), pool.take(18 * MIB)

        assert (pool.in_use() - before) // MIB == 18
