"""What a run must settle about its checkpoints before the engine reads one."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish import ranks
from burnish._native import engine
from burnish.console import note
from burnish.errors import InputError
from burnish.job import job
from burnish.options.training import TrainingConfig
from burnish.sources import read_json

STATE_FILE = "burnish_state.json"
BEGUN_FILE = ".burnish-begun"


def checkpoints(args: TrainingConfig, resume: Any) -> list[Path]:
    """Those that a run could go on from, the newest first."""
    if isinstance(resume, Path | str) and resume not in ("true", "auto"):
        return [Path(resume).expanduser()]
    return list(engine.checkpoints_in(args.folder).values())


def setting_in(checkpoint: Path, kind: str, name: str) -> str | None:
    with suppress(InputError, LookupError, TypeError):
        return str(read_json(checkpoint / STATE_FILE)[kind][name])
    return None


def _has_own_checkpoints(args: TrainingConfig, starts: list[list[Any]]) -> bool:
    """Each start is a rank's launcher, its process and its count of restarts.

    torchrun counts no restart when machines come or go, but its own process is then the same.
    """
    begun, since, known = Path(args.folder, BEGUN_FILE), None, {}
    with suppress(InputError, LookupError, TypeError, ValueError):
        saved = read_json(begun)
        since, known = float(saved["since"]), dict(saved["launchers"])
    again = any(count or pid not in known.get(launcher, [pid]) for launcher, pid, count in starts)
    launchers = {name: [pid for own, pid, _ in starts if own == name] for name, *_ in starts}
    begun.parent.mkdir(parents=True, exist_ok=True)
    if since is None or not again:
        begun.touch()
        since = begun.stat().st_mtime  # by the file system's clock
    begun.write_text(json.dumps({"since": since, "launchers": launchers}), encoding="utf-8")
    states = (path / STATE_FILE for path in checkpoints(args, None))
    return again and any(state.exists() and state.stat().st_mtime > since for state in states)


def was_restarted(args: TrainingConfig) -> bool:
    """Whether the launcher has started this job again, after the job wrote a checkpoint."""
    launcher = f"{socket.gethostname()} {os.getppid()} {os.environ.get('TORCHELASTIC_RUN_ID')}"
    starts = job.exchange("making a trainer", [launcher, os.getpid(), ranks.restarts()])
    if not (ranks.may_restart() or any(count for *_, count in starts)):
        return False
    has_own = job.is_first and _has_own_checkpoints(args, starts)
    return bool(job.exchange("looking for a restart", has_own)[0])


def batch_ranks(args: TrainingConfig, resume: Any, data_ranks: int) -> int:
    """An update has this many ranks' rows. A run keeps the number that it began with."""
    for checkpoint in checkpoints(args, resume) if resume else ():
        if (own := setting_in(checkpoint, "flexible", "a rank's rows in an update")) is None:
            continue
        saved = setting_in(checkpoint, "flexible", "batch_ranks") or "1"
        if own != str(args.rows_of_a_rank) or not saved.isdecimal():
            break
        if int(saved) != data_ranks:
            note(
                f"the run began on {saved} data-parallel ranks and now has {data_ranks}, which "
                f"share the same {int(saved) * args.rows_of_a_rank} rows an update."
            )
        return max(int(saved), 1)
    return data_ranks
