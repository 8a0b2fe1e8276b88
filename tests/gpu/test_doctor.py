"""The cases of `oomguard doctor`, each in a process of its own."""

import pytest

from oomguard._doctor.checks import NAMES, run_check


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_doctors_check_passes(one_gpu, name):
    check = one_gpu.run(run_check, name)

    assert check.status == "ok", check.detail
