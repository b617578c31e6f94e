"""Finds the files that a path, a folder or a pattern stands for."""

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

# Where a folder has several kinds for one split, the first of these is read.
FILE_TYPES = {
    ".jsonl": "json", ".json": "json", ".ndjson": "json",
    ".parquet": "columns", ".pq": "columns", ".arrow": "columns", ".feather": "columns",
    ".csv": "table", ".tsv": "table", ".tab": "table",
    ".idx": "megatron",
    ".txt": "text", ".text": "text", ".md": "text",
}  # fmt: skip
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_NOT_DATA = re.compile(r"\.|dataset_info|(readme|licen[cs]e|notice|changelog)\b.*\.(txt|md)$", re.I)
_RUN_FILES = re.compile(
    r"(burnish_.*|(adapter|generation|tokenizer|(video_)?(pre)?processor)_config|config|tokenizer"
    r"|vocab|added_tokens|special_tokens_map|chat_template|rollouts|.*\.safetensors\.index)\.json"
    r"|(metrics|completions)\.jsonl|(merges|template_date|no_gradient_yet|\w+_run_id)\.txt"
)
_HAS_DATA_ENDING = re.compile(
    f"({'|'.join(map(re.escape, (*FILE_TYPES, *COMPRESSION_SUFFIXES)))})$", re.I
)
_MOST_ENTRIES = 100_000  # that are looked at in subfolders, which may hold millions of images


class UnreadFiles(NamedTuple):
    """Data files in a folder that are not read."""

    why: str
    paths: list[Path]
    doubtful: list[Path]  # those whose names do not set them apart from the ones that are read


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
    """None for a name that may be the hub's. Files that are named count as any split."""
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            _refuse_a_slice(name, split)
            return _in_folder(path / config if config else path, split, unread)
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
        _refuse_a_slice(name, split)
    if files and config:
        raise InputError(f"{name} is one file and has no configurations. Drop dataset_config.")
    is_file = (
        suffix_of(path) in (*FILE_TYPES, ".bin", ".zip", ".xlsx")
        or path.suffix in COMPRESSION_SUFFIXES
    )
    if not files and (is_file or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise InputError(f"{name!r}: no such file or folder. Check the path.")
    return files or None


def _refuse_a_slice(name: str, split: str) -> None:
    if "[" in split:
        raise InputError(
            f"the split {split!r} is a slice, which only a hub data set can give, and {name} is "
            "local. Hold rows out with test_split_size, or train on fewer with max_steps."
        )


def _below(folder: Path) -> Iterator[str]:
    """Everything in it that is not hidden, the nearest first."""
    waiting = deque([folder])
    while waiting:
        with suppress(OSError), os.scandir(parent := waiting.popleft()) as entries:
            for entry in entries:
                if not entry.name.startswith("."):
                    yield entry.path
                    if entry.is_dir(follow_symlinks=parent == folder):
                        waiting.append(Path(entry))


def _is_data(path: Path) -> bool:
    is_named_so = suffix_of(path) in FILE_TYPES and not _NOT_DATA.match(path.name)
    return is_named_so and path.is_file() and not _is_written_by_a_run(path)


def _is_written_by_a_run(path: Path) -> bool:
    """A run's output_dir may be the data's folder, or lie in it."""
    if not _RUN_FILES.fullmatch(path.name):
        return False
    if not any((folder / "burnish_run.json").exists() for folder in path.absolute().parents[:2]):
        return False
    with path.open("rb") as file:  # Users' data may have this name too.
        return path.name != "completions.jsonl" or file.read(9) == b'{"step": '


def _is_output(path: Path) -> bool:
    """Whether it lies among a model's or a run's files, as merges.txt and completions.jsonl do."""
    marks = ("config.json", "tokenizer_config.json", "burnish_run.json")
    return any((path.parent / name).exists() for name in marks)


def _in_folder(folder: Path, split: str, unread: list[UnreadFiles]) -> list[Path]:
    def words(path: Path) -> set[str]:
        stem = strip_compression_suffix(path.relative_to(folder)).with_suffix("")
        return set(re.findall(r"[a-z]+", str(stem).lower()))

    def named_for(path: Path, split: str) -> bool:
        if split in _SPLIT_WORDS:
            return bool(words(path) & _SPLIT_WORDS[split])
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
                f"{folder} is one data set, with no split {split!r}. Name that split train."
            )
        return saved

    subfolders = {"data", split, *(word for group in _SPLIT_WORDS.values() for word in group)}
    candidates = {*folder.glob("*"), *(p for sub in subfolders for p in (folder / sub).glob("*"))}
    files = sorted(
        path
        for path in candidates
        if _is_data(path)
        if path == strip_compression_suffix(path)
        or strip_compression_suffix(path) not in candidates  # not a packed copy
    )
    if not files:
        raise InputError(
            f"{folder} has no data file, such as .jsonl, .csv, .parquet or .txt. Name a folder "
            f"that has, a file, or a pattern such as {folder}/**/*.jsonl."
        )
    unnamed = [path for path in files if not any(named_for(path, s) for s in _SPLIT_WORDS)]
    named = [path for path in files if named_for(path, split)]
    if not (offered := named or (unnamed if split == "train" else [])):
        raise MissingSplit(f"{folder} has no file for the split {split!r}. Add {split}.jsonl.")
    kinds = {FILE_TYPES[suffix_of(path)] for path in offered}
    kind = next(kind for kind in FILE_TYPES.values() if kind in kinds)
    chosen = [path for path in offered if FILE_TYPES[suffix_of(path)] == kind]
    for path in chosen if split in _SPLIT_WORDS else []:
        if sum(named_for(path, s) for s in _SPLIT_WORDS) > 1:
            raise InputError(f"{path} is named for two splits. Rename it, or name the file itself.")
    other_kinds = sorted({*offered} - {*chosen})
    stems = {
        strip_compression_suffix(path).stem for path in chosen
    }  # A file of the same name is a copy.
    no_copies = [path for path in other_kinds if strip_compression_suffix(path).stem not in stems]
    unread.append(UnreadFiles("are of another kind", other_kinds, no_copies))
    if split != "train":
        return chosen
    if named:
        unread.append(UnreadFiles("are named for no split", unnamed, []))
    else:
        # As in a folder of books, one of which has "test" in its title.
        known = {word for path in chosen for word in words(path)} | subfolders
        held_out = sorted({*files} - {*unnamed})
        titled = [p for p in held_out if p.parent == folder and not words(p) <= known]
        unread.append(
            UnreadFiles("are named for another split", held_out, titled * (kind == "text"))
        )
    below = filter(_HAS_DATA_ENDING.search, islice(_below(folder), _MOST_ENTRIES))
    deeper = [
        path
        for path in sorted({*map(Path, below)} - candidates)
        if _is_data(path) and not any(named_for(path, s) for s in _SPLIT_WORDS if s != split)
    ]
    # Beside files that are named for the split, another subfolder is another configuration.
    parts = [p for p in deeper if not named or p.relative_to(folder).parts[0] in subfolders]
    unread.append(
        UnreadFiles("are in other subfolders", deeper, [p for p in parts if not _is_output(p)])
    )
    return chosen
