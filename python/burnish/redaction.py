"""Keeps secrets out of messages, run records and trackers.

A value is shown only if Burnish accepts it and acts on it. A value that is rejected, misplaced or
meant for another tool is identified by its key and location. URLs are shown without credentials.
"""

import re
from collections.abc import Mapping
from numbers import Real
from os import PathLike
from typing import Any

_REDACTED = "***"
# Options that hold another tool's settings, each with the keys that are safe to show. What a
# DeepSpeed config sets is recorded as Burnish's own options.
_LOAD_KEYS = ("dtype", "torch_dtype", "revision", "device", "device_map", "mtp", "load_in_4bit")
_SHOWN_KEYS = {
    "deepspeed": (),
    "model_init_kwargs": (*_LOAD_KEYS, "load_in_8bit"),
    "teacher_model_init_kwargs": (*_LOAD_KEYS, "load_in_8bit"),
}
# In any other mapping, such as chat_template_kwargs, only keys like these are redacted.
_CREDENTIAL = re.compile(
    r"key$|key_id|secret|passw|credential|authorization|storage_options|headers"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!image_)(?<!video_)token$",
    re.IGNORECASE,
)
_URL = re.compile(r"(?<=\w:)(/+)([^\s'\"<>]+)")  # pathlib collapses // into /.
_USER = re.compile(r"[^/:]*:(?!\d*/).*@|[^/]*@")  # A password may contain a slash.
_UNQUOTED = re.compile(r"""(?:[^'"]|'(?:<[a-z ]+>|\W)')*""")


def redact_urls(text: str) -> str:
    """Removes the user, password and query from every URL in `text`."""

    def clean(url: re.Match[str]) -> str:
        slashes, rest = url.groups()
        if user := _USER.match(rest):
            rest = f"{_REDACTED}@{rest[user.end() :]}"
        address, _, query = rest.partition("?")
        if "=" not in query:
            return slashes + rest
        return f"{slashes}{address}?{_REDACTED}{query[len(query.rstrip('.,:;)')) :]}"

    return _URL.sub(clean, text)


def strip_quoted_input(message: str) -> str:
    """Truncates a parser's error where it first quotes more than one symbol of its input."""
    start = _UNQUOTED.match(message)
    return start[0].rstrip(" :,") if start else ""


def safe_key_name(key: Any) -> str:
    """Truncates a key at its first unusual character, as a typo may have joined it to a value."""
    name, *rest = re.split(r"[^\w.-]", str(key), maxsplit=1)
    return name[:80] + "..." * bool(rest)


def describe_type(value: Any) -> str:
    """Describes a rejected value without revealing it."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    for kind, description in (
        (str, "text"),
        (Real, "a number"),
        (Mapping, "an object"),
        (list | tuple | set, "a list"),
    ):
        if isinstance(value, kind):
            return description
    return f"of type {type(value).__name__}"


def redact_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options in a form that is safe to print, save or upload."""
    return {name: _redact(value, _SHOWN_KEYS.get(name)) for name, value in options.items()}


def _redact(value: Any, shown_keys: tuple[str, ...] | None = None) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _keys_only(item)
            if (_CREDENTIAL.search(str(key)) if shown_keys is None else key not in shown_keys)
            else _redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact(item) for item in value]
    if not isinstance(value, str | PathLike):
        return value
    is_inline = shown_keys is not None and "{" in str(value)  # inline JSON, not a path
    return _REDACTED if is_inline else redact_urls(str(value))


def _keys_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _keys_only(item) for key, item in value.items()}
    return value if value is None or isinstance(value, bool) else _REDACTED
