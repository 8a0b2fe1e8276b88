from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomguard._devices import choice
from oomguard._devices.choice import Request
from oomguard._devices.nvml import Gpu
from oomguard._devices.processes import Process
from oomguard._devices.ranks import is_distributed, local_rank
from oomguard._devices.visibility import parse_visible_devices

MIB, GIB = 2**20, 2**30
free_lists = st.lists(st.integers(0, 12288), min_size=1, max_size=8)


def gpus_with(*free_mib, **fields):
    return [
        Gpu(index=index, uuid=f"GPU-a{index}b", total=12 * GIB, free=free * MIB, **fields)
        for index, free in enumerate(free_mib)
    ]


def taken(visible, rank=None, **arguments):
    request = Request(**arguments)
    chosen = choice.choose(request, choice.candidates(request, visible, rank))
    return None if chosen is None else [gpu.index for gpu in chosen]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [2, 3, 1]),
        ({"gpus": 2}, [2, 3]),
        ({"gpus": 0}, []),
        ({"gpus": []}, []),
        ({"gpus": 4}, None),
        ({"gpus": [1, 3]}, [1, 3]),
        ({"gpus": ("GPU-A3", " 1")}, [3, 1]),
        ({"gpus": [0, 2]}, None),
        ({"min_free": "50%"}, [2, 3]),
        ({"min_free": "11.9GiB"}, None),
    ],
)
def test_which_gpus_are_taken(arguments, expected):
    assert taken(gpus_with(534, 3000, 12000, 8000), **arguments) == expected


def test_indices_are_nvmls_whatever_is_visible():
    visible = gpus_with(9000, 9000, 9000)[:0:-1]
    assert taken(visible, gpus=[1]) == [1]
    with pytest.raises(ValueError, match=r"0 in `gpus` is not one.*CUDA_VISIBLE_DEVICES"):
        taken(visible, gpus=[0])


@pytest.mark.parametrize(
    "user", [Process(7, MIB, computes=False), Process(7, MIB, "root", "nvidia-cuda-mps-server")]
)
def test_a_display_or_an_mps_server_does_not_occupy_an_exclusive_gpu(user):
    assert taken(gpus_with(12000, compute_mode="exclusive", processes=[user])) == [0]


def test_a_mig_instance_is_never_taken_with_anything_else():
    first, second, whole, other = gpus_with(5000, 4000, 9000, 3000)
    mixed = [replace(first, uuid="MIG-a"), replace(second, uuid="MIG-b"), whole, other]

    assert taken(mixed) == taken(mixed, gpus=2) == [2, 3]
    assert taken(mixed[:2]) == [0]
    for wanted in (3, ["MIG-a", "MIG-b"], ["MIG-a", 2]):
        with pytest.raises(ValueError, match="one MIG instance"):
            taken(mixed, gpus=wanted)


def test_a_jetson_is_named_so_that_cuda_still_sees_it():
    jetson = Gpu(index=0, uuid="8d5f2c1e-0b7a-5c3d-9e4f-1a2b3c4d5e6f")

    assert parse_visible_devices(jetson.uuid, [jetson]) == []
    assert parse_visible_devices(jetson.cuda_name, [jetson]) == [jetson]


def test_the_default_limit_leaves_the_host_a_quarter_of_unified_memory():
    gpu = Gpu(index=0, total=120 * GIB, free=115 * GIB)

    assert choice.default_limit(gpu) > 110 * GIB
    assert 80 * GIB < choice.default_limit(replace(gpu, unified=True)) < 87 * GIB


def test_an_idle_pool_is_not_a_neighbours_where_the_driver_gives_no_figure():
    [before] = gpus_with(12000)
    free = before.free - 4 * GIB - choice.reserve(before, free=0)

    assert choice.pool_size(before, free, None, highest=3 * GIB) == 4 * GIB
    assert choice.pool_size(before, free - 5 * GIB, None, highest=3 * GIB) == 6 * GIB


def test_an_occupied_exclusive_gpu_is_left_out_however_free():
    assert taken(gpus_with(12000, compute_mode="exclusive", processes=[Process(7, MIB)])) is None
    assert taken(gpus_with(12000, compute_mode="exclusive")) == [0]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"gpus": "0,1"}, TypeError, r"Write \[0, 1\]"),
        ({"gpus": True}, TypeError, "count"),
        ({"gpus": 1.5}, TypeError, "count"),
        ({"gpus": -1}, ValueError, "pass 0"),
        ({"gpus": 3}, ValueError, "more GPUs"),
        ({"gpus": [0, "GPU-a0"]}, ValueError, "each GPU once"),
        ({"gpus": ["GPU-a"]}, ValueError, "matches several"),
        ({"memory_limit": 4096}, ValueError, "bare number is bytes"),
        ({"memory_limit": 0.5}, ValueError, "no unit"),
        ({"min_free": "lots"}, ValueError, "min_free"),
        ({"wait": "5m"}, TypeError, "seconds"),
        ({"wait": float("nan")}, ValueError, "0 or more"),
        ({"allow_growth": "false"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_are_explained(arguments, error, words):
    with pytest.raises(error, match=words):
        taken(gpus_with(9000, 9000), **arguments)


@given(free_lists)
def test_chosen_gpus_have_free_memory_and_the_freest_is_first(free):
    visible = gpus_with(*free)
    chosen = [visible[index] for index in taken(visible) or []]
    assert [gpu.free for gpu in chosen] == sorted((f * MIB for f in free), reverse=True)[
        : len(chosen)
    ]
    assert all(256 * MIB <= choice.largest_limit(gpu) <= gpu.free - 500 * MIB for gpu in chosen)
    assert bool(chosen) == (max(free) >= 781)


@given(st.integers(0, 12288), st.integers(0, 12288), st.integers(3, 12))
def test_more_free_memory_never_gives_a_lower_limit(one, other, generation):
    less, more = gpus_with(*sorted([one, other]), compute_capability=(generation, 0))
    assert choice.largest_limit(less) <= choice.largest_limit(more)


@given(st.lists(free_lists.map(lambda free: (free * 4)[:4]), min_size=4, max_size=4))
def test_ranks_never_share_a_gpu_whatever_each_one_reads(readings):
    shares = [taken(gpus_with(*free), rank) for rank, free in enumerate(readings)]
    assert all(share in (None, [rank]) for rank, share in enumerate(shares))


def test_ranks_with_counts_lists_and_a_gpu_from_the_launcher():
    four = gpus_with(9000, 9000, 9000, 12000)
    assert taken(four, rank=1, gpus=2) == [2, 3]
    assert taken(four, rank=1, gpus=[3, 0]) == [0]
    assert taken(four[2:3], rank=3) == [2]
    with pytest.raises(ValueError, match="Local rank 4 has no GPU"):
        taken(four, rank=4)


@pytest.mark.parametrize(
    ("environ", "rank", "distributed"),
    [
        ({}, None, False),
        ({"HOROVOD_LOCAL_RANK": "2", "SLURM_LOCALID": "0"}, 2, True),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 0, True),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, None, True),
        ({"LOCAL_RANK": "-1"}, None, True),
        ({"SLURM_LOCALID": "0", "SLURM_JOB_ID": "9"}, None, False),
        (
            {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x4)", "SLURM_NTASKS": "4"},
            None,
            True,
        ),
        (
            {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "2(x3),1", "SLURM_NTASKS": "7"},
            0,
            True,
        ),
        ({"TF_CONFIG": "{}"}, None, True),
    ],
)
def test_launchers(environ, rank, distributed):
    assert (local_rank(environ), is_distributed(environ)) == (rank, distributed)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2,0", [2, 0]),
        (" 1 , 2 ", [1, 2]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("1,1", []),
        ("GPU-a2b,GPU-a0", [2, 0]),
        ("GPU-a", []),
        ("GPU-a1,0", [1]),
        ("NoDevFiles", []),
        ("", []),
    ],
)
def test_forms_of_cuda_visible_devices(value, expected):
    assert [gpu.index for gpu in parse_visible_devices(value, gpus_with(0, 0, 0))] == expected


def test_the_diagnosis_names_gpus_and_processes_and_keeps_commands_as_text():
    processes = [Process(41, 11 * GIB, "ana", "python \x1b[2Jtrain.py"), Process(42, None)]
    request = Request(min_free="4GiB")
    among = choice.candidates(request, gpus_with(412, processes=processes, name="K40c"))
    assert choice.busy_diagnosis(request, among).evidence == [
        "GPU 0 (K40c): 412 MiB free of 12 GiB; pid 41 (ana, python ?[2Jtrain.py) holds 11 GiB; "
        "pid 42 (not visible from here) holds an unknown amount. It needs 4 GiB free."
    ]
