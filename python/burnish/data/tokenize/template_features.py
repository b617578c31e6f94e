"""Finds out what a chat template takes and prints, by rendering small chats with it."""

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
# The variables with which templates turn reasoning on.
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
    """How a template takes a reply's reasoning."""

    form: str  # a message's key, "part" of its content, or "inline" between <think> tags
    variables: dict[str, Any]  # under which such a reply is generated


def with_reasoning(reply: Message, thought: str, form: str) -> Message:
    content = reply["content"]
    if form in REASONING:
        return {**reply, form: thought}
    if form == "part":
        parts = as_parts(content) if content else []
        return {**reply, "content": [{"type": "thinking", "thinking": thought}, *parts]}
    block = f"<think>\n{thought.strip()}\n</think>\n\n"
    whole = block + content if isinstance(content, str) else as_parts(block) + content
    return {**reply, "content": whole}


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
    """Each is found when it is first needed."""

    def __init__(self, template: str, apply: Callable[..., str]) -> None:
        """`apply` takes messages and the template's variables."""
        self.template, self._apply = template, apply

    def shown(self, messages: list[Message], **variables: Any) -> str:
        """The text, which is empty if the template refuses the chat."""
        try:
            return self._apply(messages, **variables)
        except RowError:
            return ""

    def _chat(self, *messages: Message, **variables: Any) -> str:
        turns = [{**m, "content": as_parts(m["content"])} for m in messages]
        return self.shown(turns if self.needs_parts else list(messages), **variables)

    @cached_property
    def takes_parts(self) -> bool:
        text = self.shown([{"role": "user", "content": [PROBE_PART]}])
        return (
            PROBE_REPLY in text
            and f"'{PROBE_REPLY}'" not in text
            and f'"{PROBE_REPLY}"' not in text
        )

    @cached_property
    def needs_parts(self) -> bool:
        return _QUESTION not in self.shown([_USER]) and self.takes_parts

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Such a template fails on an object, or prints it as Python does."""
        text = self._chat(_USER, _call({"key": PROBE_REPLY}))
        if PROBE_REPLY in text and f"'key': '{PROBE_REPLY}'" not in text:
            return False
        arguments = f'{{"key": "{PROBE_REPLY}"}}'
        return arguments in self._chat(_USER, _call(arguments))

    @cached_property
    def moves_system(self) -> bool:
        """Whether it prints the system message in the last question, and only until the reply."""
        if _RULE in self._chat(_SYSTEM, _USER, _ASSISTANT):
            return False
        prompt = self._chat(_SYSTEM, _USER, add_generation_prompt=True)
        moved = with_system_in_last_question([_SYSTEM, _USER])
        return _RULE in prompt and prompt == self._chat(*moved, add_generation_prompt=True)

    @cached_property
    def reasoning(self) -> Reasoning | None:
        """None if the template knows nothing of reasoning."""
        switches = {
            name: value
            for name, value in THINKING_SWITCHES.items()
            if re.search(rf"\b{name}\b", self.template)
        }
        found = []
        for form, variables in product((*REASONING, "part"), ({}, switches)):
            reply = with_reasoning(_ASSISTANT, _THOUGHT, form)
            text = self._chat(_USER, reply, **variables)
            if _THOUGHT in text and not re.search(f"""['"]{_THOUGHT}['"]""", text):
                found.append(Reasoning(form, variables))
                if text.startswith(self._chat(_USER, add_generation_prompt=True, **variables)):
                    return found[-1]
        if found or "think>" not in self.template:
            return found[0] if found else None
        return Reasoning("inline", switches)

    def _reasoned(self, form: str) -> str:
        """A reply with reasoning, and its header."""
        variables = self.reasoning.variables if self.reasoning else {}
        text = self._chat(_USER, with_reasoning(_ASSISTANT, _THOUGHT, form), **variables)
        return text.partition(_QUESTION)[2]

    @cached_property
    def after_reasoning(self) -> str:
        """What it prints between a reply's reasoning and its answer."""
        if not self.reasoning:
            return ""
        return self._reasoned(self.reasoning.form).partition(_THOUGHT)[2].partition(PROBE_REPLY)[0]

    @cached_property
    def reads_inline_reasoning(self) -> bool:
        """Otherwise it takes <think> tags in a reply for part of the answer."""
        turn = self._reasoned("inline")
        return "</think>" in self.template and turn.count("<think>") == turn.count("</think>") <= 1

    @cached_property
    def opens_think(self) -> bool:
        """Whether it prints <think> itself before a reply that has reasoning inline."""
        return self._reasoned("inline").count("<think>") > 1

    @cached_property
    def think_opener(self) -> str:
        """The <think> tag and its white space, if the generation prompt ends with them."""
        variables = self.reasoning.variables if self.reasoning else {}
        prompt = self._chat(_USER, add_generation_prompt=True, **variables)
        found = re.search(r"<think>\s*\Z", prompt)
        return found[0] if found else ""

    def turn_markers(self, added: re.Pattern[str], special: re.Pattern[str]) -> set[str]:
        """The tokens that open and close turns. Those within a reply, as around a call, are not."""
        result = {"role": "tool", "content": _RULE, "tool_call_id": _CALL_ID, "name": "burnish"}
        call = _call("{}" if self.takes_arguments_as_text else {})
        called, answered = self._chat(_USER, call).rstrip(), self._chat(_USER, call, result)
        between = self._chat(_USER, _ASSISTANT, _USER, _ASSISTANT).partition(_QUESTION)[2]
        return {
            *added.findall(between),
            *special.findall(self._chat(_SYSTEM, _USER, _ASSISTANT)),
            *(token for token in special.findall(called)[-1:] if called.endswith(token)),
            *special.findall(answered[len(called) :] if answered.startswith(called) else ""),
        } - {"<think>", "</think>"}
