"""From sources to the engine's data sets for DPO, KTO, GRPO and GKD, which are held in memory."""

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
from burnish.data.errors import LocatedRowError, RowError, RowReport, rows_notice
from burnish.data.mixture import MixturePart, as_mixture, train_test_subsets
from burnish.data.settings import check_max_length, order_seed, read_options
from burnish.data.summary import NO_IMAGES, common_notices, count_lines, overlap_notices
from burnish.data.tokenize import prompts
from burnish.data.tokenize.prompts import EncodedPrompts, without_bad_rows
from burnish.data.vision.processor import VisionProcessor, build_image_store
from burnish.errors import InputError


def encode_rows(
    rows: Rows,
    args: MethodConfig,
    tokenizer: LazyTokenizer,
    viewer: VisionProcessor | None,
    reward_columns: Collection[str] = (),
) -> EncodedPrompts:
    how = EncodeOptions(
        special_tokens_in_text=args.special_tokens_in_text,
        ignore_columns=tuple(args.ignore_columns or ()),
        allow_dropped_content=args.allow_dropped_content,
        workers=args.dataset_num_proc,
        now=tokenizer.now,
        viewer=viewer,
    )
    if args.NAME == "grpo":
        variables = args.chat_template_kwargs
        data = prompts.encode_prompts(rows, tokenizer.loaded, how, variables, reward_columns)
    elif args.NAME == "gkd":
        data = prompts.encode_last_messages(
            rows, tokenizer.loaded, how, check_max_length(args.max_length)
        )
    else:
        read = prompts.encode_preference_pairs if args.NAME == "dpo" else prompts.encode_unpaired
        data = read(rows, tokenizer.loaded, how)
    if not args.skip_bad_rows:  # With it, the engine drops and names such examples.
        _require_tokens(data)
    return data


def _require_tokens(data: EncodedPrompts) -> None:
    """An example with an empty prompt or answer cannot be scored, and its rest would be lost.

    Two identical answers state no preference, so nothing is lost when the engine drops them.
    """
    for example in data.examples:
        prompt, *answers = example.segments
        if all(map(len, example.segments)):
            continue
        if len(answers) == 2 and np.array_equal(answers[0], answers[1]):
            continue
        error = RowError(
            f"{'an answer' if len(prompt) else 'the prompt'} has no tokens of its own, so the "
            "example cannot be scored. Fill it in, or set skip_bad_rows to leave it out."
        )
        raise LocatedRowError.of(
            error, data.rows.location(example.row), data.rows.locations[example.row]
        )


def _completion_limit(args: MethodConfig) -> tuple[str, int]:
    """The option that bounds a sampled completion, and its value: 0 if nothing is sampled."""
    if args.NAME == "grpo":
        return "max_completion_length", args.for_method()["max_completion_length"] or 512
    samples = args.NAME == "gkd" and (args.lmbda or args.seq_kd)
    return "max_new_tokens", args.max_new_tokens if samples else 0


class Sources:
    """Several sources' rows as one. Places run on from each source to the next."""

    def __init__(
        self,
        parts: list[MixturePart],
        args: MethodConfig,
        attempt: Callable[[Rows], Any],
        needed: int = -1,
    ) -> None:
        """A stream ends once it has given the rows that are `needed`, if that is positive."""
        self.labels, self.tally = [part.label for part in parts], RowReport()
        self.starts = [0]  # of each source's rows, and their end
        self.rows = Rows([], [], "")
        for part in parts:
            most = None
            if needed > 0:
                most = max(needed, 0 if part.split.streaming else MIN_ITERABLE_ROWS)
            rows = part.split.read(read_options(args), most, strict=not args.skip_bad_rows)
            if args.skip_bad_rows:
                rows = without_bad_rows(rows, attempt, own := RowReport())
                self.tally.add(own)
            self._append(rows, alone=len(parts) == 1)
        self.rows.notices += self.tally.notices()

    def _append(self, rows: Rows, alone: bool) -> None:
        self.starts.append(self.starts[-1] + len(rows))
        if alone:
            self.rows = rows
            return
        before = self.rows.locations[-1] if self.rows else 0
        if rows.locations[0] == 0:  # Rows in memory count from 0, but those of a part from 1.
            prefix = rows.location_prefix.removesuffix("row ") + "counting from 1, row "
            rows = replace(
                rows, locations=[place + 1 for place in rows.locations], location_prefix=prefix
            )
        self.rows.files += [
            (prefix, before + at) for prefix, at in rows.files or [(rows.location_prefix, 0)]
        ]
        self.rows.folders += [(folder, before + at) for folder, at in rows.folders or [(None, 0)]]
        self.rows.rows += rows.rows
        self.rows.locations += [before + place for place in rows.locations]
        self.rows.notices += rows.notices

    def pick(self, own: list[str | None], mixing: str = "{}") -> tuple[Rows, list[str]]:
        """The rows of each source's portion, and each row's label."""
        sizes = np.diff(self.starts).tolist()
        given = [
            (size, portion or '{"count": 0}') for size, portion in zip(sizes, own, strict=True)
        ]
        picks = engine.mix(given, mixing)
        rows = self.rows.take([self.starts[source] + row for source, row in picks])
        return rows, [self.labels[source] for source, _ in picks]


def read_training(
    source: Any, args: MethodConfig, attempt: Callable[[Rows], Any], batch_ranks: int = 1
) -> tuple[Rows, tuple[Rows, list[str]] | None, int]:
    """The mixed rows, those that are held out with their labels, and the count of skipped ones."""
    mixture, parts = as_mixture(source, training=True)
    note(*mixture.notices(args))
    sources = Sources(parts, args, attempt, args.rows_needed(batch_ranks))
    weights = [1 if part.weight is None else part.weight for part in parts]
    kept, held = train_test_subsets(
        np.diff(sources.starts).tolist(), weights, args.test_split_size, order_seed(args)
    )
    rows, _ = sources.pick([*kept], mixture.options(args, order_seed(args)))
    held_out = sources.pick(held) if any(held) else None
    if held_out:
        held_out[0].notices = []
    return rows, held_out, sources.tally.skipped


def read_eval(
    source: Any, args: MethodConfig, attempt: Callable[[Rows], Any]
) -> tuple[Rows, list[str], int]:
    sources = Sources(as_mixture(source, training=False)[1], args, attempt)
    return *sources.pick(["{}"] * len(sources.labels)), sources.tally.skipped


class PromptData:
    """Prompts with their answers, built before any weight is read."""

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
        runs = [run for example in examples for run in example.segments]
        gallery = build_image_store(
            [shown._replace(example=i) for i, e in enumerate(examples) for shown in e.pictures]
        )
        if self.encoded.viewer:
            self.encoded.viewer.attach(gallery)
        return engine.PromptDataset(
            np.concatenate(runs),
            np.cumsum([0, *map(len, runs)], dtype=np.int64),
            len(examples[0].segments) - 1,
            [example.label for example in examples if example.label is not None],
            np.array([self.rows.locations[example.row] for example in examples], np.int64),
            self.rows.location_prefix,
            max_length,
            self.rows.files,
            gallery,
        )

    def _refusal(self, context: ContextLength, limit: int) -> InputError:
        if self.args.NAME != "grpo" and self.dataset.summary["longest"] > limit:
            part = (
                "their prompts' start" if self.encoded.keeps_completions else "their answers' end"
            )
            return context.refusal(self.dataset, self.max_length, f"to cut {part}")
        option, new_tokens = _completion_limit(self.args)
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
                raise self._refusal(context, limit)
        elif self.dataset.summary["longest"] + (new := _completion_limit(self.args)[1]) > limit:
            needs = [len(e.segments[0]) + max([new, *map(len, e.segments[1:])]) for e in examples]
            long = [number for number, need in enumerate(needs) if need > limit]
            if long and (not self.args.skip_bad_rows or len(long) == len(examples)):
                raise self._refusal(context, limit)
        # KTO also scores each prompt with another row's answer, which is cut to fit.
        most = self.max_length or 2 * self.dataset.summary["longest"]
        if self.args.NAME == "kto" and most > limit:
            self.dataset = self._build(limit)
        if long:
            self._skip(long, limit)

    def _skip(self, long: list[int], limit: int) -> None:
        """The other examples keep their numbers, by which rewards find their rows."""
        examples, before = self.encoded.examples, self.dataset.summary["examples"]
        self.dataset = self.dataset.only(sorted(set(range(len(examples))) - set(long)))
        self.skipped += before - self.dataset.summary["examples"]
        first = self.rows.location(min(examples[number].row for number in long))
        what = f"skipped, as it does not fit in the model's context of {limit:,} tokens."
        self.encoded.notices.append(rows_notice(len(long), len(examples), first, what))

    def fit(self, context: ContextLength, train: "PromptData | None" = None) -> None:
        """Checks that the models can read each example. Prints the counts."""
        if limit := context.limit(self.max_length):
            self._fit_within(context, limit)
        info("\n".join(count_lines("eval" if train else "train", self.dataset, 0, self.skipped)))
        emit_notices(*common_notices(self.dataset, "dropped"), *context.warnings(self.dataset))
        emit_notices(
            *(overlap_notices(self.dataset, train.dataset) if train else ()), *self.encoded.notices
        )
        if self.encoded.viewer and not (train or any(e.pictures for e in self.encoded.examples)):
            emit_notices(NO_IMAGES)
        self.encoded.examples.clear()  # The engine has its own copy.

    def for_engine(self) -> engine.PromptDataset | dict[str, engine.PromptDataset]:
        if set(self.by_label) <= {""}:
            return self.dataset
        return {label: self.dataset.only(examples) for label, examples in self.by_label.items()}
