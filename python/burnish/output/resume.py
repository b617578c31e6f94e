"""What a run must settle about its checkpoints before the engine reads one."""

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
BEGUN_FILE = ".burnish-begun"
# Options that a restarted job may set anew, and still be the same run.
_MAY_CHANGE = (
    *("max_steps", "num_train_epochs", "per_device_", "gradient_", "micro_batch_", "dataset_"),
    *("save_", "logging_", "eval_", "overwrite_", "resume_", "ignore_", "disable_tqdm", "profile"),
    *ParallelOptions.option_types(),
)


def checkpoints(args: TrainingConfig, resume: Any) -> list[Path]:
    """Those that a run could go on from, the newest first."""
    if isinstance(resume, Path | str) and resume not in ("true", "auto"):
        return [Path(resume).expanduser()]
    return list(engine.checkpoints_in(args.folder).values())


def own_checkpoints(args: TrainingConfig) -> list[Path]:
    """Those in output_dir that Burnish wrote."""
    return [path for path in checkpoints(args, None) if (path / STATE_FILE).exists()]


def resumes_in_place(args: TrainingConfig, resume: Any) -> bool:
    """Whether what output_dir holds is the run's own past."""
    if isinstance(resume, Path | str) and resume not in ("true", "auto", ""):
        return Path(resume).expanduser().resolve().parent == Path(args.folder).resolve()
    return bool(resume)


def checkpoint_setting(checkpoint: Path, kind: str, name: str) -> str | None:
    with suppress(InputError, LookupError, TypeError):
        return str(read_json(checkpoint / STATE_FILE)[kind][name])
    return None


class RestartDetector:
    """Tells a launcher's restart of a run from another run in the same job and output_dir."""

    def __init__(self, args: TrainingConfig) -> None:
        """Every rank must make one."""
        self._args = args
        run_id = os.environ.get("TORCHELASTIC_RUN_ID")
        own = [
            f"{socket.gethostname()} {os.getppid()} {run_id}",
            os.getpid(),
            launcher_env.restart_count(),
        ]
        # Each rank's launcher, its process and torchrun's count of restarts.
        self._processes = job.exchange("making a trainer", own)
        self._facts: dict[str, Any] = {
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
        self._since: float | None = None  # when the run that this one goes on with began
        self.is_restart, changed = job.exchange("looking for a restart", self._look())[0]
        if changed and not args.resume_from_checkpoint:
            raise InputError(
                f"the job was restarted, but the checkpoints in {args.folder} are from a run with "
                f"another {changed}. To go on from them, set `--resume_from_checkpoint true`. "
                "Otherwise give each run of the job its own output_dir."
            )

    def _look(self) -> tuple[bool, str | None]:
        """Whether to resume, or else the option that tells the interrupted run from this one."""
        if not (job.is_main_process and launcher_env.may_restart()):
            return False, None
        with suppress(InputError, AttributeError, LookupError, TypeError, ValueError):
            saved = read_json(Path(self._args.folder, BEGUN_FILE))
            since, known = float(saved["since"]), dict(saved["launchers"])
            facts = self._facts
            before: dict[str, Any] = facts | {"requeues": 0} | saved
            is_requeued = facts["requeues"] > before["requeues"]
            # torchrun counts no restart when machines come or go, but its process is the same.
            is_relaunched = (
                facts["torchrun_job"] is not None
                and facts["torchrun_job"] == before["torchrun_job"]
                and not any(pid in known.get(name, []) for name, pid, _ in self._processes)
                and any(count or name in known for name, _, count in self._processes)
            )
            states = (path / STATE_FILE for path in own_checkpoints(self._args))
            if (
                facts["slurm_job"] == before["slurm_job"]
                and (is_requeued or is_relaunched)
                and any(state.stat().st_mtime > since for state in states)
            ):
                now = facts["options"]
                changed = [
                    name for name, was in before["options"].items() if now.get(name, was) != was
                ]
                self._since = since
                return not changed, next(iter(changed), None)
        return False, None

    def record(self, folder: str) -> None:
        """Comes as the run starts, under the folder's lock. Any later run is not a restart."""
        since, self._since, self.is_restart = self._since, None, False
        if not (job.is_main_process and launcher_env.may_restart()):
            return
        if since is None:
            (begun := Path(folder, BEGUN_FILE)).touch()
            since = begun.stat().st_mtime  # by the file system's clock
        launchers: dict[str, list[int]] = {}
        for name, pid, _ in self._processes:
            launchers.setdefault(name, []).append(pid)
        text = json.dumps({"since": since, "launchers": launchers, **self._facts})
        engine.write_files(folder, {BEGUN_FILE: text.encode()})


def batch_ranks(args: TrainingConfig, resume: Any, data_ranks: int) -> int:
    """An update has this many ranks' rows. A run keeps the number that it began with."""
    for checkpoint in checkpoints(args, resume) if resume else ():
        if (
            own := checkpoint_setting(checkpoint, "flexible", "a rank's rows in an update")
        ) is None:
            continue
        saved = checkpoint_setting(checkpoint, "flexible", "batch_ranks") or "1"
        if own != str(args.per_rank_batch_size) or not saved.isdecimal():
            break
        if int(saved) != data_ranks:
            note(
                f"the run began on {saved} data-parallel ranks and now has {data_ranks}, which "
                f"share the same {int(saved) * args.per_rank_batch_size} rows an update."
            )
        return max(int(saved), 1)
    return data_ranks
