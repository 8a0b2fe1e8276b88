"""Exceptions: real ones where a CPU can raise them, and the GPU's wordings in the real classes."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import errors

import oomguard
from oomguard._diagnosis.classify import is_out_of_memory, is_recoverable
from tests.support.isolation import python
from tests.support.memory import CAPPED_CPU, POOL_MIB

OOM = "OOM when allocating tensor with shape[8,8] and type float"
SCRATCH = "Failed to allocate the requested memory size (4096)."
NO_SCRATCH_BUFFER = "Failed to allocate scratch buffer for device 0"
BATCHING = "Failed to allocate memory for the batch of component 0"


@pytest.mark.parametrize(
    ("kind", "message", "out_of_memory", "recoverable"),
    [
        (errors.ResourceExhaustedError, OOM, True, True),
        (errors.ResourceExhaustedError, "failed to allocate memory [Op:AddV2]", True, True),
        (errors.ResourceExhaustedError, "Failed to allocate request for 2.00GiB", True, True),
        (errors.ResourceExhaustedError, "RecvDone unable to allocate output tensor.", True, True),
        (errors.InternalError, "Dst tensor is not initialized.", True, True),
        (errors.NotFoundError, f"No algorithm worked!  Error messages: {SCRATCH}", True, True),
        (errors.UnknownError, "CUDNN failed to allocate the scratch space for", True, True),
        (errors.UnavailableError, SCRATCH, True, True),
        (errors.InternalError, f"Autotuning failed for HLO: {OOM}", True, True),
        (errors.InternalError, f"{OOM}\nCUDA_ERROR_ILLEGAL_ADDRESS", True, False),
        (errors.InternalError, "Failed to allocate 64 bytes for new constant", True, False),
        (errors.InternalError, "No DNN support for stream", True, False),
        (errors.FailedPreconditionError, NO_SCRATCH_BUFFER, True, False),
        (errors.ResourceExhaustedError, "CUBIN: CUDA_ERROR_OUT_OF_MEMORY", True, False),
        (errors.ResourceExhaustedError, BATCHING, True, False),
        (errors.ResourceExhaustedError, f"{OOM}\n[[IteratorGetNext]]", True, False),
        (errors.NotFoundError, "No algorithm worked!", False, False),
        (errors.InternalError, "Autotuning failed for HLO: no valid config", False, False),
        (errors.InternalError, "CUDA_ERROR_LAUNCH_FAILED", False, False),
        (errors.ResourceExhaustedError, "a.tfrecord; Too many open files", False, False),
        (errors.ResourceExhaustedError, "Received message larger than max (9 vs. 4)", False, False),
        (errors.InvalidArgumentError, f"assertion failed: [{OOM}]", False, False),
    ],
)  # fmt: skip
def test_the_text_decides_and_not_the_class(kind, message, out_of_memory, recoverable):
    error = kind(None, None, message)
    assert (is_out_of_memory(error), is_recoverable(error)) == (out_of_memory, recoverable)
    assert oomguard.explain(error).is_oom == out_of_memory


def test_another_exception_that_quotes_the_words_is_not_an_oom():
    assert not is_out_of_memory(ValueError(OOM))
    assert oomguard.explain(ValueError(OOM)).cause == "not-oom"


def test_a_wrapped_error_is_explained_by_its_cause():
    wrapper = RuntimeError("trial 3 failed")
    wrapper.__cause__ = MemoryError()
    assert oomguard.explain(wrapper).cause == "host-memory"


def test_the_final_error_is_final_and_keeps_its_diagnosis():
    error = oomguard.OutOfMemoryError(oomguard.explain(OOM))
    assert is_out_of_memory(error) and not is_recoverable(error)
    assert oomguard.explain(error) is error.diagnosis


def test_a_full_disk_is_not_an_oom():
    with pytest.raises(errors.ResourceExhaustedError) as raised:
        tf.io.write_file("/dev/full", "x" * 100_000)
    assert not is_out_of_memory(raised.value)
    assert "disk" in oomguard.explain(raised.value).remedies[0]


def test_a_generator_that_runs_out_is_named_and_not_split():
    def samples():
        yield np.ones((2**29, 2**29))

    with pytest.raises(errors.OpError) as raised:
        list(tf.data.Dataset.from_generator(samples, output_signature=tf.TensorSpec(None)))
    diagnosis = oomguard.explain(raised.value)
    assert not is_recoverable(raised.value)
    assert diagnosis.cause == "host-memory"
    assert "data source" in diagnosis.evidence[0]


def test_placement_names_both_sides():
    with tf.Graph().as_default(), tf.device("/job:worker/device:CPU:0"):
        variable = tf.Variable(1.0)
        with tf.compat.v1.Session() as session, pytest.raises(errors.OpError) as raised:
            session.run(variable.initializer)
    diagnosis = oomguard.explain(raised.value)
    assert (diagnosis.cause, is_out_of_memory(raised.value)) == ("placement", False)
    assert "/job:worker/device:CPU:0" in diagnosis.evidence[0]
    assert "/job:localhost" in diagnosis.evidence[1]


def too_many_activations():
    layers = [tf.keras.layers.Conv2D(256, 1), tf.keras.layers.GlobalAveragePooling2D()]
    model = tf.keras.Sequential([tf.keras.Input((64, 64, 1)), *layers])
    model.compile("sgd", "mse")
    model.fit(np.ones((256, 64, 64, 1), "f"), np.ones((256, 256), "f"), batch_size=256, verbose=0)


def too_many_weights():
    tf.keras.Sequential([tf.keras.Input((300_000,)), tf.keras.layers.Dense(1000)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "cause", "shape"),
    [
        (too_many_activations, "batch-too-large", [256, 64, 64, 256]),
        (too_many_weights, "model-too-large", [300_000, 1000]),
    ],
)
def test_a_real_failure_and_its_log_agree(job, cause, shape, capfd):
    with pytest.raises(errors.ResourceExhaustedError) as raised:
        job()
    assert is_recoverable(raised.value)
    log = f"{capfd.readouterr().err}\nResourceExhaustedError: {raised.value}"
    for diagnosis in (oomguard.explain(raised.value), oomguard.explain(log)):
        assert (diagnosis.cause, diagnosis.tensor_shape) == (cause, shape)
        assert diagnosis.requested_bytes == 4 * np.prod(shape)
    assert f"{POOL_MIB} MiB" in str(oomguard.explain(raised.value))


@pytest.mark.slow
def test_the_dump_of_a_real_failure_under_xla():
    source = """if True:
        import tensorflow as tf
        tf.function(lambda x: x @ tf.transpose(x), jit_compile=True)(tf.ones((8192, 64)))
    """
    cap = {**CAPPED_CPU, "TF_CPU_BFC_MEM_LIMIT_IN_MB": "64", "TF_CPP_MIN_LOG_LEVEL": "0"}
    diagnosis = oomguard.explain(python("-c", source, env=cap).stderr)
    assert diagnosis.cause == "batch-too-large"
    assert diagnosis.requested_bytes >= 4 * 8192**2
    assert "of a limit of 64 MiB" in str(diagnosis)
