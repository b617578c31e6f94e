"""Decides whether and how a run resumes, before the engine reads a checkpoint."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish._native import engine
from burnish.config import launcher_env
from burnish.config.parallel import ParallelOptions
from burnish.config.training import TrainingConfig
from burnish.console import note
from burnish.distributed.process_group import job
from burnish.errors import InputError
from burnish.hub import read_json

STATE_FILE = "burnish_state.json"
_START_MARKER = ".burnish-begun"
# Options that may differ in a restarted job without making it a different run.
_MAY_CHANGE = (
    *("max_steps", "num_train_epochs", "per_device_", "gradient_", "micro_batch_", "dataset_"),
    *("save_", "logging_", "eval_", "overwrite_", "resume_", "ignore_", "disable_tqdm", "profile"),
    *ParallelOptions.option_types(),
)


def candidate_checkpoints(args: TrainingConfig, resume: Any) -> list[Path]:
    """The checkpoints that a run could resume from, newest first."""
    if isinstance(resume, Path | str) and resume not in ("true", "auto"):
        return [Path(resume).expanduser()]
    return list(engine.checkpoints_in(args.folder).values())


def own_checkpoints(args: TrainingConfig) -> list[Path]:
    """The checkpoints in output_dir that Burnish wrote."""
    return [path for path in candidate_checkpoints(args, None) if (path / STATE_FILE).exists()]


def resumes_in_place(args: TrainingConfig, resume: Any) -> bool:
    """Whether the run resumes from a checkpoint in its own output_dir."""
    if isinstance(resume, Path | str) and resume not in ("true", "auto", ""):
        return Path(resume).expanduser().resolve().parent == Path(args.folder).resolve()
    return bool(resume)


def _checkpoint_setting(checkpoint: Path, kind: str, name: str) -> str | None:
    with suppress(InputError, LookupError, TypeError):
        return str(read_json(checkpoint / STATE_FILE)[kind][name])
    return None


class RestartDetector:
    """Distinguishes a torchrun restart or Slurm requeue from a new run in the same job."""

    def __init__(self, args: TrainingConfig) -> None:
        """A collective: every rank must construct it."""
        self._args = args
        run_id = os.environ.get("TORCHELASTIC_RUN_ID")
        process = [
            f"{socket.gethostname()} {os.getppid()} {run_id}",
            os.getpid(),
            launcher_env.restart_count(),
        ]
        # Each rank's launcher, process id and torchrun restart count.
        self._processes = job.all_gather("creating a trainer", process)
        self._identity: dict[str, Any] = {
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "torchrun_job": run_id,
            "requeues": launcher_env.requeue_count(),
            "options": {
                name: repr(value)
                for name, value in args.to_dict().items()
                if isinstance(value, int | float) or name.endswith("_type")
                if not name.startswith(_MAY_CHANGE)
            },
        }
        self._since: float | None = None  # when the interrupted run began
        self.detected, changed = job.all_gather("checking for a restart", self._detect())[0]
        if changed and not args.resume_from_checkpoint:
            raise InputError(
                f"the job was restarted, but the checkpoints in {args.folder} are from a run with "
                f"another {changed}. To resume from them, set `--resume_from_checkpoint true`. "
                "Otherwise give each run of the job its own output_dir."
            )

    def _detect(self) -> tuple[bool, str | None]:
        """Whether to resume, and if not, any option that differs from the interrupted run's."""
        if not (job.is_main_process and launcher_env.may_restart()):
            return False, None
        with suppress(InputError, AttributeError, LookupError, TypeError, ValueError):
            saved = read_json(Path(self._args.folder, _START_MARKER))
            since, known = float(saved["since"]), dict(saved["launchers"])
            current = self._identity
            before: dict[str, Any] = current | {"requeues": 0} | saved
            is_requeued = current["requeues"] > before["requeues"]
            # torchrun counts no restart when nodes join or leave, but its own process persists.
            is_relaunched = (
                current["torchrun_job"] is not None
                and current["torchrun_job"] == before["torchrun_job"]
                and not any(pid in known.get(name, []) for name, pid, _ in self._processes)
                and any(count or name in known for name, _, count in self._processes)
            )
            states = (path / STATE_FILE for path in own_checkpoints(self._args))
            if (
                current["slurm_job"] == before["slurm_job"]
                and (is_requeued or is_relaunched)
                and any(state.stat().st_mtime > since for state in states)
            ):
                now = current["options"]
                changed = [
                    name for name, was in before["options"].items() if now.get(name, was) != was
                ]
                self._since = since
                return not changed, next(iter(changed), None)
        return False, None

    def record(self, folder: str) -> None:
        """Call it at the start of a run, under the folder's lock. A later run is not a restart."""
        since, self._since, self.detected = self._since, None, False
        if not (job.is_main_process and launcher_env.may_restart()):
            return
        if since is None:
            (marker := Path(folder, _START_MARKER)).touch()
            since = marker.stat().st_mtime  # by the file system's clock
        launchers: dict[str, list[int]] = {}
        for name, pid, _ in self._processes:
            launchers.setdefault(name, []).append(pid)
        text = json.dumps({"since": since, "launchers": launchers, **self._identity})
        engine.write_files(folder, {_START_MARKER: text.encode()})


def batch_ranks(args: TrainingConfig, resume: Any, data_ranks: int) -> int:
    """The global batch size, in per-rank batches. A resumed run keeps its original value."""
    for checkpoint in candidate_checkpoints(args, resume) if resume else ():
        per_rank = _checkpoint_setting(checkpoint, "flexible", "a rank's rows in an update")
        if per_rank is None:
            continue
        saved = _checkpoint_setting(checkpoint, "flexible", "batch_ranks") or "1"
        if per_rank != str(args.per_rank_batch_size) or not saved.isdecimal():
            break
        if int(saved) != data_ranks:
            note(
                f"the run began on {saved} data-parallel ranks and now has {data_ranks}. The "
                f"global batch size stays {int(saved) * args.per_rank_batch_size}."
            )
        return max(int(saved), 1)
    return data_ranks
