"""`configure(memory_limit=...)` with no GPU. TensorFlow is imported only inside the jobs."""

import os

import psutil
import pytest

import oomguard
from tests.support.isolation import isolated
from tests.support.machine import error_of

pytestmark = [pytest.mark.slow, pytest.mark.any_version]

MIB = 2**20
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1"}


def allocate_under_a_cap():
    seen = {"first": oomguard.configure(memory_limit="1GiB")}
    seen["no GPU"] = error_of(lambda: oomguard.configure(gpus=1))
    seen["second"] = oomguard.configure(memory_limit="200 mb")
    import tensorflow as tf

    from oomguard._devices.memory import measure

    seen["before start"] = measure()
    # If the allocator grew by doubling its regions, none would have 150 MiB left after these.
    for mib in (3, 9, 20, 40):
        tf.ones([mib * MIB // 4])
    seen["large"] = error_of(lambda: tf.ones([150 * MIB // 4]))
    seen["too large"] = error_of(lambda: tf.ones([8000, 1]) @ tf.ones([1, 8000]))
    return seen | {"same": oomguard.configure(), "late": oomguard.configure(memory_limit="1GiB")}


def test_the_cap_gives_an_error_and_behaves_like_one_block():
    seen = isolated(allocate_under_a_cap, env=NO_GPU)

    assert seen["first"].cpu_limit == 1024 * MIB
    assert seen["no GPU"].startswith("ValueError: `gpus=1` asks for more GPUs")
    assert str(seen["second"]) == "Using the CPU, capped at 200 MiB."
    assert seen["before start"].available == 200 * MIB
    assert seen["large"] is None
    assert seen["too large"].startswith("ResourceExhaustedError")
    assert seen["same"] == seen["second"]
    assert seen["late"].cpu_limit == 200 * MIB
    assert seen["late"].notes[0].startswith("Too late to cap the CPU at 1 GiB")


def compute_under_a_large_cap():
    oomguard.configure(memory_limit="9GiB")
    import tensorflow as tf

    return float(tf.reduce_sum(tf.ones([4]))), psutil.Process().memory_info().rss


@pytest.mark.skipif(psutil.virtual_memory().total < 10 * 2**30, reason="needs 10 GiB of memory")
def test_a_cap_of_more_floats_than_int32_counts_works_and_touches_no_memory():
    total, resident = isolated(compute_under_a_large_cap, env=NO_GPU)

    assert total == 4 and resident < 2048 * MIB


def cap_with_onednn_on():
    error = error_of(lambda: oomguard.configure(memory_limit="200MiB"))
    import tensorflow as tf

    from oomguard._devices.configure import advise_if_unconfigured
    from oomguard._devices.memory import measure, reset_peak

    tf.ones([4])
    reset_peak()
    capped = "TF_CPU_BFC_MEM_LIMIT_IN_MB" in os.environ
    return error, capped, measure(), advise_if_unconfigured()


def test_with_onednn_on_it_refuses_and_the_cpu_stays_uncapped():
    error, capped, memory, advice = isolated(
        cap_with_onednn_on, env={**NO_GPU, "TF_ENABLE_ONEDNN_OPTS": "1"}
    )

    assert error.startswith("RuntimeError") and "TF_ENABLE_ONEDNN_OPTS=0" in error
    assert not capped and advice is None
    assert (memory.in_use, memory.peak, memory.limit) == (None, None, None)
    assert 0 < memory.available <= oomguard.status().host.total


def cap_after_importing_tensorflow():
    import tensorflow as tf

    refusal = error_of(lambda: oomguard.configure(memory_limit="200MiB"))
    return refusal or error_of(lambda: tf.ones([8000, 1]) @ tf.ones([1, 8000]))


def test_after_the_import_it_caps_or_refuses_but_never_crashes():
    # Which one depends on the processor, since oneDNN is on by default only on some.
    error = isolated(cap_after_importing_tensorflow, env=NO_GPU)
    assert error.startswith("ResourceExhaustedError") or "before importing TensorFlow" in error
