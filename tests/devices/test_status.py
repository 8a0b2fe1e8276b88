"""Drivers that tell only part of the truth, through the real NVML binding."""

import json
import os
import subprocess
import sys

import pytest

from oomguard._devices import processes
from tests.support import isolation
from tests.support.simulated_gpu import SimulatedGpu, SimulatedMachine

MIB = 2**20


def status_of(machine, **env):
    child = isolation.python("-m", "oomguard", "status", "--json", env={**machine.env, **env})
    assert (child.returncode, child.stderr) == (0, "")
    return json.loads(child.stdout)


@pytest.mark.parametrize(("code", "words"), [(9, "driver not loaded"), (18, "no reboot")])
def test_a_driver_that_does_not_start(tmp_path, code, words):
    machine = SimulatedMachine(tmp_path, 1024, plugin=False)
    status = status_of(machine, SIMULATED_NVML_INIT_ERROR=str(code))
    assert status["gpus"] == [] and status["host"]["total"] > 0
    assert words in status["notes"][0]


def test_an_old_driver_still_gives_memory_and_processes(tmp_path):
    machine = SimulatedMachine(tmp_path, 1024, plugin=False, old_driver=True)
    with machine.neighbour(0, leaving_mib=24) as neighbour:
        [gpu] = status_of(machine)["gpus"]
    assert (gpu["free"], gpu["compute_mode"]) == (24 * MIB, None)
    assert [(p["pid"], p["used"]) for p in gpu["processes"]] == [(neighbour.pid, 1000 * MIB)]


def test_a_binding_that_answers_in_bytes(tmp_path):
    machine = SimulatedMachine(tmp_path, 1024, plugin=False)
    script = (
        "import pynvml, oomguard\n"
        "for name in ('nvmlDeviceGetUUID', 'nvmlDeviceGetName'):\n"
        "    setattr(pynvml, name, lambda gpu, ask=getattr(pynvml, name): ask(gpu).encode())\n"
        "print(repr(oomguard.status().gpus[0].uuid))"
    )
    child = isolation.python("-c", script, env=machine.env)

    assert child.stdout.strip() == repr(status_of(machine)["gpus"][0]["uuid"])


def test_each_awkward_gpu_gives_a_partial_answer(tmp_path):
    quirks = ["unknown-usage", "foreign-pids", "no-process-list", "no-permission", "unified", "mig"]
    machine = SimulatedMachine(
        tmp_path, *(SimulatedGpu(1024, quirks=q) for q in quirks), plugin=False
    )
    with machine.neighbour(0, 24), machine.neighbour(1, 24), machine.neighbour(2, 24):
        status = status_of(machine)
        text = isolation.python("-m", "oomguard", "status", env=machine.env).stdout
    unknown_usage, foreign, no_list, forbidden, unified, *instances = status["gpus"]

    assert unknown_usage["processes"][0]["used"] is None
    assert unknown_usage["processes"][0]["command"].startswith("python")
    assert [(p["used"], p["user"], p["command"]) for p in foreign["processes"]] == [
        (1000 * MIB, None, None)
    ]
    assert (no_list["free"], no_list["processes"]) == (24 * MIB, [])
    assert (forbidden["index"], forbidden["total"], forbidden["free"]) == (3, None, None)
    assert unified["total"] == status["host"]["total"]
    assert [(gpu["index"], gpu["uuid"][:4], gpu["total"]) for gpu in instances] == [
        (5, "MIG-", 512 * MIB)
    ] * 2
    assert [f"GPU {index}" in note for index, note in enumerate(status["notes"], 2)] == [True] * 4
    assert "GPU 3: memory unknown" in text and "None" not in text


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_in_a_container_a_pid_is_named_only_if_it_has_the_driver_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_HOST_PID_NAMESPACE", "some other namespace")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath}) as bystander:
        assert processes.identify(bystander.pid, 1).command is None
    with SimulatedMachine(tmp_path, 1024, plugin=False).neighbour(0, 24) as neighbour:
        assert processes.identify(neighbour.pid, 1).command.startswith("python")


def allowed_indices(values):
    from oomguard._devices.nvml import read_gpus
    from oomguard._devices.visibility import visible_gpus

    answers = []
    for order, value in values:
        os.environ.update(CUDA_DEVICE_ORDER=order, CUDA_VISIBLE_DEVICES=value)
        answers.append([gpu.index for gpu in visible_gpus(read_gpus())])
    return answers


def test_on_mixed_gpus_cudas_numbers_are_not_nvmls(tmp_path):
    machine = SimulatedMachine(
        tmp_path, SimulatedGpu(1024, "Slow"), SimulatedGpu(1024, "Fast", 2), plugin=False
    )
    values = [("FASTEST_FIRST", "0"), ("FASTEST_FIRST", "1,0"), ("PCI_BUS_ID", "0")]
    assert machine.run(allowed_indices, values) == [[1], [0, 1], [0]]
