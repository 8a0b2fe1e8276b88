"""Evidence for a kill, read from files laid out like the kernel's."""

import os
import signal

import pytest

from oomguard._cli.death import KillWatch, explain_death

SHUFFLING = "Filling up shuffle buffer (this may take a while): 9 of 99999\n"


def machine(root, kills, limit="max"):
    files = {
        "proc/self/cgroup": "0::/job\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "proc/vmstat": "oom_kill 0\n",
        "sys/fs/cgroup/job/memory.events": f"oom 9\noom_kill {kills}\n",
        "sys/fs/cgroup/job/memory.max": f"{limit}\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_a_kill_that_the_kernel_counted_is_for_memory(tmp_path):
    watch = KillWatch(machine(tmp_path, kills=3))
    machine(tmp_path, kills=4)
    verdict = explain_death(signal.SIGKILL, SHUFFLING, watch)
    assert "(host-memory)" in verdict and "memory.events" in verdict
    assert "shuffle buffer smaller" in verdict


def test_a_script_that_had_filled_its_container_was_killed_for_memory(tmp_path):
    watch = KillWatch(machine(tmp_path, kills=0, limit=2**20))
    watch.look(os.getpid())
    assert "of 1 MiB of RAM" in explain_death(signal.SIGKILL, "", watch)


def test_old_kills_and_other_groups_kills_are_no_evidence(tmp_path):
    watch = KillWatch(machine(tmp_path, kills=3))
    (tmp_path / "proc/vmstat").write_text("oom_kill 1\n")
    assert "Nothing shows" in explain_death(signal.SIGKILL, SHUFFLING, watch)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_that_someone_meant_needs_no_comment(number, tmp_path):
    assert explain_death(number, "OOM when allocating", KillWatch(tmp_path)) is None
