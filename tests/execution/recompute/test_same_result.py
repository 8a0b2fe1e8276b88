"""Under a cap at which plain Keras fails, recomputation ends at the uncapped run's weights."""

from functools import partial

import pytest

from tests.support import networks
from tests.support.jobs import Job, codes
from tests.support.networks import network, series, statistics_distance

pytestmark = pytest.mark.slow

ARCHITECTURES = {
    "residual": (Job(partial(network, networks.residual), series), 9),
    "transformer": (Job(partial(network, networks.transformer), partial(series, 1)), 7),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_batch_runs_whole_and_exactly(pool, name):
    job, mib = ARCHITECTURES[name]
    reference = job.plain()
    with pool.leaving(mib, for_data=1):
        job.assert_plain_fails()
    with pool.leaving(mib, for_data=1):
        run = job.guarded()

    job.assert_same(run, reference)
    assert statistics_distance(run.model, reference.model) < 1e-3
    assert codes(run.report.events) == ["planned-recompute"]
    assert run.report.exact and run.report.failed_allocations == 0
