"""An Estimator whose batches are split ends where it would have with plenty."""

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.integrations.tf1 import jobs
from tests.integrations.tf1.jobs import BATCH, TIGHT_MIB, actions, both_ways, v1

pytestmark = [jobs.needs_estimator, pytest.mark.slow]

# A split that follows a real failure also shows that the job dies unguarded.
planned_or_not = pytest.mark.parametrize(
    ("policy", "action"),
    [(None, "plan"), (oomguard.Policy(plan_ahead=False), "split")],
    ids=["planned", "after a failure"],
)


def regulariser():
    return 0.05 * tf.add_n([tf.nn.l2_loss(weight) for weight in v1.trainable_variables()])


def masked(reduction):
    return lambda p, y, f: v1.losses.mean_squared_error(y, p, f["mask"], reduction=reduction)


def divided_by_the_size_it_reshapes_with(predicted, labels, features):
    size = tf.shape(predicted)[0]
    errors = tf.reshape(tf.square(predicted - labels), [size, -1])
    return tf.reduce_sum(errors) / tf.cast(size, tf.float32) / 500


LOSSES = {
    "mean": jobs.mean_error,
    "sum and regulariser": lambda *a: masked(v1.losses.Reduction.SUM)(*a) / 5e3 + regulariser(),
    "nonzero weights": masked(v1.losses.Reduction.SUM_BY_NONZERO_WEIGHTS),
    "root": lambda p, y, f: tf.sqrt(tf.nn.l2_loss(p - y)) / 50,
    "boolean mask": lambda p, y, f: tf.reduce_mean(tf.boolean_mask(p - y, f["mask"] > 0) ** 2),
    "normalised weights": lambda p, y, f: tf.reduce_sum(
        (p - y) ** 2 * (f["mask"] / tf.reduce_sum(f["mask"]))
    ),
    "mean, then sum": lambda p, y, f: tf.reduce_sum(tf.reduce_mean((p[:, :4] - 1) ** 2, axis=0)),
    "size from the shape": divided_by_the_size_it_reshapes_with,
}


def static_network(features):
    return tf.ensure_shape(jobs.network(features), [None, jobs.LENGTH])


@pytest.mark.parametrize("loss", LOSSES)
def test_losses(pool, loss):
    report, distance = both_ways(pool, lambda: jobs.estimator(LOSSES[loss], model=static_network))
    assert actions(report) == ["plan"] and report.micro_batch_size < BATCH
    assert distance < 1e-4 and report.exact and report.failed_allocations == 0


def clipped(loss):
    weights = v1.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 0.1)
    optimizer = v1.train.AdamOptimizer(0.01)
    return optimizer.apply_gradients(
        zip(gradients, weights, strict=True), v1.train.get_global_step()
    )


def by_hand(loss):
    weights = v1.trainable_variables()
    pairs = zip(weights, tf.gradients(loss, weights), strict=True)
    with tf.control_dependencies([weight.assign_sub(0.02 * slope) for weight, slope in pairs]):
        return v1.train.get_global_step().assign_add(1)


def loss_scaled(loss):
    adam = v1.train.AdamOptimizer(0.01)
    scaling = v1.mixed_precision.MixedPrecisionLossScaleOptimizer(adam, "dynamic")
    return scaling.minimize(loss, v1.train.get_global_step())


@pytest.mark.parametrize("update", [clipped, by_hand, loss_scaled])
def test_what_follows_the_gradients_sees_those_of_the_whole_batch(pool, update):
    report, distance = both_ways(pool, lambda: jobs.estimator(update=update))
    assert actions(report) == ["plan"] and distance < 1e-4


def test_a_tape_and_a_keras_optimizer(pool):
    def model_fn(features, labels, mode):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((jobs.network(features) - labels) ** 2) / 1e4 + regulariser()
        optimizer = tf.keras.optimizers.legacy.SGD(0.02, momentum=0.9)
        optimizer.iterations = v1.train.get_global_step()
        train_op = optimizer.minimize(loss, v1.trainable_variables(), tape=tape)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    report, distance = both_ways(
        pool, lambda: tf.estimator.Estimator(model_fn, config=jobs.run_config())
    )
    assert actions(report) == ["plan"] and distance < 1e-4


def test_sparse_gradients_stay_sparse(pool):
    def model(features):
        table = v1.get_variable("table", [200, 1])
        return jobs.network(features) + 30 * tf.nn.embedding_lookup(table, features["id"])

    report, distance = both_ways(pool, lambda: jobs.estimator(model=model))
    assert actions(report) == ["plan"] and distance < 1e-4


def test_reference_variables_and_summaries(pool):
    def model(features):
        with v1.variable_scope("old", use_resource=False):
            table = v1.get_variable("table", [200, 1])
            predicted = jobs.network(features) + 30 * tf.gather(table, features["id"])
        v1.summary.histogram("predicted", predicted)
        return predicted

    report, distance = both_ways(pool, lambda: jobs.estimator(model=model, save_summary_steps=1))
    assert actions(report) == ["plan"] and distance < 1e-4


def one_shot_iterator():
    """The graph does not show the size, so the plan waits for the first batch."""
    return v1.data.make_one_shot_iterator(jobs.input_fn()).get_next()


def constants():
    return tf.nest.map_structure(tf.constant, jobs.samples(BATCH))


def queue():
    return v1.estimator.inputs.numpy_input_fn(*jobs.samples(), BATCH, None, False, 2 * BATCH)()


@pytest.mark.parametrize("input_fn", [one_shot_iterator, constants, queue])
def test_inputs_that_are_not_datasets(pool, input_fn):
    report, distance = both_ways(pool, jobs.estimator, input_fn, mib=TIGHT_MIB + 2)
    assert actions(report) == ["plan"] and report.micro_batch_size == BATCH // 2 and distance < 1e-4


@planned_or_not
def test_a_size_read_from_params_is_left_as_it_is(pool, policy, action):
    def input_fn(params):
        data = tf.data.Dataset.from_tensor_slices(jobs.samples()).repeat()
        return jobs.on_demand(data.batch(params["batch_size"], drop_remainder=True))

    def model_fn(features, labels, mode, params):
        loss = tf.reduce_sum((jobs.network(features) - labels) ** 2) / params["batch_size"]
        optimizer = v1.train.GradientDescentOptimizer(params["batch_size"] / 1e6)
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def make():
        return tf.estimator.Estimator(model_fn, None, jobs.run_config(), {"batch_size": BATCH})

    report, distance = both_ways(pool, make, input_fn, policy)
    assert actions(report) == [action] and distance < 1e-4


@planned_or_not
def test_a_canned_estimator_with_sparse_features(pool, policy, action):
    reduction = "sum" if policy else "sum_over_batch_size"
    columns = tf.feature_column

    def input_fn():
        rng = np.random.default_rng(0)
        words = tf.ragged.constant([["a", "b", "c"][: n % 4] for n in range(4000)]).to_sparse()
        x = rng.normal(size=(4000, 2)).astype("float32")
        features = {"x": x, "words": words, "weight": rng.uniform(size=4000).astype("float32")}
        data = tf.data.Dataset.from_tensor_slices((features, (x[:, 0] > 0).astype("int32")))
        return jobs.on_demand(data.batch(2000).repeat())

    def make():
        words = columns.categorical_column_with_vocabulary_list("words", ["a", "b", "c"])
        inputs = [columns.numeric_column("x", [2]), columns.embedding_column(words, 2)]
        options = {"weight_column": "weight", "loss_reduction": reduction}
        return tf.estimator.DNNClassifier([2048], inputs, config=jobs.run_config(), **options)

    report, distance = both_ways(pool, make, input_fn, policy)
    assert actions(report) == [action] and distance < 1e-3


@planned_or_not
def test_model_to_estimator(pool, policy, action):
    keras = tf.keras

    def input_fn():
        features, y = jobs.samples()
        x = features["x"] * features["mask"][..., None]
        data = tf.data.Dataset.from_tensor_slices(({"x": x}, y[..., None]))
        return jobs.on_demand(data.batch(BATCH).repeat())

    def make():
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        x = keras.Input((jobs.LENGTH, 2), name="x")
        hidden = keras.layers.Dense(jobs.WIDTH, "tanh", kernel_regularizer="l2")
        model = keras.Model(x, keras.layers.Dense(1)(hidden(keras.layers.Masking()(x))))
        model.compile(keras.optimizers.legacy.Adam(0.01), "mse", metrics=["mae"])
        return keras.estimator.model_to_estimator(model, config=jobs.run_config())

    report, distance = both_ways(pool, make, input_fn, policy)
    assert actions(report) == [action] and distance < 1e-3


def test_a_job_that_fits_is_built_once_and_left_alone():
    built = []

    def model(features):
        built.append(features["x"].op.type)
        return tf.nn.dropout(jobs.network(features), 0.5)

    reference = jobs.estimator(model=model).train(jobs.input_fn, steps=2)
    guarded = jobs.estimator(model=model)
    attributes = dict(vars(guarded))
    report = oomguard.train(guarded, jobs.input_fn, steps=2)
    assert built == ["IteratorGetNext"] * 2 and vars(guarded) == attributes
    assert (report.events, report.micro_batch_size) == ([], BATCH) and report.peak > 15 * 2**20
    assert jobs.distance(guarded, reference) < 1e-6
