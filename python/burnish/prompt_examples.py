"""From sources to the engine's data sets for DPO, KTO, GRPO and GKD, which are held in memory."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from burnish._native import engine
from burnish.console import note, say, tell
from burnish.context_length import ContextLength
from burnish.data import EncodeOptions, Rows, prompts
from burnish.data.faults import BadRow, RowError, Tally, rows_notice
from burnish.data.mixture import Part, as_mixture, portions
from burnish.data.prompts import Prompted, without_bad_rows
from burnish.data.store import LEAST_OF_AN_ITERABLE
from burnish.data.viewer import Viewer, gallery_of
from burnish.data_settings import check_max_length, order_seed, read_options
from burnish.errors import InputError
from burnish.lazy_tokenizer import LazyTokenizer
from burnish.options.methods import MethodConfig
from burnish.summary import NO_PICTURES, common_notices, count_lines, overlap_notices


def encoded(
    rows: Rows,
    args: MethodConfig,
    tokenizer: LazyTokenizer,
    viewer: Viewer | None,
    reward_columns: Collection[str] = (),
) -> Prompted:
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
        data = prompts.prompts_alone(rows, tokenizer.loaded, how, variables, reward_columns)
    elif args.NAME == "gkd":
        data = prompts.last_messages(rows, tokenizer.loaded, how, check_max_length(args.max_length))
    else:
        read = prompts.pairs if args.NAME == "dpo" else prompts.labelled
        data = read(rows, tokenizer.loaded, how)
    if not args.skip_bad_rows:  # With it, the engine drops and names such examples.
        _require_tokens(data)
    return data


def _require_tokens(data: Prompted) -> None:
    """An example with an empty prompt or answer cannot be scored, and its rest would be lost.

    Two identical answers state no preference, so nothing is lost when the engine drops them.
    """
    for example in data.examples:
        prompt, *answers = example.runs
        if all(map(len, example.runs)):
            continue
        if len(answers) == 2 and np.array_equal(answers[0], answers[1]):
            continue
        error = RowError(
            f"{'an answer' if len(prompt) else 'the prompt'} has no tokens of its own, so the "
            "example cannot be scored. Fill it in, or set skip_bad_rows to leave it out."
        )
        raise BadRow.of(error, data.rows.place(example.row), data.rows.places[example.row])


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
        parts: list[Part],
        args: MethodConfig,
        attempt: Callable[[Rows], Any],
        needed: int = -1,
    ) -> None:
        """A stream ends once it has given the rows that are `needed`, if that is positive."""
        self.labels, self.tally = [part.label for part in parts], Tally()
        self.starts = [0]  # of each source's rows, and their end
        self.rows = Rows([], [], "")
        for part in parts:
            most = None
            if needed > 0:
                most = max(needed, 0 if part.split.streaming else LEAST_OF_AN_ITERABLE)
            rows = part.split.read(read_options(args), most, strict=not args.skip_bad_rows)
            if args.skip_bad_rows:
                rows = without_bad_rows(rows, attempt, own := Tally())
                self.tally.add(own)
            self._append(rows, alone=len(parts) == 1)
        self.rows.notices += self.tally.notices()

    def _append(self, rows: Rows, alone: bool) -> None:
        self.starts.append(self.starts[-1] + len(rows))
        if alone:
            self.rows = rows
            return
        before = self.rows.places[-1] if self.rows else 0
        if rows.places[0] == 0:  # Rows in memory count from 0, but those of a part from 1.
            prefix = rows.place_prefix.removesuffix("row ") + "counting from 1, row "
            rows = replace(rows, places=[place + 1 for place in rows.places], place_prefix=prefix)
        self.rows.files += [
            (prefix, before + at) for prefix, at in rows.files or [(rows.place_prefix, 0)]
        ]
        self.rows.folders += [(folder, before + at) for folder, at in rows.folders or [(None, 0)]]
        self.rows.rows += rows.rows
        self.rows.places += [before + place for place in rows.places]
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
    kept, held = portions(
        np.diff(sources.starts).tolist(), weights, args.test_split_size, order_seed(args)
    )
    rows, _ = sources.pick([*kept], mixture.options(args, order_seed(args)))
    held_out = sources.pick(held) if any(held) else None
    if held_out:
        held_out[0].notices = []
    return rows, held_out, sources.tally.skipped


def read_held_out(
    source: Any, args: MethodConfig, attempt: Callable[[Rows], Any]
) -> tuple[Rows, list[str], int]:
    sources = Sources(as_mixture(source, training=False)[1], args, attempt)
    return *sources.pick(["{}"] * len(sources.labels)), sources.tally.skipped


class PromptExamples:
    """Prompts with their answers, built before any weight is read."""

    def __init__(
        self,
        encoded: Prompted,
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

    def _build(self, max_length: int) -> engine.Prompts:
        examples = self.encoded.examples
        runs = [run for example in examples for run in example.runs]
        gallery = gallery_of(
            [shown._replace(example=i) for i, e in enumerate(examples) for shown in e.pictures]
        )
        if self.encoded.viewer:
            self.encoded.viewer.attach(gallery)
        return engine.Prompts(
            np.concatenate(runs),
            np.cumsum([0, *map(len, runs)], dtype=np.int64),
            len(examples[0].runs) - 1,
            [example.label for example in examples if example.label is not None],
            np.array([self.rows.places[example.row] for example in examples], np.int64),
            self.rows.place_prefix,
            max_length,
            self.rows.files,
            gallery,
        )

    def _refusal(self, context: ContextLength, limit: int) -> InputError:
        if self.args.NAME != "grpo" and self.dataset.summary["longest"] > limit:
            part = "their prompts' start" if self.encoded.keeps_answers else "their answers' end"
            return context.refusal(self.dataset, self.max_length, f"to cut {part}")
        option, new_tokens = _completion_limit(self.args)
        longest = max(self.encoded.examples, key=lambda example: len(example.runs[0]))
        prompt = len(longest.runs[0])
        lowering = f"Lower {option} to {limit - prompt}, or s" if prompt < limit else "S"
        return InputError(
            f"{self.rows.place(longest.row)} has a prompt of {prompt:,} tokens, and {option} is "
            f"{new_tokens:,}, but the model's context is {limit:,}. {lowering}horten or remove "
            "such prompts. Or set skip_bad_rows to leave them out."
        )

    def _fit_within(self, context: ContextLength, limit: int) -> None:
        examples, long = self.encoded.examples, list[int]()
        if self.max_length:
            if self.dataset.summary["longest"] > limit:
                raise self._refusal(context, limit)
        elif self.dataset.summary["longest"] + (new := _completion_limit(self.args)[1]) > limit:
            needs = [len(e.runs[0]) + max([new, *map(len, e.runs[1:])]) for e in examples]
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
        first = self.rows.place(min(examples[number].row for number in long))
        what = f"skipped, as it does not fit in the model's context of {limit:,} tokens."
        self.encoded.notices.append(rows_notice(len(long), len(examples), first, what))

    def fit(self, context: ContextLength, train: "PromptExamples | None" = None) -> None:
        """Checks that the models can read each example. Prints the counts."""
        if limit := context.limit(self.max_length):
            self._fit_within(context, limit)
        say("\n".join(count_lines("eval" if train else "train", self.dataset, 0, self.skipped)))
        tell(*common_notices(self.dataset, "dropped"), *context.warnings(self.dataset))
        tell(
            *(overlap_notices(self.dataset, train.dataset) if train else ()), *self.encoded.notices
        )
        if self.encoded.viewer and not (train or any(e.pictures for e in self.encoded.examples)):
            tell(NO_PICTURES)
        self.encoded.examples.clear()  # The engine has its own copy.

    def for_engine(self) -> engine.Prompts | dict[str, engine.Prompts]:
        if set(self.by_label) <= {""}:
            return self.dataset
        return {label: self.dataset.only(examples) for label, examples in self.by_label.items()}
