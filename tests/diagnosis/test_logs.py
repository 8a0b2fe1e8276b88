import pytest

import oomguard
from tests.diagnosis import logs
from tests.diagnosis.logs import BY_CAUSE, GIB, MIB


@pytest.mark.parametrize("cause", BY_CAUSE)
def test_each_cause_is_named_in_about_ten_lines(cause):
    diagnosis = oomguard.explain(BY_CAUSE[cause])
    assert diagnosis.cause == cause
    assert diagnosis.is_oom == (cause not in ("placement", "not-oom"))
    assert diagnosis.evidence and diagnosis.remedies
    assert cause not in diagnosis.other_causes
    assert len(str(diagnosis).splitlines()) <= 12


@pytest.mark.parametrize(
    ("start", "limit", "cause"),
    [
        (logs.found(12 * GIB, 2 * GIB), 1800 * MIB, "gpu-busy"),
        (logs.found(12 * GIB, 11 * GIB), 1800 * MIB, "limit-too-low"),
        (logs.found(2 * GIB, 2000 * MIB), 1800 * MIB, "batch-too-large"),
        (logs.created(2048 * MIB), 2048 * MIB, "limit-too-low"),
        (logs.created(1873 * MIB), 1873 * MIB, "gpu-busy"),
        (logs.created(1654 * MIB, "NVIDIA GeForce RTX 3050"), 1654 * MIB, "batch-too-large"),
        (logs.created(9123 * MIB, "NVIDIA A100-SXM4-80GB"), 9123 * MIB, "gpu-busy"),
    ],
)
def test_the_numbers_decide_and_not_the_tensor(start, limit, cause):
    assert oomguard.explain(start + logs.activation(limit, limit - MIB)).cause == cause


def test_the_gpu_that_failed_is_the_one_judged():
    listing = logs.found(12 * GIB, 11 * GIB) + logs.found(12 * GIB, GIB, index=1)
    failed = logs.activation(700 * MIB, 600 * MIB, allocator="GPU_1_bfc")
    assert oomguard.explain(listing + failed).cause == "gpu-busy"


def test_a_tensor_larger_than_the_whole_gpu_is_not_blamed_on_others():
    huge = logs.failure([8000000, 512], "fc/kernel/Initializer/zeros", 3 * GIB, MIB)
    assert oomguard.explain(logs.found(12 * GIB, 3 * GIB) + huge).cause == "model-too-large"


def test_memory_taken_after_the_start_is_not_fragmentation():
    assert oomguard.explain(logs.REFUSED + BY_CAUSE["fragmentation"]).cause == "gpu-busy"


def test_the_request_is_the_first_fatal_one():
    later = logs.failure([7, 1000], "dense/MatMul", 10 * GIB, 10 * GIB)
    diagnosis = oomguard.explain(BY_CAUSE["model-too-large"] + later)
    assert diagnosis.requested_bytes == 4 * 4000000 * 256
    assert diagnosis.tensor_shape == [4000000, 256]


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("gpu-busy", ["900 MiB", "16 GiB", "CUDA_VISIBLE_DEVICES"]),
        ("limit-too-low", ["10% of the GPU", "raise it to 6.3 GiB", "batch will not help"]),
        ("model-too-large", ["Shrink dense", "4,000,000 inputs", "batch will not help"]),
        ("dataset-on-device", ["12 GiB", 'tf.device("CPU")', "batch will not help"]),
        ("placement", ["/job:ps/task:0", "CPU:0, GPU:0 of /job:localhost", "server.target"]),
        ("leak", ["epoch 23", "no tensors in lists", "--restarts"]),
    ],
)
def test_the_advice_uses_the_figures_of_the_case(cause, words):
    text = str(oomguard.explain(BY_CAUSE[cause]))
    assert [word for word in words if word not in text] == []


def test_a_fragment_gives_candidates_and_what_to_check():
    diagnosis = oomguard.explain(logs.oom([64, 3, 224, 224], "conv1/Conv2D"))
    assert [diagnosis.cause, *diagnosis.other_causes] == [
        "batch-too-large",
        "gpu-busy",
        "limit-too-low",
    ]
    assert "oomguard status" in diagnosis.remedies[-1]


@pytest.mark.parametrize(
    ("parameters", "temporaries", "cause"),
    [("18.00GiB", "0B", "model-too-large"), ("300.00MiB", "17.00GiB", "batch-too-large")],
)
def test_xla_is_judged_by_its_buffer_assignment(parameters, temporaries, cause):
    text = (
        "Out of memory while trying to allocate 6000000000 bytes.\nBufferAssignment stats:\n"
        f" parameter allocation: {parameters}\n preallocated temp allocation: {temporaries}\n"
        " [[{{node StatefulPartitionedCall}}]]"
    )
    assert oomguard.explain(text).cause == cause


def test_models_in_a_loop_are_a_leak_but_workers_side_by_side_are_not():
    full = logs.activation(10 * GIB, 10 * GIB - MIB)
    assert oomguard.explain(logs.epochs(2) * 4 + logs.epochs(1) + full).cause == "leak"
    assert oomguard.explain(logs.epochs(1) * 4 + full).cause == "batch-too-large"


def test_a_bare_kill_is_not_taken_as_proof():
    assert "not-oom" in oomguard.explain("Epoch 1/5\nKilled\n").other_causes
    filling = "Filling up shuffle buffer (this may take a while): 9 of 99999\nKilled\n"
    assert oomguard.explain(filling).other_causes == []


@pytest.mark.parametrize("cause", ["gpu-busy", "model-too-large", "host-memory"])
def test_oomguards_own_error_in_a_log_keeps_its_cause(cause):
    logged = f"oomguard.OutOfMemoryError: {oomguard.explain(BY_CAUSE[cause])}"
    assert oomguard.explain(BY_CAUSE["fragmentation"] + logged).cause == cause


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (None, TypeError, "NoneType"),
        (b"OOM", TypeError, "bytes"),
        (" \n", ValueError, "empty"),
        (__file__, ValueError, "name of a file"),
    ],
)
def test_bad_input_is_refused(value, error, words):
    with pytest.raises(error, match=words):
        oomguard.explain(value)
