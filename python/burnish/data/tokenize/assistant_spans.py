"""Finds the assistant's spans in a rendered chat, for `assistant_only_loss`.

An instrumented copy of the template prints a tag at each message of its loop, so spans depend
neither on the messages' content nor on how prefixes of the chat render. With the tags removed, the
copy's output must equal the real text, or the row is rejected.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from burnish.data.errors import RowError
from burnish.data.formats.messages import Chat, Message, text_of

Span = tuple[int, int]
Render = Callable[..., str]  # (messages, **options)

# Unicode noncharacters, which are set aside for a program's own use.
_TAG = re.compile("\ufdd0turn:(\\d*)\ufdd1")
_PROBE = "\ufdd0probe\ufdd1"
_MARKERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_TAG_OR_WORD = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
_SPACE = re.compile(r"\s+")
_BLOCK_TAGS = ("for", "macro", "call", "filter", "set")


def _tag(expression: str = "''") -> str:
    return "{{ '\ufdd0turn:' ~ (" + expression + ") ~ '\ufdd1' }}"


@lru_cache
def _instrumented(template: str, by_markers: bool) -> tuple[str, bool]:
    """The instrumented template, and whether it tags generation blocks rather than outer loops."""
    from jinja2 import Environment

    tokens = list(Environment(trim_blocks=True, lstrip_blocks=True).lex(template))
    code = "".join(text for _, kind, text in tokens if kind != "comment")
    marked = by_markers and bool(_MARKERS.search(code))
    out: list[str] = []
    words: list[str] = []
    depth = start = 0
    for _, kind, text in tokens:
        if kind == "block_begin":
            words, start = [], len(out)
        elif kind != "whitespace":
            words.append(text)
        # The lexer drops the whitespace that separated a literal brace from the next tag.
        out.append(text[:-1] + "{{ '{' }}" if kind == "data" and text.endswith("{") else text)
        if kind != "block_end":
            continue
        word = words[0]
        if marked:
            if word == "generation":
                out.append(_tag("0"))
            elif word == "endgeneration":
                out.insert(start, _tag())
        elif word in _BLOCK_TAGS and not (word == "set" and "=" in words):
            depth += 1
            if word == "for" and depth == 1:
                out.append(_tag(f"{words[1]}.burnish_turn if {words[1]} is mapping else ''"))
        elif word.startswith("end") and word[3:] in _BLOCK_TAGS:
            depth -= 1
            if word == "endfor" and depth == 0:
                out.append(_tag())
    return "".join(out), marked


def _split(tagged: str) -> tuple[str, list[tuple[int, int, int]]]:
    """The text without tags, and (message, start, end) for each message's output."""
    parts = _TAG.split(tagged)
    at, segments = len(parts[0]), []
    for number, text in zip(parts[1::2], parts[2::2], strict=True):
        if number and text:
            segments.append((int(number), at, at + len(text)))
        at += len(text)
    return "".join(parts[::2]), segments


def _unsupported_template(reason: str) -> RowError:
    return RowError(
        f"assistant_only_loss cannot find the replies, as the chat template {reason}. Use a "
        "template with {% generation %} markers, or prompt+completion rows without this option "
        "and without per-message loss flags."
    )


def _header_length(generation_prompt: str, turn: str) -> int:
    """How much of a turn the generation prompt covers, rounded down to whole tags and words."""
    if turn.startswith(generation_prompt):
        return len(generation_prompt)
    return next(
        m.start()
        for m in _TAG_OR_WORD.finditer(generation_prompt)
        if not turn.startswith(m[0], m.start())
    )


class EndTokens(NamedTuple):
    special: re.Pattern[str]
    stops: list[str]
    eos: str | None

    def extend(self, text: str, start: int, end: int) -> int:
        """Where a reply ends. Without an end-of-turn token, it includes the next special token."""
        space = _SPACE.match(text, end)
        following = self.special.match(text, space.end() if space else end)
        reply = text[start:end].rstrip()
        if not following or reply.endswith(tuple(self.stops)):
            return end
        is_closed = reply.endswith(tuple(self.special.findall(reply)[-1:]))
        return end if is_closed and following[0] not in self.stops else following.end()


def turn_spans(
    render: Render,
    template: str,
    chat: Chat,
    text: str,
    tokens: EndTokens,
    by_markers: bool = True,
) -> dict[int, Span]:
    """The spans of `text` that the assistant generates, including end-of-turn tokens.

    Other messages in `chat.untrained` get a span too. The keys are message indices only if
    `chat.untrained` is not empty.
    """
    messages = chat.messages
    copy, marked = _instrumented(template, by_markers)
    numbers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]

    def trace(turns: list[Message], **options: Any) -> tuple[str, list[tuple[int, int, int]]]:
        numbered = turns if marked else [{**m, "burnish_turn": i} for i, m in enumerate(turns)]
        return _split(render(numbered, chat_template=copy, **options))

    traced, segments = trace(messages)
    if traced != text:
        raise _unsupported_template("post-processes the text of its turns")
    if marked:
        if not segments and numbers:
            raise _unsupported_template("marks nothing in this row")
        if chat.untrained and (len(segments) != len(numbers) or chat.untrained - set(numbers)):
            return turn_spans(render, template, chat, text, tokens, by_markers=False)
        keys = numbers if chat.untrained else range(len(segments))
        ends = [end for _, _, end in segments]
        if len(segments) == len(numbers):  # Markers may leave out the end-of-turn token.
            ends = [tokens.extend(text, start, end) for _, start, end in segments]
        return {i: (s[1], end) for i, s, end in zip(keys, segments, ends, strict=True)}

    replies = [s for s in segments if messages[s[0]]["role"] == "assistant"]
    if [s[0] for s in replies] != numbers:
        raise _unsupported_template("does not print each reply once, from a loop over the messages")
    # A message that printed nothing itself may have been printed with a reply.
    if unprinted := set(range(len(messages))) - {s[0] for s in segments}:
        probed, parts = trace(
            [{**m, "content": _PROBE} if i in unprinted else m for i, m in enumerate(messages)]
        )
        if any(messages[i]["role"] == "assistant" and _PROBE in probed[a:b] for i, a, b in parts):
            raise _unsupported_template("prints other messages inside the assistant's turn")

    spans = {i: (start, end) for i, start, end in segments if i in chat.untrained}
    generation_prompts = {}  # by the previous message's role
    at = 0
    for i in sorted(chat.untrained & unprinted):  # such as a system message before the loop
        content = text_of(messages[i]["content"]).strip()
        if (start := text.find(content, at)) >= 0:
            spans[i] = (start, at := start + len(content))
    for i, start, end in replies:
        if (role := messages[i - 1]["role"] if i else "user") not in generation_prompts:
            before = messages[:i] or [{"role": "user", "content": "?"}]
            prompt, parts = trace(before, add_generation_prompt=True)
            # The generation prompt is printed after the loop, or in its last iteration.
            generation_prompts[role] = [prompt[part[2] :] for part in parts[-1:]]
            generation_prompts[role].append(prompt[len(render(before)) :])
        start += max(_header_length(p, text[start:end]) for p in generation_prompts[role])
        is_last = i == len(messages) - 1 and text[end:].strip() == tokens.eos
        end = len(text) if is_last else tokens.extend(text, start, end)
        spans[i] = (start, end)
        if i + 1 in spans:  # Its first token may be the one that ends this reply.
            spans[i + 1] = (max(spans[i + 1][0], end), max(spans[i + 1][1], end))
    return spans
