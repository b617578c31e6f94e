"""Finds the parts of a chat that its template drops.

A copy of the chat is rendered with a numbered marker in each part. One scan of the output shows
which are missing, however the template trims, quotes or reorders them, and no part can match by
coincidence.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from burnish.data.formats.convert import REASONING
from burnish.data.formats.messages import Chat, Message

# Digits survive case changes and any quoting.
_PREFIX = "90461827"
_MARK = re.compile(_PREFIX + r"(\d{9})")
_MAX_SIGNATURES = 10_000
_TOOL_KEYS = {"tools": "tools", "functions": "tools", "function_calls": "call"}


class ChatPart(NamedTuple):
    message: int  # -1 for the row's tools
    # "content", "reasoning", "call" or "tools"; or "instructions" for a reply that is printed
    # before the system message or the tools that it was generated from
    kind: str


class _Marker:
    def __init__(self, tags: re.Pattern[str]) -> None:
        self.tags = tags
        self.parts: list[ChatPart] = []

    def mark(self, part: ChatPart) -> str:
        self.parts.append(part)
        return f"{_PREFIX}{len(self.parts) - 1:09}"

    def text(self, text: Any, part: ChatPart) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        return f"{self.mark(part)}{text.strip()} {self.mark(part)}"

    def reply(self, text: str, number: int) -> str:
        """Templates split replies at tags, so each section is marked. The last is the content."""
        *sections, content = self.tags.split(text)
        sections[::2] = [
            self.text(section, ChatPart(number, "reasoning")) for section in sections[::2]
        ]
        return "".join(sections) + str(self.text(content, ChatPart(number, "content")))

    def arguments(self, value: Any, part: ChatPart) -> Any:
        if isinstance(value, dict):
            return {f"{k}{self.mark(part)}": self.arguments(v, part) for k, v in value.items()}
        if isinstance(value, list):
            return [self.arguments(item, part) for item in value]
        return self.text(value, part)

    def function(self, given: Any, part: ChatPart) -> Any:
        """Marks a tool call or definition, which may be nested under 'function'."""
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("function"), dict):
            return {**given, "function": self.function(given["function"], part)}
        marked = dict(given)
        if isinstance(given.get("name"), str):
            marked["name"] += self.mark(part)
        for key in given.keys() & {"description", "arguments"}:
            marked[key] = self.arguments(given[key], part)
        schema = given.get("parameters")
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            named = {f"{k}{self.mark(part)}": v for k, v in schema["properties"].items()}
            marked["parameters"] = {**schema, "properties": named}
        return marked

    def functions(self, given: Any, part: ChatPart) -> Any:
        if isinstance(given, list):
            return [self.function(item, part) for item in given]
        return self.text(given, part)

    def content(self, content: Any, number: int, is_reply: bool) -> Any:
        if isinstance(content, str):
            if is_reply:
                return self.reply(content, number)
            return self.text(content, ChatPart(number, "content"))
        parts = [dict(part) for part in content]
        for part in parts:
            if isinstance(part.get("text"), str):
                part["text"] = self.content(part["text"], number, is_reply)
            elif "thinking" in part:
                part["thinking"] = self.text(part["thinking"], ChatPart(number, "reasoning"))
        return parts

    def message(self, message: Message, number: int) -> Message:
        is_reply = message["role"] == "assistant"
        marked = {**message, "content": self.content(message["content"], number, is_reply)}
        for key, value in message.items():
            if key in REASONING and is_reply:
                marked[key] = self.text(value, ChatPart(number, "reasoning"))
            elif key == "tool_calls" or key in _TOOL_KEYS:
                marked[key] = self.functions(value, ChatPart(number, _TOOL_KEYS.get(key, "call")))
        return marked


def _role_signature(chat: Chat, text: str) -> tuple[str, ...] | None:
    """The chat's roles, if all its messages are plain and occur in `text` in order."""
    if chat.variables["tools"]:
        return None
    at, roles = 0, [repr(chat.variables)]
    for message in chat.messages:
        if len(message) > 2 or not isinstance(content := message["content"], str):
            return None
        content = content.strip()
        if (at := text.find(content, at)) < 0:
            return None
        at += len(content)
        roles.append(message["role"] + "?" * (not content))
    return tuple(roles)


class CoverageChecker:
    def __init__(
        self, render: Callable[[Chat, list[Message]], str], special: re.Pattern[str]
    ) -> None:
        self._render = render
        self._tags = re.compile(f"(</?think>|{special.pattern})")
        # Signatures known to render completely, which spares most chats the second rendering.
        self._complete: set[tuple[str, ...]] = set()

    def missing(self, chat: Chat, text: str) -> list[ChatPart]:
        """The parts that are missing from `text`, the rendered chat."""
        if (signature := _role_signature(chat, text)) in self._complete:
            return []
        marker = _Marker(self._tags)
        tools = marker.functions(chat.variables["tools"], ChatPart(-1, "tools"))
        messages = [marker.message(message, i) for i, message in enumerate(chat.messages)]
        marked = self._render(replace(chat, variables=chat.variables | {"tools": tools}), messages)
        offsets: dict[int, int] = {}
        for found in _MARK.finditer(marked):
            offsets.setdefault(int(found[1]), found.start())
        first = 0 if messages[0]["role"] == "system" else -1
        present = [(part, offsets[n]) for n, part in enumerate(marker.parts) if n in offsets]
        instructions_end = max((at for part, at in present if part.message <= first), default=0)
        missing = [part for n, part in enumerate(marker.parts) if n not in offsets] + [
            ChatPart(part.message, "instructions")
            for part, at in present
            if at < instructions_end and part.message >= 0
            if messages[part.message]["role"] == "assistant"
        ]
        if signature and not missing and len(self._complete) < _MAX_SIGNATURES:
            self._complete.add(signature)
        return list(dict.fromkeys(missing))
