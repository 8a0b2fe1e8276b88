import pytest

from tests.support.isolation import isolated


def states_when_called():
    import tensorflow as tf

    from oomguard._compat.tensorflow import context
    from oomguard._compat.tensorflow.first_use import before_devices_are_used

    uses = [
        lambda: tf.config.list_physical_devices(),
        lambda: tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto()),
        lambda: tf.constant(1.0),
        lambda: tf.test.gpu_device_name(),
    ]
    tf.keras.Model  # noqa: B018 - importing Keras is not a use
    states = []
    for use in uses:
        before_devices_are_used(
            lambda: states.append(
                (context.devices_listed(), context.allocators_exist(), context.eager_started())
            )
        )
        use()
        states.append("used")
    return states


@pytest.mark.slow
def test_each_way_to_the_devices_calls_the_action_once_and_first():
    states = isolated(states_when_called)
    assert states[1::2] == ["used"] * 4
    assert states[::2] == [
        (False, False, False),
        (True, False, False),
        (True, True, False),
        (True, True, True),
    ]
