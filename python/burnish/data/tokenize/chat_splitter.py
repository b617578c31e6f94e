"""Renders a chat as one or more examples, in which each reply stands as it would be generated.

Many templates print a reply's reasoning only until the next question. Such a chat is cut after
each run of replies that would lose something, and every piece trains only what is new in it.
"""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from burnish.console import Note
from burnish.data.errors import Notify, RowError, short_repr
from burnish.data.formats.extra_columns import check_variables, defines_tools_inline
from burnish.data.formats.messages import Chat, as_parts, text_of
from burnish.data.tokenize.assistant_spans import Span
from burnish.data.tokenize.chat_template import ChatRenderer, hide_think_tags
from burnish.data.tokenize.labels import RenderedText
from burnish.data.tokenize.stop_tokens import TurnEnding
from burnish.data.tokenize.template_coverage import ChatPart, CoverageChecker

# Each example repeats the chat before it, so the total grows with the square of their number.
MAX_SPLIT_MESSAGES = 100_000
MAX_SPLIT_CHARACTERS = 64_000_000

_START = "\ufdd0start\ufdd1"


class MaskOptions(NamedTuple):
    completion_only: bool
    replies_only: bool
    each_reply: bool  # ends an example of its own
    one_example: bool  # as where an answer is scored as a whole
    allows_drops: bool


class _Piece(NamedTuple):
    chat: Chat
    text: str
    start: int  # The messages before this one are trained in other pieces.


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (they are no paths)


def _left_out(chat: Chat, part: ChatPart) -> RowError:
    message = chat.messages[part.message]
    what = {
        "tools": "the tool definitions",
        "call": f"a tool call or its arguments in message {part.message}",
        "reasoning": f"the reasoning of message {part.message}",
        "instructions": f"the system message or the tools before message {part.message}",
    }.get(
        part.kind,
        f"the text of message {part.message}, whose role is {short_repr(message['role'])}",
    )
    return RowError(
        f"the chat template leaves out {what}. Use a model whose template renders that, such as "
        "Qwen3, or give the model another, as with chat_template_path Qwen/Qwen3-0.6B. To train on "
        "what this template does render, set allow_dropped_content."
    )


def _not_as_generated(part: ChatPart) -> RowError:
    return RowError(
        f"the answer has several replies, and the chat template renders message {part.message} "
        "otherwise than it is generated, such as without its reasoning. Give each reply a row of "
        "its own, or use a template that keeps all reasoning, such as SmolLM3's. To train on what "
        "this template does render, set allow_dropped_content."
    )


def _check_size(ends: list[int], characters: int) -> None:
    if sum(ends) - max(ends) > MAX_SPLIT_MESSAGES or characters > MAX_SPLIT_CHARACTERS:
        raise RowError(
            "the chat is too long to split into an example for each reply. These may repeat "
            f"{MAX_SPLIT_MESSAGES:,} messages and {MAX_SPLIT_CHARACTERS:,} characters. Divide the "
            "chat, use a template that keeps every turn's reasoning, or render it once with "
            "allow_dropped_content and without split_turns."
        )


def _cuts(chat: Chat, lossy: set[int], start: int) -> list[int]:
    """Where pieces must end for these replies to be whole: at the end of their run, if possible."""
    cuts, run_end = set(), None
    for i in reversed(range(start, len(chat.messages))):
        role = chat.messages[i]["role"]
        if role == "user":
            run_end = None
        elif role == "assistant" and run_end is None:
            run_end = i + 1
        if i in lossy and run_end:
            if run_end == len(chat.messages):
                run_end = i + 1
            cuts.add(run_end)
    return sorted(cuts)


class ChatSplitter:
    def __init__(
        self, renderer: ChatRenderer, control: re.Pattern[str], masking: MaskOptions, notify: Notify
    ) -> None:
        self.renderer, self.control, self.masking, self.notify = renderer, control, masking, notify
        self.coverage = CoverageChecker(renderer.render, renderer.special)

    def examples(self, chat: Chat) -> list[tuple[Chat, RenderedText]]:
        """Each example, with the start of the chat that it holds."""
        how = self.masking
        self.renderer.fit(chat, not how.allows_drops)
        first = (chat.prompt_turns or 0) * how.completion_only
        replies = [i for i, m in enumerate(chat.messages) if m["role"] == "assistant"]
        trained = [i for i in replies if i >= first and i not in chat.untrained]
        endings = self.renderer.endings(chat, self.control)
        ends = [i + 1 for i in trained] if how.each_reply and trained else [len(chat.messages)]
        may_split = not (how.one_example or how.allows_drops)
        if may_split and not all(ending.ends_earlier for ending in endings.values()):
            ends = sorted({*ends, *(i + 1 for i in trained)})
        pieces = self._pieces(chat, ends, set(trained))
        if len(pieces) > 1:
            if not how.each_reply:
                self.notify(
                    Note(
                        "the chat template renders earlier replies otherwise than they are "
                        "generated, such as without their reasoning, so the chat became several "
                        "examples. Each reply is trained once."
                    )
                )
            if pieces[-1].start > trained[-1] and how.replies_only:
                pieces.pop()
        return [(piece.chat, self._labelled(piece, endings)) for piece in pieces]

    def _pieces(self, chat: Chat, ends: list[int], trained: set[int]) -> list[_Piece]:
        """Works from the longest, whose losses show where else the chat must be cut."""
        pieces, waiting, repeated = list[_Piece](), list(ends), 0
        while waiting:
            if len(ends) > 1:
                _check_size(ends, repeated)
            end, start = waiting.pop(), waiting[-1] if waiting else 0
            head = replace(chat, messages=chat.messages[:end]) if end < len(chat.messages) else chat
            head, text, missing = self._rendered(head, end - 1 in trained)
            lossy = set()
            for part in missing:
                if part.message < 0 and defines_tools_inline(chat):
                    continue
                message = chat.messages[part.message]
                is_reply = part.message >= 0 and message["role"] == "assistant"
                # Text beside a call may be kept as reasoning is: only until the final answer.
                is_thought = part.kind in ("reasoning", "instructions") or (
                    part.kind == "content" and "tool_calls" in message
                )
                if not (is_reply and is_thought):
                    raise _left_out(chat, part)
                if part.message >= start and part.message in trained:
                    if part.message == end - 1:
                        raise _left_out(chat, part)
                    if self.masking.one_example:
                        raise _not_as_generated(part)
                    lossy.add(part.message)
            if lossy:
                waiting += (cuts := _cuts(head, lossy, start))
                ends = ends + cuts
            repeated += len(text) * bool(pieces)
            pieces.append(_Piece(head, text, waiting[-1] if waiting else 0))
        return pieces[::-1]

    def _rendered(self, chat: Chat, trains_last: bool) -> tuple[Chat, str, list[ChatPart]]:
        text = self.renderer.render(chat, chat.messages)
        if self.masking.allows_drops:
            return chat, text, []
        if len(chat.variables) > 1:
            check_variables(chat, self.renderer.template(chat), text)
        missing = self.coverage.missing(chat, text)
        if trains_last and ChatPart(len(chat.messages) - 1, "reasoning") in missing:
            # Some templates are written for prompts alone, and strip even the last reply.
            chat = replace(chat, messages=[*chat.messages[:-1], hide_think_tags(chat.messages[-1])])
            text = self.renderer.render(chat, chat.messages)
            missing = self.coverage.missing(chat, text)
        return chat, text, missing

    def _offset(self, chat: Chat, text: str, number: int) -> int:
        """Where what a message says starts in the text."""
        if (message := chat.messages[number])["role"] == "assistant":
            other = self.renderer.render(chat, chat.messages[:number], add_generation_prompt=True)
        else:
            own = message["content"]
            content = _START + own if isinstance(own, str) else as_parts(_START) + own
            messages = list(chat.messages)
            messages[number] = {**message, "content": content}
            other = self.renderer.render(chat, messages)
        return _shared(text, other)

    def _prompt(self, chat: Chat, text: str, count: int) -> str:
        """The start of the text that is not trained: `count` messages and the generation prompt."""
        prompt = self.renderer.render(chat, chat.messages[:count], add_generation_prompt=True)
        if text.startswith(prompt) or (last := chat.messages[count - 1])["role"] == "assistant":
            return prompt
        # The template may have rendered the prompt's earlier turns anew, now that more follow.
        shared, at = _shared(text, prompt), prompt.rfind(text_of(last["content"]).strip())
        if shared < at < len(prompt) and (start := self._offset(chat, text, count - 1)) > shared:
            return text[:start] + prompt[at:]
        return prompt

    def _labelled(self, piece: _Piece, endings: dict[bool, TurnEnding]) -> RenderedText:
        chat, text, start = piece
        how, messages, prompt = self.masking, chat.messages, None
        off = {i for i in chat.untrained if i < len(messages)}
        is_reply = messages[-1]["role"] == "assistant"
        stop = endings["tool_calls" in messages[-1]].to_append if is_reply else ""
        if chat.prompt_turns and how.completion_only and not (start or how.each_reply):
            prompt = self._prompt(chat, text, chat.prompt_turns)
        cut = self._offset(chat, text, start) if start and not how.each_reply else 0
        if how.replies_only:
            if how.each_reply:
                off |= set(range(len(messages) - 1))
            off = {i for i in off if messages[i]["role"] == "assistant"}
        elif off and prompt is None and all(messages[i]["role"] == "assistant" for i in off):
            self.notify(
                "replies whose flag is off are not trained, but the other roles' turns are. Set "
                "assistant_only_loss to train replies alone."
            )
        plain = endings.get(False)
        relabels = plain and plain.stand_in and not (how.one_example or how.allows_drops)
        relabels = relabels and any(m["role"] == "assistant" for m in messages[start:-1])
        spans = {}
        if how.replies_only or off or relabels:
            spans = self.renderer.spans(replace(chat, untrained=off), text)
            if stop and spans:
                last = max(spans)
                spans[last] = (spans[last][0], len(text + stop))
        kept = [span for i, span in spans.items() if i not in off and span[1] > cut]
        stops = self._stop_labels(text, kept, plain) if plain and relabels else ()
        if how.replies_only:
            return RenderedText(text + stop, prompt, kept, stops=stops)
        holes = [span for i, span in spans.items() if i in off] + [(0, cut)] * bool(cut)
        return RenderedText(text + stop, prompt, None, holes or None, stops=stops)

    def _stop_labels(
        self, text: str, replies: list[Span], ending: TurnEnding
    ) -> tuple[tuple[int, int], ...]:
        """An earlier reply is read with its stand-in, but teaches the stop token there."""
        stop = self.renderer.tokenizer.convert_tokens_to_ids(ending.stop_tokens[0])
        said = ((start, text[start:end].rstrip()) for start, end in replies)
        return tuple((at + len(own) - 1, stop) for at, own in said if own.endswith(ending.stand_in))
