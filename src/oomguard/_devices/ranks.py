"""Reads this process's local rank from the variables that launchers such as mpirun set."""

import re
from collections.abc import Mapping

# Each launcher's variables for the local rank and the number of local ranks. Slurm comes last,
# because other launchers run inside its jobs.
_LAUNCHERS = {
    "HOROVOD_LOCAL_RANK": "HOROVOD_LOCAL_SIZE",
    "LOCAL_RANK": "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_RANK": "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALRANKID": "MPI_LOCALNRANKS",
    "PMI_LOCAL_RANK": "PMI_LOCAL_SIZE",
    "PALS_LOCAL_RANKID": "PALS_LOCAL_SIZE",
    "SLURM_LOCALID": "SLURM_STEP_TASKS_PER_NODE",
}


def local_rank(environ: Mapping[str, str]) -> int | None:
    """Returns the local rank, or None for a process that has the machine's GPUs to itself."""
    for rank_variable, size_variable in _LAUNCHERS.items():
        rank = environ.get(rank_variable, "").strip()
        if not rank.isdecimal():
            continue
        # Slurm's counts read "2(x3),1". A batch script has none: it is one task, with rank 0.
        in_batch_script = rank_variable == "SLURM_LOCALID" and "SLURM_JOB_ID" in environ
        sizes = environ.get(size_variable, "1" if in_batch_script else "")
        alone = int(rank) == 0 and re.fullmatch(r"1(\(x\d+\))?", sizes.strip())
        return None if alone else int(rank)
    return None


def is_distributed(environ: Mapping[str, str]) -> bool:
    """Whether this process may be one worker of several, on this machine or across machines."""
    launched = any(name in environ for name in _LAUNCHERS if name != "SLURM_LOCALID")
    return launched or "TF_CONFIG" in environ or environ.get("SLURM_NTASKS", "1") != "1"
