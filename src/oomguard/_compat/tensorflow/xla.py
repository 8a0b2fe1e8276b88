"""Asking XLA what a function will allocate, which costs a compilation and no run."""

import warnings
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from oomguard._compat.tensorflow.functions import call_flat
from oomguard._types import ConcreteFunction, Shape


def allocated_bytes(function: ConcreteFunction, shapes: Sequence[Shape], device: str) -> int:
    """Returns what a compiled call allocates: its results, and one block for all temporaries.

    Args:
        shapes: Those of its flat arguments. They exist before the call, as the variables do.
    """
    specs = [
        tf.TensorSpec(shape, it.dtype) for shape, it in zip(shapes, function.inputs, strict=False)
    ]
    # Only a `tf.function` can be asked for its compiled form, so the trace gets a wrapper.
    wrapper = tf.function(
        lambda *flat: call_flat(function, list(flat)), autograph=False, jit_compile=True
    )
    with tf.device(device), warnings.catch_warnings():
        # Without the deprecated `device_name`, TensorFlow draws a random number to find the device.
        warnings.filterwarnings("ignore", ".*device_name")
        compiled = wrapper.experimental_get_compiler_ir(*specs)
        serialized = compiled("optimized_hlo_proto_serialized", device_name=tf.zeros([1]).device)
    allocations = hlo_pb2.HloProto.FromString(serialized).buffer_assignment.buffer_allocations
    return sum(
        it.size
        for it in allocations
        if not (it.is_entry_computation_parameter or it.is_constant or it.is_thread_local)
    )
