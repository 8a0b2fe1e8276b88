"""Each private fact about the eager context that configuring relies on."""

import pytest

from tests.support.isolation import isolated
from tests.support.simulated_gpu import SimulatedMachine


def walk_through_start_up():
    import tensorflow as tf

    from oomguard._compat.tensorflow import context

    assert context.onednn_enabled()
    [gpu] = tf.config.list_physical_devices("GPU")

    assert context.explicit_soft_placement() is None
    tf.config.set_soft_device_placement(False)
    assert context.explicit_soft_placement() is False

    limit = [tf.config.LogicalDeviceConfiguration(100)]
    tf.config.set_logical_device_configuration(gpu, limit)
    context.remove_limit(gpu)
    assert tf.config.get_logical_device_configuration(gpu) is None
    tf.config.set_logical_device_configuration(gpu, limit)
    with pytest.raises(ValueError, match="Cannot set memory growth"):
        tf.config.experimental.set_memory_growth(gpu, True)
    context.allow_growth_beside_limits()
    tf.config.experimental.set_memory_growth(gpu, True)
    context.base_gpu_options().experimental.disallow_retry_on_allocation_failure = True
    options = context.effective_config().gpu_options
    assert options.allow_growth and options.experimental.disallow_retry_on_allocation_failure

    assert not context.allocators_exist()
    tf.compat.v1.Session(graph=tf.Graph()).close()
    assert context.allocators_exist() and not context.eager_started()
    tf.constant(0)
    assert context.eager_started()
    return context.allocator_limits()


def list_devices():
    import tensorflow as tf

    from oomguard._compat.tensorflow import context

    before = context.devices_listed()
    tf.config.list_physical_devices()
    return before, context.devices_listed()


@pytest.mark.slow
def test_listing_shows():
    # Without the simulated GPU, since loading a plugin lists the devices.
    assert isolated(list_devices) == (False, True)


@pytest.mark.slow
def test_start_up(tmp_path):
    limits = SimulatedMachine(tmp_path, 1024).run(walk_through_start_up, TF_ENABLE_ONEDNN_OPTS="1")
    assert limits == {"GPU:0": 100 * 2**20}
