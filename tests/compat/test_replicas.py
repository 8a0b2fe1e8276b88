import pytest
import tensorflow as tf

from oomguard._compat.tensorflow import replicas


@pytest.fixture
def strategy():
    return tf.distribute.MirroredStrategy(["CPU:0"])


def test_the_default_strategy_counts_as_none(strategy):
    assert replicas.real_strategy(tf.distribute.get_strategy()) is None
    assert replicas.real_strategy(strategy) is strategy


def test_a_lone_replica_reads_metrics_but_cannot_reach_its_peers(strategy):
    with strategy.scope():
        mean = tf.keras.metrics.Mean()
    with replicas.lone_replica(strategy, 0):
        mean.update_state(3.0)
        assert mean.result() == 3
        with pytest.raises(replicas.NeedsPeersError):
            tf.distribute.get_replica_context().all_reduce("SUM", 1.0)


def test_each_replica_gets_its_value(strategy):
    assert strategy.run(abs, (replicas.per_replica([tf.constant(-2)]),)) == 2
