"""Small Estimators whose activations are large, and ways to compare their runs."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import oomguard

v1 = tf.compat.v1

needs_estimator = pytest.mark.skipif(
    not hasattr(tf, "estimator"), reason="tf.estimator ends with TensorFlow 2.15"
)

BATCH, LENGTH, WIDTH = 30, 512, 256
# One hidden tensor of a batch takes 15 MiB, and a step holds two or three.
TIGHT_MIB = 29


def samples(count=4 * BATCH - 7, length=LENGTH):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, length, 2)).astype("float32")
    x += rng.normal(size=(count, 1, 2)).astype("float32")
    y = (x[..., 0] * x[..., 1] + 1).astype("float32")
    lengths = rng.integers(1, length, count) * (np.arange(count) % BATCH > 7)
    mask = (np.arange(length) < lengths[:, None]).astype("float32")
    return {"x": x, "mask": mask, "id": rng.integers(0, 200, count)}, y


def on_demand(dataset):
    """Turns prefetching off. A thread that fetches ahead into a full pool crashes TensorFlow."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def input_fn():
    """The fourth batch is short, and the first eight samples of each are masked out."""
    return on_demand(tf.data.Dataset.from_tensor_slices(samples()).batch(BATCH).repeat())


def network(features):
    first = v1.get_variable("first", [2, WIDTH])
    second = v1.get_variable("second", [WIDTH, 1])
    hidden = tf.tanh(tf.reshape(features["x"], [-1, 2]) @ first)
    return tf.reshape(hidden @ second, tf.shape(features["x"])[:2])


def mean_error(predicted, labels, features):
    return tf.reduce_mean(tf.square(predicted - labels))


def momentum(loss):
    step = v1.train.get_global_step()
    rate = v1.train.exponential_decay(0.02, step, 1, 0.7)
    return v1.train.MomentumOptimizer(rate, 0.9).minimize(loss, step)


def estimator(loss=mean_error, update=momentum, model=network, params=None, **config):
    def model_fn(features, labels, mode):
        value = loss(model(features), labels, features)
        train_op = update(value) if mode == tf.estimator.ModeKeys.TRAIN else None
        return tf.estimator.EstimatorSpec(mode, loss=value, train_op=train_op)

    return tf.estimator.Estimator(model_fn, config=run_config(**config), params=params)


def run_config(**config):
    quick = {"checkpoint_save_graph_def": False, "save_summary_steps": 0, "tf_random_seed": 1}
    return tf.estimator.RunConfig(tempfile.mkdtemp(), **{**quick, **config})


def weights(trained, step=None):
    path = trained.latest_checkpoint() if step is None else f"{trained.model_dir}/model.ckpt-{step}"
    reader = tf.train.load_checkpoint(path)
    return {name: reader.get_tensor(name) for name in sorted(reader.get_variable_to_shape_map())}


def distance(trained, reference):
    """‖w − w_ref‖ / ‖w_ref − w_initial‖. The checkpoints must have the same keys and step."""
    ours, theirs, initial = weights(trained), weights(reference), weights(reference, 0)
    assert list(ours) == list(theirs)
    assert Path(trained.latest_checkpoint()).name == Path(reference.latest_checkpoint()).name

    def flat(values):
        arrays = map(np.asarray, values.values())
        return np.concatenate([array.ravel() for array in arrays if array.dtype.kind == "f"])

    return np.linalg.norm(flat(ours) - flat(theirs)) / np.linalg.norm(flat(theirs) - flat(initial))


def both_ways(pool, make, inputs=input_fn, policy=None, mib=TIGHT_MIB, steps=5):
    """Returns the report of a guarded run in `mib`, and its distance from a run with plenty."""
    reference, guarded = make().train(inputs, steps=steps), make()
    with pool.leaving(mib):
        report = oomguard.train(guarded, inputs, steps=steps, policy=policy)
    apart = distance(guarded, reference)
    print(f"distance {apart:.1e}")
    return report, apart


def assert_plain_fails(pool, mib, unguarded, inputs=input_fn):
    with pool.leaving(mib), pytest.raises(tf.errors.ResourceExhaustedError):
        unguarded.train(inputs, steps=1)


def caveats(report):
    return [caveat.code for caveat in report.caveats]


def actions(report):
    return [event.action for event in report.events]


class ConfigSpy(v1.train.SessionRunHook):
    """Notes the `ConfigProto` that the session was opened with."""

    def after_create_session(self, session, coord):
        self.config = session._config
