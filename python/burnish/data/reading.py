"""Reads rows from files, the hub or memory, and remembers where each came from."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.data.jsonfile import read_json
from burnish.errors import InputError

_SUFFIXES = (".jsonl", ".json", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".xlsx")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_LOAD_IT_YOURSELF = "Convert it to JSON Lines, or load it with `datasets` and pass the object."


class MissingSplit(InputError):
    """The source exists but has no split of that name."""


@dataclass
class Rows:
    """Rows as they were read. `places` and `place_prefix` are as in `Encoded`."""

    rows: list[Any]
    places: list[int]
    place_prefix: str
    # Where several files are read as one: each file's own prefix, and the places before it.
    files: list[tuple[str, int]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, index: int) -> str:
        """Names a row for a message, such as "train.jsonl, line 7"."""
        place = self.places[index]
        for prefix, before in reversed(self.files):
            if place > before:
                return f"{prefix}{place - before}"
        return f"{self.place_prefix}{place}"


def read_rows(
    source: Any, *, split: str = "train", config: str | None = None, name: str = "train_dataset"
) -> Rows:
    """Reads a file, a folder, a hub data set, a `datasets` object or an iterable of dicts.

    A single file or data set counts as whichever split is asked for. `config` picks a hub data
    set's configuration or a folder's subfolder. `name` stands for rows in memory in messages.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        rows = _from_name(name, split, config)
    else:
        rows = _from_object(source, split, name)
    if not rows:
        raise InputError(f"{name} has no rows. Give it at least one.")
    return rows


def _from_name(name: str, split: str, config: str | None) -> Rows:
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            return _from_folder(path / config if config else path, split)
        exists = bool(name) and path.exists()
    except (OSError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read: {error}. Check the path.") from None
    suffix = path.suffix.lower()
    if exists:
        if suffix in _OTHER_SUFFIXES:
            raise InputError(f"{name}: {suffix} files are not read. {_LOAD_IT_YOURSELF}")
        if config:
            raise InputError(f"{name} is one file and has no configurations. Drop dataset_config.")
        return _from_file(path)
    if suffix in _SUFFIXES + _OTHER_SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{name!r}: no such file or folder. Check the path.")
    return _from_hub(name, split, config)


def _from_file(path: Path) -> Rows:
    found = read_json(path)
    lines, values = [line for line, _ in found], [value for _, value in found]
    if len(lines) > 1 and lines[0] == lines[-1]:
        return Rows(values, list(range(1, len(values) + 1)), f"{path}, line {lines[0]}, item ")
    return Rows(values, lines, f"{path}, line ")


def _from_folder(folder: Path, split: str) -> Rows:
    def words(path: Path) -> set[str]:
        return set(re.findall(r"[a-z]+", str(path.relative_to(folder).with_suffix("")).lower()))

    def named_for(path: Path, split: str) -> bool:
        if split in _SPLIT_WORDS:
            return bool(words(path) & _SPLIT_WORDS[split])
        return bool(re.search(rf"(^|[-_. ]){re.escape(split)}($|[-_. ])", path.stem))

    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        raise InputError(f"{folder} was written by `save_to_disk`. {_LOAD_IT_YOURSELF}")
    subfolders = {"data", *(word for group in _SPLIT_WORDS.values() for word in group)}
    candidates = [*folder.glob("*"), *(p for sub in subfolders for p in folder.glob(f"{sub}/*"))]
    files = sorted(
        path
        for path in candidates
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith((".", "dataset_info"))
    )
    if not files:
        raise InputError(
            f"{folder} has no .jsonl or .json file. Name a folder that has, or a file."
        )
    unnamed = [path for path in files if not any(named_for(path, s) for s in _SPLIT_WORDS)]
    chosen = [path for path in files if named_for(path, split)]
    chosen = chosen or (unnamed if split == "train" else [])
    if not chosen:
        raise MissingSplit(f"{folder} has no file for the split {split!r}. Add {split}.jsonl.")
    for path in chosen if split in _SPLIT_WORDS else []:
        if sum(named_for(path, s) for s in _SPLIT_WORDS) > 1:
            raise InputError(f"{path} is named for two splits. Rename it, or name the file itself.")
    rows = _from_file(chosen[0]) if len(chosen) == 1 else _joined(folder, chosen)
    if split == "train" and (unread := [path for path in unnamed if path not in chosen]):
        rows.notices.append(
            f"{len(unread)} file(s) are named for no split and were not read (first: {unread[0]})."
        )
    return rows


def _joined(folder: Path, files: list[Path]) -> Rows:
    """Numbers run on from file to file, and the prefix says where each file starts."""
    rows, starts = Rows([], [], ""), []
    for path in files:
        part, before = _from_file(path), rows.places[-1] if rows else 0
        rows.rows += part.rows
        rows.places += [before + place for place in part.places]
        rows.files.append((part.place_prefix, before))
        starts.append(f"{path.name} from {before + 1}")
    shown = starts if len(starts) <= 8 else [*starts[:2], "and so on in name order", starts[-1]]
    rows.place_prefix = f"{folder} ({', '.join(shown)}), line "
    return rows


def _from_hub(name: str, split: str, config: str | None) -> Rows:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name!r} is not a file or folder. To read it from the hub, `pip install datasets`."
        ) from None
    try:
        data = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # datasets, the hub client and pyarrow share no base class
        kind = MissingSplit if "Unknown split" in str(error) else InputError
        raise kind(
            f"{name!r} is not a file or folder, and the hub did not give its split {split!r}: "
            f"{error} Check the name, dataset_config, the split and the connection."
        ) from None
    return _from_object(data, split, f"{name} ({split})")


def _from_object(source: Any, split: str, name: str) -> Rows:
    if isinstance(source, Mapping) and all(hasattr(part, "features") for part in source.values()):
        if split not in source:
            raise MissingSplit(f"{name} has no split {split!r}. Pick one of {list(source)}.")
        source = source[split]
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        raise InputError(f"{name} is a table of columns. Pass a list with one dict for each row.")
    if not isinstance(source, Iterable):
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise InputError(
                f"{name} is a {type(source).__name__}. Pass a path or a list of dicts."
            )
        source = [source[i] for i in range(len(source))]
    values = list(source)
    if isinstance(features := getattr(source, "features", None), dict):
        # Null columns stay, as formatting_func may read them.
        values = [{k: _without_fill(v, features.get(k)) for k, v in row.items()} for row in values]
    return Rows(values, list(range(len(values))), f"{name}, row ")


def _without_fill(value: Any, feature: Any) -> Any:
    """Drops the nulls that Arrow adds to give all rows the same keys. JSON columns have none."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {k: _without_fill(v, feature.get(k)) for k, v in value.items() if v is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [_without_fill(item, inner) for item in value]
    return value
