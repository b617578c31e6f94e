"""Turns rows into token ids and labels."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from burnish.console import Note
from burnish.data.errors import LocatedRowError, RowError, RowReport
from burnish.data.formats import extra_columns
from burnish.data.formats.convert import (
    EXTRA_COLUMNS,
    alpaca_as_text,
    detect_format,
    drop_columns,
    normalize_keys,
    standardize,
)
from burnish.data.formats.media import COLUMNS
from burnish.data.formats.messages import Chat, has_reasoning, parse_chat, text_of
from burnish.data.formats.pretokenized import read_pretokenized
from burnish.data.readers.reader import CHUNK_ROWS, Rows
from burnish.data.tokenize.batch_tokenizer import BatchTokenizer, any_of
from burnish.data.tokenize.chat_splitter import ChatSplitter, MaskOptions
from burnish.data.tokenize.chat_template import ChatRenderer
from burnish.data.tokenize.image_tokens import ImageTokenizer
from burnish.data.tokenize.labels import RenderedText, tokenize_with_labels
from burnish.data.tokenize.template_features import with_reasoning
from burnish.data.tokenize.workers import parallel_map
from burnish.data.values import as_string, checked_text
from burnish.data.vision.processor import ImageSpan, VisionProcessor
from burnish.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from burnish.data.tokenize.labels import Pair

_POLICIES = ("auto", "warn", "error", "escape", "allow")
# Set on both rows of a pair if either answer has reasoning, as they must share their prompt.
PAIR_HAS_REASONING = "burnish_reasons"
_NO_REPLY = "there is no assistant message to learn from. Add one or remove the row."


@dataclass(frozen=True)
class EncodeOptions:
    dataset_text_field: str = "text"
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    formatting_func: Callable[[Any], str] | None = None
    special_tokens_in_text: str = "auto"
    ignore_columns: tuple[str, ...] = ()
    allow_dropped_content: bool = False
    prompt_only: bool = False  # Leaves out the completion, once it has shown what ends a reply.
    split_turns: bool = False
    whole_answers: bool = False  # A row is one example, whose completion is scored as a whole.
    documents: bool = False  # A chat of one reply is plain text.
    skip_bad_rows: bool = False
    workers: int | None = field(default=None, repr=False)  # It changes no result.
    now: datetime | None = field(default=None, repr=False)  # for templates; see LazyTokenizer
    viewer: VisionProcessor | None = None  # if the model reads pictures

    def __post_init__(self) -> None:
        if self.special_tokens_in_text not in _POLICIES:
            raise InputError(
                f"special_tokens_in_text is {self.special_tokens_in_text!r}. "
                f"Use one of {', '.join(_POLICIES)}."
            )


@dataclass
class Encoded:
    """Example i is tokens[offsets[i]:offsets[i + 1]], and is named place_prefix + places[i]."""

    tokens: NDArray[np.int32]
    labels: NDArray[np.int32]  # unshifted; -100 where not trained
    offsets: NDArray[np.int64]
    locations: NDArray[np.int64]
    location_prefix: str
    notices: list[str]
    stop_token_ids: list[int]
    tally: RowReport = field(default_factory=RowReport)
    pictures: list[ImageSpan] = field(default_factory=list)


def encode(rows: Rows, tokenizer: Any, options: EncodeOptions) -> Encoded:
    """Gives the rows' ids and labels, before truncation and packing."""
    import numpy as np

    encoder = Encoder(tokenizer, options)
    starts = range(0, len(rows), CHUNK_ROWS)
    chunks = (rows.take(range(i, min(i + CHUNK_ROWS, len(rows)))) for i in starts)
    pieces = list(encoder.run(chunks))
    lengths = np.concatenate([np.diff(piece.offsets) for piece in pieces])
    pictures, before = list[ImageSpan](), 0
    for piece in pieces:
        pictures += [shown._replace(example=before + shown.example) for shown in piece.pictures]
        before += len(piece.locations)
    return Encoded(
        np.concatenate([piece.tokens for piece in pieces]),
        np.concatenate([piece.labels for piece in pieces]),
        np.concatenate([[0], lengths.cumsum()]).astype(np.int64),
        np.concatenate([piece.locations for piece in pieces]),
        rows.location_prefix,
        rows.notices + encoder.notices(),
        encoder.stop_token_ids,
        encoder.total,
        pictures,
    )


def _up_to_a_fault(chunks: Iterable[Rows]) -> Generator[Rows, None, None]:
    """Keeps workers that read ahead from going past a row that could not be read."""
    for chunk in chunks:
        yield chunk
        if chunk.rows and isinstance(chunk.rows[-1], RowError):
            return


class Encoder:
    """The first good row settles the shape. Chunks are then independent of each other."""

    def __init__(self, tokenizer: Any, options: EncodeOptions) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.total = RowReport()
        self.stop_token_ids: list[int] = []
        self.shape = self.first_place = ""
        self.unused: list[str] = []
        self.is_chat = self.completion_only = False
        self.policy = options.special_tokens_in_text
        if self.policy == "warn" and getattr(tokenizer, "sanitize_control_tokens", False):
            self.policy = "escape"
        self.replies_only = options.assistant_only_loss or options.split_turns
        self.tokens = BatchTokenizer(tokenizer, self.policy == "escape", self.replies_only)
        self.splitter: ChatSplitter  # once the shape is settled
        self.said: dict[str, str] = {}  # of the row at hand, by kind
        self.renderer = ChatRenderer(
            tokenizer, self.tokens.special, self.notify, options.now, bool(options.viewer)
        )
        self.pictures = options.viewer and ImageTokenizer(
            options.viewer, self.renderer, self.notify
        )

    def run(self, chunks: Iterable[Rows]) -> Generator[Encoded, None, None]:
        """Each chunk's examples. `notices` and `stop_token_ids` cover those that were taken."""
        # A user's function may count on being called in this process.
        workers = self.options.workers or (1 if self.options.formatting_func else None)
        if not self.options.skip_bad_rows:
            chunks = _up_to_a_fault(chunks)
        for piece in parallel_map(self.chunk, chunks, workers, lambda: bool(self.shape)):
            self.total.add(piece.tally)
            self.stop_token_ids = list(dict.fromkeys(self.stop_token_ids + piece.stop_token_ids))
            if self.total.rows >= CHUNK_ROWS:  # A stream may not be read to its end.
                self.require_replies()
            yield piece
        self.total.require_some()
        self.require_replies()

    def require_replies(self) -> None:
        count, place, _ = self.total.noted.get(_NO_REPLY, (0, "", ""))
        is_meant = self.options.completion_only_loss is False or self.options.documents
        if count == self.total.rows - self.total.skipped > 0 and not (
            is_meant or self.replies_only
        ):
            raise InputError(
                f"{place}: no row has an assistant message to learn from. Train on prompts with "
                "`burnish grpo`, or say which column holds the reply with dataset_columns, as in "
                "response=answer. To imitate the prompts, set completion_only_loss to false."
            )

    def notices(self) -> list[str]:
        return self.unused + self.total.notices()

    def notify(self, message: str, kind: str = "") -> None:
        self.said.setdefault(kind or message, message)

    def chunk(self, rows: Rows) -> Encoded:
        import numpy as np

        tally = RowReport(len(rows))
        made: list[tuple[int, dict[str, str], list[Any]]] = []
        for index, row in enumerate(rows.rows):
            self.said, settled = {}, self.shape
            try:
                made.append((index, self.said, self.examples(row, rows, index)))
            except RowError as error:
                self.shape = settled
                self.refuse(error, rows, index, tally)
        texts = [item for _, _, items in made for item in items if isinstance(item, RenderedText)]
        tokenised = tokenize_with_labels(texts, self.tokens, self.is_chat, self.notify)
        pairs: list[Pair] = []
        places: list[int] = []
        pictures: list[ImageSpan] = []
        for index, self.said, items in made:
            own = [next(tokenised) if isinstance(item, RenderedText) else item for item in items]
            try:
                if not all(len(ids) for ids, _ in own):
                    raise RowError("the row gives no tokens. Fill it in or remove it.")
                if self.pictures:
                    seen = [getattr(item, "seen", ()) for item in items]
                    pictures += self.pictures.locate(own, seen, len(pairs))
            except RowError as error:
                self.refuse(error, rows, index, tally)
                continue
            pairs += own
            places += [rows.locations[index]] * len(own)
            for kind, words in self.said.items():
                tally.note(kind, rows.location(index), words)

        tokens, labels = (
            np.concatenate([np.zeros(0, np.int32), *(pair[i] for pair in pairs)]) for i in (0, 1)
        )
        if self.is_chat:
            stops = self.tokenizer.convert_tokens_to_ids(self.renderer.stop_tokens)
        else:
            eos = self.tokenizer.eos_token_id
            stops = [eos] if eos is not None and eos in labels else []
        offsets = np.cumsum([0, *(len(ids) for ids, _ in pairs)], dtype=np.int64)
        numbers = np.array(places, np.int64)
        return Encoded(tokens, labels, offsets, numbers, "", [], stops, tally, pictures)

    def refuse(self, error: RowError, rows: Rows, index: int, tally: RowReport) -> None:
        if not self.options.skip_bad_rows:
            raise LocatedRowError.of(
                error, rows.location(index), rows.locations[index]
            ) from error.__cause__
        tally.skip(error.at(rows.location(index)))

    def examples(self, given: Any, rows: Rows, index: int) -> list[Any]:
        """A row's rendered texts, or its ids and labels."""
        import numpy as np

        row = self.standard(given)
        shape = detect_format(
            row, self.options.dataset_text_field, bool(self.options.formatting_func)
        )
        if not self.shape:
            self.shape, self.first_place = shape, rows.location(index)
            self.settle_options(row)
        if shape != self.shape:
            raise RowError(
                f"this row has {shape}, but {self.first_place} has {self.shape}. "
                "Give all rows the same shape."
            )
        has_answer = self.is_chat or shape.startswith("prompt")
        extra_columns.check_label(row, has_answer)
        if has_answer:
            extra_columns.check_media(row, bool(self.pictures))
        if shape == "input_ids":
            if self.pictures and any(row.get(name) for name in COLUMNS):
                raise RowError("a row of input_ids cannot have pictures. Give it as messages.")
            ids, labels = read_pretokenized(row, self.completion_only, self.notify)
            return [(np.array(ids, np.int32), np.array(labels, np.int32))]
        if self.pictures:
            names = {"text": [self.options.dataset_text_field], "messages": ["messages"]}
            own = names.get(shape, ["prompt", "completion"] * shape.startswith("prompt"))
            row = self.pictures.take(row, own, rows.folder(index), self.policy != "escape")
        texts = self.chats(row) if self.is_chat else [self.plain(row, given)]
        # A function or a named text column is the user's own choice among the columns.
        if not self.options.formatting_func and self.options.dataset_text_field == "text":
            extra_columns.check_unused_columns(row, [own.text for own in texts], self.notify)
        return (
            [RenderedText(texts[0].prompt or "", seen=texts[0].seen)]
            if self.options.prompt_only
            else texts
        )

    def standard(self, given: Any) -> Mapping[str, Any]:
        name = self.options.dataset_text_field
        if self.options.formatting_func and isinstance(given, Mapping) and given:
            return normalize_keys(drop_columns(given, self.options.ignore_columns))
        row = standardize(given, name, self.options.ignore_columns)
        parts = row.get(name)
        if isinstance(parts, list) and parts and all(type(p) is str for p in parts):
            row[name] = "\n".join(parts)
            self.notify(
                Note(f"{name!r} is a list, whose items were joined as the lines of one text.")
            )
        turns = row.get("messages")
        if self.options.documents and isinstance(turns, list) and len(turns) == 1:
            (turn,) = parse_chat(row, "messages", self.notify, self.renderer.is_own).messages
            is_text = turn.keys() == {"role", "content"} and turn["role"] == "assistant"
            kept = {key: value for key, value in row.items() if key != "messages"}
            return kept | {name: turn["content"]} if is_text else row
        if row.get("is_alpaca") and not self.tokenizer.chat_template:
            return self.under_headings(row)
        return row

    def under_headings(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Alpaca's row as a prompt and a completion, for a model with no chat template."""
        chat = self.chat(row, detect_format(row, self.options.dataset_text_field, False))
        for i, message in enumerate(chat.messages):
            if thought := message.get("reasoning_content"):
                chat.messages[i] = message = with_reasoning(message, thought, "inline")
            is_plain = message["role"] in ("system", "user", "assistant")
            if chat.variables["tools"] or "tool_calls" in message or not is_plain:
                self.renderer.template(chat)  # raises, as there is none
            message["content"] = text_of(message["content"])
        self.notify(
            "the tokenizer has no chat template, so the rows were written under the headings "
            "### Instruction: and ### Response:. Prompt the model in the same way."
        )
        read = {*EXTRA_COLUMNS, "messages"}
        kept = {key: value for key, value in row.items() if key not in read}
        return kept | alpaca_as_text(chat.messages)

    def settle_options(self, row: Mapping[str, Any]) -> None:
        options = self.options
        self.is_chat = self.shape.endswith("messages")
        paired = row.get("prompt") is not None and row.get("completion") is not None
        asked = options.completion_only_loss
        has_mask = self.shape == "input_ids" and row.get("completion_mask") is not None
        self.completion_only = (paired or has_mask) if asked is None else asked
        if self.completion_only and self.shape == "formatting_func":
            raise InputError(
                f"{self.first_place}: formatting_func makes one text, so the loss cannot be on the "
                "completion only. Set completion_only_loss to false, or format the rows beforehand."
            )
        masked = self.shape == "input_ids" and row.get("assistant_masks") is not None
        if options.assistant_only_loss and not (self.is_chat or masked):
            has_turns = self.shape == "text" and row.get("instruction") is not None
            fix = "Name text in ignore_columns" if has_turns else "Give lists of messages"
            raise InputError(
                f"{self.first_place}: assistant_only_loss needs messages, but this row has "
                f"{self.shape}. {fix}, or turn the option off."
            )
        is_masked = self.replies_only or masked or row.get("labels") is not None
        if asked and not (self.shape.startswith("prompt") or has_mask or is_masked):
            raise InputError(
                f"{self.first_place}: completion_only_loss needs 'prompt' and 'completion', but "
                f"this row has {self.shape}, so the prompts would be trained too. For messages, "
                "set assistant_only_loss. To train every token, leave the option out."
            )
        name = options.dataset_text_field
        is_passed_over = self.shape.startswith(("messages", "prompt")) and name != "text"
        if is_passed_over and isinstance(row.get(name), str):
            raise InputError(
                f"{self.first_place}: dataset_text_field names {name!r}, but the row would be read "
                f"as {self.shape}. To train on that column, set dataset_columns to text={name} "
                "instead. Otherwise leave the option out."
            )
        unused = {
            "formatting_func": options.formatting_func and self.shape == "input_ids",
            "dataset_text_field": options.dataset_text_field != "text" and self.shape != "text",
            "split_turns": options.split_turns and not self.is_chat,
        }
        where = f"rows such as {self.first_place} are read as {self.shape}"
        self.unused = [
            f"{name} has no effect, as {where}." for name, idle in unused.items() if idle
        ]
        masking = MaskOptions(
            self.completion_only and self.shape.startswith("prompt"),
            self.replies_only,
            options.split_turns,
            options.whole_answers,
            options.allow_dropped_content,
        )
        self.splitter = ChatSplitter(self.renderer, self.tokens.control, masking, self.notify)

    @cached_property
    def turn_markers(self) -> re.Pattern[str]:
        """Other special tokens, such as those around a box or a call, are meant as tokens."""
        tokenizer, tokens = self.tokenizer, self.tokens
        names = set(filter(None, (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)))
        if getattr(tokenizer, "sanitize_control_tokens", False):
            names |= tokens.special_names
        if tokenizer.chat_template:
            traits = self.renderer.traits(Chat([], {"tools": None}))
            names |= traits.turn_markers(tokens.control, tokens.special)
        return any_of(names)

    def screened_messages(self, value: Any) -> Any:
        if self.policy != "auto":
            return self.screened(value)
        if not (self.tokens.control.search(text := checked_text(value))):
            return value
        if not (found := self.turn_markers.search(text)):
            return value
        fix = "If it is meant as that token, set special_tokens_in_text to 'allow'."
        what = f"a message spells out {found[0]!r} or another turn marker"
        self.notify(f"{what}, which was kept as ordinary text. {fix}", kind=fix)
        return self.tokens.escape(value, self.turn_markers)

    def screened(self, value: Any, prompt: str | None = None) -> Any:
        """Users' text, with the policy for spelt-out special tokens applied."""
        found = self.tokens.special.search(checked_text(value))
        if not found or self.policy == "allow":
            return value
        if self.policy == "auto" and self.tokens.control.match(prompt or value):
            return value  # A chat template has rendered it.
        what = f"the text spells out the special token {found[0]!r}"
        if self.policy == "escape":
            self.notify("the text spells out a special token, which was kept as ordinary text.")
            return self.tokens.escape(value, self.tokens.special)
        mend = (
            "Set special_tokens_in_text to 'escape' to keep it as text, or 'allow' if it is meant."
        )
        if self.policy == "error":
            raise RowError(f"{what}. {mend}")
        self.notify(f"{what} or another, which becomes that token. {mend}", kind=mend)
        return value

    def plain(self, row: Mapping[str, Any], given: Any) -> RenderedText:
        prompt = None
        if self.options.formatting_func:
            try:
                value = self.options.formatting_func(given)
            except Exception as error:
                raise RowError(f"formatting_func raised {error!r}. Mend it or the row.") from error
            body = as_string(value, "the result of formatting_func")
        elif self.shape == "text":
            name = self.options.dataset_text_field
            body = as_string(row[name], repr(name))
            if name == "text":  # Whoever names another column has chosen among them.
                body = (
                    extra_columns.text_prefix(row, body, None, self.tokens.special, self.notify)
                    + body
                )
        else:
            prompt = as_string(row["prompt"], "'prompt'")
            body = as_string(row["completion"], "'prompt' is a string, but 'completion'")
            lead = extra_columns.text_prefix(row, prompt, body, self.tokens.special, self.notify)
            prompt = self.screened(lead + prompt)
        if not (eos := self.tokenizer.eos_token):
            raise RowError("the tokenizer has no token to end the text with. Set eos_token.")
        if not body.strip():
            self.notify("the text to train on is empty. Fill it in or remove the row.")
        text = (prompt or "") + self.screened(body.removesuffix(eos), prompt) + eos
        return self.with_pictures(RenderedText(text, prompt if self.completion_only else None))

    def with_pictures(self, text: RenderedText, count: int = 0) -> RenderedText:
        """Puts the tokens of the row's pictures, or of the first `count`, for their markers."""
        if not self.pictures or not (seen := tuple(self.pictures.seen[: count or None])):
            return text
        whole, moved = self.pictures.expanded(text.text, seen)
        spans, holes = (
            None if own is None else [(moved(start), moved(end)) for start, end in own]
            for own in (text.spans, text.holes)
        )
        prompt = text.prompt and self.pictures.expanded(text.prompt, seen, is_start=True)[0]
        stops = tuple((moved(at), stop) for at, stop in text.stops)
        return RenderedText(whole, prompt, spans, holes, seen, stops)

    def chat(self, row: Mapping[str, Any], shape: str) -> Chat:
        chat = parse_chat(row, shape, self.notify, self.renderer.is_own)
        extra_columns.add_to_chat(chat, row, self.notify)
        chat.messages, chat.variables = self.screened_messages([chat.messages, chat.variables])
        if not self.pictures and chat.count_media():
            raise RowError(
                "a message's 'content' has a part that is not text. Remove it, or use a "
                "vision-language model."
            )
        return chat

    def chats(self, row: Mapping[str, Any]) -> list[RenderedText]:
        chat = self.chat(row, self.shape)
        first = (chat.prompt_turns or 0) * (self.completion_only or not self.options.split_turns)
        replies = [i for i, m in enumerate(chat.messages) if m["role"] == "assistant"]
        if not replies or replies[-1] < first:
            self.notify(_NO_REPLY)
        answers = chat.messages[(chat.prompt_turns or 0) * self.completion_only :]
        chat.reasons = bool(row.get(PAIR_HAS_REASONING)) or any(map(has_reasoning, answers))
        if self.options.whole_answers:
            if any(i >= first and i in chat.untrained for i in replies):
                raise RowError(
                    "a flag marks a reply in the answer as not to be trained, but the whole "
                    "answer is scored. Remove the flag, or leave the row out with skip_bad_rows."
                )
            chat.untrained = set()
        examples = self.splitter.examples(chat)
        if len(examples) == 1 and len(examples[0][0].messages) == len(chat.messages):
            return [self.with_pictures(examples[0][1])]
        total = chat.count_media()
        return [
            self.with_pictures(text, count) if (count := head.count_media()) or not total else text
            for head, text in examples
        ]
