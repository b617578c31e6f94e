"""The files that a run, a save or an export reads, which it must never overwrite or delete."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish.errors import InputError

_FILE_OPTIONS = (
    *("accelerate_config", "adapter_config", "chat_template_path", "deepspeed"),
    "tokenizer_name_or_path",
)
_MODEL_FILES = ("*.safetensors", "*.json", "*.jinja", "*.txt", "*.model", "*_templates/*.jinja")
_RUN_FILES = ("burnish_run.", "burnish_trace", "wandb_run_id.", "mlflow_run_id.")
_command_files: list[Path] = []


@contextmanager
def track_command_files(argv: Sequence[str]) -> Iterator[None]:
    """Treats every file on the command line as an input: no option keeps --config's path."""
    names = [*argv, *(arg.partition("=")[2] for arg in argv)]
    _command_files[:] = [path for name in names if (path := _existing(name)) and path.is_file()]
    try:
        yield
    finally:
        _command_files.clear()


def _existing(name: Any) -> Path | None:
    if isinstance(name, str | os.PathLike) and name != "":
        with suppress(OSError, RuntimeError, ValueError):  # An option's value need not be a path.
            return path if (path := Path(name).expanduser()).exists() else None
    return None


def _files_at(*names: Any) -> list[Path]:
    """Each name that is a file, and the model and tokenizer files in each that is a folder."""
    files: list[Path] = []
    for path in filter(None, map(_existing, names)):
        found = (file for pattern in _MODEL_FILES for file in path.glob(pattern))
        files += (
            [f for f in found if not f.name.startswith(_RUN_FILES)] if path.is_dir() else [path]
        )
    return files


def model_files(source: Any, saved_folders: Iterable[Path] = ()) -> list[Path]:
    """A ModelSource's files, except in `saved_folders`, where the model may save again."""
    if source.scratch_config:  # Only its config and tokenizer are read.
        return [path for path in _files_at(source.name) if ".safetensors" not in path.suffixes]
    folders = filter(None, (source.folder, source.adapter))
    return _files_at(*(folder for folder in folders if folder.resolve() not in saved_folders))


def option_files(args: Any) -> list[Path]:
    return _command_files + _files_at(*(getattr(args, name, None) for name in _FILE_OPTIONS))


def dataset_files(source: Any, training: bool) -> list[Path]:
    """The local files of a train_dataset or an eval_dataset."""
    from burnish.data.mixture import as_mixture
    from burnish.data.readers.discovery import find_files
    from burnish.data.readers.reader import LOCAL_BUILDERS, Reader, ReadOptions

    files: list[Path] = []
    for _, split, _ in as_mixture(source, training)[1] if source is not None else ():
        if not isinstance(split.source, str | os.PathLike):
            continue
        name = os.fspath(split.source)
        with suppress(InputError):  # Reading the data reports it.
            is_builder = name in LOCAL_BUILDERS and (split.data_files or split.data_dir)
            if is_builder or _existing(name) or find_files(name, "", None, []):
                files += [path.absolute() for path in Reader(split, ReadOptions()).paths]
    return files


def data_option_files(args: Any) -> list[Path]:
    """The local data files that a command's options name."""
    from burnish.data.sources import eval_source, training_source

    files: list[Path] = []
    if getattr(args, "dataset_name", None) or getattr(args, "datasets", None):
        files += dataset_files(training_source(args), True)
    if getattr(args, "eval_dataset_name", None) or getattr(args, "eval_datasets", None):
        files += dataset_files(eval_source(args, False), False)
    return files


def reward_files(functions: Iterable[Any]) -> list[Path]:
    """Each function's source file, or each reward model's files."""
    files: list[Path] = []
    for function in functions:
        module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
        files += _files_at(getattr(module, "__file__", None))
        files += _files_at(getattr(getattr(function, "source", None), "folder", None))
    return files


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_dev, found.st_ino
    return None


def check_not_overwritten(inputs: Iterable[Path], replaced: Iterable[Path]) -> None:
    """Raises if a file to be replaced is an input, also through a symbolic or hard link."""
    by_identity = {_identity(path): path for path in replaced if path.exists()}
    for source in inputs if by_identity else ():
        if path := by_identity.get(_identity(source)):
            is_alias = path.absolute() != source.absolute()
            raise InputError(
                f"{path} is an input{f', {source},' * is_alias} and would be replaced. Choose "
                "another output_dir: overwrite_output_dir never applies to an input."
            )
