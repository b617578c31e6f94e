"""Builds the training and evaluation sources from a command's options."""

from pathlib import Path
from typing import Any

from burnish.console import note, warn
from burnish.data.mixture import Mixture
from burnish.data.readers.discovery import find_files
from burnish.data.readers.reader import Split
from burnish.errors import InputError


def _mixture(entries: list[Any], args: Any, split: str, option: str) -> Mixture:
    try:
        mixture = Mixture(entries)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None
    mixture.streaming = args.dataset_streaming or args.streaming
    for entry in mixture.entries:
        entry.setdefault("split", split)
    return mixture


def _split(name: str, args: Any, split: str, config: str | None) -> Split:
    return Split(name, split, config, streaming=args.dataset_streaming or args.streaming)


def training_source(args: Any) -> Split | Mixture:
    if args.datasets:
        return _mixture(args.datasets, args, args.dataset_train_split, "datasets")
    return _split(args.dataset_name, args, args.dataset_train_split, args.dataset_config)


def _has_splits(name: Any) -> bool:
    """Folders and Hub datasets may have splits. Explicitly named files do not."""
    return Path(str(name)).expanduser().is_dir() or find_files(str(name), "", None, []) is None


def eval_source(args: Any, beside_training: bool) -> Split | Mixture:
    """The evaluation data that the options name, or else each training source's test split."""
    split = args.dataset_test_split
    if args.eval_datasets:
        return _mixture(args.eval_datasets, args, split, "eval_datasets")
    if args.eval_dataset_name:
        return _split(args.eval_dataset_name, args, split, None)
    mixture = _mixture(args.datasets or [args.dataset_name], args, split, "datasets")
    for entry in mixture.entries:
        files = entry.get("data_files")
        # A run's config may name each source's training split, or a slice of it.
        named = str(entry["split"])
        if beside_training or named.partition("[")[0] == getattr(args, "dataset_train_split", ""):
            entry["split"] = split
        if not beside_training and named != split:
            kept = entry["split"] == named
            (warn if kept else note)(
                f"{entry['path']}: a run would train on the split {named!r}, "
                + ("and that is scored here. " if kept else f"so {split!r} is scored. ")
                + "To choose another, name it in eval_datasets."
            )
        if beside_training and not (
            isinstance(files, dict) or (not files and _has_splits(entry["path"]))
        ):
            raise InputError(
                f"{files or entry['path']} is one file, so it has no split to evaluate on. Name "
                "the held-out data with --eval_dataset_name, or hold some out with "
                "--test_split_size."
            )
    return mixture if args.datasets else _split(args.dataset_name, args, split, args.dataset_config)
