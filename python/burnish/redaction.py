"""Keeps secrets out of messages, run records and trackers.

The rule: a value is shown only once Burnish has accepted it and acts on it. A value that is
refused, misplaced or meant for another tool is named by its key and place. What is shown loses the
credentials in its URLs.
"""

import re
from collections.abc import Mapping
from numbers import Real
from os import PathLike
from typing import Any

HIDDEN = "***"
# Options that hold another tool's settings, and the keys whose values Burnish acts on. Those of a
# DeepSpeed config become options of their own.
_LOADING = ("dtype", "torch_dtype", "revision", "device", "device_map", "mtp", "load_in_4bit")
_FOREIGN = {
    "deepspeed": (),
    "model_init_kwargs": (*_LOADING, "load_in_8bit"),
    "teacher_model_init_kwargs": (*_LOADING, "load_in_8bit"),
}
# Other mappings, such as a template's variables, are Burnish's to act on whatever their keys.
_CREDENTIAL = re.compile(
    r"key$|key_id|secret|passw|credential|authorization|storage_options|headers"
    r"|(?<!bos_)(?<!eos_)(?<!pad_)(?<!image_)(?<!video_)token$",
    re.IGNORECASE,
)
_URL = re.compile(r"(?<=\w:)(/+)([^\s'\"<>]+)")  # pathlib leaves one slash of the two.
_USER = re.compile(r"[^/:]*:(?!\d*/).*@|[^/]*@")  # A password may hold a slash.
_UNQUOTED = re.compile(r"""(?:[^'"]|'(?:<[a-z ]+>|\W)')*""")


def redact_urls(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""

    def clean(url: re.Match[str]) -> str:
        slashes, rest = url.groups()
        if user := _USER.match(rest):
            rest = f"{HIDDEN}@{rest[user.end() :]}"
        address, _, query = rest.partition("?")
        if "=" not in query:
            return slashes + rest
        return f"{slashes}{address}?{HIDDEN}{query[len(query.rstrip('.,:;)')) :]}"

    return _URL.sub(clean, text)


def strip_quoted_input(message: str) -> str:
    """A parser's message, up to where it first quotes more of its input than one symbol."""
    start = _UNQUOTED.match(message)
    return start[0].rstrip(" :,") if start else ""


def safe_key_name(key: Any) -> str:
    """A key up to its first odd character: a typo may have joined it to its value."""
    name, *rest = re.split(r"[^\w.-]", str(key), maxsplit=1)
    return name[:80] + "..." * bool(rest)


def describe_type(value: Any) -> str:
    """Stands in for a refused value."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    for kind, words in (
        (str, "text"),
        (Real, "a number"),
        (Mapping, "an object"),
        (list | tuple | set, "a list"),
    ):
        if isinstance(value, kind):
            return words
    return f"of type {type(value).__name__}"


def redact_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as they may be printed, saved or uploaded."""
    return {name: _public(value, _FOREIGN.get(name)) for name, value in options.items()}


def _public(value: Any, shown_keys: tuple[str, ...] | None = None) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _keys_only(item)
            if (_CREDENTIAL.search(str(key)) if shown_keys is None else key not in shown_keys)
            else _public(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_public(item) for item in value]
    if not isinstance(value, str | PathLike):
        return value
    is_inline = shown_keys is not None and "{" in str(value)  # the settings, and not their file
    return HIDDEN if is_inline else redact_urls(str(value))


def _keys_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _keys_only(item) for key, item in value.items()}
    return value if value is None or isinstance(value, bool) else HIDDEN
