"""Writes the report. The page loads nothing and runs no script."""

from collections.abc import Sequence
from pathlib import Path

from burnish._native import engine
from burnish.errors import InputError
from burnish.logging.html import render
from burnish.logging.report import sections
from burnish.logging.report.runs import read_runs

# The first line of every report, which marks a file as safe to replace.
_SIGNATURE = b'<!DOCTYPE html><html lang="en" data-generator="burnish">\n'

# A prompt, and each run's completion of it. A run with no final model has None.
Generation = tuple[str, Sequence[str | None]]


def _is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.readline(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


def write_report(
    folders: Sequence[Path], generations: Sequence[Generation], path: Path
) -> list[str]:
    """Replaces no file but an earlier report. Returns notices about incomplete runs."""
    runs = read_runs(folders)
    if path.exists() and not _is_report(path):
        raise InputError(f"{path} exists, and is not a report. Choose another file with --output.")
    folder = str(path.absolute().parent)
    try:
        engine.check_output_dir(folder, True, False)
    except InputError as error:
        raise InputError(f"{path} cannot be written. Choose another file with --output.") from error
    notices = [notice for run in runs for notice in run.notices]
    page = render(
        "report.html", runs=runs, generations=generations, notices=notices, sections=sections
    )
    # JSON escapes and file names can hold lone surrogates.
    engine.write_files(folder, {path.name: _SIGNATURE + page.encode(errors="replace")})
    return notices
