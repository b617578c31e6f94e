"""Resolves a path, folder or glob pattern to the data files of a split."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from burnish.data.readers.arrow_reader import saved_files
from burnish.data.readers.files import COMPRESSION_SUFFIXES
from burnish.errors import InputError
from burnish.run_files import RUN_RECORD, is_run_file

# If a folder has several file types for one split, the first in this order is read.
FILE_TYPES = {
    ".jsonl": "json", ".json": "json", ".ndjson": "json",
    ".parquet": "arrow", ".pq": "arrow", ".arrow": "arrow", ".feather": "arrow",
    ".csv": "csv", ".tsv": "csv", ".tab": "csv",
    ".idx": "megatron",
    ".txt": "text", ".text": "text", ".md": "text",
}  # fmt: skip
_SPLIT_KEYWORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_NOT_DATA = re.compile(r"\.|dataset_info|(readme|licen[cs]e|notice|changelog)\b.*\.(txt|md)$", re.I)
_HAS_DATA_SUFFIX = re.compile(
    f"({'|'.join(map(re.escape, (*FILE_TYPES, *COMPRESSION_SUFFIXES)))})$", re.I
)
_MAX_SCANNED = 100_000  # entries in subfolders, which may hold millions of images


class UnreadFiles(NamedTuple):
    """Data files in a folder that are not read."""

    why: str
    paths: list[Path]
    doubtful: list[Path]  # those whose names do not explain why they are left out


class MissingSplit(InputError):
    """The source exists but has no split of that name."""


def strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def suffix_of(path: Path) -> str:
    return strip_compression_suffix(path).suffix.lower()


def megatron_prefix(path: Path) -> Path | None:
    """PREFIX, for a path that is PREFIX, PREFIX.idx or PREFIX.bin."""
    if path.suffix in (".idx", ".bin") and path.is_file():
        return path.with_suffix("")
    return path if not path.exists() and Path(f"{path}.idx").is_file() else None


def find_files(
    name: str, split: str, config: str | None, unread: list[UnreadFiles]
) -> list[Path] | None:
    """Returns None for what may be a Hub name. Explicitly named files count as any split."""
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            _reject_slice(name, split)
            return _find_in_folder(path / config if config else path, split, unread)
        if name and (prefix := megatron_prefix(path)):
            files = [Path(f"{prefix}.idx")]
        elif name and path.exists():
            files = [path]
        else:
            matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
            files = [match for match in matches if name and match.is_file()]
            indexed = {file.with_suffix(".bin") for file in files if file.suffix == ".idx"}
            files = [file for file in files if file not in indexed]
    except (OSError, RuntimeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} cannot be read: {error}. Check the path.") from None
    if files:
        _reject_slice(name, split)
    if files and config:
        raise InputError(f"{name} is one file and has no configurations. Drop dataset_config.")
    is_file = (
        suffix_of(path) in (*FILE_TYPES, ".bin", ".zip", ".xlsx")
        or path.suffix in COMPRESSION_SUFFIXES
    )
    if not files and (is_file or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise InputError(f"{name!r}: no such file or folder. Check the path.")
    return files or None


def _reject_slice(name: str, split: str) -> None:
    if "[" in split:
        raise InputError(
            f"the split {split!r} is a slice, which needs a Hub dataset, and {name} is "
            "local. Hold rows out with test_split_size, or train on fewer with max_steps."
        )


def _walk(folder: Path) -> Iterator[str]:
    """All non-hidden paths below `folder`, breadth first."""
    queue = deque([folder])
    while queue:
        with suppress(OSError), os.scandir(parent := queue.popleft()) as entries:
            for entry in entries:
                if not entry.name.startswith("."):
                    yield entry.path
                    if entry.is_dir(follow_symlinks=parent == folder):
                        queue.append(Path(entry))


def _is_data(path: Path) -> bool:
    """A run's output_dir may be the data folder, or be inside it."""
    has_data_name = suffix_of(path) in FILE_TYPES and not _NOT_DATA.match(path.name)
    return has_data_name and path.is_file() and not is_run_file(path)


def _is_in_model_folder(path: Path) -> bool:
    """Whether the file is in a model or run folder, as merges.txt and completions.jsonl are."""
    markers = ("config.json", "tokenizer_config.json", RUN_RECORD)
    return any((path.parent / name).exists() for name in markers)


def _find_in_folder(folder: Path, split: str, unread: list[UnreadFiles]) -> list[Path]:
    def words(path: Path) -> set[str]:
        stem = strip_compression_suffix(path.relative_to(folder)).with_suffix("")
        return set(re.findall(r"[a-z]+", str(stem).lower()))

    def named_for(path: Path, split: str) -> bool:
        if split in _SPLIT_KEYWORDS:
            return bool(words(path) & _SPLIT_KEYWORDS[split])
        pattern = rf"(^|[-_. ]){re.escape(split)}($|[-_. ])"
        return (
            bool(re.search(pattern, strip_compression_suffix(path).stem))
            or path.parent == folder / split
        )

    if (folder / "dataset_dict.json").exists():
        if (saved := saved_files(folder / split)) is None:
            splits = sorted(path.parent.name for path in folder.glob("*/state.json"))
            raise MissingSplit(f"{folder} has no split {split!r}. Pick one of {splits}.")
        return saved
    if (saved := saved_files(folder)) is not None:
        if split != "train" and folder.name != split and not named_for(folder / folder.name, split):
            raise MissingSplit(
                f"{folder} is a single dataset, with no split {split!r}. Name that split train."
            )
        return saved

    subfolders = {"data", split, *(word for group in _SPLIT_KEYWORDS.values() for word in group)}
    candidates = {*folder.glob("*"), *(p for sub in subfolders for p in (folder / sub).glob("*"))}
    files = sorted(
        path
        for path in candidates
        if _is_data(path)
        if path == strip_compression_suffix(path)
        or strip_compression_suffix(path) not in candidates  # not a compressed copy
    )
    if not files:
        raise InputError(
            f"{folder} has no data file, such as .jsonl, .csv, .parquet or .txt. Name a folder "
            f"that has, a file, or a pattern such as {folder}/**/*.jsonl."
        )
    unnamed = [path for path in files if not any(named_for(path, s) for s in _SPLIT_KEYWORDS)]
    named = [path for path in files if named_for(path, split)]
    if not (eligible := named or (unnamed if split == "train" else [])):
        raise MissingSplit(f"{folder} has no file for the split {split!r}. Add {split}.jsonl.")
    file_types = {FILE_TYPES[suffix_of(path)] for path in eligible}
    file_type = next(file_type for file_type in FILE_TYPES.values() if file_type in file_types)
    chosen = [path for path in eligible if FILE_TYPES[suffix_of(path)] == file_type]
    for path in chosen if split in _SPLIT_KEYWORDS else []:
        if sum(named_for(path, s) for s in _SPLIT_KEYWORDS) > 1:
            raise InputError(f"{path} is named for two splits. Rename it, or name the file itself.")
    other_types = sorted({*eligible} - {*chosen})
    # A file with the same stem is assumed to be a copy.
    stems = {strip_compression_suffix(path).stem for path in chosen}
    distinct = [path for path in other_types if strip_compression_suffix(path).stem not in stems]
    unread.append(UnreadFiles("are of another file type", other_types, distinct))
    if split != "train":
        return chosen
    if named:
        unread.append(UnreadFiles("are named for no split", unnamed, []))
    else:
        # For example, a folder of books in which one has "test" in its title.
        known = {word for path in chosen for word in words(path)} | subfolders
        held_out = sorted({*files} - {*unnamed})
        titled = [p for p in held_out if p.parent == folder and not words(p) <= known]
        unread.append(
            UnreadFiles("are named for another split", held_out, titled * (file_type == "text"))
        )
    nested = filter(_HAS_DATA_SUFFIX.search, islice(_walk(folder), _MAX_SCANNED))
    deeper = [
        path
        for path in sorted({*map(Path, nested)} - candidates)
        if _is_data(path) and not any(named_for(path, s) for s in _SPLIT_KEYWORDS if s != split)
    ]
    # Next to files that are named for the split, other subfolders are other configurations.
    parts = [p for p in deeper if not named or p.relative_to(folder).parts[0] in subfolders]
    unread.append(
        UnreadFiles(
            "are in other subfolders", deeper, [p for p in parts if not _is_in_model_folder(p)]
        )
    )
    return chosen
