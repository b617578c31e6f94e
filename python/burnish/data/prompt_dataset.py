"""Builds the engine's in-memory datasets for DPO, KTO, GRPO and GKD."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from burnish._native import engine
from burnish.config.methods import MethodConfig
from burnish.console import emit_notices, info, note
from burnish.data import EncodeOptions, Rows
from burnish.data.cache.lazy_tokenizer import LazyTokenizer
from burnish.data.cache.token_store import MIN_ITERABLE_ROWS
from burnish.data.context_length import ContextLength
from burnish.data.errors import LocatedRowError, RowError, RowReport, count_notice
from burnish.data.mixture import MixturePart, as_mixture, train_test_subsets
from burnish.data.settings import check_max_length, order_seed, read_options
from burnish.data.summary import NO_IMAGES, common_notices, count_lines, overlap_notices
from burnish.data.tokenize import prompts
from burnish.data.tokenize.prompts import EncodedPrompts, drop_bad_rows
from burnish.data.vision.processor import VisionProcessor, build_image_store
from burnish.errors import InputError


def encode_rows(
    rows: Rows,
    args: MethodConfig,
    tokenizer: LazyTokenizer,
    vision: VisionProcessor | None,
    reward_columns: Collection[str] = (),
) -> EncodedPrompts:
    options = EncodeOptions(
        special_tokens_in_text=args.special_tokens_in_text,
        ignore_columns=tuple(args.ignore_columns or ()),
        allow_dropped_content=args.allow_dropped_content,
        workers=args.dataset_num_proc,
        now=tokenizer.now,
        vision=vision,
    )
    if args.DATASET_TYPE == "prompt_only":
        variables = args.chat_template_kwargs
        data = prompts.encode_prompts(rows, tokenizer.loaded, options, variables, reward_columns)
    elif args.DATASET_TYPE == "prompt_completion":
        data = prompts.encode_last_messages(
            rows, tokenizer.loaded, options, check_max_length(args.max_length)
        )
    elif args.DATASET_TYPE == "preference":
        data = prompts.encode_preference_pairs(rows, tokenizer.loaded, options)
    else:
        data = prompts.encode_unpaired(rows, tokenizer.loaded, options)
    if not args.skip_bad_rows:  # With it, the engine drops and names such examples.
        _require_tokens(data)
    return data


def _require_tokens(data: EncodedPrompts) -> None:
    """Rejects an example with an empty prompt or completion, which cannot be scored.

    Two identical completions state no preference, so the engine may drop them without losing
    anything.
    """
    for example in data.examples:
        prompt, *completions = example.segments
        if all(map(len, example.segments)):
            continue
        if len(completions) == 2 and np.array_equal(completions[0], completions[1]):
            continue
        error = RowError(
            f"{'a completion' if len(prompt) else 'the prompt'} has no tokens of its own, so the "
            "example cannot be scored. Fill it in, or set skip_bad_rows to leave it out."
        )
        raise LocatedRowError.of(
            error, data.rows.location(example.row), data.rows.locations[example.row]
        )


class ConcatenatedSources:
    """The rows of several sources, with locations that continue across them."""

    def __init__(
        self,
        parts: list[MixturePart],
        args: MethodConfig,
        attempt: Callable[[Rows], Any],
        needed: int = -1,
    ) -> None:
        """If `needed` is positive, a stream is read only until it has given that many rows."""
        self.labels, self.report = [part.label for part in parts], RowReport()
        self.starts = [0]  # row offsets, [sources + 1]
        self.rows = Rows([], [], "")
        for part in parts:
            max_rows = None
            if needed > 0:
                max_rows = max(needed, 0 if part.split.streaming else MIN_ITERABLE_ROWS)
            rows = part.split.read(read_options(args), max_rows, strict=not args.skip_bad_rows)
            if args.skip_bad_rows:
                rows = drop_bad_rows(rows, attempt, report := RowReport())
                self.report.add(report)
            self._append(rows, is_only_source=len(parts) == 1)
        self.rows.notices += self.report.notices()

    def _append(self, rows: Rows, is_only_source: bool) -> None:
        self.starts.append(self.starts[-1] + len(rows))
        if is_only_source:
            self.rows = rows
            return
        offset = self.rows.locations[-1] if self.rows else 0
        # In-memory rows count from 0, but concatenation needs 1-based locations.
        if rows.locations[0] == 0:
            prefix = rows.location_prefix.removesuffix("row ") + "counting from 1, row "
            rows = replace(
                rows,
                locations=[location + 1 for location in rows.locations],
                location_prefix=prefix,
            )
        self.rows.files += [
            (prefix, offset + at) for prefix, at in rows.files or [(rows.location_prefix, 0)]
        ]
        self.rows.folders += [(folder, offset + at) for folder, at in rows.folders or [(None, 0)]]
        self.rows.rows += rows.rows
        self.rows.locations += [offset + location for location in rows.locations]
        self.rows.notices += rows.notices

    def select(self, subsets: list[str | None], mixing: str = "{}") -> tuple[Rows, list[str]]:
        """Mixes each source's subset. Returns the rows and their source labels."""
        sizes = np.diff(self.starts).tolist()
        given = [
            (size, subset or '{"count": 0}') for size, subset in zip(sizes, subsets, strict=True)
        ]
        refs = engine.mix(given, mixing)
        rows = self.rows.take([self.starts[source] + row for source, row in refs])
        return rows, [self.labels[source] for source, _ in refs]


def read_training(
    source: Any, args: MethodConfig, attempt: Callable[[Rows], Any], batch_ranks: int = 1
) -> tuple[Rows, tuple[Rows, list[str]] | None, int]:
    """Returns the mixed rows, the held-out rows with their labels, and the number skipped."""
    mixture, parts = as_mixture(source, training=True)
    note(*mixture.notices(args))
    sources = ConcatenatedSources(parts, args, attempt, args.rows_needed(batch_ranks))
    weights = [1 if part.weight is None else part.weight for part in parts]
    kept, held = train_test_subsets(
        np.diff(sources.starts).tolist(), weights, args.test_split_size, order_seed(args)
    )
    rows, _ = sources.select([*kept], mixture.options(args, order_seed(args)))
    held_out = sources.select(held) if any(held) else None
    if held_out:
        held_out[0].notices = []
    return rows, held_out, sources.report.skipped


def read_eval(
    source: Any, args: MethodConfig, attempt: Callable[[Rows], Any]
) -> tuple[Rows, list[str], int]:
    sources = ConcatenatedSources(as_mixture(source, training=False)[1], args, attempt)
    return *sources.select(["{}"] * len(sources.labels)), sources.report.skipped


class PromptData:
    """A dataset of prompts and completions, built before any weight is loaded."""

    def __init__(
        self,
        encoded: EncodedPrompts,
        args: MethodConfig,
        labels: list[str] | None = None,
        skipped: int = 0,
    ) -> None:
        """`labels` names each row's source."""
        self.rows, self.stop_token_ids = encoded.rows, encoded.stop_token_ids
        self.encoded, self.args, self.skipped = encoded, args, skipped
        self.max_length = check_max_length(getattr(args, "max_length", None))
        self.by_label: dict[str, list[int]] = {}
        for number, example in enumerate(encoded.examples if labels else ()):
            self.by_label.setdefault((labels or [])[example.row], []).append(number)
        self.dataset = self._build(self.max_length)

    def _build(self, max_length: int) -> engine.PromptDataset:
        examples = self.encoded.examples
        segments = [segment for example in examples for segment in example.segments]
        image_store = build_image_store(
            [image._replace(example=i) for i, e in enumerate(examples) for image in e.images]
        )
        if self.encoded.vision:
            self.encoded.vision.attach(image_store)
        return engine.PromptDataset(
            np.concatenate(segments),
            np.cumsum([0, *map(len, segments)], dtype=np.int64),
            len(examples[0].segments) - 1,
            [example.label for example in examples if example.label is not None],
            np.array([self.rows.locations[example.row] for example in examples], np.int64),
            self.rows.location_prefix,
            max_length,
            self.rows.files,
            image_store,
        )

    def _overflow_error(self, context: ContextLength, limit: int) -> InputError:
        if self.args.DATASET_TYPE != "prompt_only" and self.dataset.summary["longest"] > limit:
            part = "the prompts" if self.encoded.keeps_completions else "the completions"
            return context.overflow_error(self.dataset, self.max_length, f"to truncate {part}")
        option, new_tokens = self.args.completion_limit()
        longest = max(self.encoded.examples, key=lambda example: len(example.segments[0]))
        prompt = len(longest.segments[0])
        lowering = f"Lower {option} to {limit - prompt}, or s" if prompt < limit else "S"
        return InputError(
            f"{self.rows.location(longest.row)} has a prompt of {prompt:,} tokens, and {option} is "
            f"{new_tokens:,}, but the model's context is {limit:,}. {lowering}horten or remove "
            "such prompts. Or set skip_bad_rows to leave them out."
        )

    def _fit_within(self, context: ContextLength, limit: int) -> None:
        examples, long = self.encoded.examples, list[int]()
        if self.max_length:
            if self.dataset.summary["longest"] > limit:
                raise self._overflow_error(context, limit)
        elif self.dataset.summary["longest"] + (new := self.args.completion_limit()[1]) > limit:
            needs = [len(e.segments[0]) + max([new, *map(len, e.segments[1:])]) for e in examples]
            long = [number for number, need in enumerate(needs) if need > limit]
            if long and (not self.args.skip_bad_rows or len(long) == len(examples)):
                raise self._overflow_error(context, limit)
        # KTO's KL term pairs each prompt with another example's completion, truncated to fit.
        longest_pair = self.max_length or 2 * self.dataset.summary["longest"]
        if self.args.DATASET_TYPE == "unpaired_preference" and longest_pair > limit:
            self.dataset = self._build(limit)
        if long:
            self._skip(long, limit)

    def _skip(self, long: list[int], limit: int) -> None:
        """The remaining examples keep their indices, which reward functions use to find rows."""
        examples, previous = self.encoded.examples, self.dataset.summary["examples"]
        self.dataset = self.dataset.select(sorted(set(range(len(examples))) - set(long)))
        self.skipped += previous - self.dataset.summary["examples"]
        first = self.rows.location(min(examples[number].row for number in long))
        what = f"skipped, as it does not fit in the model's context of {limit:,} tokens."
        self.encoded.notices.append(count_notice(len(long), len(examples), first, what, "examples"))

    def fit(self, context: ContextLength, train: "PromptData | None" = None) -> None:
        """Checks each example against the models' context, and prints the summary."""
        if limit := context.limit(self.max_length):
            self._fit_within(context, limit)
        info("\n".join(count_lines("eval" if train else "train", self.dataset, 0, self.skipped)))
        emit_notices(*common_notices(self.dataset, "dropped"), *context.warnings(self.dataset))
        emit_notices(
            *(overlap_notices(self.dataset, train.dataset) if train else ()), *self.encoded.notices
        )
        if self.encoded.vision and not (train or any(e.images for e in self.encoded.examples)):
            emit_notices(NO_IMAGES)
        self.encoded.examples.clear()  # The engine has its own copy.

    def for_engine(self) -> engine.PromptDataset | dict[str, engine.PromptDataset]:
        if set(self.by_label) <= {""}:
            return self.dataset
        return {label: self.dataset.select(examples) for label, examples in self.by_label.items()}
