"""Tokenizes the rows of DPO, KTO, GRPO and GKD into prompts and completions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from burnish.data.errors import LocatedRowError, RowError, RowReport, count_notice, short_repr
from burnish.data.formats import extra_columns, media
from burnish.data.formats.convert import (
    CONTEXT,
    EXTRA_COLUMNS,
    QUESTION,
    REASONING,
    describe_columns,
    standardize,
)
from burnish.data.formats.messages import Chat, has_reasoning, parse_messages
from burnish.data.readers.reader import Rows
from burnish.data.tokenize.encoder import PAIR_HAS_REASONING, EncodeOptions, encode
from burnish.data.values import as_string, checked_text, is_number, parse_structured
from burnish.data.vision.processor import ImageSpan, VisionProcessor
from burnish.errors import InputError

Row = Mapping[str, Any]
Parts = list[Any]  # A prompt, then its completions: all strings, or all lists of messages.

# In preference data, a reasoning column is the judge's rationale, so it is left out.
_PROMPT_COLUMNS = frozenset(
    ["tools", "chat_template_kwargs", "is_alpaca", *EXTRA_COLUMNS, *extra_columns.AUDIO]
) - {*REASONING}
_DISTILLED_COMPLETION_COLUMNS = frozenset(["label", "kto_tag", *REASONING])
_MIN_PROMPT_WORDS = 4
_VALIDATION_BLOCK = 64
_UNPAIR_BLOCK = 1000  # As in TRL, so that a seed gives its order of rows.


class PromptExample(NamedTuple):
    row: int
    segments: list[NDArray[np.int32]]  # the prompt's tokens, then each completion's
    label: bool | None = None
    images: Sequence[ImageSpan] = ()  # in the prompt


class EncodedPrompts(NamedTuple):
    rows: Rows
    examples: list[PromptExample]
    notices: list[str]
    stop_token_ids: list[int]
    keeps_completions: bool = False  # truncate the start of the prompt instead
    vision: VisionProcessor | None = None


def _map_rows(rows: Rows, read: Callable[[Row], Any]) -> list[Any]:
    values = []
    for index, row in enumerate(rows.rows):
        try:
            values.append(read(row))
        except RowError as error:
            raise LocatedRowError.of(error, rows.location(index), rows.locations[index]) from None
    return values


def _standardize_rows(rows: Rows, options: EncodeOptions) -> Rows:
    return replace(
        rows, rows=_map_rows(rows, lambda row: standardize(row, None, options.ignore_columns))
    )


def drop_bad_rows(rows: Rows, attempt: Callable[[Rows], Any], report: RowReport) -> Rows:
    """The rows that `attempt` accepts. Each block follows a good row, which fixes the format."""
    good: list[int] = []
    report.rows += len(rows)
    for first in range(0, len(rows), _VALIDATION_BLOCK):
        block = list(range(first, min(first + _VALIDATION_BLOCK, len(rows))))
        while block:
            try:
                attempt(rows.take(good[:1] + block))
                break
            except LocatedRowError as error:
                bad = [i for i in block if rows.locations[i] == error.location]
                if not bad:
                    raise
                report.skip(str(error))
                block = [i for i in block if i not in bad]
        good += block
    report.require_good_row()
    return rows.take(good)


def _columns(row: Row, *names: str) -> Parts:
    """Reads columns that must be all strings or all lists of messages."""
    parts = []
    for name in names:
        if row.get(name) is None:
            raise RowError(
                f"there is no {name!r}; found {describe_columns(row)}. Give {list(names)}, or say "
                "which columns they are with dataset_columns."
            )
        if isinstance(row[names[0]], str) or is_number(row[names[0]]):
            parts.append(as_string(row[name], f"{names[0]!r} is a string, but {name!r}"))
        else:
            parse_messages(row, name, lambda _: None)
            parts.append(row[name])
    return parts


def _messages(turns: Any) -> list[Any]:
    return parse_messages({"messages": turns}, "messages", lambda _: None) if turns else []


def _check_implicit_prompt(row: Row, shared: str) -> None:
    """Rejects a short common prefix that is likely chance, if another column may be the prompt."""
    for name, text in row.items() if "\n" not in shared else ():
        key = str(name).strip().lower()
        if key in EXTRA_COLUMNS or key.startswith(("chosen", "rejected")) or type(text) is not str:
            continue
        if (
            len(text) > len(shared)
            and len(text.split(None, _MIN_PROMPT_WORDS)) >= _MIN_PROMPT_WORDS
        ):
            raise RowError(
                f"there is no 'prompt', and the completions share only {short_repr(shared)}. If "
                f"the column {short_repr(name)} is the prompt, set dataset_columns to "
                f"question={name}. Otherwise name it in ignore_columns."
            )


def _pair(row: Row) -> Parts:
    prompt = row.get("prompt")
    # Some datasets repeat a chat's first message as a string.
    if prompt is not None and not (isinstance(prompt, str) and isinstance(row.get("chosen"), list)):
        return _columns(row, "prompt", "chosen", "rejected")
    chosen, rejected = _columns(row, "chosen", "rejected")
    last = max(min(len(chosen), len(rejected)) - 1, 0)
    cut = next((i for i in range(last + 1) if chosen[i : i + 1] != rejected[i : i + 1]), None)
    cut = last if cut is None else cut - (cut > 0 and chosen[cut - 1] == " ")
    shared = chosen[:cut]
    if isinstance(shared, str):
        _check_implicit_prompt(row, shared)
    elif prompt and not any(m["role"] == "user" for m in _messages(shared)):
        shared = [*shared, {"role": "user", "content": prompt}]
    elif not shared:
        raise RowError("'chosen' and 'rejected' share no prompt. Give 'prompt' as messages.")
    return [shared, chosen[cut:], rejected[cut:]]


def _label(row: Row) -> bool:
    if not isinstance(label := row.get("label", row.get("kto_tag")), bool | np.bool_):
        raise RowError(
            f"'label' is {short_repr(label)}, which is not a boolean. Make it true or false."
        )
    return bool(label)


def _last_message(row: Row) -> Parts:
    if row.get("prompt") is not None and row.get("completion") is not None:
        return _columns(row, "prompt", "completion")
    name = "messages"
    (messages,) = _columns(row, name)
    if isinstance(messages, str) or len(messages) < 2:
        raise RowError(f"{name!r} has no prompt before its last message. Give two or more.")
    if (role := parse_messages(row, name, lambda _: None)[-1]["role"]) != "assistant":
        raise RowError(
            f"the last message has the role {short_repr(role)}. End with an assistant message."
        )
    return [messages[:-1], messages[-1:]]


def _prompt_and_completion(row: Row) -> Parts:
    is_chat = row.get("messages") is not None and row.get("prompt") is None
    return _last_message(row) if is_chat else _columns(row, "prompt", "completion")


def _prompt(row: Row) -> Any:
    """The prompt, or else a chat without its last reply."""
    if row.get("prompt") is not None or row.get("messages") is None:
        return _columns(row, "prompt")[0]
    messages = parse_messages(row, "messages", lambda _: None)
    return _last_message(row)[0] if messages[-1]["role"] == "assistant" else row["messages"]


def _extra_columns(row: Row, parts: Parts, names: frozenset[str]) -> dict[str, Any]:
    """The columns that the encoder needs besides the prompt and a completion."""
    kept = {name: value for name, value in row.items() if name in names or media.is_media_key(name)}
    if isinstance(parts[0], str):
        kept.pop("is_alpaca", None)
    elif len(parts) > 2:
        kept[PAIR_HAS_REASONING] = any(map(has_reasoning, _messages([*parts[1], *parts[2]])))
    return kept


def _encode(
    rows: Rows,
    parts: list[Parts],
    tokenizer: Any,
    options: EncodeOptions,
    names: frozenset[str] = _PROMPT_COLUMNS,
) -> EncodedPrompts:
    """Tokenizes each completion after its prompt. The prompt is the prefix that all share."""
    for i, part in enumerate(parts):
        if isinstance(part[0], str) != isinstance(parts[0][0], str):
            mixed = RowError("rows mix text and messages. Give one kind only.")
            raise LocatedRowError.of(mixed, rows.location(i), rows.locations[i])
    options, sides = replace(options, whole_completion=True, skip_bad_rows=False), []
    others = [_extra_columns(row, part, names) for row, part in zip(rows.rows, parts, strict=True)]
    for side in range(1, len(parts[0])):
        joined = [
            row | {"prompt": part[0], "completion": part[side]}
            for row, part in zip(others, parts, strict=True)
        ]
        sides.append(encode(replace(rows, rows=joined), tokenizer, options))
    examples, images = [], [[list[ImageSpan]() for _ in sides] for _ in rows.rows]
    for number, encoded in enumerate(sides):
        for image in encoded.images:
            images[image.example][number].append(image)
    for i, side_images in enumerate(images):
        spans = [(side, slice(*side.offsets[i : i + 2])) for side in sides]
        cut = min(np.count_nonzero(side.labels[span] < 0) for side, span in spans)
        full = [side.tokens[span] for side, span in spans]
        segments = full if options.prompt_only else [full[0][:cut], *(ids[cut:] for ids in full)]
        if any(
            side != side_images[0] or (side and side[-1].end > len(segments[0]))
            for side in side_images
        ):
            misplaced = RowError("a completion has an image or a video. Move it to the prompt.")
            raise LocatedRowError.of(misplaced, rows.location(i), rows.locations[i])
        examples.append(PromptExample(i, segments, None, side_images[0]))
    notices = dict.fromkeys(notice for side in sides for notice in side.notices)
    stops = dict.fromkeys(stop for side in sides for stop in side.stop_token_ids)
    return EncodedPrompts(rows, examples, list(notices), list(stops), vision=options.vision)


def _notify(data: EncodedPrompts, affected: list[int], what: str) -> None:
    if affected:
        data.notices.append(
            count_notice(len(affected), len(data.rows), data.rows.location(affected[0]), what)
        )


def encode_preference_pairs(rows: Rows, tokenizer: Any, options: EncodeOptions) -> EncodedPrompts:
    """DPO: a prompt with a chosen and a rejected completion."""
    rows = _standardize_rows(rows, options)
    return _encode(rows, _map_rows(rows, _pair), tokenizer, options)


def encode_unpaired(rows: Rows, tokenizer: Any, options: EncodeOptions) -> EncodedPrompts:
    """KTO: a prompt, a completion and a label. A preference pair gives two examples."""
    if (rows := _standardize_rows(rows, options)).rows[0].get("chosen") is None:
        parts = _map_rows(rows, _prompt_and_completion)
        labels = _map_rows(rows, _label)
        data = _encode(rows, parts, tokenizer, options, _PROMPT_COLUMNS | {REASONING[0]})
        return data._replace(examples=[e._replace(label=labels[e.row]) for e in data.examples])
    parts = _map_rows(rows, _pair)
    good, bad = (_encode(rows, [[p[0], p[i]] for p in parts], tokenizer, options) for i in (1, 2))
    data = good._replace(examples=[], notices=list(dict.fromkeys(good.notices + bad.notices)))
    for first in range(0, len(rows), _UNPAIR_BLOCK):
        for side, label in ((good, True), (bad, False)):
            for example in side.examples[first : first + _UNPAIR_BLOCK]:
                if parts[example.row][1] != parts[example.row][2]:
                    data.examples.append(example._replace(label=label))
    same = [i for i, part in enumerate(parts) if part[1] == part[2]]
    _notify(data, same, "dropped, as the two completions are identical. Make them differ.")
    if not data.examples:
        raise InputError(f"no row can be trained on. {data.notices[-1]}")
    return data


def _with_variables(row: Row, variables: Any) -> Row:
    row_kwargs = parse_structured(row.get("chat_template_kwargs"), "'chat_template_kwargs'") or {}
    both = {**(variables or {}), **row_kwargs} if isinstance(row_kwargs, dict) else row_kwargs
    return {**row, "chat_template_kwargs": both} if both else row


def _prompt_for_rewards(row: Row, prompt: Any) -> Any:
    """The prompt with the columns that were added to it, so that rewards see what the model saw."""
    notices: list[str] = []
    if EXTRA_COLUMNS.isdisjoint(row):
        return prompt
    if isinstance(prompt, str):
        return extra_columns.text_prefix(row, prompt, "", None, notices.append) + prompt
    extra_columns.add_to_chat(chat := Chat(_messages(prompt)), row, notices.append)
    return chat.messages if notices else prompt


def encode_prompts(
    rows: Rows,
    tokenizer: Any,
    options: EncodeOptions,
    variables: Any,
    reward_columns: Collection[str] = (),
) -> EncodedPrompts:
    """GRPO: prompts only. Every row gets all columns, for the reward functions.

    A column that a reward function reads may hold the answer, so it is never added to the prompt.
    """
    reply = [{"role": "assistant", "content": "."}]
    read = _standardize_rows(rows, options)
    read = replace(read, rows=_map_rows(read, lambda row: _with_variables(row, variables)))
    parts = [[p, "." if isinstance(p, str) else reply] for p in _map_rows(read, _prompt)]
    withheld = {*QUESTION, *CONTEXT} & {name.lower() for name in reward_columns}
    visible = _PROMPT_COLUMNS - withheld
    data = _encode(read, parts, tokenizer, replace(options, prompt_only=True), visible)
    for name in sorted(withheld):
        unseen = [
            i
            for i, (row, (prompt, _)) in enumerate(zip(read.rows, parts, strict=True))
            if not extra_columns.is_contained(row.get(name), checked_text(prompt))
        ]
        what = f"a reward reads the column {name!r}, so it was not added to the prompt. If the"
        _notify(data, unseen, f"{what} model should see it, write it there.")
    names = dict.fromkeys(name for row in rows.rows for name in row)
    full = [
        {str(name): given.get(name) for name in names}
        | {"prompt": _prompt_for_rewards({k: v for k, v in row.items() if k in visible}, part[0])}
        for given, row, part in zip(rows.rows, read.rows, parts, strict=True)
    ]
    return data._replace(rows=replace(rows, rows=full))


def encode_last_messages(
    rows: Rows, tokenizer: Any, options: EncodeOptions, max_length: int
) -> EncodedPrompts:
    """GKD: a chat and its last message."""
    rows, names = _standardize_rows(rows, options), _PROMPT_COLUMNS | _DISTILLED_COMPLETION_COLUMNS
    data = _encode(rows, _map_rows(rows, _last_message), tokenizer, options, names)
    return truncate_prompts(data._replace(keeps_completions=True), max_length)


def truncate_prompts(data: EncodedPrompts, max_length: int) -> EncodedPrompts:
    """Left-truncates the prompt of each overlong example whose completion then fits."""
    cut = []
    for example in data.examples:
        prompt, completion = example.segments
        if 0 < (room := max_length - len(completion)) < len(prompt) and not example.images:
            example.segments[0] = prompt[-room:]
            cut.append(example.row)
    what = f"the prompt was left-truncated, so that the completion fits in {max_length} tokens."
    _notify(data, cut, f"{what} Shorten the row, or raise max_length if the model can read more.")
    return data
