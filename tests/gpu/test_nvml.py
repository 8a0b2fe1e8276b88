"""What the driver alone can show. Nothing here imports TensorFlow."""

import getpass
import json
import os
import sys

import pytest

import oomguard
from oomguard._devices import choice, cuda, nvml, visibility, waiting
from tests.support import isolation
from tests.support.machine import Machine

MIB = 2**20


def look():
    return oomguard.status(), "tensorflow" in sys.modules


def gpu_in(status, uuid):
    return next(gpu for gpu in status.gpus if gpu.uuid == uuid)


def test_status_shows_a_neighbour_come_and_go(driver):
    with driver.neighbour(0, leaving_mib=500) as neighbour:
        during, imported_tensorflow = driver.run(look)
    after, _ = driver.run(look)

    busy, idle = gpu_in(during, driver.uuids[0]), gpu_in(after, driver.uuids[0])
    assert not imported_tensorflow
    assert busy.free == pytest.approx(500 * MIB, abs=64 * MIB)
    assert idle.free >= busy.free + neighbour.holds
    process = busy.processes[0]
    assert neighbour.holds <= process.used <= busy.total
    if process.pid == neighbour.pid:
        assert process.user == getpass.getuser()
        assert "neighbour.py" in process.command or process.command.endswith("...")
    else:  # in a container that does not share the host's process ids
        assert (process.user, process.command) == (None, None)
    assert process.pid not in [process.pid for process in idle.processes]


def test_the_command_prints_the_same_as_json(driver):
    with driver.neighbour(0, leaving_mib=500) as neighbour:
        text = isolation.python("-m", "oomguard", "status", env=driver.env).stdout
        data = json.loads(
            isolation.python("-m", "oomguard", "status", "--json", env=driver.env).stdout
        )

    [gpu] = [gpu for gpu in data["gpus"] if gpu["uuid"] == driver.uuids[0]]
    assert gpu["total"] - gpu["free"] >= gpu["processes"][0]["used"] >= neighbour.holds
    assert f"GPU {gpu['index']} ({gpu['name']})" in text
    assert f"pid {gpu['processes'][0]['pid']} " in text
    assert 0 < data["host"]["available"] <= data["host"]["total"]


def wait_out_a_neighbour():
    machine, lines = Machine(), []
    request = choice.Request(min_free="50%", wait=600)
    with machine.neighbour(0, leaving_mib=400) as neighbour:
        among = choice.candidates(request, visibility.visible_gpus(nvml.read_gpus()))
        diagnosis = choice.busy_diagnosis(request, among)

        def leave_once_noticed(line):
            lines.append((line, neighbour.alive))
            neighbour.leave()

        chosen, _ = waiting.wait_for_memory(request, among, report=leave_once_noticed)
    return among.gpus[0].processes[0].pid, diagnosis, lines, chosen


def test_a_wait_names_the_process_and_ends_when_it_exits(driver):
    process, diagnosis, lines, chosen = driver.run(wait_out_a_neighbour)

    assert diagnosis.cause == "gpu-busy"
    assert f"pid {process} " in diagnosis.evidence[0]
    progress, neighbour_was_alive = lines[0]
    assert f"pid {process} " in progress and neighbour_was_alive
    assert [gpu.uuid for gpu in chosen] == driver.uuids


def read_each_way(values):
    gpus = nvml.read_gpus()
    answers = {}
    for value in values:
        os.environ["CUDA_VISIBLE_DEVICES"] = value
        ours = [gpu.uuid[4:] for gpu in visibility.visible_gpus(gpus)]
        answers[value] = ours, cuda.gpus_in_a_child()
    return answers, cuda.gpus_in_this_process()


def test_visible_devices_are_read_as_cuda_reads_them(driver):
    uuid = driver.uuids[0]
    values = ["", "-1", "0", " 0", "0,", "0,-1,1", "99,0", "0,99", "0abc", "none", "0,0"]
    values += [uuid, uuid[:12], f"{uuid},0", f"0,{uuid}", f"{uuid},{uuid}", "GPU-00000000"]
    answers, started_here = driver.run(read_each_way, values)

    assert {value: ours for value, (ours, _) in answers.items()} == {
        value: cudas for value, (_, cudas) in answers.items()
    }
    assert answers[uuid][0] == [uuid[4:]]
    assert started_here is None
