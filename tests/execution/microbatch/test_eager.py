"""Steps with `run_eagerly=True`, which are split by their trace if they have one."""

import types

import pytest
import tensorflow as tf

import oomguard
from tests.support import steps
from tests.support.jobs import TIGHT_MIB, Job, classifier, codes, keras
from tests.support.steps import own

pytestmark = pytest.mark.slow


class Weighted(steps.Summed):
    factor = 1.0

    def loss_of(self, x, y):
        return self.factor * super().loss_of(x, y)


class Reading(steps.Summed):
    def loss_of(self, x, y):
        return super().loss_of(x, y.numpy())


class Counting(steps.Summed):
    calls = 0

    def loss_of(self, x, y):
        self.calls += 1
        return super().loss_of(x, y) * (self.calls < 5)


class Keeping(steps.Summed):
    def loss_of(self, x, y):
        self.latest = super().loss_of(x, y)
        return self.latest


CLOCK = types.SimpleNamespace(ticks=0, rate=0.0)


class Ticking(steps.Summed):
    def loss_of(self, x, y):
        CLOCK.ticks += 1
        return super().loss_of(x, y)


class Branching(steps.Summed):
    def loss_of(self, x, y):
        loss = super().loss_of(x, y)
        return 2 * loss if loss > 1 else loss


class FromTheClock(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return CLOCK.rate


class Noisy(Weighted):
    def train_step(self, data):
        return {**super().train_step(data), "noise": tf.random.normal([])}


class Annealing(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.model.factor = 1 / (1 + epoch)

    def on_train_batch_end(self, batch, logs=None):
        self.model.optimizer.momentum = 0.5 if batch else 0.9


@pytest.mark.smoke
def test_it_is_split_exactly_and_still_follows_python_values(pool):
    job = own(Weighted, run_eagerly=True)
    reference = job.plain(callbacks=[Annealing()])
    with pool.leaving(TIGHT_MIB):
        job.assert_plain_fails()
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(callbacks=[Annealing()])

    job.assert_same(run, reference)
    assert run.report.exact and run.report.plan.partitioned
    assert "eager-traced" in codes(run.report.events)


@pytest.mark.any_version
def test_it_may_branch_on_a_tensor_and_its_update_follows_python_values(pool):
    options = {"kind": Branching, "metrics": None, "run_eagerly": True}
    job = Job(lambda: classifier(keras.optimizers.SGD(FromTheClock()), **options))
    pace = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: setattr(CLOCK, "rate", 0.1 / (1 + epoch))
    )
    reference = job.plain(callbacks=[pace])
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(callbacks=[pace])

    job.assert_same(run, reference)
    assert run.report.exact and run.report.plan.partitioned


@pytest.mark.any_version
def test_each_new_trace_draws_other_noise(pool):
    class Watching(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            drawn.append(float(logs["noise"]))
            self.model.factor /= 2

    drawn = []
    with pool.leaving(TIGHT_MIB):
        own(Noisy, run_eagerly=True).guarded(callbacks=[Watching()])

    assert len(set(drawn)) == len(drawn) > 2


@pytest.mark.any_version
@pytest.mark.parametrize("kind", [Reading, Counting, Keeping, Ticking])
def test_with_no_trace_it_stops(kind, pool):
    reason = "cannot be traced" if kind is Reading else "changes Python objects"
    with pool.leaving(TIGHT_MIB), pytest.raises(oomguard.OutOfMemoryError) as caught:
        own(kind, run_eagerly=True).guarded()

    assert reason in str(caught.value) and "approximate=True" in str(caught.value)
    assert caught.value.weights_intact


def test_if_it_may_approximate_its_loss_is_taken_for_a_mean_or_a_sum(pool):
    job = own(Reading, run_eagerly=True)
    with pool.leaving(TIGHT_MIB):
        run = job.guarded(oomguard.Policy(approximate=True))

    job.assert_same(run, job.plain())
    assert codes(run.report.caveats) == ["not-analysed"]
