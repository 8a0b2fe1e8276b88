from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import oomguard
from tests.support.jobs import (
    BATCH,
    REACTIVE,
    TIGHT_MIB,
    Job,
    batches,
    classifier,
    codes,
    distance,
    flat,
    keras,
    layers,
    on_batch,
    sequences,
)


def loop(model, train, test, predict):
    """Arrays as people have them: float64, with class weights, and a short last batch."""
    weights = {0: 1.0, 1: 2.0, 2: 0.5}
    logs = [train(model, x.astype(float), y, class_weight=weights) for x, y in batches()]
    x, y = sequences(400)
    return logs, test(model, x, y, return_dict=True), predict(model, x)


PLAIN = keras.Model.train_on_batch, keras.Model.test_on_batch, keras.Model.predict_on_batch


def guarded(**settings):
    functions = oomguard.train_on_batch, oomguard.test_on_batch, oomguard.predict_on_batch
    return [lambda *args, f=f, **kwargs: f(*args, **kwargs, **settings) for f in functions]


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, REACTIVE], ids=["planned", "after a failure"])
def test_a_loop_gives_what_it_would_with_plenty_of_memory(policy, pool):
    job, report = Job(), oomguard.Report()
    reference, model = job.model(), job.model()
    logs, metrics, predictions = loop(reference, *PLAIN)
    functions = guarded(policy=policy, report=report)
    if policy:  # One failure is enough, and each takes ten seconds.
        with pool.leaving(TIGHT_MIB), pytest.raises(tf.errors.ResourceExhaustedError):
            job.model().train_on_batch(*batches()[0])
        functions[1:] = guarded()[1:]
    with pool.leaving(TIGHT_MIB):
        found = loop(model, *functions)

    weights = [flat(it.trainable_weights) for it in (model, reference)]
    assert distance(*weights, job.initial_weights()) < 1e-3
    np.testing.assert_allclose(found[0], logs, rtol=1e-4)
    assert found[1] == pytest.approx(metrics, rel=1e-4)
    np.testing.assert_allclose(found[2], predictions, atol=1e-5)
    assert report.exact and report.micro_batch_size < BATCH
    assert bool(report.failed_allocations) == bool(policy)
    assert all("oomguard" not in type(it).__module__ for it in vars(model).values())


def test_later_calls_make_no_new_plan_and_no_new_trace(pool):
    traces = []

    class Counting(keras.Model):
        def train_step(self, data):
            traces.append(None)
            return super().train_step(data)

    model, report, (x, y) = classifier(kind=Counting), oomguard.Report(), batches()[0]
    with pool.leaving(TIGHT_MIB):
        for _ in range(3):  # The second batch is measured, and may correct the plan.
            oomguard.train_on_batch(model, x, y, report=report)
        before = len(traces), len(report.events)
        for _ in range(12):
            oomguard.train_on_batch(model, x, y, report=report)

    assert (len(traces), len(report.events)) == before
    assert codes(report.events).count("planned-split") == 1
    assert int(model.optimizer.iterations.numpy()) == 15


@pytest.mark.parametrize("toggles", [True, False], ids=["toggled", "frozen after one call"])
def test_a_gan_trains_each_of_its_parts_as_in_plain_keras(toggles):
    def train(train_on_batch):
        keras.utils.set_random_seed(0)
        noise, ones = np.random.default_rng(0).normal(size=(8, 2)), np.ones((8, 1))
        maker = keras.Sequential([keras.Input((2,)), layers.Dense(3)])
        critic = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        critic.compile("sgd", "mse")
        train_on_batch(critic, maker.predict_on_batch(noise), ones)
        critic.trainable = False
        both = keras.Sequential([maker, critic])
        both.compile("sgd", "mse")
        for _ in range(13):  # After ten batches, the guard traces the step for their size.
            critic.trainable = toggles
            train_on_batch(critic, maker.predict_on_batch(noise), -ones)
            critic.trainable = False
            train_on_batch(both, noise, ones)
        return flat([*maker.weights, *critic.weights])

    np.testing.assert_allclose(train(oomguard.train_on_batch), train(PLAIN[0]), rtol=1e-5)


def test_threads_can_share_a_model():
    model, (x, _) = Job().model(), sequences(16)
    expected, unguarded = model.predict_on_batch(x), model.predict_function
    with ThreadPoolExecutor(4) as threads:
        rows = threads.map(lambda row: oomguard.predict_on_batch(model, row[None]), x)

    np.testing.assert_allclose(np.concatenate(list(rows)), expected, atol=1e-6)
    assert model.predict_function is unguarded


def test_a_callback_can_train_on_a_batch_in_the_middle_of_a_guarded_fit():
    model, (x, y) = Job().model(), sequences(8)
    replay = on_batch(1, lambda: oomguard.train_on_batch(model, x, y))
    oomguard.fit(model, x, y, batch_size=2, verbose=0, callbacks=[replay])

    assert int(model.optimizer.iterations.numpy()) == 5


def test_a_model_with_its_own_function_runs_unguarded_and_says_so_once():
    class Own(keras.Model):
        def make_test_function(self, force=False):
            return super().make_test_function(force)

    model, report, (x, y) = classifier(kind=Own), oomguard.Report(), sequences(4)
    logs = [oomguard.test_on_batch(model, x, y, report=report) for _ in range(2)]

    assert logs[1] == model.test_on_batch(x, y)
    assert codes(report.events) == ["unguarded"]


def test_bad_arguments_get_a_clear_error():
    model, (x, y) = keras.Sequential([layers.Dense(1)]), sequences(4)
    with pytest.raises((ValueError, RuntimeError), match="compile"):
        oomguard.train_on_batch(model, x, y)
    with pytest.raises(TypeError, match="should be a Keras model"):
        oomguard.predict_on_batch(len, x)
    with pytest.raises(TypeError, match=r"oomguard\.Report\(\)"):
        oomguard.predict_on_batch(model, x, report=True)
