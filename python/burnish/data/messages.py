"""Reads a row's messages, in any tool's words, as a chat that a template can take."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from burnish.data.faults import Notify, RowError, brief
from burnish.data.media import COLUMNS, STAND_INS, kind_of
from burnish.data.shapes import folded
from burnish.data.values import flag_of, parsed, string_of

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
_FLAGS = ("weight", "train", "training", "loss", "masked")
_KEYS = frozenset(
    ("role", "content", "from", "value", "name", "tool_calls", "function_call", *REASONING, *_FLAGS)
)
_SPEAKERS = {"human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)
_RESULTS = ("observation", "tool_response", "function_response", "ipython")
_CALLS = ("function_call", "tool_call", "function")
# Arguments of apply_chat_template itself: a row may set a template's variables, but not these.
_NOT_VARIABLES = re.compile(
    r"chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs|padding"
    r"|truncation|max_length|return_(tensors|dict|assistant_tokens_mask)|sanitize_control_tokens"
)


@dataclass
class Chat:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # the template's, with `tools`
    prompt_turns: int | None = None
    untrained: set[int] = field(default_factory=set)  # the messages whose flag is off

    def count_media(self) -> int:
        contents = (m["content"] for m in self.messages if isinstance(m["content"], list))
        parts = (part for content in contents for part in content)
        return sum(bool(kind_of(part)) or part["text"] in STAND_INS.values() for part in parts)


def _role(message: Message, name: str, notify: Notify, is_own: Callable[[str], bool]) -> str:
    given = message.get("role")
    if not isinstance(given, str):
        raise RowError(f"the 'role' of {name} is {brief(given)}. Make it a string.")
    role = given.strip().lower()
    if role in _SPEAKERS:
        notify("roles such as 'human' and 'gpt' were read as 'user' and 'assistant'.")
        return _SPEAKERS[role]
    return given if role not in ROLES and is_own(given) else role


def _calls_in(content: Any, name: str) -> Message:
    """A message of its own that holds calls, after any reasoning, as a reply that makes them."""
    thought = ""
    if isinstance(content, str) and "</think>" in content:
        thought, mark, content = content.partition("</think>")
        thought += mark
    calls = parsed(content, f"the function call in {name}")
    calls = calls if isinstance(calls, list) else [calls]
    functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
    if not calls or not all(isinstance(f, dict) and "name" in f for f in functions):
        raise RowError(f"{name} is a function call. Give its 'name' and 'arguments' as JSON.")
    made = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": thought, "tool_calls": made}


def _content(message: Message, name: str) -> Any:
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        for part in [p for p in content if isinstance(p, dict) and p.get("type") in REASONING]:
            thought = string_of(part.get(part["type"], part.get("text")), f"reasoning in {name}")
            message[REASONING[0]] = message.get(REASONING[0], "") + thought
            content = [other for other in content if other is not part]
        if all(kind_of(p) or (isinstance(p, dict) and type(p.get("text")) is str) for p in content):
            return content or ""
    if message["role"] == "tool" and isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        raise RowError(f"the 'content' of {name} has a part that is not text. Remove it.")
    return string_of(content, f"the 'content' of {name}")


def _message(
    given: Any, name: str, before: list[Message], notify: Notify, is_own: Callable[[str], bool]
) -> Message:
    if not isinstance(given, Mapping):
        raise RowError(f"{name} is {brief(given)}. Make it an object with 'role' and 'content'.")
    plain = len(given) == 2 and given.get("role") in ROLES and type(given.get("content")) is str
    if plain and given["content"].strip():
        return dict(given)
    message = {
        key: value
        for key, value in folded(given, _KEYS).items()
        if value is not None and (key in _KEYS or str(key).strip().lower() not in _KEYS)
    }
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    message["role"] = role = _role(message, name, notify, is_own)
    answers_a_call = "name" in message or bool(before and before[-1].get("tool_calls"))
    if not is_own(role):
        if role in _RESULTS or (role == "function" and answers_a_call):
            message["role"] = "tool"
        elif role in _CALLS:
            message |= _calls_in(message.get("content"), name)
    if "function_call" in message and not message.get("tool_calls"):
        message["tool_calls"] = _calls_in(message.pop("function_call"), name)["tool_calls"]
    if isinstance(calls := message.get("tool_calls", []), str) and calls[:1] in ("[", ""):
        message["tool_calls"] = calls = parsed(calls, f"the 'tool_calls' of {name}") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise RowError(f"the 'tool_calls' of {name} is {brief(calls)}. Give an array of objects.")
    if not calls:
        message.pop("tool_calls", None)  # Some templates ask only whether the key is there.
    message["content"] = content = _content(message, name)
    if isinstance(content, str) and not content.strip() and not calls:
        notify("a message is empty. Fill it in or remove the row.")
    return message


def messages_of(
    row: Mapping[str, Any],
    column: str,
    notify: Notify,
    is_own: Callable[[str], bool] = lambda _: False,
) -> list[Message]:
    """`is_own` tells the unusual roles that the template knows, which then stay as they are."""
    turns = row[column]
    if not isinstance(turns, list | tuple) or not turns:
        raise RowError(f"{column!r} is {brief(turns)}. Give an array of one or more messages.")
    messages: list[Message] = []
    for i, given in enumerate(turns):
        message = _message(given, f"{column}[{i}]", messages, notify, is_own)
        was_call = "tool_calls" in message and "tool_calls" not in given and not message["content"]
        last = messages[-1] if messages else {}
        joins = was_call and "function_call" not in given and last.get("role") == "assistant"
        # One message has one flag.
        if joins and all(last.get(key) == message.get(key) for key in _FLAGS):
            last["tool_calls"] = [*last.get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def _json_column(row: Mapping[str, Any], name: str, kind: type) -> Any:
    value = parsed(row.get(name), repr(name))
    if value is not None and not isinstance(value, kind):
        raise RowError(f"{name!r} is {brief(value)}. Make it {brief(kind([(0, 0)]))}.")
    return value or kind()


def _read_flags(chat: Chat, labels: Any) -> None:
    """Takes each message's flag off it. A row's list has one for each reply or each message."""
    for i, message in enumerate(chat.messages):
        for key in _FLAGS if len(message) > 2 else ():
            off, name = key == "masked", f"the {key!r} of message {i}"
            if key in message and flag_of(message.pop(key), name) == off:
                chat.untrained.add(i)
    if not isinstance(labels, list | tuple):
        return
    replies = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if len(labels) not in (len(replies), len(chat.messages)):
        raise RowError(
            f"'label' has {len(labels)} values for {len(replies)} replies. Give one for each."
        )
    flagged = replies if len(labels) == len(replies) else range(len(labels))
    for i, label in zip(flagged, labels, strict=True):
        if not flag_of(label, "a value of 'label'"):
            chat.untrained.add(i)


def chat_of(
    row: Mapping[str, Any], shape: str, notify: Notify, is_own: Callable[[str], bool]
) -> Chat:
    for column in ("system", *COLUMNS):
        if row.get(column) is not None:
            notify(f"the column {column!r} is not used. Only what is in the messages is trained.")
    chat = Chat([], dict(_json_column(row, "chat_template_kwargs", dict)))
    for column in ["messages"] if shape == "messages" else ["prompt", "completion"]:
        if column == "completion":
            chat.prompt_turns = len(chat.messages)
        chat.messages += messages_of(row, column, notify, is_own)
    _read_flags(chat, row.get("label") if shape == "messages" else None)
    for key in chat.variables:
        if _NOT_VARIABLES.fullmatch(str(key)):
            raise RowError(f"'chat_template_kwargs' may not set {key!r}. Remove that key.")
    chat.variables.setdefault("tools", _json_column(row, "tools", list) or None)
    return chat
