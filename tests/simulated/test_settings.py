"""`configure` among the user's own settings, launchers and sessions."""

import os

import pytest

import oomguard
from tests.support.machine import Machine, error_of, taken_from
from tests.support.simulated_gpu import SimulatedGpu, SimulatedMachine

pytestmark = pytest.mark.slow

MIB = 2**20


def gpus_holding_tensors():
    import tensorflow as tf

    with tf.device("GPU:0"):
        tf.fill([MIB], 1.0)
    return [
        gpu.index
        for gpu in oomguard.status().gpus
        if any(process.pid == os.getpid() and process.used for process in gpu.processes)
    ]


def configure_again_and_again():
    seen = {"first": oomguard.configure(memory_limit="25%")}
    import tensorflow as tf

    from oomguard._compat.tensorflow import context
    from oomguard._devices.memory import measure

    waits = [context.effective_config().gpu_options.experimental]
    seen["second"] = oomguard.configure(gpus=1)
    waits.append(context.effective_config().gpu_options.experimental)
    for gpu in tf.config.list_physical_devices("GPU"):  # as many scripts do
        tf.config.experimental.set_memory_growth(gpu, True)
    seen["holding"], seen["limit"] = gpus_holding_tensors(), measure().limit
    seen["same"] = oomguard.configure(gpus=1)
    seen["late"] = oomguard.configure(gpus=2, memory_limit="2GiB", soft_placement=False)
    seen["soft"] = tf.config.get_soft_device_placement()
    return seen | {"fails fast": [w.disallow_retry_on_allocation_failure for w in waits]}


def test_mixed_gpus_a_second_call_and_a_late_one(tmp_path):
    simulated = (
        SimulatedGpu(4096, "Slow"),
        SimulatedGpu(4096, "Fast", speed=3),
        SimulatedGpu(2048, "Middle", speed=2),
    )
    # CUDA numbers them Fast, Middle, Slow, so this hides Fast.
    seen = SimulatedMachine(tmp_path, *simulated).run(
        configure_again_and_again, CUDA_VISIBLE_DEVICES="1,2"
    )

    limits = [(gpu.name, gpu.limit // MIB) for gpu in seen["first"].gpus]
    assert limits == [("Slow", 1024), ("Middle", 512)]
    assert seen["second"].gpus == seen["first"].gpus[:1]
    assert (seen["holding"], seen["limit"]) == ([0], 1024 * MIB)
    assert seen["fails fast"] == [False, True]
    assert seen["same"] == seen["second"]
    assert seen["late"].gpus == seen["second"].gpus
    assert seen["late"].notes[0].startswith("Too late to set gpus=2, memory_limit='2GiB'")
    assert seen["soft"] is False


def configure_after_own_settings():
    import tensorflow as tf

    second = tf.config.list_physical_devices("GPU")[1]
    tf.config.set_visible_devices(second, "GPU")
    tf.config.set_logical_device_configuration(second, [tf.config.LogicalDeviceConfiguration(300)])
    tf.config.set_soft_device_placement(False)
    chosen = oomguard.configure(gpus=[0], memory_limit="1GiB")
    return chosen, gpus_holding_tensors(), taken_from(chosen.gpus[0].uuid)


def test_the_users_own_settings_win_and_each_conflict_is_named(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096, 2048)
    chosen, holding, taken = machine.run(
        configure_after_own_settings, TF_FORCE_GPU_ALLOW_GROWTH="false"
    )

    assert [(gpu.index, gpu.limit) for gpu in chosen.gpus] == [(1, 300 * MIB)]
    assert (chosen.allow_growth, chosen.soft_placement) == (False, False)
    assert (holding, taken) == ([1], 300 * MIB)
    assert [note.split(" wins over ")[0] for note in chosen.notes] == [
        "Your set_visible_devices",
        "Your TF_FORCE_GPU_ALLOW_GROWTH=false",
        "Your set_logical_device_configuration",
        "Your set_soft_device_placement(False)",
    ]


def configure_after_listing():
    import tensorflow as tf

    tf.config.list_physical_devices("GPU")
    impossible = error_of(lambda: oomguard.configure(min_free="1TiB", wait=600))
    return impossible, oomguard.configure(memory_limit="3GiB"), gpus_holding_tensors()


def test_once_the_gpus_are_listed_a_busy_gpu_is_still_hidden(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096, 2048, 4096)
    with machine.neighbour(0, leaving_mib=100):
        impossible, chosen, holding = machine.run(configure_after_listing)

    assert impossible.startswith("ValueError: `min_free` should fit on an empty GPU")
    assert [(gpu.index, gpu.limit // MIB) for gpu in chosen.gpus] == [(1, 1523), (2, 3072)]
    assert holding == [1]
    assert "GPU 2 (Simulated) cannot be put first" in chosen.notes[0]
    assert "lowered from 3 GiB to 1.49 GiB" in chosen.notes[1]


def configure_a_rank():
    chosen = oomguard.configure()
    import tensorflow as tf

    # Horovod's recipe, which must go on working.
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[1], "GPU")
    return chosen, gpus_holding_tensors()


@pytest.mark.any_version
def test_a_rank_takes_its_own_gpu_and_not_the_freest(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096, 2048, 4096)
    chosen, holding = machine.run(configure_a_rank, OMPI_COMM_WORLD_LOCAL_RANK="1")
    assert [gpu.index for gpu in chosen.gpus] == holding == [1]


@pytest.mark.any_version
def test_a_gpu_that_tensorflow_does_not_see_is_reported_even_when_busy(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096, plugin=False)
    with machine.neighbour(0, leaving_mib=100):
        chosen = machine.run(configure_plainly)
    assert chosen.gpus == []
    assert chosen.notes[0].startswith("TensorFlow does not see GPU 0 (Simulated)")


def configure_plainly():
    return oomguard.configure()


def start_unconfigured():
    from oomguard._devices.configure import advise_if_unconfigured, ensure_configured
    from oomguard._devices.memory import measure

    gpus_holding_tensors()
    ensure_configured()
    return advise_if_unconfigured(), advise_if_unconfigured(), measure()


def test_without_configure_the_advice_comes_once_and_the_real_limit_is_known(tmp_path):
    machine = SimulatedMachine(tmp_path, 4096, 4096)
    with machine.neighbour(0, leaving_mib=600) as neighbour:
        advice, again, memory = machine.run(start_unconfigured)

    assert f"pid {neighbour.pid} " in advice and "oomguard.configure()" in advice
    assert "to take GPU 1" in advice
    assert again is None
    assert 300 * MIB < memory.limit == memory.capacity < 600 * MIB


def measure_around_a_neighbour():
    limit = oomguard.configure().gpus[0].limit
    import tensorflow as tf

    from oomguard._devices.memory import measure

    with tf.device("GPU:0"):
        tf.fill([70 * MIB // 4], 1.0)
    before = measure("/job:localhost/replica:0/task:0/device:GPU:0")
    with Machine().neighbour(0, leaving_mib=100):
        during = measure()
    return limit, before, during, measure()


@pytest.mark.any_version
def test_capacity_follows_a_neighbour_in_a_container_with_foreign_pids(tmp_path):
    machine = SimulatedMachine(tmp_path, SimulatedGpu(4096, quirks="foreign-pids"))
    limit, before, during, after = machine.run(measure_around_a_neighbour)

    assert before.capacity == after.capacity == during.limit == limit
    assert 170 * MIB <= during.capacity <= 240 * MIB


def open_a_session():
    import tensorflow as tf

    from oomguard._devices.configure import ensure_configured
    from oomguard._devices.session_config import session_config

    v1 = tf.compat.v1
    oomguard.configure(memory_limit="500MiB")
    merged = {
        "none": session_config(),
        "plain": session_config(v1.ConfigProto(inter_op_parallelism_threads=3)),
        "one GPU": session_config(v1.ConfigProto(device_count={"GPU": 1})),
        "no GPU": session_config(v1.ConfigProto(device_count={"GPU": 0})),
    }
    options = v1.GPUOptions(visible_device_list="1", per_process_gpu_memory_fraction=0.25)
    own = v1.ConfigProto(gpu_options=options)
    ensure_configured(own)
    tf.constant(0)  # as an Estimator does, ahead of its session
    with tf.Graph().as_default(), v1.Session(config=session_config(own)) as session:
        with tf.device("GPU:5"):
            session.run(tf.strings.upper(v1.placeholder_with_default("soft", [])))
        limits = [d.memory_limit_bytes for d in session.list_devices() if d.device_type == "GPU"]

    def limits_in(options):
        if fraction := options.per_process_gpu_memory_fraction:  # the rig's form on 2.15
            return [round(4096 * fraction) for _ in options.visible_device_list.split(",")]
        return [gpu.memory_limit_mb[0] for gpu in options.experimental.virtual_devices]

    summary = {
        name: (
            limits_in(config.gpu_options),
            config.gpu_options.allow_growth,
            config.allow_soft_placement,
            config.inter_op_parallelism_threads,
        )
        for name, config in merged.items()
    }
    return summary, limits, own.allow_soft_placement, gpus_holding_tensors()


def test_a_session_gets_the_choice_and_keeps_its_own_settings(tmp_path):
    merged, limits, changed, holding = SimulatedMachine(tmp_path, 4096, 4096).run(open_a_session)

    assert merged == {
        "none": ([500, 500], True, True, 0),
        "plain": ([500, 500], True, True, 3),
        "one GPU": ([500], True, True, 0),
        "no GPU": ([], False, True, 0),
    }
    assert (limits, holding) == ([1024 * MIB], [1])
    assert not changed
