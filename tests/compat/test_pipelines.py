import tensorflow as tf

from oomguard._compat.tensorflow import pipelines


def test_the_batch_size_is_found_only_where_it_is_certain():
    batches = tf.data.Dataset.range(20).batch(5)
    assert pipelines.batch_size_of(batches.repeat().shuffle(2).cache().prefetch(1)) == 5
    assert pipelines.batch_size_of(batches.map(lambda rows: rows[:2])) is None
    assert pipelines.batch_size_of(batches.unbatch()) is None


def test_reading_a_copy_leaves_the_shuffle_order_alone():
    read, untouched = (tf.data.Dataset.range(20).shuffle(20, seed=1).batch(20) for _ in range(2))
    assert len(next(iter(pipelines.independent_copy(read)))) == 20
    assert list(next(iter(read))) == list(next(iter(untouched)))
