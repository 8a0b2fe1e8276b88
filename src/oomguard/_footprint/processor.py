"""The kind of device, and the number of threads, that will run the step."""

import os

import tensorflow as tf

from oomguard._compat.tensorflow.context import eager_started


def runs_on_cpu() -> bool:
    """Asking for the GPUs before TensorFlow has started would freeze which of them it sees."""
    return not (eager_started() and tf.config.get_visible_devices("GPU"))


def operations_at_once() -> int:
    return tf.config.threading.get_inter_op_parallelism_threads() or _cores()


def threads_per_operation() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or _cores()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
