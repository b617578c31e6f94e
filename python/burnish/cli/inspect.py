"""`burnish inspect`: what a run would train on."""

import math
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from burnish.config.commands import InspectCommand
from burnish.config.training import PretrainConfig
from burnish.console import Note, emit_notices, printable
from burnish.data import MissingSplit
from burnish.data.context_length import ContextLength
from burnish.data.settings import lazy_tokenizer, open_cache
from burnish.data.sft_dataset import EvalSets, SftData, SftDataBuilder, eval_title
from burnish.data.sources import eval_source, training_source
from burnish.data.summary import count_lines, histogram, packing_efficiency
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.processor import make_vision_processor
from burnish.tokenizer.auto import find_tokenizer
from burnish.trainers.pretrain import find_pretrain_source

BAR_WIDTH = 40
SHOWN_ENDS = 300  # characters at each end of a long stretch


def _brackets() -> tuple[str, str]:
    """What encloses trained tokens where there is no colour."""
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    return ("\u27e6", "\u27e7") if is_unicode else ("[[", "]]")


def describe(examples: SftData, train: SftData | None = None) -> dict[str, Any]:
    counts, survey = examples.dataset.summary, examples.dataset.statistics
    found = {
        name: counts[name]
        for name in ("dropped_rows", "truncated_rows", "tokens", "supervised_tokens")
    }
    found = {"rows": counts["examples"], **found, "skipped_rows": examples.skipped}
    found["duplicate_rows"] = survey["duplicates"]["count"]
    found["lengths"] = {
        "shortest": min(survey["lengths"]),
        **{name: survey[name] for name in ("median", "p99")},
        "longest": max(survey["lengths"]),
        "histogram": histogram(survey["lengths"]),
    }
    if (counted := examples.dataset.count_images())[0]:
        found["pictures"], found["picture_tokens"] = counted
    if examples.packing_length:
        found["packed_rows"] = counts["rows"]
        found["packing_efficiency"] = packing_efficiency(examples.dataset, examples.packing_length)
    if len(examples.sources) > 1:
        found["sources"] = examples.shares()
    if train:
        overlap = examples.dataset.overlap(train.dataset)
        found["rows_also_in_train"] = overlap["rows"]["count"]
        found["prompts_also_in_train"] = overlap["prompts"]["count"]
    return found | {"warnings": examples.warnings(train)}


def rendered(example: dict[str, Any], tokenizer: Any, size: int, coloured: bool) -> Text:
    text, done = Text(), 0
    pairs = list(zip(example["input_ids"], example["labels"], strict=True))
    for picture in example.get("pictures", ()):
        text += _words(pairs[done : picture["first_token"]], tokenizer, size, coloured)
        shown = "[picture: {frames} x {width} x {height} pixels, {tokens} tokens]"
        text.append(shown.format(**picture), "cyan" * coloured)
        done = picture["first_token"] + picture["tokens"]
    return text + _words(pairs[done:], tokenizer, size, coloured)


def _words(pairs: list[tuple[int, int]], tokenizer: Any, size: int, coloured: bool) -> Text:
    text = Text()
    for (trained, known), run in groupby(pairs, lambda p: (p[1] != -100, 0 <= p[0] < size)):
        ids = [token for token, _ in run]
        words = tokenizer.decode(ids) if known else "".join(f"<id {i}>" for i in ids)
        if (hidden := len(words) - 2 * SHOWN_ENDS) > SHOWN_ENDS:
            words = f"{words[:SHOWN_ENDS]} [... {hidden:,} characters ...] {words[-SHOWN_ENDS:]}"
        words = printable(words)
        if coloured:
            text.append(words.replace("\n", "\u21b5\n"), "bold green" if trained else "dim")
        else:
            text.append(words.join(_brackets()) if trained else words)
    return text


def show(console: Console, title: str, examples: SftData, found: dict[str, Any]) -> None:
    for line in (
        count_lines(title, examples.dataset, examples.packing_length, examples.skipped)
        + examples.share_lines()
    ):
        console.print(printable(line))
    bars = found["lengths"]["histogram"]
    most = max(bar["rows"] for bar in bars)
    for bar in bars:
        drawn = "#" * math.ceil(BAR_WIDTH * bar["rows"] / most)
        console.print(f"{bar['from']:>9,} to {bar['to']:<9,}{bar['rows']:>11,} {drawn}")
    for warning in found["warnings"]:
        if isinstance(warning, Note):
            console.print(f"note: {printable(warning)}")
        else:
            console.print(f"warning: {printable(warning)}", style="yellow")
    console.print()


def _held_out(preparer: SftDataBuilder, args: InspectCommand) -> EvalSets:
    """What a run would evaluate on, or else a folder's test split."""
    if (
        args.eval_strategy != "no"
        or args.eval_on_start
        or args.eval_dataset_name
        or args.eval_datasets
    ):
        return preparer.eval_sets(eval_source(args, beside_training=True))
    if args.dataset_name and Path(args.dataset_name).expanduser().is_dir():
        with suppress(MissingSplit):
            return preparer.eval_sets(eval_source(args, beside_training=True))
    return {}


def inspect(args: InspectCommand) -> dict[str, Any]:
    emit_notices(*args.notices())
    args.require_single_eval_source()
    name = str(args.model_name_or_path)
    if isinstance(args, PretrainConfig):
        source = find_pretrain_source(name, args, args.model_revision, weights=False)
    else:
        source = ModelSource.find(name, args.model_revision)
    cache = open_cache(args)
    tokenizer = lazy_tokenizer(find_tokenizer(source, args), args, cache)
    preparer = SftDataBuilder(tokenizer, args, cache, viewer=make_vision_processor(source, args))
    train, held_out = preparer.training(training_source(args))
    held_out = held_out or _held_out(preparer, args)
    console = Console(file=sys.stdout, markup=False, emoji=False, highlight=False, soft_wrap=True)
    context = ContextLength.of_config(source.config)
    for title, data in [("train", train), *((eval_title(k), v) for k, v in held_out.items())]:
        try:
            data.fit(context)
        except InputError:  # The histogram helps in choosing a max_length.
            show(console, title, data, describe(data, None if data is train else train))
            raise

    result = describe(train)
    result["examples"] = train.dataset.first_documents(args.num_examples)
    result["eval"] = {label or "eval": describe(data, train) for label, data in held_out.items()}

    coloured = console.color_system is not None and not console.no_color
    marking = "green" if coloured else f"between {' and '.join(_brackets())}"
    console.print(f"Trained tokens are {marking}.\n")
    for example in result["examples"]:
        trained = sum(label != -100 for label in example["labels"])
        title = f"{example['place']}: {len(example['labels']):,} tokens, {trained:,} trained"
        console.print(printable(title), style="bold")
        console.print(rendered(example, tokenizer.loaded, tokenizer.size, coloured), end="\n\n")
    show(console, "train", train, result)
    for label, data in held_out.items():
        show(console, eval_title(label), data, result["eval"][label or "eval"])
    train.require_stop_token()
    return result
