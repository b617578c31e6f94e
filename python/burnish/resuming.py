"""What a run must settle about its checkpoints before the engine reads one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish import ranks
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
    found = Path(args.folder).glob("checkpoint-*")
    return sorted(found, key=lambda path: (len(path.name), path.name), reverse=True)


def setting_in(checkpoint: Path, kind: str, name: str) -> str | None:
    with suppress(InputError, LookupError, TypeError):
        return str(read_json(checkpoint / STATE_FILE)[kind][name])
    return None


def after_restart(args: TrainingConfig, resume: Any) -> Any:
    """What to resume from. A job that its launcher starts again goes on from its own checkpoints."""
    restarted = any(job.exchange("looking for a restart", ranks.restarts()))
    if not (restarted or ranks.may_restart()) or resume in (True, "true", "auto"):
        return resume
    if not resume and not args.overwrite_output_dir:
        return "auto" if checkpoints(args, None) else None
    # The folder may hold another run's checkpoints, which are older than this job.
    begun, has_own = Path(args.folder, BEGUN_FILE), False
    if job.is_first and not (restarted and begun.exists()):
        begun.parent.mkdir(parents=True, exist_ok=True)
        begun.touch()
    elif job.is_first:
        states = (path / STATE_FILE for path in checkpoints(args, None))
        has_own = any(s.exists() and s.stat().st_mtime > begun.stat().st_mtime for s in states)
    return "auto" if job.exchange("looking for a restart", has_own)[0] else resume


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
