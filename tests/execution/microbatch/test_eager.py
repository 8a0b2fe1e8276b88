"""Steps with `run_eagerly=True`, which are split by their trace if they have one."""

import pytest

import oomguard
from tests.support import steps
from tests.support.jobs import TIGHT_MIB, codes, keras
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
@pytest.mark.parametrize(
    ("kind", "reason"), [(Reading, "cannot be traced"), (Counting, "changes Python objects")]
)
def test_with_no_trace_it_stops(kind, reason, pool):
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
