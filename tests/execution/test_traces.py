"""When the user's step is traced, and when a trace is kept."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.func_graph import FuncGraph

import oomguard
from oomguard._patching import intercepted
from oomguard._runtime import run as runtime
from tests.support.jobs import BATCH, KERAS3, TIGHT_MIB, Job, Run, arrays, classifier, hidden, keras

ONLY_SPLITS = oomguard.Policy(recompute=False)


def traced_shape(x):
    """Reads it past `TensorShape`, where that would call for a trace to see if it matters."""
    return tuple(tf.TensorSpec.from_tensor(x).shape.dims[at].value for at in range(len(x.shape)))


def test_later_runs_reuse_the_first_trace(pool):
    traces = []

    def count(x):
        traces.append(x)
        return x

    model = Job(lambda: classifier(middle=lambda x: hidden(keras.layers.Lambda(count)(x)))).model()
    traces.clear()
    oomguard.fit(model, **arrays(), verbose=0)
    with pool.leaving(TIGHT_MIB):
        report = oomguard.fit(model, **arrays(), verbose=0).report

    assert report.micro_batch_size < BATCH
    assert len(traces) == 1


def test_a_shape_that_keeps_coming_gets_one_trace_of_its_own(pool):
    sizes = []

    def note(x):
        sizes.append(traced_shape(x)[0])
        return x

    job = Job(lambda: classifier(middle=lambda x: hidden(keras.layers.Lambda(note)(x))))
    model = job.model()
    sizes.clear()
    run = Run(model, oomguard.fit(model, **job.arguments(epochs=12)))

    assert sizes == [None, None, BATCH]  # The second shows that Python has changed nothing.
    job.assert_same(run, job.plain(epochs=12), tolerance=1e-4)


def test_a_number_that_python_changes_keeps_the_value_of_the_first_trace():
    class Annealing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.layers[1].kernel_regularizer.l2 += 0.1

    def build():
        return classifier(middle=lambda x: hidden(x, kernel_regularizer=keras.regularizers.L2()))

    job = Job(build, options={"batch_size": 46, "epochs": 4, "callbacks": [Annealing()]})

    job.assert_same(job.guarded(), job.plain(), tolerance=1e-4)


def recurrent(sizes):
    """A job with a loop over time, which notes the batch size of each of its traces."""

    def note(x):
        sizes.append(traced_shape(x)[0])
        return x

    def middle(x):
        x = keras.layers.GRU(48, return_sequences=True)(keras.layers.Lambda(note)(x))
        return keras.layers.Dropout(0.2 * KERAS3)(x)

    return Job(lambda: classifier(middle=middle), options={"epochs": 6})


def test_a_recurrent_step_that_is_split_gets_one_too(pool):
    job = recurrent(sizes := [])
    reference, model = job.plain(), job.model()
    sizes.clear()
    with pool.leaving(5, for_data=1), programs_run() as programs:
        run = Run(model, oomguard.fit(model, **job.arguments(), policy=ONLY_SPLITS))

    assert run.report.micro_batch_size < BATCH and sizes == [None, None, BATCH]
    assert {program.inputs[0].traced_shape[0] for program in programs} == {None, BATCH}
    job.assert_same(run, reference)


def test_the_general_trace_takes_over_if_that_one_fails(pool):
    job, failed = recurrent([]), []

    def fail_if_fixed(original, runner, *arguments):
        results = original(runner, *arguments)
        if runner.program.inputs[0].traced_shape[0]:
            failed.append(runner)
            raise tf.errors.InternalError(None, None, "injected")
        return results

    reference = job.plain()
    with pool.leaving(5, for_data=1), intercepted(runtime.Runner, "__call__", fail_if_fixed):
        run = job.guarded(ONLY_SPLITS)

    assert len(failed) == 1 and run.report.exact
    job.assert_same(run, reference)


@contextmanager
def programs_run():
    programs = []

    def note(original, runner, *arguments):
        programs.append(runner.program)
        return original(runner, *arguments)

    with intercepted(runtime.Runner, "__call__", note):
        yield programs


def test_texts_are_traced_for_any_length_at_once_only_where_plain_keras_does_so():
    shapes = []

    def note(ids):
        shapes.append(traced_shape(ids))
        return ids

    def build():
        layers, ids = keras.layers, keras.Input([None], dtype="int32")
        pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4)(layers.Lambda(note)(ids)))
        model = keras.Model(ids, layers.Dense(1)(pooled))
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        return model

    ids = tf.constant(np.random.default_rng(0).integers(9, size=(4, 7)), tf.int32)
    texts = tf.data.Dataset.range(5, 8).map(lambda length: (ids[:, :length], tf.ones([4, 1])))
    job = Job(build, lambda: {"x": texts}, {"epochs": 1})
    model = job.model()
    shapes.clear()
    run = Run(model, oomguard.fit(model, **job.arguments()))

    assert shapes == [(None, 5)] * KERAS3 + [(None, None)]
    job.assert_same(run, job.plain())


def test_micro_batches_of_every_size_share_one_trace_of_their_pass(pool):
    job, traced, sizes = Job(), [], set()

    def run(original, loop, body, background, operands):
        traced.append(body)
        sizes.update(np.diff(operands[0]))
        return original(loop, body, background, operands)

    with pool.leaving(TIGHT_MIB), intercepted(runtime, "run_loop", run):
        guarded = job.guarded()

    assert len(sizes) > len(set(traced)) == 1
    job.assert_same(guarded, job.plain())


def test_a_later_run_can_be_made_eager():
    modes = []

    def note(x):
        modes.append(tf.executing_eagerly())
        return x

    model = Job(lambda: classifier(middle=keras.layers.Lambda(note))).model()
    oomguard.fit(model, **arrays(), verbose=0)
    modes.clear()
    tf.config.run_functions_eagerly(True)
    try:
        oomguard.fit(model, **arrays(), verbose=0)
    finally:
        tf.config.run_functions_eagerly(False)

    assert modes.count(True) >= 3


def test_threads_that_train_at_once_leave_no_patch_behind():
    patched = FuncGraph, keras.losses.Loss, keras.layers.Layer, keras.metrics.Mean
    job = Job()
    models, reference = [job.model(), job.model()], job.plain()
    before = [dict(vars(kind)) for kind in patched]

    def fit(model):
        return Run(model, model.fit(**job.arguments(), callbacks=[oomguard.OOMGuard()]))

    with ThreadPoolExecutor() as threads:
        for run in threads.map(fit, models):
            job.assert_same(run, reference)
    assert [dict(vars(kind)) for kind in patched] == before
