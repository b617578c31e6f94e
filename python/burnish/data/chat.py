"""Renders chats with the model's own template, and reports what the template loses."""

import json
import re
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from burnish.data.faults import Notify, RowError, brief
from burnish.data.messages import REASONING, ROLES, Chat, Message
from burnish.data.template_limits import TemplateLimitError, apply_chat_template
from burnish.data.turns import Span, turn_spans
from burnish.data.values import strings

_THINK = re.compile(r"</?think>")
_REPLY = "BurnishReply"
_PART = {"type": "text", "text": _REPLY}
CLOCK = re.compile(r"""strftime_now\s*\(\s*(?:(['"])(.*?)\1\s*\))?""")


def _functions(message: Message) -> list[dict[str, Any]]:
    functions = (call.get("function", call) for call in message.get("tool_calls", ()))
    return [function for function in functions if isinstance(function, dict)]


def _names(message: Message) -> list[Any]:
    return [function.get("name") for function in _functions(message)]


def _with_arguments_as(kind: type, messages: list[Message]) -> list[Message]:
    """A copy in which every tool call's arguments are an object (dict) or JSON text (str)."""
    try:
        messages = list(json.loads(json.dumps(messages)))
        for function in (f for m in messages for f in _functions(m) if "arguments" in f):
            value = function["arguments"]
            if kind is dict and isinstance(value, str):
                function["arguments"] = json.loads(value or "{}")
            elif kind is str and not isinstance(value, str):
                function["arguments"] = json.dumps(value, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RowError(f"a tool call's 'arguments' is not JSON ({error}). Mend it.") from None
    return messages


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)


@lru_cache
def _tests_for(template: str, role: str) -> bool:
    return bool(re.search(rf"""role['"\]]*\s*(==|in)[^%]*['"]{re.escape(role)}['"]""", template))


@lru_cache
def _reasoning_keys(template: str) -> list[str]:
    """Those that the template reads from a message."""
    return [key for key in REASONING if re.search(rf"""(\w\.|\[['"]|get\(['"]){key}\b""", template)]


@lru_cache
def _at_time(template: str, now: datetime) -> str:
    """With the text that each reading of the clock would give in place of the call."""
    return CLOCK.sub(lambda m: m[1] + now.strftime(m[2]) + m[1] if m[1] else m[0], template)


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        special: re.Pattern[str],
        notify: Notify,
        now: datetime | None = None,
        prefers_parts: bool = False,
    ) -> None:
        """With `prefers_parts`, as for a processor, a template that takes lists gets only those."""
        self.prefers_parts = prefers_parts
        self._takes_parts: dict[str, bool] = {}
        self.tokenizer, self.special, self.notify = tokenizer, special, notify
        self.now = now
        self.stop_tokens: list[str] = []
        self._probed: set[bool] = set()
        self._last_reply_is_open = False

    def is_own(self, role: str) -> bool:
        """Whether the template tests for an unusual role."""
        return role not in ROLES and _tests_for(str(self.tokenizer.chat_template), role)

    def template(self, chat: Chat) -> str:
        try:
            return str(self.tokenizer.get_chat_template(None, chat.variables["tools"]))
        except ValueError:
            raise RowError(
                "the row holds messages, but the tokenizer has no chat template. Use the model's "
                "instruct version, set chat_template_path, or give rows of plain text."
            ) from None

    def takes_parts(self, chat: Chat) -> bool:
        if (template := self.template(chat)) not in self._takes_parts:
            shown = self._probe(chat, [_PART])
            self._takes_parts[template] = _REPLY in shown and f"'{_REPLY}'" not in shown
        return self._takes_parts[template]

    def written(self, kind: str) -> str:
        """What the template prints for an image or a video. It is empty if nothing."""
        chat = Chat([], {"tools": None})
        if not self.tokenizer.chat_template or not self.takes_parts(chat):
            return ""
        return "".join(self._probe(chat, [_PART, {"type": kind}, _PART]).split(_REPLY)[1:2])

    def _probe(self, chat: Chat, parts: list[Any]) -> str:
        try:
            return self._apply(chat, [{"role": "user", "content": parts}])
        except RowError:
            return ""

    def render(self, chat: Chat, messages: list[Message], **options: Any) -> str:
        if self.prefers_parts and self.takes_parts(chat):
            messages = [
                {**m, "content": [{"type": "text", "text": m["content"]}]}
                if isinstance(m["content"], str)
                else m
                for m in messages
            ]
        return self._apply(chat, messages, **options)

    def _apply(self, chat: Chat, messages: list[Message], **options: Any) -> str:
        if self.now:
            template = options.get("chat_template") or self.template(chat)
            options["chat_template"] = _at_time(template, self.now)
        try:
            apply = partial(apply_chat_template, self.tokenizer)
            return str(apply(messages, tokenize=False, **chat.variables | options))
        except TemplateLimitError:
            raise
        except Exception as error:  # a template can raise anything
            raise RowError(
                f"the chat template failed with {type(error).__name__}: {str(error)[:300]!r}. "
                "Give the row the roles and keys that the template expects, or mend the template."
            ) from None

    def text(self, chat: Chat) -> str:
        """Renders the whole chat, and leaves `chat.messages` in the form that the template took."""
        template = self.template(chat)
        for message in chat.messages:
            role = message["role"]
            if role not in ROLES and not _tests_for(template, role):
                raise RowError(f"the role {brief(role)} is unknown. Use one of {ROLES}.")
            if isinstance(parts := message["content"], list) and not self.takes_parts(chat):
                message["content"] = "".join(part.get("text", "") for part in parts)
                self.notify("text parts were joined, as the chat template takes only strings.")
            if role == "assistant" and (keys := _reasoning_keys(template)):
                self._move_reasoning(message, keys, "</think>" in template)
        text = self._with_fitting_arguments(chat)
        self._report_losses(chat, text)
        self._find_stop_tokens(chat)
        return text

    def spans(self, chat: Chat, text: str) -> dict[int, Span]:
        """With flags, each span is under its message's number."""
        render, eos = partial(self.render, chat), self.tokenizer.eos_token
        return turn_spans(render, self.template(chat), chat, text, self.special, eos)

    def _move_reasoning(self, message: Message, keys: list[str], reads_inline: bool) -> None:
        """Puts reasoning under the key that the template reads."""
        if any(key in message for key in keys):
            return
        if given := next((key for key in REASONING if key in message), None):
            message[keys[0]] = message.pop(given)
            self.notify(f"reasoning was moved to {keys[0]!r}, which the chat template reads.")
        elif not reads_inline and "</think>" in message["content"]:
            self.notify(
                "the chat template takes <think> as part of the answer. For it to be reasoning, "
                f"move it to the message's {keys[0]!r}."
            )

    def _with_fitting_arguments(self, chat: Chat) -> str:
        """Some templates take arguments as an object and would quote JSON text a second time."""
        arguments = [f.get("arguments") for m in chat.messages for f in _functions(m)]
        if not arguments:
            return self.render(chat, chat.messages)
        for kind in (None, dict, str):
            messages = _with_arguments_as(kind, chat.messages) if kind else chat.messages
            try:
                text = self.render(chat, messages)
            except RowError:
                if kind is str:
                    self.render(chat, chat.messages)  # the error to show is that of the user's form
                    raise
                continue
            given = [] if kind else [value for value in arguments if isinstance(value, str)]
            if all(value in text and _quoted(value) not in text for value in given):
                break
        if kind:
            form = "objects" if kind is dict else "JSON text"
            self.notify(f"tool call arguments were turned into {form} for the chat template.")
        chat.messages = messages
        return text

    def _report_losses(self, chat: Chat, text: str) -> None:
        def lost(value: Any) -> bool:
            pieces = (piece.strip() for s in strings(value) for piece in _THINK.split(s))
            return any(p not in text and _quoted(p)[1:-1] not in text for p in pieces)

        for message in chat.messages:
            content = message["content"]
            content = (
                content if isinstance(content, str) else [part.get("text") for part in content]
            )
            if len(message) == 2 and isinstance(content, str) and content in text:
                continue
            reasoning = [message.get(key) for key in REASONING]
            if lost(reasoning) or ("</think>" in content and lost(content)):
                self.notify(
                    "the chat template leaves out reasoning, as many do for all but the last turn. "
                    "To train on each turn's reasoning, set split_turns."
                )
            elif lost([content, _names(message)]) or self._drops_calls(chat, message, text):
                self.notify(
                    f"the chat template leaves out or alters a {brief(message['role'])} message. "
                    "Use a template that supports it."
                )

    def _drops_calls(self, chat: Chat, message: Message, text: str) -> bool:
        """A function's name may be in the text by chance, so the chat is tried without the call."""
        if not message.get("tool_calls"):
            return False
        bare = {key: value for key, value in message.items() if key != "tool_calls"}
        try:
            return text == self.render(chat, [bare if m is message else m for m in chat.messages])
        except RowError:
            return False

    def _find_stop_tokens(self, chat: Chat) -> None:
        """Tries one plain reply and one tool call as the last turn, which is how they are made."""
        for i, message in enumerate(chat.messages):
            calls = bool(message.get("tool_calls"))
            if message["role"] != "assistant" or calls in self._probed:
                continue
            reply = message if calls else {"role": "assistant", "content": _REPLY}
            after = {"role": "tool" if calls else "user", "content": "?"}
            try:
                text = self.render(chat, [*chat.messages[:i], reply]).rstrip()
                tail = text if calls else text.rpartition(_REPLY)[2]
                found = self.special.findall(tail)
                stop = [t for t in found[-1:] if text.endswith(t)] if calls else found[:1]
                if not stop:
                    self._last_reply_is_open |= not calls
                    longer = self.render(chat, [*chat.messages[:i], reply, after])
                    tail = longer[len(text) :] if calls else longer.rpartition(_REPLY)[2]
                    stop = (
                        self.special.findall(tail)[:1]
                        if longer.startswith(text) or not calls
                        else []
                    )
            except RowError:
                continue  # the template refuses this part of the chat; a later row may do
            self._probed.add(calls)
            self.stop_tokens += stop
        if self._last_reply_is_open and chat.messages[-1]["role"] == "assistant":
            self.notify(
                "the chat template puts no special token after the last reply, so that reply does "
                "not teach the model to stop. Use a template that ends it with one."
            )
