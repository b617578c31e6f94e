"""This process's rank and world size, from its launcher's environment. Torch is not loaded."""

import os
import re
import sys
from typing import NamedTuple

from burnish.errors import InputError

# The variables of each MPI launcher, in the order of RankInfo's fields.
_MPI = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],  # MPICH and Intel MPI
    ["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"],  # Cray
)


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def _int_variable(name: str, default: int | None = None) -> int:
    text = os.environ.get(name)
    if text is None and default is not None:
        return default
    if not (text or "").isdecimal():
        raise InputError(
            f"the process is one of several, but {name} is {text!r}. Start it with torchrun, or "
            "use num_processes."
        )
    return int(str(text))


def _slurm_local_tasks() -> int:
    """The tasks on this node, from a list such as 8(x2),4."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    counts = [int(count) for count, repeats in entries for _ in range(int(repeats or 1))] or [1]
    return counts[min(_int_variable("SLURM_NODEID", 0), len(counts) - 1)]


def _launcher_tasks() -> tuple[str, int]:
    """The launcher that started this process as one of its tasks, and how many there are.

    mpirun is checked first, because inside a Slurm allocation it starts its daemons with srun.
    """
    for _, size, local_rank, _ in _MPI:
        if size in os.environ and (local_rank in os.environ or size != "PMI_SIZE"):
            return "mpirun", _int_variable(size)
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return "srun", _int_variable("SLURM_STEP_NUM_TASKS")
    return "mpirun", _int_variable("PMI_SIZE", 1)


def _task_rank_info(launcher: str, size: int) -> RankInfo:
    if launcher == "srun":
        return RankInfo(
            _int_variable("SLURM_PROCID"),
            size,
            _int_variable("SLURM_LOCALID"),
            _slurm_local_tasks(),
        )
    found = [names for names in _MPI if names[1] in os.environ]
    names = next((entry for entry in found if entry[2] in os.environ), found[0])
    return RankInfo(
        _int_variable(names[0]), size, _int_variable(names[2], 0), _int_variable(names[3], 1)
    )


def rank_info() -> RankInfo:
    """torchrun's variables take precedence. srun's or mpirun's tasks need MASTER_ADDR too."""
    if "WORLD_SIZE" in os.environ:
        if (size := _int_variable("WORLD_SIZE")) < 2:
            return RankInfo()
        local_rank = _int_variable("LOCAL_RANK", 0)
        return RankInfo(
            _int_variable("RANK"), size, local_rank, _int_variable("LOCAL_WORLD_SIZE", 1)
        )
    if "MASTER_ADDR" in os.environ and (tasks := _launcher_tasks())[1] > 1:
        return _task_rank_info(*tasks)
    dist = sys.modules.get("torch.distributed")  # A script may have initialized it itself.
    if dist and dist.is_available() and dist.is_initialized():
        return RankInfo(dist.get_rank(), dist.get_world_size())
    return RankInfo()


def require_rendezvous() -> None:
    """Rejects several tasks with no rendezvous address: each would train on all of the data."""
    if "WORLD_SIZE" in os.environ or rank_info().world_size > 1:
        return
    launcher, count = _launcher_tasks()
    # `srun --pty` gives its shell to one task, however many it counts.
    if count > 1 and not (launcher == "srun" and "SLURM_PTY_PORT" in os.environ):
        raise InputError(
            f"{launcher} started {count} tasks, but MASTER_ADDR is not set, so each would train "
            "alone. To make them one job, set it to the first task's host in all of them. If each "
            "is a run of its own, with its own output_dir, set WORLD_SIZE=1."
        )


def is_launched() -> bool:
    """Also true for a single rank under torchrun, which an elastic job may shrink to."""
    return "TORCHELASTIC_RUN_ID" in os.environ or rank_info().world_size > 1


def restart_count() -> int:
    """How many times torchrun has restarted the job."""
    return _int_variable("TORCHELASTIC_RESTART_COUNT", 0)


def requeue_count() -> int:
    return _int_variable("SLURM_RESTART_COUNT", 0)


def may_restart() -> bool:
    """Slurm requeues a batch job unless it is told not to."""
    by_torchrun = restart_count() or _int_variable("TORCHELASTIC_MAX_RESTARTS", 0)
    return bool(by_torchrun or requeue_count() or "SLURM_JOB_ID" in os.environ)
