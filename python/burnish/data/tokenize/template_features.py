"""Detects what a chat template accepts and prints, by rendering small probe chats."""

import re
from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from burnish.data.errors import RowError
from burnish.data.formats.convert import REASONING
from burnish.data.formats.messages import Message, as_parts

PROBE_REPLY = "BurnishReply"
PROBE_PART = {"type": "text", "text": PROBE_REPLY}
# Template variables that enable reasoning.
THINKING_SWITCHES: dict[str, Any] = {
    "enable_thinking": True,
    "thinking": True,
    "thinking_mode": "thinking",
}

_QUESTION, _THOUGHT, _RULE = "BurnishQuestion", "BurnishThought", "BurnishRule"
_SYSTEM: Message = {"role": "system", "content": _RULE}
_USER: Message = {"role": "user", "content": _QUESTION}
_ASSISTANT: Message = {"role": "assistant", "content": PROBE_REPLY}
_CALL_ID = "burnish00"  # Mistral's templates want nine characters.


class Reasoning(NamedTuple):
    """How a template expects a reply's reasoning."""

    form: str  # a message key, a content "part", or "inline" in <think> tags
    variables: dict[str, Any]  # those that enable it


def with_reasoning(reply: Message, reasoning: str, form: str) -> Message:
    content = reply["content"]
    if form in REASONING:
        return {**reply, form: reasoning}
    if form == "part":
        parts = as_parts(content) if content else []
        return {**reply, "content": [{"type": "thinking", "thinking": reasoning}, *parts]}
    block = f"<think>\n{reasoning.strip()}\n</think>\n\n"
    combined = block + content if isinstance(content, str) else as_parts(block) + content
    return {**reply, "content": combined}


def with_system_in_last_question(messages: list[Message]) -> list[Message]:
    system, *rest = messages
    at = max((i for i, message in enumerate(rest) if message["role"] == "user"), default=None)
    if at is None or not all(isinstance(m["content"], str) for m in (system, rest[at])):
        return messages
    rest[at] = {**rest[at], "content": f"{system['content']}\n\n{rest[at]['content']}"}
    return rest


def _call(arguments: Any) -> Message:
    function = {"name": "burnish", "arguments": arguments}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class TemplateFeatures:
    """Each feature is probed on first use."""

    def __init__(self, template: str, apply: Callable[..., str]) -> None:
        """`apply` takes messages and the template's variables."""
        self.template, self._apply = template, apply

    def try_render(self, messages: list[Message], **variables: Any) -> str:
        """The rendered text, or an empty string if the template rejects the chat."""
        try:
            return self._apply(messages, **variables)
        except RowError:
            return ""

    def _render_chat(self, *messages: Message, **variables: Any) -> str:
        turns = [{**m, "content": as_parts(m["content"])} for m in messages]
        return self.try_render(turns if self.needs_parts else list(messages), **variables)

    @cached_property
    def takes_parts(self) -> bool:
        text = self.try_render([{"role": "user", "content": [PROBE_PART]}])
        return (
            PROBE_REPLY in text
            and f"'{PROBE_REPLY}'" not in text
            and f'"{PROBE_REPLY}"' not in text
        )

    @cached_property
    def needs_parts(self) -> bool:
        return _QUESTION not in self.try_render([_USER]) and self.takes_parts

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether tool arguments must be JSON text, as a dict would fail or print as Python."""
        text = self._render_chat(_USER, _call({"key": PROBE_REPLY}))
        if PROBE_REPLY in text and f"'key': '{PROBE_REPLY}'" not in text:
            return False
        arguments = f'{{"key": "{PROBE_REPLY}"}}'
        return arguments in self._render_chat(_USER, _call(arguments))

    @cached_property
    def moves_system(self) -> bool:
        """Whether it moves the system message to the last user turn, but only in a prompt."""
        if _RULE in self._render_chat(_SYSTEM, _USER, _ASSISTANT):
            return False
        prompt = self._render_chat(_SYSTEM, _USER, add_generation_prompt=True)
        moved = with_system_in_last_question([_SYSTEM, _USER])
        return _RULE in prompt and prompt == self._render_chat(*moved, add_generation_prompt=True)

    @cached_property
    def reasoning(self) -> Reasoning | None:
        """None if the template does not support reasoning."""
        switches = {
            name: value
            for name, value in THINKING_SWITCHES.items()
            if re.search(rf"\b{name}\b", self.template)
        }
        found = []
        for form, variables in product((*REASONING, "part"), ({}, switches)):
            reply = with_reasoning(_ASSISTANT, _THOUGHT, form)
            text = self._render_chat(_USER, reply, **variables)
            if _THOUGHT in text and not re.search(f"""['"]{_THOUGHT}['"]""", text):
                found.append(Reasoning(form, variables))
                if text.startswith(
                    self._render_chat(_USER, add_generation_prompt=True, **variables)
                ):
                    return found[-1]
        if found or "think>" not in self.template:
            return found[0] if found else None
        return Reasoning("inline", switches)

    def _render_reasoning(self, form: str) -> str:
        """Renders a reply that has reasoning, including its role header."""
        variables = self.reasoning.variables if self.reasoning else {}
        text = self._render_chat(_USER, with_reasoning(_ASSISTANT, _THOUGHT, form), **variables)
        return text.partition(_QUESTION)[2]

    @cached_property
    def after_reasoning(self) -> str:
        """What it prints between a reply's reasoning and its content."""
        if not self.reasoning:
            return ""
        return (
            self._render_reasoning(self.reasoning.form)
            .partition(_THOUGHT)[2]
            .partition(PROBE_REPLY)[0]
        )

    @cached_property
    def reads_inline_reasoning(self) -> bool:
        """Whether it parses <think> tags in a reply, rather than treating them as content."""
        turn = self._render_reasoning("inline")
        return "</think>" in self.template and turn.count("<think>") == turn.count("</think>") <= 1

    @cached_property
    def opens_think(self) -> bool:
        """Whether it prints <think> itself before a reply that has reasoning inline."""
        return self._render_reasoning("inline").count("<think>") > 1

    @cached_property
    def think_opener(self) -> str:
        """The <think> tag and its whitespace, if the generation prompt ends with them."""
        variables = self.reasoning.variables if self.reasoning else {}
        prompt = self._render_chat(_USER, add_generation_prompt=True, **variables)
        found = re.search(r"<think>\s*\Z", prompt)
        return found[0] if found else ""

    def turn_markers(self, added: re.Pattern[str], special: re.Pattern[str]) -> set[str]:
        """The tokens that open and close turns, but not those inside a reply, as around a call."""
        result = {"role": "tool", "content": _RULE, "tool_call_id": _CALL_ID, "name": "burnish"}
        call = _call("{}" if self.takes_arguments_as_text else {})
        called = self._render_chat(_USER, call).rstrip()
        with_result = self._render_chat(_USER, call, result)
        between = self._render_chat(_USER, _ASSISTANT, _USER, _ASSISTANT).partition(_QUESTION)[2]
        return {
            *added.findall(between),
            *special.findall(self._render_chat(_SYSTEM, _USER, _ASSISTANT)),
            *(token for token in special.findall(called)[-1:] if called.endswith(token)),
            *special.findall(with_result[len(called) :] if with_result.startswith(called) else ""),
        } - {"<think>", "</think>"}
