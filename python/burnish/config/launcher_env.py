"""This process's place in a job, as its launcher tells it. Nothing here needs torch."""

import os
import re
import sys
from typing import NamedTuple

from burnish.errors import InputError

# The variables of each MPI launcher, in the order of Place's fields.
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


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name)
    if text is None and default is not None:
        return default
    if not (text or "").isdecimal():
        raise InputError(
            f"the process is one of several, but {name} is {text!r}. Start it with torchrun, or "
            "use num_processes."
        )
    return int(str(text))


def _slurm_tasks_here() -> int:
    """From a list such as 8(x2),4."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    counts = [int(count) for count, repeats in entries for _ in range(int(repeats or 1))] or [1]
    return counts[min(_number("SLURM_NODEID", 0), len(counts) - 1)]


def _tasks() -> tuple[str, int]:
    """The launcher that started this process as one of its tasks, and how many there are.

    mpirun comes first, as in an allocation it starts its own daemons with srun.
    """
    for _, size, local_rank, _ in _MPI:
        if size in os.environ and (local_rank in os.environ or size != "PMI_SIZE"):
            return "mpirun", _number(size)
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return "srun", _number("SLURM_STEP_NUM_TASKS")
    return "mpirun", _number("PMI_SIZE", 1)


def _place_as_task(launcher: str, size: int) -> RankInfo:
    if launcher == "srun":
        return RankInfo(
            _number("SLURM_PROCID"), size, _number("SLURM_LOCALID"), _slurm_tasks_here()
        )
    found = [names for names in _MPI if names[1] in os.environ]
    names = next((own for own in found if own[2] in os.environ), found[0])
    return RankInfo(_number(names[0]), size, _number(names[2], 0), _number(names[3], 1))


def rank_info() -> RankInfo:
    """torchrun's variables come first. srun's or mpirun's tasks are one job, given MASTER_ADDR."""
    if "WORLD_SIZE" in os.environ:
        if (size := _number("WORLD_SIZE")) < 2:
            return RankInfo()
        local_rank = _number("LOCAL_RANK", 0)
        return RankInfo(_number("RANK"), size, local_rank, _number("LOCAL_WORLD_SIZE", 1))
    if "MASTER_ADDR" in os.environ and (tasks := _tasks())[1] > 1:
        return _place_as_task(*tasks)
    dist = sys.modules.get("torch.distributed")  # A script may have joined the ranks itself.
    if dist and dist.is_available() and dist.is_initialized():
        return RankInfo(dist.get_rank(), dist.get_world_size())
    return RankInfo()


def require_rendezvous() -> None:
    """Refuses to train as one of several tasks that cannot meet, each on all of the data."""
    if "WORLD_SIZE" in os.environ or rank_info().world_size > 1:
        return
    launcher, count = _tasks()
    # `srun --pty` gives its shell to one task, however many it counts.
    if count > 1 and not (launcher == "srun" and "SLURM_PTY_PORT" in os.environ):
        raise InputError(
            f"{launcher} started {count} tasks, but MASTER_ADDR is not set, so each would train "
            "alone. To make them one job, set it to the first task's host in all of them. If each "
            "is a run of its own, with its own output_dir, set WORLD_SIZE=1."
        )


def is_launched() -> bool:
    """Also as the only rank, which is what may be left of a job."""
    return "TORCHELASTIC_RUN_ID" in os.environ or rank_info().world_size > 1


def restart_count() -> int:
    """By torchrun."""
    return _number("TORCHELASTIC_RESTART_COUNT", 0)


def requeue_count() -> int:
    return _number("SLURM_RESTART_COUNT", 0)


def may_restart() -> bool:
    """Slurm requeues a batch job unless it is told not to."""
    by_torchrun = restart_count() or _number("TORCHELASTIC_MAX_RESTARTS", 0)
    return bool(by_torchrun or requeue_count() or "SLURM_JOB_ID" in os.environ)
