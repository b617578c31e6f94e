"""Reads what a run has written so far. It may still be running, or have been killed mid-line."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from burnish.errors import InputError
from burnish.hub import read_json
from burnish.logging import run_record
from burnish.run_files import RUN_RECORD

_METRICS_FILE = "metrics.jsonl"
_COMPLETIONS_SHOWN = 4  # of the first logged step, and of the last
_MAX_MAGNITUDE = 1e300  # leaves the headroom that chart arithmetic needs
_MAX_DEPTH = 64  # printing a JSON value recurses


class Series(NamedTuple):
    """One metric: finite values, sorted by step."""

    steps: NDArray[np.float64]
    values: NDArray[np.float64]


@dataclass
class Run:
    name: str = ""
    metrics: dict[str, Series] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)  # burnish_run.json
    completions: list[dict[str, Any]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def series(self, metric: str) -> Series:
        return self.metrics.get(metric, Series(np.empty(0), np.empty(0)))

    def recorded(self, *keys: str) -> Any:
        """The record's value at a path of keys, or None."""
        value: Any = self.record
        for key in keys:
            value = member(value, key)
        return value


def member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def is_number(value: Any) -> bool:
    return type(value) in (float, int) and -_MAX_MAGNITUDE < value < _MAX_MAGNITUDE


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth > _MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_reject_constant)


def _parse_line(text: bytes) -> dict[str, Any] | None:
    try:
        line = _DECODER.decode(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    # Counting brackets spares a flat line of metrics the walk.
    if text.count(b"{") + text.count(b"[") > _MAX_DEPTH and _is_too_deep(line):
        return None
    return line if is_number(member(line, "step")) else None


def _read_lines(path: Path, notices: list[str]) -> Iterator[dict[str, Any]]:
    """Yields each line that is an object with a step, and adds one notice for the rest."""
    skipped: list[int] = []
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if line := _parse_line(text):
                    yield line
                elif text.strip():
                    skipped.append(number)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Restore the file.") from error
    if skipped:
        more = f", with {len(skipped) - 1} more" if len(skipped) > 1 else ""
        notices.append(f"{path}, line {skipped[0]} cannot be read and is skipped{more}.")


def _read_metrics(path: Path, notices: list[str]) -> dict[str, Series]:
    pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, ...
    for line in _read_lines(path, notices):
        step = line["step"]
        for name, value in line.items():
            if is_number(value):
                pairs[name].fromlist([step, value])
    if notices and not pairs:
        raise InputError(f"{path} has no line with a step. Restore the file, as UTF-8.")
    metrics = {}
    for name, flat in pairs.items():
        steps, values = np.asarray(flat).reshape(-1, 2).T
        order = np.argsort(steps, kind="stable")
        metrics[name] = Series(steps[order], values[order])
    return metrics


def _read_completions(path: Path, notices: list[str]) -> list[dict[str, Any]]:
    first: list[dict[str, Any]] = []
    last: list[dict[str, Any]] = []
    for line in _read_lines(path, notices):
        if last and last[0]["step"] != line["step"]:
            last = []
        group = first if not first or first[0]["step"] == line["step"] else last
        if len(group) < _COMPLETIONS_SHOWN:
            group.append(line)
    return first + last


def _read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    version = record.get("format_version")
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: `format_version` must be a positive integer. Restore the file.")
    if version > run_record.FORMAT_VERSION:
        raise InputError(f"{path}: `format_version` is from a later release. Upgrade Burnish.")
    if _is_too_deep(record):
        raise InputError(f"{path} nests deeper than {_MAX_DEPTH} levels. Restore the file.")
    return record


def _read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Pass a run's output_dir.")
    if not (folder / _METRICS_FILE).is_file():
        raise InputError(
            f"{folder} has no {_METRICS_FILE}. Pass a run's output_dir, not one of its checkpoints."
        )
    run = Run()
    run.metrics = _read_metrics(folder / _METRICS_FILE, run.notices)
    if (path := folder / "completions.jsonl").is_file():
        run.completions = _read_completions(path, run.notices)
    if (path := folder / RUN_RECORD).exists():
        run.record = _read_record(path)
    else:
        run.notices.append(
            f"{folder} has no {RUN_RECORD}, so its options, data and versions are unknown."
        )
    return run


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Names each run by the shortest suffix of its path that no other run shares."""
    runs, paths = [], []
    for folder in folders:
        runs.append(_read_run(folder))
        if (parts := folder.resolve().parts) in paths:
            raise InputError(f"{folder} is named twice. Pass each run once.")
        paths.append(parts)
    for run, parts in zip(runs, paths, strict=True):
        length = 1
        while sum(other[-length:] == parts[-length:] for other in paths) > 1:
            length += 1
        run.name = str(Path(*parts[-length:]))
    return runs
