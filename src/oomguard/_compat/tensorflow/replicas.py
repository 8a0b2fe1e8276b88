"""Running one replica of a `tf.distribute` strategy apart from its peers."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, distribute_utils

from oomguard._patching import intercepted


class NeedsPeersError(Exception):
    """The step talks to the other replicas before its update, so none can split on its own."""


class _LoneReplica(tf.distribute.ReplicaContext):
    def merge_call(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsPeersError

    all_reduce = all_gather = merge_call


def real_strategy(strategy: tf.distribute.Strategy | None) -> tf.distribute.Strategy | None:
    """Returns None for the strategy that stands in when the user chose none."""
    return None if strategy is distribute_lib._get_default_strategy() else strategy


@contextmanager
def lone_replica(strategy: tf.distribute.Strategy, index: int) -> Iterator[None]:
    """Enters this worker's replica `index`, with metric results reading its own share only."""
    # Keras 2 reaches these two through `compat.v2`, which is a module of its own.
    extended, internal = strategy.extended, tf.compat.v2.__internal__.distribute
    is_alone = isinstance(strategy, tf.distribute.OneDeviceStrategy)
    replica = 0 if is_alone else extended._get_replica_id_in_sync_group(index)
    with (
        strategy.scope(),
        _LoneReplica(strategy, replica),
        tf.device(extended.worker_devices[index]),
        intercepted(internal, "strategy_supports_no_merge_call", lambda _: True),
        intercepted(internal, "variable_sync_on_read_context", lambda _: nullcontext()),
    ):
        yield


def per_replica(values: list[Any]) -> Any:
    """Packs one value for each of this worker's replicas, as `strategy.run` takes and returns."""
    return distribute_utils.regroup(values)
