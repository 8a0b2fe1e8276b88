"""The markers, in small suites of their own on a simulated machine."""

import re
import textwrap

import pytest

from tests.support import isolation
from tests.support.simulated_gpu import SimulatedMachine

pytestmark = [pytest.mark.slow, pytest.mark.any_version]


def outcomes(folder, machine, source, *options):
    (folder / "test_user.py").write_text("import os, sys, pytest\n" + textwrap.dedent(source))
    env = {**machine.env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "400"}
    command = ["-m", "pytest", "-p", "oomguard._pytest_plugin", "-v", "--strict-markers", *options]
    output = isolation.python(*command, env=env, cwd=folder).stdout
    return dict(re.findall(r"::test_(\w+) ([A-Z]+)", output)), output


def test_unused_it_changes_and_imports_nothing(tmp_path):
    source = """
        def test_plain():
            assert "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ
            assert not {"tensorflow", "pynvml", "psutil"} & set(sys.modules)
    """
    machine = SimulatedMachine(tmp_path, 4096, plugin=False)
    assert outcomes(tmp_path, machine, source)[0] == {"plain": "PASSED"}


def test_tests_skip_or_fail_without_their_memory_and_get_the_freer_gpu(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096, 2048, plugin=False)
    source = f"""
        @pytest.mark.requires_gpu_memory("3GiB")
        def test_large(): ...

        @pytest.mark.requires_gpu_memory("1GiB", gpus=3)
        def test_many(): ...

        @pytest.mark.requires_gpu_memory("1GiB")
        def test_small():
            assert os.environ["CUDA_VISIBLE_DEVICES"].startswith("{machine.uuids[1]}")
            assert "tensorflow" not in sys.modules

        @pytest.mark.memory_budget("1GiB")
        def test_unmeasured(): ...
    """
    with machine.neighbour(0, leaving_mib=100) as neighbour:
        lenient, output = outcomes(tmp_path, machine, source)
        strict, _ = outcomes(tmp_path, machine, source, "--oomguard-require-gpu")

    assert list(lenient.values()) == ["SKIPPED", "SKIPPED", "PASSED", "PASSED"]
    assert f"pid {neighbour.pid} " in output and "memory_budget is not checked" in output
    assert list(strict.values()) == ["ERROR", "ERROR", "PASSED", "FAILED"]


def test_a_test_waits_for_its_memory(tmp_path):
    source = """
        import logging
        from tests.support.machine import Machine, OnLine

        neighbour = Machine().neighbour(0, leaving_mib=100)
        logging.getLogger("oomguard").addHandler(OnLine(lambda line: neighbour.leave()))

        @pytest.mark.requires_gpu_memory("3GiB", wait=300)
        def test_patient():
            assert not neighbour.alive
    """
    machine = SimulatedMachine(tmp_path, 4096, plugin=False)
    assert outcomes(tmp_path, machine, source)[0] == {"patient": "PASSED"}


def test_the_budget_holds_for_each_test_and_growth_is_on(tmp_path):
    source = """
        import tensorflow as tf
        import oomguard
        from oomguard._devices.memory import reset_peak

        kept = []

        def allocate(mib):
            with tf.device("GPU:0"):
                return tf.fill([mib * 2**18], 1.0)

        @pytest.mark.memory_budget("20MiB")
        def test_over():
            allocate(32)
            reset_peak()  # as guarded training does

        def test_unmarked():
            kept.append(allocate(64))

        @pytest.mark.memory_budget("20MiB")
        def test_within():
            allocate(8)
            assert oomguard.status().gpus[0].free > 3 * 2**30
    """
    results, output = outcomes(tmp_path, SimulatedMachine(tmp_path, 4096), source)
    assert results == {"over": "FAILED", "unmarked": "PASSED", "within": "PASSED"}
    assert "Peak memory on GPU:0 rose by 32 MiB, over the budget of 20 MiB." in output
