"""Renders chats with the model's chat template."""

import json
import re
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from burnish.console import Note
from burnish.data.errors import Notify, RowError, short_repr
from burnish.data.formats.convert import REASONING
from burnish.data.formats.messages import ROLES, Chat, Message, as_parts, function_of, text_of
from burnish.data.tokenize.assistant_spans import EndTokens, Span, turn_spans
from burnish.data.tokenize.batch_tokenizer import restore_escapes
from burnish.data.tokenize.stop_tokens import TurnEnding, find_ending
from burnish.data.tokenize.template_features import (
    PROBE_PART,
    PROBE_REPLY,
    THINKING_SWITCHES,
    TemplateFeatures,
    with_reasoning,
    with_system_in_last_question,
)
from burnish.data.tokenize.template_limits import TemplateLimitError, apply_chat_template

STRFTIME_NOW = re.compile(r"""strftime_now\s*\(\s*(?:(['"])(.*?)\1\s*\))?""")
_THINK = re.compile(r"</?think>")
_OPENING = re.compile(r"\s*(?:<think>\s*)?")
_HIDDEN = "\ufdd6"  # A Unicode noncharacter that hides a tag from the template.
_NO_REASONING = re.compile(rf"(?:<think>\s*)?</think>\s*(?=<{_HIDDEN}think>)")


@lru_cache
def _handles_role(template: str, role: str) -> bool:
    return bool(re.search(rf"""role['"\]]*\s*(==|in)[^%]*['"]{re.escape(role)}['"]""", template))


@lru_cache
def _freeze_time(template: str, now: datetime) -> str:
    """Replaces each `strftime_now` call with its result at `now`."""
    return STRFTIME_NOW.sub(lambda m: m[1] + now.strftime(m[2]) + m[1] if m[1] else m[0], template)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    try:
        arguments = json.dumps(function.get("arguments"), ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"a tool call's 'arguments' is not JSON ({error}). Fix it.") from None
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def hide_think_tags(reply: Message) -> Message:
    """Hides a reply's <think> tags, so that a template that strips reasoning renders it whole."""
    text = _THINK.sub(lambda tag: f"<{_HIDDEN}{tag[0][1:]}", text_of(reply["content"]))
    return {**reply, "content": text} if _HIDDEN in text else reply


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Any,
        special: re.Pattern[str],
        notify: Notify,
        now: datetime | None = None,
        prefers_parts: bool = False,
    ) -> None:
        """With `prefers_parts`, content is passed as a list of parts if the template allows."""
        self.prefers_parts = prefers_parts
        self.tokenizer, self.special, self.notify = tokenizer, special, notify
        self.now = now
        self.stop_tokens: list[str] = []
        self._features: dict[str, TemplateFeatures] = {}
        self._endings: dict[tuple[str, bool], TurnEnding] = {}  # by (template, is a tool call)

    def is_custom_role(self, role: str) -> bool:
        """Whether `role` is non-standard and the template handles it."""
        return role not in ROLES and _handles_role(str(self.tokenizer.chat_template), role)

    def template(self, chat: Chat) -> str:
        try:
            return str(self.tokenizer.get_chat_template(None, chat.variables["tools"]))
        except ValueError:
            raise RowError(
                "the row holds messages, but the tokenizer has no chat template. Use the model's "
                "instruct version, set chat_template_path, or give rows of plain text."
            ) from None

    def features(self, chat: Chat) -> TemplateFeatures:
        if (template := self.template(chat)) not in self._features:
            # Probing may need the chat's variables. With several templates, `tools` selects one.
            needed = {
                name: value
                for name, value in chat.variables.items()
                if name not in THINKING_SWITCHES
            }
            if isinstance(self.tokenizer.chat_template, str):
                needed["tools"] = None
            self._features[template] = TemplateFeatures(
                template, partial(self._apply, Chat([], needed))
            )
        return self._features[template]

    def media_marker(self, kind: str) -> str:
        """What the template prints for an image or a video, which may be nothing."""
        chat = Chat([], {"tools": None})
        if not self.tokenizer.chat_template or not (features := self.features(chat)).takes_parts:
            return ""
        text = features.try_render(
            [{"role": "user", "content": [PROBE_PART, {"type": kind}, PROBE_PART]}]
        )
        return "".join(text.split(PROBE_REPLY)[1:2])

    def render(self, chat: Chat, messages: list[Message], **options: Any) -> str:
        features = self.features(chat)
        if messages and messages[0]["role"] == "system" and features.moves_system:
            messages = with_system_in_last_question(messages)
        if features.takes_parts if self.prefers_parts else features.needs_parts:
            messages = [{**m, "content": as_parts(m["content"])} for m in messages]
        text = restore_escapes(self._apply(chat, messages, **options))
        if _HIDDEN in text:  # The template saw no reasoning, and may have printed an empty block.
            text = _NO_REASONING.sub("", text).replace(_HIDDEN, "")
        return text

    def _apply(self, chat: Chat, messages: list[Message], **options: Any) -> str:
        if self.now:
            template = options.get("chat_template") or self.template(chat)
            options["chat_template"] = _freeze_time(template, self.now)
        try:
            options = chat.variables | options
            return str(apply_chat_template(self.tokenizer, messages, tokenize=False, **options))
        except TemplateLimitError:
            raise
        except Exception as error:  # a template can raise anything
            raise RowError(
                f"the chat template failed with {type(error).__name__}: {str(error)[:300]!r}. "
                "Give the row the roles and keys that the template expects, or fix the template."
            ) from None

    def adapt(self, chat: Chat, keeps_reasoning: bool) -> None:
        """Converts content, tool calls and reasoning, in place, to the template's conventions."""
        features = self.features(chat)
        for i, message in enumerate(chat.messages):
            role, content = message["role"], message["content"]
            if role not in ROLES and not _handles_role(features.template, role):
                raise RowError(f"the role {short_repr(role)} is unknown. Use one of {ROLES}.")
            if isinstance(content, list) and not features.takes_parts:
                message["content"] = text_of(content)
                self.notify(
                    Note("text parts were joined, as the chat template takes only strings.")
                )
            if "tool_calls" in message and features.takes_arguments_as_text:
                message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
            if role == "assistant" and (len(message) > 2 or "</think>" in text_of(content)):
                chat.messages[i] = self._adapt_reasoning(message, features, keeps_reasoning)
        if keeps_reasoning and chat.enable_thinking and features.reasoning:
            chat.variables = features.reasoning.variables | chat.variables

    def _adapt_reasoning(
        self, reply: Message, features: TemplateFeatures, converts: bool
    ) -> Message:
        reasoning, content = reply.get(REASONING[0]), reply["content"]
        is_inline = isinstance(content, str) and "</think>" in content
        if not (reasoning or is_inline) or not features.reasoning:
            return reply
        form = features.reasoning.form
        if reasoning and (converts or form in REASONING):
            bare = {key: value for key, value in reply.items() if key != REASONING[0]}
            reply = with_reasoning(bare, reasoning, form)
        elif converts and form != "inline" and not features.reads_inline_reasoning:
            block, _, rest = content.partition("</think>")
            if block.lstrip().startswith("<think>"):
                reasoning = block.replace("<think>", "", 1).strip()
                reply = with_reasoning({**reply, "content": rest.lstrip()}, reasoning, form)
        if converts and form == "inline" and isinstance(content := reply["content"], str):
            # A reply continues the generation prompt, which may already have opened the tag.
            opener = "" if features.opens_think else features.think_opener
            if features.opens_think or not content.startswith(opener):
                reply = {**reply, "content": opener + _OPENING.sub("", content, count=1)}
        return reply

    def spans(self, chat: Chat, text: str) -> dict[int, Span]:
        """See `turn_spans`."""
        render = partial(self.render, chat)
        ends = EndTokens(self.special, self.stop_tokens, self.tokenizer.eos_token)
        return turn_spans(render, self.template(chat), chat, text, ends)

    def endings(self, chat: Chat, control: re.Pattern[str]) -> dict[bool, TurnEnding]:
        """How the template ends the chat's plain replies (key False) and tool calls (key True)."""
        features, found = self.features(chat), dict[bool, TurnEnding]()
        for i, reply in enumerate(chat.messages):
            if reply["role"] != "assistant" or (calls := "tool_calls" in reply) in found:
                continue
            if (ending := self._endings.get((features.template, calls))) is None:
                render, eos = partial(self.render, chat), self.tokenizer.eos_token
                inner = features.after_reasoning
                if ending := find_ending(render, chat.messages[:i], reply, control, inner, eos):
                    self._endings[features.template, calls] = ending
                    self.stop_tokens += ending.stop_tokens
            found[calls] = ending or TurnEnding([], "", True)
        return found
