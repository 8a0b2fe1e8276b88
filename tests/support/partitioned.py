"""Running one step whole and by its partition, with no planner and no cap in between."""

from contextlib import suppress

import numpy as np
import tensorflow as tf

from oomguard._compat.keras.models import optimizers_of, uses_autograph
from oomguard._execution.batch import Batch
from oomguard._execution.microbatch.splitter import Splitter
from oomguard._execution.rewriting import StalePlanError
from oomguard._execution.rollback import Snapshot
from oomguard._execution.step import Step
from oomguard._execution.traces import traces_for
from oomguard._ir.verify import verify
from oomguard._passes.accumulate import accumulate
from oomguard._passes.split import split
from oomguard._runtime.draws import stream_of
from oomguard._runtime.run import Runner
from tests.support.jobs import keras

SAMPLES = 13


def growing(*shape, seed=0):
    """Rows that grow in scale, so that no micro-batch is like the batch."""
    scales = np.linspace(0.5, 2, SAMPLES).reshape(-1, *[1] * len(shape))
    return (np.random.default_rng(seed).normal(size=(SAMPLES, *shape)) * scales).astype("float32")


def model_of(shape, body, loss="mse", dtype=None, **options):
    keras.utils.set_random_seed(0)
    inputs = keras.Input(shape, dtype=dtype)
    model = keras.Model(inputs, body(inputs))
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


def streams_for(partition):
    draws = partition.split_draws.items()
    return {node: stream_of(node, rows, "/CPU:0", False) for node, rows in draws}


def staged(program, partition, edges):
    """Returns `program` as loops over the chunks between `edges`, and its further arguments."""
    splitting = partition.splitting(streams_for(partition))
    made = accumulate(split(program, splitting), {})
    verify(made)
    return made, [np.array(edges), np.array(0), *partition.extents(splitting)]


def in_chunks(program, partition, arguments):
    """Runs `program` on all samples but one, and then on that one."""
    made, extents = staged(program, partition, [0, partition.samples - 1, partition.samples])
    return Runner(made)([*arguments, *map(tf.constant, extents)])


def traced(model, data, xla=False):
    """Returns the traces of the model's training step, and `data` as a batch."""
    step = Step(
        function=model.train_step,
        name="train_step",
        phase="train",
        optimizers=optimizers_of(model),
        jit_compile=xla,
        autograph=uses_autograph(model),
        device="/CPU:0",
    )
    batch = Batch(
        tf.nest.map_structure(lambda it: it if tf.is_tensor(it) else tf.constant(it), data)
    )
    return traces_for(step, batch, []), batch


def checked_partition(model, *data, count=3, xla=False):
    """Returns the partition of a training step, and its caveats. It must be exact anyway."""
    traces, batch = traced(model, data, xla)
    splitter = Splitter(traces)

    def in_passes():
        while True:
            with suppress(StalePlanError):
                return splitter.passes(batch, count)

    assert_same_effects(traces, batch, in_passes)
    verify(splitter.passes.chunked(batch).runner(None, traces.step.device).program)
    return splitter.partition(batch), splitter.caveats(batch, partitioned=True)


def assert_same_effects(traces, batch, rewritten):
    """The gradients, the logs and all the state after `rewritten()` must be the whole step's."""
    trace = traces.whole

    def effects(run):
        with Snapshot(trace.written).restored():
            traces.journal.clear()
            gradients, logs = run()
            groups = gradients, logs, [variable.read_value() for variable in trace.written]
            flat = (tf.nest.flatten(group, expand_composites=True) for group in groups)
            return [[np.asarray(it, "float64") for it in group if it is not None] for group in flat]

    parts, whole = effects(rewritten), effects(lambda: trace(batch.tensors))
    # A gradient that should be zero is all rounding, so the largest sets the scale for each.
    scale = max(
        (np.abs(np.nan_to_num(it)).max(initial=0) for it in whole[0] if it.ndim > 1), default=0
    )
    for expected, found, floor in zip(whole, parts, (1e-4 * scale, 0, 0), strict=True):
        assert [it.shape for it in found] == [it.shape for it in expected]
        for wanted, got in zip(expected, found, strict=True):
            tolerance = floor + 1e-6 + 1e-4 * np.abs(np.nan_to_num(wanted)).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)
