"""Dataset mixtures: the sources' labels and weights, and their train/test splits."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from burnish.config.base import unknown_option_error
from burnish.config.data import DataOptions
from burnish.config.values import convert
from burnish.data.readers.discovery import strip_compression_suffix
from burnish.data.readers.reader import Split, has_splits
from burnish.errors import InputError
from burnish.redaction import redact_urls

# An entry of TRL's `datasets` list, then Burnish's own keys.
_ENTRY: dict[str, Any] = {
    "path": Any, "name": str | None, "data_dir": str | None, "data_files": Any, "split": str | None,
    "columns": list[str] | None, "fraction": float | None,
    "weight": float | None, "label": str | None, "dataset_columns": dict[str, str] | None,
}  # fmt: skip
_STRATEGIES = {
    "random": "sample",
    "interleave_under": "first_exhausted",
    "interleave_over": "all_exhausted",
}


class MixturePart(NamedTuple):
    label: str
    split: Split
    weight: float | None = None


class Mixture:
    """Sources to train on together, combined according to `mix_strategy`.

    A source is anything that a trainer accepts as a dataset, or an entry of the `datasets` option.
    The keys of a dict name the sources in metrics.
    """

    def __init__(
        self, sources: Mapping[str, Any] | Sequence[Any], weights: Sequence[float] | None = None
    ) -> None:
        named = isinstance(sources, Mapping)
        given = list(sources.values() if isinstance(sources, Mapping) else sources)
        if not given or isinstance(sources, str):
            raise InputError("a mixture needs a list of sources. Give at least one.")
        self.entries = [_entry(source, number) for number, source in enumerate(given, 1)]
        for entry, label in zip(self.entries, sources if named else (), strict=False):
            entry["label"] = str(label)
        if weights is not None and len(weights) != len(given):
            raise InputError(f"{len(weights)} weights for {len(given)} sources. Give one for each.")
        for entry, weight in zip(self.entries, () if weights is None else weights, strict=False):
            entry["weight"] = convert("a source's weight", weight, float)
        self.key = next(
            (k for k in ("weight", "fraction") if any(k in e for e in self.entries)), ""
        )
        if self.key:
            if not all(
                self.key in e and not {"weight", "fraction"} <= e.keys() for e in self.entries
            ):
                raise InputError("give every source a weight, or every source a fraction, or none.")
            values = [entry[self.key] for entry in self.entries]
            if min(values) < 0 or not any(values):
                raise InputError(
                    f"each {self.key} must be 0 or more, and one above 0, but they are {values}."
                )
        self.streaming = False

    def parts(self, split: str, name: str) -> list[MixturePart]:
        """`split` is the default split. `name` identifies in-memory rows in messages."""
        parts: dict[str, MixturePart] = {}
        for number, entry in enumerate(self.entries, 1):
            label = entry.get("label") or _label(entry) or f"source{number}"
            while label in parts:
                label = f"{label}_{number}"
            source = entry["path"]
            if not isinstance(source, Split):
                rest = (
                    entry.get(key)
                    for key in ("data_dir", "data_files", "columns", "dataset_columns")
                )
                display_name = f"{name}[{label!r}]" if len(self.entries) > 1 else name
                source = Split(
                    source,
                    entry.get("split", split),
                    entry.get("name"),
                    display_name,
                    self.streaming,
                    *rest,
                )
            parts[label] = MixturePart(label, source, entry.get(self.key))
        return list(parts.values())

    def strategy(self, requested: str | None) -> str:
        default = {"": "concat", "fraction": "fractions", "weight": "all_exhausted"}[self.key]
        return _STRATEGIES.get(requested or "", requested or default)

    def notices(self, args: DataOptions) -> list[str]:
        strategy, notices = self.strategy(args.mix_strategy), []
        if strategy == "concat" and len({entry.get(self.key) for entry in self.entries}) > 1:
            notices.append(f"no effect from each source's {self.key}: mix_strategy is concat.")
        if args.num_samples_each_epoch and strategy != "sample":
            notices.append("no effect from num_samples_each_epoch: mix_strategy is not sample.")
        if args.changed("mix_unit") and strategy in ("concat", "fractions"):
            notices.append(f"no effect from mix_unit: mix_strategy is {strategy}.")
        return notices

    def options(self, args: DataOptions, seed: int) -> str:
        """The engine's mixing options, as JSON."""
        strategy = self.strategy(args.mix_strategy)
        samples = args.num_samples_each_epoch if strategy == "sample" else None
        unit = "rows" if strategy == "fractions" else args.mix_unit
        sampling = {"num_samples_each_epoch": samples, "seed": seed} if strategy == "sample" else {}
        return json.dumps({"mix_strategy": strategy, "mix_unit": unit, **sampling})


def _entry(source: Any, number: int) -> dict[str, Any]:
    if not isinstance(source, Mapping) or has_splits(source):
        return {"path": source}
    try:
        if unknown_keys := [key for key in source if key not in _ENTRY]:
            raise unknown_option_error(unknown_keys, _ENTRY)
        if source.get("path") is None:
            raise InputError("it has no path. Give a Hub name, a file or a folder.")
        return {k: convert(k, v, _ENTRY[k]) for k, v in source.items() if v is not None}
    except InputError as error:
        raise InputError(f"source {number}: {error}") from None


def _label(entry: Mapping[str, Any]) -> str:
    source = entry["path"].source if isinstance(entry["path"], Split) else entry["path"]
    source = entry["data_files"] if isinstance(entry.get("data_files"), str) else source
    if not isinstance(source, str | os.PathLike):
        return ""
    path = Path(source := redact_urls(os.fspath(source)))  # The label appears in metric names.
    while path.name and re.fullmatch(
        r"(train|test|val\w*|dev|eval)?[\W\d]*", strip_compression_suffix(path).stem
    ):
        path = path.parent  # The folder says more than train.jsonl or *.jsonl does.
    stem = (
        strip_compression_suffix(path if path.name else Path(source)).stem
        if Path(source).name
        else ""
    )
    return re.sub(r"[^\w-]+", "_", "_".join(filter(None, (stem, entry.get("name"))))).strip("_")


def as_mixture(source: Any, training: bool) -> tuple[Mixture, list[MixturePart]]:
    """Wraps a trainer's train_dataset or eval_dataset. A single source gets no label."""
    if isinstance(source, Mixture):
        mixture = source
    elif not training and isinstance(source, Mapping) and _is_dict_of_datasets(source):
        mixture = Mixture(source)
    else:
        mixture = Mixture([None])
        mixture.entries = [{"path": source}]
    parts = mixture.parts(
        "train" if training else "test", "train_dataset" if training else "eval_dataset"
    )
    if len(parts) == 1 and "label" not in mixture.entries[0]:
        parts = [parts[0]._replace(label="")]
    return mixture, parts


def _is_dict_of_datasets(source: Mapping[str, Any]) -> bool:
    """False for a dict of columns, and for a DatasetDict that has only a test split."""
    if has_splits(source):
        return list(source) != ["test"]
    return all(
        not isinstance(rows, list) or all(isinstance(row, Mapping) for row in rows[:1])
        for rows in source.values()
    )


def train_test_subsets(
    sizes: Sequence[int], weights: Sequence[float | None], held_out: float | None, seed: int
) -> tuple[list[str], list[str | None]]:
    """Each source's training and test subsets, as JSON for the engine.

    `held_out` is a fraction of each source, or a total number of rows.
    """
    if held_out is not None and (held_out <= 0 or (held_out >= 1 and held_out % 1)):
        raise InputError(
            f"test_split_size must be a fraction below 1, or a number of rows, but is {held_out}."
        )
    train, test, before = [], list[str | None](), 0
    for size, weight in zip(sizes, weights, strict=True):
        count = math.ceil(size * (held_out or 0) - 1e-9)
        if held_out and held_out >= 1:
            rows, total = int(held_out), sum(sizes)
            count = rows * (before + size) // total - rows * before // total
        if count >= size > 0:
            raise InputError(
                f"test_split_size leaves none of a source's {size:,} rows to train on. Lower it."
            )
        before += size
        chosen = {"seed": seed} if count else {}
        train.append(json.dumps({"weight": weight, "first": count, **chosen}))
        test.append(json.dumps({"count": count, **chosen}) if count else None)
    return train, test
