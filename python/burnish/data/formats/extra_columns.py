"""Merges extra columns with a known meaning, such as `context`, into a row's prompt.

Datasets often keep the columns that their messages were built from, so a column whose text is
already in the prompt is skipped.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from burnish.console import Note
from burnish.data.errors import Notify, RowError, short_repr
from burnish.data.formats import media
from burnish.data.formats.convert import (
    COMPLETION_COLUMNS,
    CONTEXT,
    EXTRA_COLUMNS,
    KNOWN,
    QUESTION,
    REASONING,
    SYSTEM,
    Row,
    parse_history,
)
from burnish.data.formats.messages import (
    Chat,
    Message,
    as_parts,
    function_of,
    has_reasoning,
    text_of,
)
from burnish.data.values import is_number, parse_structured

AUDIO = ("audio", "audios")
# Used only if the chat has no user message. Otherwise they are assumed to duplicate it.
FALLBACK_QUESTIONS = ("prompt", "query", "problem")
_IGNORED_IN_COMPARISON = re.compile(
    rf"\s+|<image>|<video>|[{''.join(media.PLACEHOLDERS.values())}]"
)
_TEXT_WINS = "the plain text column, which takes precedence"
# Template variables that hold content, not settings: Cohere's and Granite's, and SmolLM3's.
_CONTENT_VARIABLES = ("documents", "custom_instructions", "xml_tools", "python_tools")
# Columns that only the user knows how to format, and the column to map each one to.
_NEEDS_MAPPING = dict.fromkeys(("choices", "options", "schema"), "context") | dict.fromkeys(
    ("cot", "complex_cot", "chain_of_thought"), "reasoning"
)
_PROSE_WORDS = 10
_MAX_COMPARED = 100  # strings per column, since each costs a search of the prompt


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([v for k, v in value.items() if k not in ("role", "from", "type")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def is_contained(value: Any, rendered: str) -> bool:
    """Whether all strings in `value` occur in `rendered`, ignoring whitespace."""
    texts = [text for text in islice(_texts(value), _MAX_COMPARED) if text not in rendered]
    stripped = _IGNORED_IN_COMPARISON.sub("", rendered) if texts else ""
    return all(_IGNORED_IN_COMPARISON.sub("", text) in stripped for text in texts)


def _text(row: Row, name: str) -> str:
    items = row[name] if isinstance(row[name], list | tuple) else [row[name]]
    texts = [media.text_in(item) for item in items]
    if None in texts:
        raise RowError(
            f"the column {name!r} is {short_repr(row[name])}, whose text is not in the prompt. "
            "Make it a string or a list of strings, or name it in ignore_columns."
        )
    titles = [item.get("title") if isinstance(item, Mapping) else None for item in items]
    return "\n\n".join(f"{a}\n{b}" if a else str(b) for a, b in zip(titles, texts, strict=True))


def _unusable_column(name: str, where: str) -> RowError:
    return RowError(
        f"the column {name!r} would not be trained on, as it cannot be added to {where}. Put it in "
        "the text, give the row as messages, or name the column in ignore_columns."
    )


def _added_note(name: str) -> Note:
    return Note(
        f"the column {name!r} was added to the prompt. To leave it out, name it in ignore_columns."
    )


def _notify_added(name: str, notify: Notify) -> None:
    if name in QUESTION:
        notify(
            f"the column {name!r} differs from the prompt, and was added to it. If it is only "
            "another wording, name it in ignore_columns."
        )
    else:
        notify(_added_note(name))


def _reasoning_column(row: Row, rendered: str) -> str | None:
    """The column with reasoning to add. A single word, such as "on" or "high", is a setting."""
    names = (n for n in REASONING if isinstance(row.get(n), str) and len(row[n].split(None, 1)) > 1)
    return next((name for name in names if not is_contained(row[name], rendered)), None)


def _joined_content(messages: list[Message]) -> str:
    return "\n".join(text_of(message["content"]) for message in messages)


def _add_system(chat: Chat, row: Row, name: str) -> bool:
    first = chat.messages[0]
    has_system = first["role"] in ("system", "developer")
    content = text_of(first["content"])
    # For templates without a system role, datasets prepend it to the first user message.
    if is_contained(row[name], content if has_system else content[: 2 * len(str(row[name]))]):
        return False
    if has_system:
        first["content"] = "\n\n".join(filter(None, (_text(row, name), content)))
    else:
        chat.insert(0, [{"role": "system", "content": _text(row, name)}])
    return True


def _add_question(chat: Chat, row: Row, start: int, notify: Notify) -> None:
    """Adds a user message to a chat that starts with a reply."""
    prompt = _joined_content([m for m in chat.messages if m["role"] != "assistant"])
    for name in (*QUESTION, *FALLBACK_QUESTIONS, *CONTEXT):
        if isinstance(row.get(name), str) and not is_contained(row[name], prompt):
            chat.insert(start, [{"role": "user", "content": row[name]}])
            notify(_added_note(name))
            return


def add_to_chat(chat: Chat, row: Row, notify: Notify) -> None:
    messages = chat.messages
    start = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), 0)
    if messages[start]["role"] == "assistant":
        _add_question(chat, row, start, notify)
    if EXTRA_COLUMNS.isdisjoint(row):
        return
    # Context goes in the row's first user message. In Alpaca rows, history precedes that.
    users = [message for message in messages if message["role"] == "user"]
    user = users[-1 if row.get("is_alpaca") else 0] if users else None
    history = row.get("history")
    if isinstance(history, list) and not is_contained(history, _joined_content(messages)):
        chat.insert(start, parse_history(row))
        _notify_added("history", notify)
    for name in SYSTEM:
        if row.get(name) and _add_system(chat, row, name):
            _notify_added(name, notify)
    for name in (*QUESTION, *CONTEXT):
        if not row.get(name):
            continue
        prompt = _joined_content([m for m in messages if m["role"] != "assistant"])
        if is_contained(row[name], prompt):
            continue
        if user is None:
            raise _unusable_column(name, "a chat with no user message")
        content, addition = user["content"], "\n" * bool(user["content"]) + _text(row, name)
        user["content"] = content + (addition if isinstance(content, str) else as_parts(addition))
        _notify_added(name, notify)
    reply = messages[-1]
    column = _reasoning_column(row, _joined_content([reply]))
    if column and reply["role"] == "assistant" and not has_reasoning(reply):
        reply[REASONING[0]] = row[column]
        notify(
            f"the column {column!r} is trained as the last reply's reasoning. If it is something "
            "else, name it in ignore_columns."
        )


def _tool_names(row: Row) -> list[Any]:
    with suppress(RowError):
        if isinstance(tools := parse_structured(row.get("tools"), "'tools'"), list):
            return [function_of(tool).get("name") for tool in tools if isinstance(tool, dict)]
    return []


def defines_tools_inline(chat: Chat) -> bool:
    """Whether the first message defines the row's tools itself, as in Hermes' data."""
    first = chat.messages[0]
    tools = [function_of(tool) for tool in chat.variables["tools"] if isinstance(tool, dict)]
    terms = [[tool.get("name"), tool.get("description")] for tool in tools]
    is_conclusive = first["role"] == "system" or all(description for _, description in terms)
    return is_conclusive and is_contained(terms, text_of(first["content"]))


def check_variables(chat: Chat, template: str, text: str) -> None:
    """Rejects content in `chat_template_kwargs` that this template does not render."""
    for name in _CONTENT_VARIABLES:
        value = chat.variables.get(name)
        may_be_quoted = name in template and not isinstance(value, str)
        if value and not (may_be_quoted or is_contained(value, text)):
            raise RowError(
                f"the chat template leaves out {name!r} of 'chat_template_kwargs'. Put its text in "
                "the messages, or use the template that it was written for. To train without it, "
                "set allow_dropped_content."
            )


def text_prefix(
    row: Row, text: str, completion: str | None, special: re.Pattern[str] | None, notify: Notify
) -> str:
    """The text to prepend to a plain prompt or, if `completion` is None, to a plain text."""
    if row.get("tools") and not is_contained(_tool_names(row), text):
        raise _unusable_column("tools", "plain text")
    for name in COMPLETION_COLUMNS if completion is None else ():
        if name in row and not is_contained(row[name], text):
            raise _unusable_column(name, _TEXT_WINS)
    if EXTRA_COLUMNS.isdisjoint(row):
        return ""
    if isinstance(row.get("history"), list) and not is_contained(row["history"], text):
        raise _unusable_column("history", "plain text")
    if completion is not None and (unread := _reasoning_column(row, text + completion)):
        raise _unusable_column(unread, "a plain completion")
    added = ""
    for name in (*SYSTEM, *CONTEXT, *QUESTION):
        if not row.get(name) or is_contained(row[name], added + text):
            continue
        if special and special.search(text):
            raise _unusable_column(name, "text that a chat template has rendered")
        if completion is None and name in QUESTION:
            raise _unusable_column(name, _TEXT_WINS)
        added += _text(row, name) + "\n\n"
        _notify_added(name, notify)
    return added


def check_unused_columns(row: Row, texts: list[str], notify: Notify) -> None:
    """Rejects or warns about unknown columns with content that is missing from `texts`."""
    for key in [key for key in row if key not in KNOWN]:
        name, value = str(key).strip().lower(), row[key]
        words = len(value.split(None, _PROSE_WORDS)) if isinstance(value, str) else 0
        is_content = name in _NEEDS_MAPPING and (
            words > 2 or isinstance(value, list) or (name == "choices" and not words)
        )
        if not (is_content or words > _PROSE_WORDS):
            continue
        is_mapped = any(value is row[known] for known in KNOWN.intersection(row))
        if is_mapped or is_contained(value, "\n".join(texts)):
            continue
        fix = f"read it with dataset_columns, as in {_NEEDS_MAPPING.get(name, 'context')}={key}"
        if is_content:
            raise RowError(
                f"the column {key!r} would not be trained on. Write it into the prompt or the "
                f"reply, or {fix}. To train without it, name it in ignore_columns."
            )
        notify(
            f"the column {key!r} holds text that is not trained on. If the model should see it, "
            f"{fix}. If not, name it in ignore_columns."
        )


def check_media(row: Row, reads_images: bool) -> None:
    """Rejects media that the model cannot read, as such rows would teach it to hallucinate."""
    for name in AUDIO if reads_images else (*media.COLUMNS, *AUDIO):
        if name in row and media.is_filled(row[name]):
            fix = "" if name in AUDIO else "Use a vision-language model. "
            raise RowError(
                f"the model cannot read the column {name!r}. {fix}To train on the text alone, "
                "name the column in ignore_columns."
            )


def check_label(row: Row, has_completion: bool) -> None:
    """Rejects a row labeled undesirable. Next to plain text, a number or string is a class."""
    for name in ("label", "kto_tag"):
        if (label := row.get(name)) is None or isinstance(label, list | tuple):
            continue
        is_word = isinstance(label, str) or is_number(label)
        if str(label).strip().lower() in ("false", "0", "0.0") and (has_completion or not is_word):
            raise RowError(
                f"{name!r} is {short_repr(label)}, which marks the completion as undesirable, but "
                "it would be trained on. Train on such rows with `burnish kto`, or leave them out "
                f"with skip_bad_rows. If {name!r} means something else, name it in ignore_columns."
            )
