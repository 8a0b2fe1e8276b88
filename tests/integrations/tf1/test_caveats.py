"""Models whose micro-batches cannot add up to the batch, and what the report says of them."""

import pytest
import tensorflow as tf

import oomguard
from tests.integrations.tf1 import jobs
from tests.integrations.tf1.jobs import BATCH, TIGHT_MIB, actions, both_ways, v1

pytestmark = [jobs.needs_estimator, pytest.mark.slow]


def guarded(pool, estimator, input_fn=jobs.input_fn, **policy):
    with pool.leaving(TIGHT_MIB):
        report = oomguard.train(estimator, input_fn, steps=4, policy=oomguard.Policy(**policy))
    assert estimator.get_variable_value("global_step") == 4 and report.failed_allocations == 0
    return report


def test_plain_halving_is_training_with_the_smaller_batch(pool):
    estimator = jobs.estimator()
    assert jobs.caveats(guarded(pool, estimator, accumulate=False)) == ["update-per-micro-batch"]
    reference = jobs.estimator().train(lambda: jobs.input_fn().unbatch().batch(15), steps=4)
    assert jobs.distance(estimator, reference) < 1e-4


def without_gradients(loss):
    nudge = v1.trainable_variables()[1].assign_sub(tf.fill([jobs.WIDTH, 1], loss / 1e4))
    return tf.group(nudge, v1.train.get_global_step().assign_add(1))


def step_first(loss):
    step = tf.cast(v1.train.get_global_step().assign_add(1), tf.float32)
    return v1.train.GradientDescentOptimizer(0.01).minimize(loss / step)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"update": without_gradients}, "no gradients"),
        ({"update": step_first}, "wait for an update"),
        ({"loss": lambda p, y, f: tf.reduce_max(tf.abs(p - y))}, "not made of sums or means"),
    ],
)
def test_a_step_that_cannot_accumulate_halves_plainly_and_says_why(pool, parts, reason):
    [caveat] = guarded(pool, jobs.estimator(**parts), headroom=0.5).caveats
    assert caveat.code == "update-per-micro-batch" and reason in caveat


def test_batch_norm_is_named_and_its_averages_move_once_a_step(pool):
    def model(features):
        shifted = jobs.network(features)[..., None] * 0 + 1
        normal = v1.layers.batch_normalization(shifted, momentum=0.5, training=True, name="norm")
        return normal[..., 0]

    def update(loss):
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            return jobs.momentum(loss)

    estimator = jobs.estimator(model=model, update=update)
    caveats = guarded(pool, estimator).caveats
    assert caveats[0].code == "batch-statistics" and "`norm/moving_mean`" in caveats[1]
    assert estimator.get_variable_value("norm/moving_mean") == pytest.approx(1 - 0.5**4)


@pytest.mark.parametrize(
    ("mix", "codes"),
    [
        (lambda x: tf.nn.dropout(x, 0.1), ["random-draws", "unchecked"]),
        (lambda x: x + tf.reverse(x, [0]), ["mixes-samples"]),
    ],
)
def test_what_differs_between_micro_batches_is_a_caveat(pool, mix, codes):
    report = guarded(pool, jobs.estimator(model=lambda features: mix(jobs.network(features))))
    assert jobs.caveats(report) == codes


@pytest.mark.parametrize("source", ["shape", "params"])
def test_a_model_that_needs_a_fixed_size_is_built_for_the_micro_batches(pool, source):
    def model_fn(features, labels, mode, params):
        size = params["batch_size"] if source == "params" else labels.shape[0]
        predicted = tf.reshape(jobs.network(features), [size, jobs.LENGTH])
        loss = v1.losses.mean_squared_error(labels, predicted)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=jobs.momentum(loss))

    def make():
        params = {"batch_size": BATCH if source == "params" else None}
        return tf.estimator.Estimator(model_fn, config=jobs.run_config(), params=params)

    def input_fn():
        return jobs.input_fn().unbatch().batch(BATCH, drop_remainder=True)

    report, distance = both_ways(pool, make, input_fn)
    assert distance < 1e-4
    assert jobs.caveats(report) == ["built-smaller", "assumed-reduction", "unchecked"]


def test_a_batch_with_no_common_first_axis_runs_whole(pool):
    def input_fn():
        return jobs.input_fn().map(lambda features, y: ({**features, "table": tf.ones(7)}, y))

    policy = oomguard.Policy(headroom=0.5)
    report, distance = both_ways(pool, jobs.estimator, input_fn, policy, mib=60, steps=2)
    assert actions(report) == ["plan", "stock"] and "[7, 30]" in report.events[1].message
    assert distance < 1e-6 and report.exact


def test_other_errors_pass_through_micro_batches_untouched(pool):
    def loss(predicted, labels, features):
        return jobs.mean_error(tf.debugging.check_numerics(predicted / 0, "mine"), labels, features)

    policy = oomguard.Policy(headroom=0.5)
    with pool.leaving(60), pytest.raises(tf.errors.InvalidArgumentError, match="mine"):
        oomguard.train(jobs.estimator(loss), jobs.input_fn, steps=1, policy=policy)


def test_require_exact_stops_ahead_of_an_update_with_a_caveat(pool):
    estimator = jobs.estimator(update=without_gradients)
    policy = oomguard.Policy(headroom=0.5, require_exact=True)
    with pool.leaving(TIGHT_MIB), pytest.raises(oomguard.OutOfMemoryError) as caught:
        oomguard.train(estimator, jobs.input_fn, steps=4, policy=policy)

    assert "require_exact=False" in " ".join(caught.value.diagnosis.remedies)
    assert estimator.get_variable_value("global_step") == 0
