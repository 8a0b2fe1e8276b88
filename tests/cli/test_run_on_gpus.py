"""`oomguard run` and the live diagnosis, on simulated GPUs."""

import pytest

from tests.support.isolation import python
from tests.support.simulated_gpu import SimulatedMachine

pytestmark = [pytest.mark.slow, pytest.mark.any_version]

HOG = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
import tensorflow as tf
for GPU in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(GPU, True)
tf.fill([400, 2**18], 1.0)
"""


def run(machine, folder, source, *flags):
    (folder / "job.py").write_text(source)
    return python("-m", "oomguard", "run", *flags, folder / "job.py", env=machine.env)


def test_the_scripts_own_choices_stand_and_a_low_limit_is_named(tmp_path):
    machine = SimulatedMachine(tmp_path, 2048, 2048)
    done = run(machine, tmp_path, HOG, "--memory-limit", "300MiB")
    assert "Using GPU 1" in done.stderr
    assert "(limit-too-low)" in done.stderr
    assert "The limit that was set is 300 MiB" in done.stderr


def test_a_neighbour_who_filled_the_gpu_is_named(tmp_path):
    machine = SimulatedMachine(tmp_path, 2048, 2048)
    with machine.neighbour(1, leaving_mib=600) as neighbour:
        done = run(machine, tmp_path, HOG)
    assert "(gpu-busy)" in done.stderr
    assert f"pid {neighbour.pid}" in done.stderr


def test_the_script_does_not_start_without_the_gpu_it_asked_for(tmp_path):
    machine = SimulatedMachine(tmp_path, 2048)
    with machine.neighbour(0, leaving_mib=600):
        done = run(machine, tmp_path, "print('started')", "--min-free", "1GiB")
    assert (done.returncode, done.stdout) == (1, "")
    assert "(gpu-busy)" in done.stderr and "Traceback" not in done.stderr
