"""Parses a DeepSpeed config, and gives typed access to its keys.

The config may hold credentials, so an error quotes a value only if it is a number or a boolean.
"""

import json
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from burnish.config.base import is_comment
from burnish.config.yaml_reader import MAX_CONFIG_SIZE, MAX_DEPTH
from burnish.errors import InputError
from burnish.redaction import describe_type, safe_key_name, strip_quoted_input

T = TypeVar("T")

_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list of numbers",
}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _has_type(value: Any, expected: type) -> bool:
    if expected is int:
        return _is_number(value) and value == int(value) and abs(value) < 2**63
    if expected is list:
        return isinstance(value, list) and all(map(_is_number, value))
    return _is_number(value) if expected is float else isinstance(value, expected)


def _is_disabled(value: Any) -> bool:
    """A block with `"enabled": false` requests nothing, whatever else it holds."""
    return isinstance(value, dict) and value.get("enabled") is False


class Block:
    """One object of the config. It tracks which keys were read. A null counts as a missing key."""

    def __init__(self, values: Any, source: str, path: str = "") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{source} must be a JSON object, but is {describe_type(values)}.")
        self.values: dict[str, Any] = values
        self.source = source  # for errors
        self.path = path  # such as "optimizer.params."
        self._read: set[str] = set()

    def _lookup(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def has(self, key: str) -> bool:
        return self._lookup(key) is not None

    def block(self, key: str) -> "Block":
        """Empty if the key is missing."""
        values = self._lookup(key) if self.has(key) else {}
        return Block(values, f"{self.source}, in `{key}`", f"{self.path}{key}.")

    def get(self, key: str, expected: type[T], default: T | None = None) -> T:
        """For a key that cannot be "auto". Without a default, it is required."""
        if (value := self._lookup(key)) is None:
            if default is None:
                raise self.error(key, "is missing. Add it")
            return default
        if not _has_type(value, expected):
            raise self.error(key, f"must be {_TYPE_NAMES[expected]}")
        return cast("T", cast("Any", expected)(value))

    def find(self, key: str, expected: type[T]) -> T | None:
        """None if the key is missing or "auto"."""
        return None if self._lookup(key) in (None, "auto") else self.get(key, expected)

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        if (value := self.find(key, str)) is not None and value not in choices:
            raise self.error(key, f"is not supported. Use one of: {', '.join(choices)}")
        return value

    def reject_if_enabled(self, key: str, fix: str) -> None:
        if self.has(key) and not _is_disabled(self.values[key]):
            raise self.error(key, f"is not supported, and would change the result. {fix}")

    def unread_keys(self) -> list[str]:
        return [key for key in self.values if key not in self._read]

    def unknown_keys(self) -> list[str]:
        """The paths of the unread keys that request something."""
        values = {key: self.values[key] for key in self.unread_keys()}
        return [self.path + k for k, v in values.items() if v is not None and not _is_disabled(v)]

    def error(self, key: str, problem: str) -> InputError:
        value = self.values.get(key)
        is_safe = isinstance(value, bool) or _is_number(value)
        shown = f" = {json.dumps(value)[:80]}" if is_safe else ""
        return InputError(f"{self.source}: `{key}`{shown} {problem}.")


def _read_file(name: str) -> str:
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_CONFIG_SIZE + 1)
        if len(data) <= MAX_CONFIG_SIZE:
            return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read: {error}. Check the path.") from None
    raise InputError(f"{name} has more than {MAX_CONFIG_SIZE:,} bytes. Check that it is a config.")


def _parse(text: str, source: str) -> Any:
    """transformers reads JSON, which may have Infinity. DeepSpeed reads Hjson, with comments."""
    import hjson

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        counts = Counter(key for key, _ in pairs if not is_comment(key))
        if repeated := [f"`{safe_key_name(key)}`" for key, count in counts.items() if count > 1]:
            raise InputError(f"{source} gives {', '.join(repeated)} twice. Keep one.")
        return dict(pairs)

    try:
        with suppress(json.JSONDecodeError):
            return json.loads(text, object_pairs_hook=unique)
        return hjson.loads(text, object_pairs_hook=unique)
    except InputError:
        raise
    except hjson.HjsonDecodeError as error:
        cause = f"{strip_quoted_input(error.msg)} at line {error.lineno}, column {error.colno}"
    except (ValueError, IndexError, OverflowError, RecursionError):
        cause = "it ends early, nests too deeply, or holds a number that is too long"
    raise InputError(
        f"{source} is not valid JSON or Hjson: {cause}. Check its quotes and brackets."
    )


def _normalize(value: Any, depth: int = 0) -> Any:
    """JSON types only, and no comments. Infinity becomes a string, which only ignored keys take."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, Mapping):
        items = ((key, item) for key, item in value.items() if not is_comment(key))
        return {safe_key_name(key): _normalize(item, depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [_normalize(item, depth + 1) for item in value]
    return json.loads(json.dumps(value, default=str), parse_constant=str)


def load_config(config: Mapping[str, Any] | str) -> Block:
    """From a mapping, a JSON string, or the path of a file."""
    source = "the deepspeed option"
    if isinstance(config, str):
        if "{" not in config:
            source, config = config, _read_file(config)
        config = _parse(config, source)
    try:
        values = _normalize(config)
    except (ValueError, RecursionError):
        raise InputError(
            f"{source} must hold plain values, nested at most {MAX_DEPTH} levels deep."
        ) from None
    return Block(values, source)
