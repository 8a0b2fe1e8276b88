"""Asking XLA what a function will allocate, which costs a compilation and no run."""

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
    # A concrete function cannot be asked, and a fresh wrapper has no other traces to confuse.
    wrapper = tf.function(
        lambda *flat: call_flat(function, list(flat)), autograph=False, jit_compile=True
    )
    with tf.device(device):
        compiled = wrapper.experimental_get_compiler_ir(*specs)
        serialized = compiled(stage="optimized_hlo_proto_serialized")
    allocations = hlo_pb2.HloProto.FromString(serialized).buffer_assignment.buffer_allocations
    return sum(
        it.size
        for it in allocations
        if not (it.is_entry_computation_parameter or it.is_constant or it.is_thread_local)
    )
