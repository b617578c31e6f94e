"""From sources to the engine's data sets for SFT and pre-training.

They are built before any weight is read, so that bad data is reported early.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from burnish._native import engine
from burnish.config.training import ExampleOptions, PretrainConfig, TrainingConfig
from burnish.console import emit_notices, info, note
from burnish.data import EncodeOptions
from burnish.data.cache.folder import Cache
from burnish.data.cache.lazy_tokenizer import LazyTokenizer
from burnish.data.cache.token_store import StreamBudget, TokenizedSource, load_or_tokenize
from burnish.data.context_length import ContextLength
from burnish.data.formats.convert import check_columns
from burnish.data.mixture import MixturePart, as_mixture, train_test_subsets
from burnish.data.readers.reader import Reader
from burnish.data.settings import check_max_length, order_seed, read_options
from burnish.data.summary import (
    NO_IMAGES,
    common_notices,
    count_lines,
    occurrence_notice,
    overlap_notices,
    percent,
)
from burnish.data.vision.processor import VisionProcessor
from burnish.errors import InputError


def packing_options(args: ExampleOptions, packing: bool) -> dict[str, Any]:
    """How the engine is to cut and pack examples."""
    max_length = check_max_length(args.max_length)
    return {
        "max_length": max_length,
        "truncation_mode": args.truncation_mode if max_length else "keep_start",
        "packing": packing,
        "packing_length": (max_length or args.packing_length) * packing,
        "packing_strategy": args.packing_strategy.replace("bfd-requeue", "bfd_split"),
    }


def splits_examples(options: dict[str, Any]) -> bool:
    return bool(options["packing"] and options["packing_strategy"] != "bfd")


class SftData:
    """One data set: some sources' tokens, mixed, cut and packed."""

    def __init__(
        self,
        preparer: "SftDataBuilder",
        sources: list[tuple[str, TokenizedSource, str]],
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
        self.skips_bad_rows, self.is_pretraining = args.skip_bad_rows, preparer.encoding.documents
        self.context = ContextLength()
        self.options: dict[str, Any] = packing_options(args, packing) | {
            "tighten": True,
            "stop_token_ids": self.stop_token_ids or ([] if eos is None else [eos]),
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
    def packing_length(self) -> int:
        return int(self.options["packing_length"])

    def fit(self, context: ContextLength) -> None:
        """Refuses an example that the model cannot read, unless it is to be split or skipped."""
        self.context, max_length = context, self.options["max_length"]
        limit, splits = context.limit(max_length), splits_examples(self.options)
        if not limit or self.dataset.summary["longest"] <= limit:
            return
        if max_length or not (splits or self.skips_bad_rows):
            cutting = "to split them" if splits else "to cut them as truncation_mode says"
            raise context.refusal(self.dataset, max_length, cutting)
        if splits:
            note(f"packed rows have {limit:,} tokens, which is the model's context.")
            self.options["packing_length"] = limit
        else:
            self.options |= {"max_length": limit, "truncation_mode": "drop"}
        self.dataset = self.build()

    @property
    def _never_stops(self) -> bool:
        counts = self.dataset.summary
        kept = counts["examples"] - counts["dropped_rows"]
        return bool(self.dataset.statistics["unstopped"]["count"] == kept)

    def require_stop_token(self) -> None:
        """Of chats that are trained on. Token ids and a max_length are taken as they were given."""
        is_chat = all(source.is_chat for _, source, _ in self.sources) and not self.is_pretraining
        if is_chat and self._never_stops and not self.dataset.summary["truncated_rows"]:
            raise InputError(
                "the chat template ends no trained reply with the stop token "
                f"{self.tokenizer.names(self.options['stop_token_ids'])}, so the model would not "
                "learn to stop. Name the token that ends a reply with eos_token, or give a "
                "template that prints one with chat_template_path."
            )

    def shares(self) -> list[dict[str, Any]]:
        """What each source adds, and how often its rows come in an epoch."""
        shares = []
        for (label, source, portion), counts in zip(
            self.sources, self.dataset.statistics["sources"], strict=True
        ):
            own = len(source.corpus) - json.loads(portion).get("first", 0)
            shares.append({"name": label, **counts, "passes": counts["rows"] / max(own, 1)})
        return shares

    def warnings(self, train: "SftData | None" = None) -> list[str]:
        """Held-out data is given `train`, and then its stop tokens do not matter."""
        counts, survey = self.dataset.summary, self.dataset.statistics
        rows, limit = counts["examples"], self.options["max_length"]
        long = f"longer than {limit:,} tokens or " * (self.options["truncation_mode"] == "drop")
        found = common_notices(self.dataset, f"dropped, {long}with no token to learn from")
        found += occurrence_notice(
            survey["truncated"], rows, f"cut to {limit:,} tokens. Raise max_length to keep all."
        )
        found += self.context.warnings(self.dataset) if limit else []
        if train:
            return found + overlap_notices(self.dataset, train.dataset) + self.notices
        if self.may_see and not self.dataset.count_images()[0]:
            found.append(NO_IMAGES)
        stops = self.tokenizer.names(self.options["stop_token_ids"])
        if self._never_stops:
            mend = "Raise max_length" if counts["truncated_rows"] else "End each row with it"
            found.append(
                f"the stop token {stops} is never trained, so the model will not learn to "
                f"stop. {mend}."
            )
        else:
            found += occurrence_notice(
                survey["unstopped"], rows, f"the stop token {stops} is cut off or not trained."
            )
        return found + self.notices

    def share_lines(self) -> list[str]:
        tokens, (pictures, theirs) = self.dataset.summary["tokens"], self.dataset.count_images()
        seen = f"  pictures: {pictures:,}, which take {percent(theirs, tokens)} of the tokens"
        return [seen] * bool(pictures) + [
            f"  {part['name'] or 'a file'}: {part['rows']:,} rows, "
            f"{percent(part['tokens'], tokens)} of the tokens, {part['passes']:.2f} passes an epoch"
            for part in (self.shares() if len(self.sources) > 1 else ())
        ]

    def report(self, title: str, train: "SftData | None" = None) -> None:
        lines = (
            count_lines(title, self.dataset, self.packing_length, self.skipped) + self.share_lines()
        )
        info("\n".join(lines))
        emit_notices(*self.warnings(train))


EvalSets = dict[str, SftData]  # An only data set that has no name is under "".


class SftDataBuilder:
    def __init__(
        self,
        tokenizer: LazyTokenizer,
        args: ExampleOptions,
        cache: Cache | None,
        formatting_func: Callable[..., Any] | None = None,
        viewer: VisionProcessor | None = None,
    ) -> None:
        check_max_length(args.max_length)
        if args.packing_length < 2:
            raise InputError(f"packing_length must be 2 or more, but is {args.packing_length}.")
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
        self, parts: list[MixturePart], need: StreamBudget | None = None
    ) -> list[tuple[str, TokenizedSource, float]]:
        """A source of several Megatron files shares its weight among them by their sizes."""
        readers = [Reader(part.split, self.reading) for part in parts]  # All are found first.
        for reader in () if self.encoding.formatting_func else readers:
            check_columns(reader.how.columns, reader.how.text_field)
        sources = []
        for part, reader in zip(parts, readers, strict=True):
            files = load_or_tokenize(reader, self.tokenizer, self.encoding, self.cache, need)
            if self._explains_lines and (path := reader.plain_text_file()):
                self._explains_lines = False
                files[0].notices.append(
                    f"each line of a text file, such as {path}, is a document of its own. For "
                    "running text, set text_sample_by to paragraph or document."
                )
            sizes = [
                f.corpus.tokens if self.args.mix_unit == "tokens" else len(f.corpus) for f in files
            ]
            weight, total = 1 if part.weight is None else part.weight, max(sum(sizes), 1)
            for file, size in zip(files, sizes, strict=True):
                sources.append((part.label, file, weight * size / total))
        return sources

    def _by_label(self, sources: list[tuple[str, TokenizedSource, str]]) -> EvalSets:
        return {
            label: SftData(self, [s for s in sources if s[0] == label], self.eval_packing)
            for label in dict.fromkeys(label for label, _, _ in sources)
        }

    def eval_sets(self, source: Any) -> EvalSets:
        parts = as_mixture(source, training=False)[1]
        return self._by_label([(label, tokens, "{}") for label, tokens, _ in self._tokens(parts)])

    def training(self, source: Any, batch_ranks: int = 1) -> tuple[SftData, EvalSets]:
        """The training data, and what test_split_size holds out of it."""
        args: Any = self.args
        mixture, parts = as_mixture(source, training=True)
        note(*mixture.notices(args))
        need = None
        if isinstance(args, TrainingConfig) and args.max_steps > 0:
            how, rows = packing_options(self.args, self.args.packing), args.rows_needed(batch_ranks)
            need = StreamBudget(
                rows, how["max_length"], how["packing_length"], splits_examples(how)
            )
        sources = self._tokens(parts, need)
        sizes = [len(s.corpus) for _, s, _ in sources]
        weights = [weight for _, _, weight in sources]
        seed = order_seed(args)
        kept, held = train_test_subsets(sizes, weights, args.test_split_size, seed)
        train = SftData(
            self,
            [(label, tokens, own) for (label, tokens, _), own in zip(sources, kept, strict=True)],
            args.packing,
            mixture.options(args, seed),
            args.seed if getattr(args, "shuffle_dataset", False) else None,
        )
        quiet = [
            (label, TokenizedSource(s.corpus, s.key, [], s.stop_token_ids))
            for label, s, _ in sources
        ]
        return train, self._by_label([(*s, own) for s, own in zip(quiet, held, strict=True) if own])


def eval_title(label: str) -> str:
    return f"eval {label}".strip()


def finalize_eval_sets(
    held_out: EvalSets, context: ContextLength, train: SftData | None = None
) -> dict[str, engine.Dataset]:
    """Checks that the model can read each data set, and prints its counts."""
    for label, examples in held_out.items():
        examples.fit(context)
        examples.report(eval_title(label), train)
    return {label: examples.dataset for label, examples in held_out.items()}
