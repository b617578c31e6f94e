"""From sources to the engine's data sets for SFT and pre-training.

They are built before any weight is read, so that bad data is reported early.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from burnish._native import engine
from burnish.console import note, say
from burnish.data import EncodeOptions
from burnish.data.cache import Cache
from burnish.data.mixture import Part, as_mixture, portions
from burnish.data.reading import Reader
from burnish.data.shapes import check_columns
from burnish.data.store import Need, Tokenised, tokenised
from burnish.data.viewer import Viewer
from burnish.data_settings import (
    check_max_length,
    order_seed,
    read_options,
)
from burnish.lazy_tokenizer import LazyTokenizer
from burnish.options.training import ExampleOptions, PretrainConfig, TrainingConfig
from burnish.summary import NO_PICTURES, about, common_notices, count_lines, overlap_notices, share


class Examples:
    """One data set: some sources' tokens, mixed, cut and packed."""

    def __init__(
        self,
        preparer: "Preparer",
        sources: list[tuple[str, Tokenised, str]],
        packing: bool,
        mixing: str = "{}",
        shuffle_seed: int | None = None,
    ) -> None:
        """Each source is a label, its tokens, and the portion of them to use."""
        self.sources, self.mixing, self.shuffle_seed = sources, mixing, shuffle_seed
        self.tokenizer, self.cache = preparer.tokenizer, preparer.cache
        self.may_see = preparer.encoding.viewer is not None
        self.stop_token_ids = list(
            dict.fromkeys(i for _, s, _ in sources for i in s.stop_token_ids)
        )
        self.notices = list(dict.fromkeys(n for _, source, _ in sources for n in source.notices))
        self.skipped = sum(source.skipped for _, source, _ in sources)
        args, eos = preparer.args, self.tokenizer.id_of("eos")
        self.options: dict[str, Any] = {
            "max_length": check_max_length(args.max_length),
            "truncation_mode": args.truncation_mode,
            "packing": packing,
            "packing_strategy": args.packing_strategy.replace("bfd-requeue", "bfd_split"),
            "tighten": True,
            "stop_token_ids": self.stop_token_ids or [eos] * (eos is not None),
        }
        self.dataset = self.build()

    def build(self, **changes: Any) -> engine.Dataset:
        options, seed = json.dumps(self.options | changes), self.shuffle_seed
        keys = [(source.key, portion) for _, source, portion in self.sources]
        path = None
        if self.cache and all(key for key, _ in keys):
            path = self.cache.path(".rows", keys, self.mixing, options, seed)
        return engine.Dataset.mixed(
            [(source.corpus, portion) for _, source, portion in self.sources],
            self.mixing,
            options,
            path,
            None if seed is None else np.random.default_rng(abs(seed)).shuffle,
        )

    @property
    def packed_to(self) -> int:
        return int(self.options["max_length"] * self.options["packing"])

    def fit(self, positions: int | None) -> None:
        """Cuts the data set to what a model can read."""
        if positions and self.dataset.summary["longest"] > positions:
            note(f"the model has {positions} positions, so max_length is lowered to {positions}.")
            self.options["max_length"] = positions
            self.dataset = self.build()

    def shares(self) -> list[dict[str, Any]]:
        """What each source adds, and how often its rows come in an epoch."""
        shares = []
        for (label, source, portion), counts in zip(
            self.sources, self.dataset.survey["sources"], strict=True
        ):
            own = len(source.corpus) - json.loads(portion).get("first", 0)
            shares.append({"name": label, **counts, "passes": counts["rows"] / max(own, 1)})
        return shares

    def warnings(self, train: "Examples | None" = None) -> list[str]:
        """Held-out data is given `train`, and then its stop tokens do not matter."""
        counts, survey = self.dataset.summary, self.dataset.survey
        rows, long = counts["examples"], self.options["truncation_mode"] == "drop"
        found = common_notices(
            self.dataset, f"dropped, {'too long or ' * long}with no token to learn from"
        )
        limit = self.options["max_length"]
        found += about(
            survey["truncated"], rows, f"cut to {limit:,} tokens. Raise max_length to keep all."
        )
        if train:
            return found + overlap_notices(self.dataset, train.dataset) + self.notices
        if self.may_see and not self.dataset.count_pictures()[0]:
            found.append(NO_PICTURES)
        stops = self.tokenizer.names(self.options["stop_token_ids"])
        if survey["unstopped"]["count"] == rows - counts["dropped_rows"]:
            mend = "Raise max_length" if counts["truncated_rows"] else "End each row with it"
            found.append(
                f"the stop token {stops} is never trained, so the model will not learn to "
                f"stop. {mend}."
            )
        else:
            found += about(
                survey["unstopped"], rows, f"the stop token {stops} is cut off or not trained."
            )
        return found + self.notices

    def share_lines(self) -> list[str]:
        tokens, (pictures, theirs) = self.dataset.summary["tokens"], self.dataset.count_pictures()
        seen = f"  pictures: {pictures:,}, which take {share(theirs, tokens)} of the tokens"
        return [seen] * bool(pictures) + [
            f"  {part['name'] or 'a file'}: {part['rows']:,} rows, "
            f"{share(part['tokens'], tokens)} of the tokens, {part['passes']:.2f} passes an epoch"
            for part in (self.shares() if len(self.sources) > 1 else ())
        ]

    def report(self, title: str, train: "Examples | None" = None) -> None:
        lines = count_lines(title, self.dataset, self.packed_to, self.skipped) + self.share_lines()
        say("\n".join(lines))
        note(*self.warnings(train))


HeldOut = dict[str, Examples]  # An only data set that has no name is under "".


class Preparer:
    def __init__(
        self,
        tokenizer: LazyTokenizer,
        args: ExampleOptions,
        cache: Cache | None,
        formatting_func: Callable[..., Any] | None = None,
        viewer: Viewer | None = None,
    ) -> None:
        check_max_length(args.max_length)
        self.tokenizer, self.args, self.cache = tokenizer, args, cache
        self.reading = read_options(args)
        self.encoding = EncodeOptions(
            dataset_text_field=args.dataset_text_field,
            completion_only_loss=args.completion_only_loss,
            assistant_only_loss=args.assistant_only_loss,
            formatting_func=formatting_func,
            special_tokens_in_text=args.special_tokens_in_text,
            ignore_columns=tuple(args.ignore_columns or ()),
            allow_dropped_content=args.allow_dropped_content,
            split_turns=args.split_turns,
            documents=isinstance(args, PretrainConfig),
            skip_bad_rows=args.skip_bad_rows,
            workers=args.dataset_num_proc,
            now=tokenizer.now,
            viewer=viewer,
        )
        asked = getattr(args, "eval_packing", None)
        self.eval_packing = args.packing if asked is None else asked
        # Said once, and only to those who have not chosen.
        self._explains_lines = self.encoding.documents and "text_sample_by" not in vars(args)

    def _tokens(
        self, parts: list[Part], need: Need | None = None
    ) -> list[tuple[str, Tokenised, float]]:
        """A source of several Megatron files shares its weight among them by their sizes."""
        readers = [Reader(part.split, self.reading) for part in parts]  # All are found first.
        for reader in () if self.encoding.formatting_func else readers:
            check_columns(reader.how.columns, reader.how.text_field)
        sources = []
        for part, reader in zip(parts, readers, strict=True):
            files = tokenised(reader, self.tokenizer, self.encoding, self.cache, need)
            if self._explains_lines and (path := reader.plain_text_file()):
                self._explains_lines = False
                files[0].notices.append(
                    f"each line of a text file, such as {path}, is a document of its own. For "
                    "running text, set text_sample_by to paragraph or document."
                )
            sizes = [
                f.corpus.tokens if self.args.mix_unit == "tokens" else len(f.corpus) for f in files
            ]
            for file, size in zip(files, sizes, strict=True):
                weight = 1 if part.weight is None else part.weight
                sources.append((part.label, file, weight * size / max(sum(sizes), 1)))
        return sources

    def _by_label(self, sources: list[tuple[str, Tokenised, str]]) -> HeldOut:
        return {
            label: Examples(self, [s for s in sources if s[0] == label], self.eval_packing)
            for label in dict.fromkeys(label for label, _, _ in sources)
        }

    def held_out(self, source: Any) -> HeldOut:
        parts = as_mixture(source, training=False)[1]
        return self._by_label([(label, tokens, "{}") for label, tokens, _ in self._tokens(parts)])

    def training(self, source: Any, batch_ranks: int = 1) -> tuple[Examples, HeldOut]:
        """The training data, and what test_split_size holds out of it."""
        args: Any = self.args
        mixture, parts = as_mixture(source, training=True)
        note(*mixture.notices(args))
        need = None
        if isinstance(args, TrainingConfig) and args.max_steps > 0:
            limit, packing = self.args.max_length or 0, self.args.packing
            splits = packing and self.args.packing_strategy != "bfd"
            need = Need(args.rows_needed(batch_ranks), limit, packing and limit > 0, splits)
        sources = self._tokens(parts, need)
        sizes = [len(s.corpus) for _, s, _ in sources]
        weights = [weight for _, _, weight in sources]
        seed = order_seed(args)
        kept, held = portions(sizes, weights, args.test_split_size, seed)
        train = Examples(
            self,
            [(label, tokens, own) for (label, tokens, _), own in zip(sources, kept, strict=True)],
            args.packing,
            mixture.options(args, seed),
            args.seed if getattr(args, "shuffle_dataset", False) else None,
        )
        quiet = [
            (label, Tokenised(s.corpus, s.key, [], s.stop_token_ids)) for label, s, _ in sources
        ]
        return train, self._by_label([(*s, own) for s, own in zip(quiet, held, strict=True) if own])


def title_of(label: str) -> str:
    return f"eval {label}".strip()


def for_engine(
    held_out: HeldOut, positions: int | None, train: Examples | None = None
) -> dict[str, engine.Dataset]:
    """Cuts each data set to what the model can read, and prints its counts."""
    for label, examples in held_out.items():
        examples.fit(positions)
        examples.report(title_of(label), train)
    return {label: examples.dataset for label, examples in held_out.items()}
