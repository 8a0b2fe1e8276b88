"""Images flattened into a Dense layer that is too large, and images whose activations are."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.integrations.tf1 import jobs
from tests.integrations.tf1.jobs import actions, v1
from tests.support import isolation
from tests.support.memory import CAPPED_CPU

pytestmark = [jobs.needs_estimator, pytest.mark.slow]

SIDE, MIB = 128, 40
SHRINKING = oomguard.Policy(min_scale=0.25)


def images():
    x = np.random.default_rng(0).uniform(size=(4, SIDE, SIDE, 1)).astype("float32")
    return jobs.on_demand(tf.data.Dataset.from_tensor_slices(({"x": x}, [0, 1, 0, 1])).batch(2))


def wide(images):
    """16 MiB of weights, and twice that in Adam's slots."""
    return v1.layers.dense(v1.layers.flatten(images), 256, name="wide")


def flattening(model_dir=None, network=wide):
    def model_fn(features, labels, mode):
        logits = network(features["x"])
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tf.estimator.EstimatorSpec(mode, logits)
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        train_op = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    config = jobs.run_config()
    return tf.estimator.Estimator(
        model_fn, config=config.replace(model_dir=model_dir or config.model_dir)
    )


@pytest.mark.parametrize(
    "mib", [MIB, 56], ids=["no free memory for slots", "none to initialise them"]
)
def test_a_model_too_large_is_named_without_allocating_it(pool, mib):
    estimator = flattening()
    with pool.leaving(mib), pytest.raises(oomguard.OutOfMemoryError) as caught:
        oomguard.train(estimator, images)
    error = caught.value
    assert error.diagnosis.cause == "model-too-large" and "wide (16 MiB)" in str(error)
    assert "min_scale" in str(error) and error.report.failed_allocations == 0
    assert estimator.latest_checkpoint() is None


def test_plain_training_of_it_dies():
    # In a child, since TensorFlow crashes if a constant that it folds finds no free memory.
    script = "from tests.integrations.tf1.test_downscale import *; flattening().train(images)"
    cap = {**CAPPED_CPU, "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(MIB), "TF_CPP_MIN_LOG_LEVEL": "1"}
    child = isolation.python("-c", script, env=cap)
    assert child.returncode != 0 and "ran out of memory" in child.stderr


def test_the_downscaled_model_trains_predicts_and_resumes(pool):
    estimator = flattening()
    with pool.leaving(MIB):
        report = oomguard.train(estimator, images, policy=SHRINKING)
    assert actions(report)[:2] == ["downscale", "caveat"] and report.failed_allocations == 0
    rows, _ = estimator.get_variable_value("wide/kernel").shape
    assert 0.4 < report.scale < 0.9 and rows == round((SIDE * report.scale) ** 2)

    assert len(list(estimator.predict(images))) == 4
    assert oomguard.train(estimator, images).scale == report.scale
    with pool.leaving(MIB + 5):
        again = oomguard.train(flattening(estimator.model_dir), images, policy=SHRINKING)
    assert again.scale == report.scale and estimator.get_variable_value("global_step") == 6


def test_a_real_failure_downscales_in_spite_of_the_runs_own_first_checkpoint(pool):
    def network(images):
        features = tf.tanh(images @ v1.get_variable("mix", [1, 512]))  # 64 MiB for a batch
        return v1.layers.dense(v1.layers.flatten(features @ tf.ones([512, 1])), 2, name="wide")

    estimator = flattening(network=network)
    policy = oomguard.Policy(min_scale=0.25, plan_ahead=False, min_batch_size=2)
    jobs.assert_plain_fails(pool, 24, flattening(network=network), images)
    with pool.leaving(24):
        report = oomguard.train(estimator, images, policy=policy)
    # The first smaller size can fail too, if the allocator hands one tensor all that is left.
    assert actions(report)[:2] == ["downscale", "caveat"]
    assert report.failed_allocations == actions(report).count("downscale")
    assert estimator.evaluate(images)["global_step"] == 2
    assert jobs.weights(estimator, 0)["wide/kernel"].shape[0] == round((SIDE * report.scale) ** 2)


def test_it_refuses_to_change_the_shapes_in_a_checkpoint(pool):
    estimator = flattening().train(images)
    with (
        pool.leaving(MIB),
        pytest.raises(oomguard.OutOfMemoryError, match="shape of `wide/kernel`"),
    ):
        oomguard.train(estimator, images, policy=SHRINKING)
    assert estimator.evaluate(images)["global_step"] == 2


def test_masks_shrink_with_their_images_when_one_sample_does_not_fit(pool):
    def input_fn():
        mask = np.kron(np.eye(2, dtype="int32") * 3, np.ones((SIDE // 2,) * 2, "int32"))[None]
        return tf.data.Dataset.from_tensors((mask[..., None].astype("float32"), mask))

    def model_fn(features, labels, mode):
        logits = v1.layers.conv2d(v1.layers.conv2d(features, 512, 1, activation=tf.tanh), 4, 1)
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        classes = tf.debugging.assert_equal(tf.unique(tf.reshape(labels, [-1])).y, [3, 0])
        train_op = tf.group(jobs.momentum(loss), classes)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = tf.estimator.Estimator(model_fn, config=jobs.run_config()).train(input_fn)
    attributes = dict(vars(estimator))
    jobs.assert_plain_fails(pool, MIB, estimator, input_fn)
    with pool.leaving(MIB):
        report = oomguard.train(estimator, input_fn, policy=SHRINKING)
    assert jobs.caveats(report) == ["downscaled"] and 0.25 <= report.scale < 0.8
    assert estimator.get_variable_value("global_step") == 2 and vars(estimator) == attributes
