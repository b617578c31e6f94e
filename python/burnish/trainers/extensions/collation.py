"""The examples that a data collator gets, and the collator that is used if the user has none."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish._native import engine
from burnish.data.tokenized import TokenizedDataset
from burnish.errors import InputError

IGNORE_INDEX = -100
_FINGERPRINTED_ROWS = 64


def documents_of(sequence: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A packed sequence's documents, or else the sequence itself."""
    if "seq_lengths" not in sequence:
        return [dict(sequence)]
    ends = accumulate(sequence["seq_lengths"])
    return [
        {name: sequence[name][end - length : end] for name in ("input_ids", "labels")}
        for end, length in zip(ends, sequence["seq_lengths"], strict=True)
    ]


class PaddingCollator:
    """Right-pads. A packed sequence's documents get a row each, so that none sees another."""

    def __init__(self, pad_token_id: int) -> None:
        self.pad_token_id = pad_token_id

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        rows = [document for example in examples for document in documents_of(example)]

        def padded(columns: list[Any], value: int) -> Tensor:
            return pad_sequence([torch.tensor(one) for one in columns], True, value)

        return {
            "input_ids": padded([row["input_ids"] for row in rows], self.pad_token_id),
            "labels": padded([row["labels"] for row in rows], IGNORE_INDEX),
            "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        }


def collate(collator: Any, examples: list[Any]) -> Any:
    """transformers' own DataCollatorForLanguageModeling cannot pad labels, and makes its own."""
    if hasattr(collator, "mlm_probability") and all("labels" in row for row in examples):
        if any(list(row["labels"][1:]) != list(row["input_ids"][1:]) for row in examples):
            raise InputError(
                f"{type(collator).__name__} would replace the labels, and train the masked tokens. "
                "Remove it, or use burnish.DataCollatorForLanguageModeling."
            )
        examples = [{k: one for k, one in row.items() if k != "labels"} for row in examples]
    try:
        batch = collator(examples)
    except KeyError as error:
        if not (examples and isinstance(examples[0], Mapping) and "input_ids" in examples[0]):
            raise
        raise InputError(
            f"data_collator raised KeyError({error}) on tokenized examples, which have "
            f"{', '.join(examples[0])}. If it reads the dataset's own columns, set "
            'dataset_kwargs={"skip_prepare_dataset": True} or remove_unused_columns=False.'
        ) from error
    if not isinstance(batch, Mapping):
        raise InputError(f"data_collator must return a dict, not a {type(batch).__name__}.")
    return batch


def _is_indexable(dataset: Any) -> bool:
    is_name = isinstance(dataset, str | Mapping)
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_name


class Examples:
    """Burnish's tokenized sequences, the user's own rows, or the first over the second."""

    def __init__(self, tokenized: Any, rows: Any = None) -> None:
        """`tokenized` is a TokenizedDataset, TokenizedPairs or None."""
        self._tokenized, self._rows = tokenized, rows
        if tokenized is None:
            if not _is_indexable(rows) or not len(rows):
                raise InputError(
                    "a dataset that Burnish does not tokenize must be a list or a "
                    f"datasets.Dataset, and have rows, but it is a {type(rows).__name__}."
                )
            self.longest = 1
            step = max(len(rows) // _FINGERPRINTED_ROWS, 1)
            sample = [_stable(rows[index]) for index in range(0, len(rows), step)]
            digest = hashlib.sha256(repr((len(rows), sample)).encode()).digest()
            self.fingerprint = int.from_bytes(digest[:8], "little")
            return
        dataset = tokenized.engine_dataset
        is_sft = isinstance(dataset, engine.Dataset)
        self.longest = dataset.summary["longest"]
        self.fingerprint = (
            int(dataset.fingerprint, 16) if is_sft else engine.prompt_fingerprint(dataset)
        )

    def __len__(self) -> int:
        return len(self._rows if self._tokenized is None else self._tokenized)

    def __getitem__(self, index: int) -> Any:
        if self._tokenized is None:
            return self._rows[index]
        sequence = self._tokenized[index]
        if self._rows is None:
            return sequence
        others = dict(self._rows[index])
        if "attention_mask" in others:
            others["attention_mask"] = [1] * len(sequence["input_ids"])
        return others | sequence

    def location(self, index: int) -> str:
        return f"row {index + 1}" if self._tokenized is None else self._tokenized.location(index)


def _stable(value: Any) -> Any:
    """The part of a row whose repr is the same in every process."""
    if isinstance(value, Mapping):
        return {key: _stable(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_stable(one) for one in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | bytes | int | float | None) else type(value).__name__


def with_source_columns(tokenized: TokenizedDataset, rows: Any, keeps_order: bool) -> Examples:
    """For remove_unused_columns=False. Sequence i must come from row i alone."""
    summary = tokenized.engine_dataset.summary
    if not (
        keeps_order and _is_indexable(rows) and len(rows) == summary["examples"] == len(tokenized)
    ):
        raise InputError(
            "remove_unused_columns is false, but the data_collator cannot be given the other "
            "columns, since the rows are in a file, or were packed, split, shuffled or dropped. "
            "Remove the option, or tokenize in the collator and set skip_prepare_dataset."
        )
    return Examples(tokenized, rows)
