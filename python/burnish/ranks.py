"""This process's place in a job, as its launcher tells it. Nothing here needs torch."""

import os
import re
import sys
from typing import NamedTuple

from burnish.errors import InputError


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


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


def place() -> Place:
    """torchrun's variables come first. srun's tasks are one job if MASTER_ADDR is set."""
    if "WORLD_SIZE" in os.environ:
        if (size := _number("WORLD_SIZE")) < 2:
            return Place()
        local_rank = _number("LOCAL_RANK", 0)
        return Place(_number("RANK"), size, local_rank, _number("LOCAL_WORLD_SIZE", 1))
    if "MASTER_ADDR" in os.environ and (size := _number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Place(_number("SLURM_PROCID"), size, _number("SLURM_LOCALID"), _slurm_tasks_here())
    dist = sys.modules.get("torch.distributed")  # A script may have joined the ranks itself.
    if dist and dist.is_available() and dist.is_initialized():
        return Place(dist.get_rank(), dist.get_world_size())
    return Place()


def is_launched() -> bool:
    """Also as the only rank, which is what may be left of a job."""
    return "TORCHELASTIC_RUN_ID" in os.environ or place().size > 1


def restarts() -> int:
    return max(_number("TORCHELASTIC_RESTART_COUNT", 0), _number("SLURM_RESTART_COUNT", 0))


def may_restart() -> bool:
    """Slurm requeues a batch job unless it is told not to."""
    return bool(
        restarts() or _number("TORCHELASTIC_MAX_RESTARTS", 0) or "SLURM_JOB_ID" in os.environ
    )
