"""Physical GPUs for these tests. `tests/simulated` runs the same bodies on simulated ones."""

import fcntl
import os
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

import oomguard
from tests.support.isolation import ROOT, isolated
from tests.support.machine import Machine, visible_uuids

# CUDA's context and libraries need hundreds of MiB, which would drown the simulated tier's sizes.
SCALE = 8
# Children import the oomguard that this process does, installed or not.
PATHS = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(oomguard.__file__).parents[1])])}


@pytest.fixture
def unavailable(request):
    return pytest.fail if request.config.getoption("--require-gpu") else pytest.skip


@pytest.fixture
def idle_gpus(unavailable):
    """The tests fill whole GPUs, so they take turns and leave others' GPUs alone."""
    found = oomguard.status()
    if not found.gpus:
        unavailable(f"Needs a GPU. {' '.join(found.notes)}")
    with open(Path(tempfile.gettempdir(), f"oomguard-gpu-tests-{os.getuid()}"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        found = oomguard.status()
        idle = [gpu.uuid for gpu in found.gpus if gpu.total and gpu.free > 0.9 * gpu.total]
        uuids = [uuid for uuid in isolated(visible_uuids, env=PATHS) if uuid in idle]
        if not uuids:
            unavailable(f"Needs an idle GPU within CUDA_VISIBLE_DEVICES.\n{found}")
        yield uuids


@pytest.fixture
def tensorflow_with_cuda(idle_gpus, unavailable):
    if not any(metadata.distributions(name="tensorflow")):
        unavailable("Needs `tensorflow[and-cuda]`")


def machine_with(uuids):
    return Machine({**PATHS, "CUDA_VISIBLE_DEVICES": ",".join(uuids)}, uuids, SCALE)


@pytest.fixture
def driver(idle_gpus):
    """One GPU, for tests that need no TensorFlow."""
    return machine_with(idle_gpus[:1])


@pytest.fixture
def one_gpu(idle_gpus, tensorflow_with_cuda):
    return machine_with(idle_gpus[:1])


@pytest.fixture
def two_gpus(idle_gpus, tensorflow_with_cuda):
    if len(idle_gpus) < 2:
        pytest.skip("Needs two idle GPUs")
    return machine_with(idle_gpus[:2])


@pytest.fixture
def convolution_device(one_gpu):
    return one_gpu
