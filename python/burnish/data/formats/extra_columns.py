"""Reads the columns beside a row's shape that have a known meaning, such as `context`.

Data sets often keep the columns that their messages were made from, so one whose text is in the
prompt already adds nothing.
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
    history_of,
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
# These stand in for a missing question. Beside one, they are taken for a copy of it.
SPARE_QUESTIONS = ("prompt", "query", "problem")
_LAYOUT = re.compile(rf"\s+|<image>|<video>|[{''.join(media.PLACEHOLDERS.values())}]")
_IN_PREFERENCE = "the column of plain text, which is read in preference"
# Template variables that hold content, not settings: Cohere's and Granite's, and SmolLM3's.
_CONTENT_VARIABLES = ("documents", "custom_instructions", "xml_tools", "python_tools")
# Content whose wording in a prompt or a reply only the user knows, and the column to read it as.
_UNPLACED = dict.fromkeys(("choices", "options", "schema"), "context") | dict.fromkeys(
    ("cot", "complex_cot", "chain_of_thought"), "reasoning"
)
_PROSE_WORDS = 10
_MAX_COMPARED = 100  # of a column's texts, as each is a search of the whole prompt


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([v for k, v in value.items() if k not in ("role", "from", "type")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def is_contained(value: Any, said: str) -> bool:
    """Whether all of a column's text is in `said`, white space aside. A number has no text."""
    texts = [text for text in islice(_texts(value), _MAX_COMPARED) if text not in said]
    squeezed = _LAYOUT.sub("", said) if texts else ""
    return all(_LAYOUT.sub("", text) in squeezed for text in texts)


def _text(row: Row, name: str) -> str:
    items = row[name] if isinstance(row[name], list | tuple) else [row[name]]
    texts = [media.text_in(item) for item in items]
    if None in texts:
        raise RowError(
            f"the column {name!r} is {short_repr(row[name])}, whose text is not in the prompt. Make it "
            "a string or a list of strings, or name it in ignore_columns."
        )
    titles = [item.get("title") if isinstance(item, Mapping) else None for item in items]
    return "\n\n".join(f"{a}\n{b}" if a else str(b) for a, b in zip(titles, texts, strict=True))


def _unplaced(name: str, where: str) -> RowError:
    return RowError(
        f"the column {name!r} would not be trained on, as it has no place in {where}. Put it in "
        "the text, give the row as messages, or name the column in ignore_columns."
    )


def _added(name: str) -> Note:
    return Note(
        f"the column {name!r} was added to the prompt. To leave it out, name it in ignore_columns."
    )


def _report(name: str, notify: Notify) -> None:
    if name in QUESTION:
        notify(
            f"the column {name!r} differs from the prompt, and was added to it. If it is only "
            "another wording, name it in ignore_columns."
        )
    else:
        notify(_added(name))


def _reasoning_column(row: Row, said: str) -> str | None:
    """One word, such as "on" or "high", is a setting."""
    names = (n for n in REASONING if isinstance(row.get(n), str) and len(row[n].split(None, 1)) > 1)
    return next((name for name in names if not is_contained(row[name], said)), None)


def _said(messages: list[Message]) -> str:
    return "\n".join(text_of(message["content"]) for message in messages)


def _add_system(chat: Chat, row: Row, name: str) -> bool:
    first = chat.messages[0]
    has_own = first["role"] in ("system", "developer")
    own = text_of(first["content"])
    # For a template with no system role, data sets put it at the start of the first question.
    if is_contained(row[name], own if has_own else own[: 2 * len(str(row[name]))]):
        return False
    if has_own:
        first["content"] = "\n\n".join(filter(None, (_text(row, name), own)))
    else:
        chat.insert(0, [{"role": "system", "content": _text(row, name)}])
    return True


def _add_question(chat: Chat, row: Row, start: int, notify: Notify) -> None:
    """To a chat that opens with a reply."""
    asked = _said([m for m in chat.messages if m["role"] != "assistant"])
    for name in (*QUESTION, *SPARE_QUESTIONS, *CONTEXT):
        if isinstance(row.get(name), str) and not is_contained(row[name], asked):
            chat.insert(start, [{"role": "user", "content": row[name]}])
            notify(_added(name))
            return


def add_to_chat(chat: Chat, row: Row, notify: Notify) -> None:
    messages = chat.messages
    start = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), 0)
    if messages[start]["role"] == "assistant":
        _add_question(chat, row, start, notify)
    if EXTRA_COLUMNS.isdisjoint(row):
        return
    # It comes before every reply of the row's own. Alpaca's history is in the messages already.
    users = [message for message in messages if message["role"] == "user"]
    user = users[-1 if row.get("is_alpaca") else 0] if users else None
    if isinstance(row.get("history"), list) and not is_contained(row["history"], _said(messages)):
        chat.insert(start, history_of(row))
        _report("history", notify)
    for name in SYSTEM:
        if row.get(name) and _add_system(chat, row, name):
            _report(name, notify)
    for name in (*QUESTION, *CONTEXT):
        if not row.get(name):
            continue
        if is_contained(row[name], _said([m for m in messages if m["role"] != "assistant"])):
            continue
        if user is None:
            raise _unplaced(name, "a chat with no user's turn")
        own, more = user["content"], "\n" * bool(user["content"]) + _text(row, name)
        user["content"] = own + (more if isinstance(own, str) else as_parts(more))
        _report(name, notify)
    reply = messages[-1]
    column = _reasoning_column(row, _said([reply]))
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
    words = [[tool.get("name"), tool.get("description")] for tool in tools]
    is_telling = first["role"] == "system" or all(description for _, description in words)
    return is_telling and is_contained(words, text_of(first["content"]))


def check_variables(chat: Chat, template: str, text: str) -> None:
    """Refuses content in `chat_template_kwargs` that was written for another template."""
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
    """What goes before a plain prompt, or before a whole text if there is no `completion`."""
    if row.get("tools") and not is_contained(_tool_names(row), text):
        raise _unplaced("tools", "plain text")
    for name in COMPLETION_COLUMNS if completion is None else ():
        if name in row and not is_contained(row[name], text):
            raise _unplaced(name, _IN_PREFERENCE)
    if EXTRA_COLUMNS.isdisjoint(row):
        return ""
    if isinstance(row.get("history"), list) and not is_contained(row["history"], text):
        raise _unplaced("history", "plain text")
    if completion is not None and (unread := _reasoning_column(row, text + completion)):
        raise _unplaced(unread, "a plain completion")
    added = ""
    for name in (*SYSTEM, *CONTEXT, *QUESTION):
        if not row.get(name) or is_contained(row[name], added + text):
            continue
        if special and special.search(text):
            raise _unplaced(name, "text that a chat template has rendered")
        if completion is None and name in QUESTION:
            raise _unplaced(name, _IN_PREFERENCE)
        added += _text(row, name) + "\n\n"
        _report(name, notify)
    return added


def check_unused_columns(row: Row, texts: list[str], notify: Notify) -> None:
    """Of the columns that no shape reads, finds those that hold content which `texts` lack."""
    for key in [key for key in row if key not in KNOWN]:
        name, value = str(key).strip().lower(), row[key]
        words = len(value.split(None, _PROSE_WORDS)) if isinstance(value, str) else 0
        is_content = name in _UNPLACED and (
            words > 2 or isinstance(value, list) or (name == "choices" and not words)
        )
        if not (is_content or words > _PROSE_WORDS):
            continue
        is_mapped = any(value is row[known] for known in KNOWN.intersection(row))
        if is_mapped or is_contained(value, "\n".join(texts)):
            continue
        fix = f"read it with dataset_columns, as in {_UNPLACED.get(name, 'context')}={key}"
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
    """An answer about an image that the model never sees teaches it to make things up."""
    for name in AUDIO if reads_images else (*media.COLUMNS, *AUDIO):
        if name in row and media.is_filled(row[name]):
            fix = "" if name in AUDIO else "Use a vision-language model. "
            raise RowError(
                f"the model cannot read the column {name!r}. {fix}To train on the text alone, "
                "name the column in ignore_columns."
            )


def check_label(row: Row, has_answer: bool) -> None:
    """Refuses a row that is marked as bad. Beside plain text, a number or a word is a class."""
    for name in ("label", "kto_tag"):
        if (label := row.get(name)) is None or isinstance(label, list | tuple):
            continue
        is_word = isinstance(label, str) or is_number(label)
        if str(label).strip().lower() in ("false", "0", "0.0") and (has_answer or not is_word):
            raise RowError(
                f"{name!r} is {short_repr(label)}, which marks the answer as bad, but it would be "
                "imitated. Train on such rows with `burnish kto`, or leave them out with "
                f"skip_bad_rows. If {name!r} means something else, name it in ignore_columns."
            )
