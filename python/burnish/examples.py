"""From rows to the engine's data set, with the counts that every run prints."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from burnish._native import engine
from burnish.console import note, say
from burnish.data import EncodeOptions, encode, read_rows
from burnish.errors import InputError
from burnish.options.training import ExampleOptions


class Split(NamedTuple):
    """Rows that are yet to be read: the arguments of `read_rows`."""

    source: Any
    split: str
    config: str | None = None
    name: str = "dataset"


class Examples:
    """Built before any weight is read, so that bad data is reported early."""

    def __init__(
        self,
        data: Split,
        tokenizer: Any,
        args: ExampleOptions,
        *,
        packing: bool,
        formatting_func: Callable[..., Any] | None = None,
        shuffle_seed: int | None = None,
    ) -> None:
        if args.max_length is not None and args.max_length < 2:
            raise InputError(f"max_length must be 2 or more, or null, but is {args.max_length}.")
        how = EncodeOptions(
            dataset_text_field=args.dataset_text_field,
            completion_only_loss=args.completion_only_loss,
            assistant_only_loss=args.assistant_only_loss,
            formatting_func=formatting_func,
            special_tokens_in_text=args.special_tokens_in_text,
        )
        rows = read_rows(data.source, split=data.split, config=data.config, name=data.name)
        self.encoded = encode(rows, tokenizer, how)
        self.shuffle_seed = shuffle_seed
        self.options: dict[str, Any] = {
            "max_length": args.max_length or 0,
            "truncation_mode": args.truncation_mode,
            "packing": packing,
            "packing_strategy": args.packing_strategy.replace("bfd-requeue", "bfd_split"),
        }
        self.dataset = self._build()

    def _build(self) -> engine.Dataset:
        data = self.encoded
        tokens, labels, offsets, places = data.tokens, data.labels, data.offsets, data.places
        if self.shuffle_seed is not None:
            order = np.random.default_rng(abs(self.shuffle_seed)).permutation(len(places))
            starts, lengths = offsets[order], np.diff(offsets)[order]
            offsets = np.concatenate([[0], lengths.cumsum()])
            index = np.repeat(starts - offsets[:-1], lengths) + np.arange(len(tokens))
            tokens, labels, places = tokens[index], labels[index], places[order]
        return engine.Dataset(
            torch.from_numpy(tokens),
            torch.from_numpy(labels),
            torch.from_numpy(offsets),
            torch.from_numpy(places),
            data.place_prefix,
            json.dumps(self.options),
        )

    def for_model(self, model: engine.Model, title: str) -> engine.Dataset:
        """The data set, cut to what the model can read. Prints its counts."""
        limit = model.max_positions
        if limit and self.dataset.summary["longest"] > limit:
            note(f"the model has {limit} positions, so max_length is lowered to {limit}.")
            self.options["max_length"] = limit
            self.dataset = self._build()
        counts = self.dataset.summary
        packed = f" packed into {counts['rows']:,}" if self.options["packing"] else ""
        say(
            f"{title}: {counts['examples']:,} rows{packed}, {counts['dropped_rows']:,} dropped, "
            f"{counts['truncated_rows']:,} truncated; {counts['tokens']:,} tokens, "
            f"{counts['supervised_tokens']:,} supervised"
        )
        if counts["dropped_rows"]:
            places = "; ".join(counts["dropped"])
            more = "; ..." if counts["dropped_rows"] > len(counts["dropped"]) else ""
            note(f"dropped, with no token to learn from: {places}{more}")
        note(*self.encoded.notices)
        return self.dataset
