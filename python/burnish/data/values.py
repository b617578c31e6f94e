"""Coerces and validates single values of a row: strings, lists and flags."""

import ast
import json
import math
import re
from numbers import Integral
from typing import Any

from burnish.data.errors import MAX_DEPTH, RowError, short_repr, size_of, too_deep

_SURROGATE = re.compile("[\ud800-\udfff]")
# In characters. `ast.literal_eval` needs hundreds of bytes for each.
MAX_LITERAL = 2_000_000
# The most characters without a word end. Long text is tokenized in windows that join at word ends.
MAX_UNBROKEN = 4_000_000
WORD_END = re.compile(r"(?<=\w)\W")
_SEARCH_STRIDE = 250_000
_CONTAINERS = (dict, list, tuple)
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class FloatLiteral(float):
    """A JSON float that keeps its source text, in case the column is read as text."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: Any) -> "FloatLiteral":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


class CsvRow(dict[str, Any]):
    """A CSV row, in which lists can appear only as serialized text."""


def is_number(value: Any) -> bool:
    return isinstance(value, Integral | float) and not isinstance(value, bool)


def as_string(value: Any, name: str) -> str:
    """Accepts a string, or a number whose original digits are known."""
    if isinstance(value, str):
        return value
    if isinstance(value, FloatLiteral):
        return value.text
    if is_number(value) and isinstance(value, Integral):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        if not value.is_integer() and len(digits := repr(float(value))) <= 12:
            return digits
        raise RowError(
            f"{name} is the number {value!r}, whose original digits are unknown: it may have been "
            f"{value:g}. Store the column as text."
        )
    raise RowError(f"{name} is {short_repr(value)}. Make it a string.")


def as_flag(value: Any, name: str) -> bool:
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise RowError(f"{name} is {short_repr(value)}. Make it 1 or 0, or true or false.")
    return flag


def parse_structured(value: Any, name: str) -> Any:
    """Parses a list or object that is serialized as JSON or, as pandas writes it, as a literal."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        result = json.loads(value)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        # Only dicts are tried: NumPy prints lists without commas, so 'a' 'b' would parse as 'ab'.
        is_literal = re.match(r"\s*(\[\s*)?\{'", value)
        if is_literal and len(value) > MAX_LITERAL:
            raise RowError(
                f"{name} is a Python literal of more than {MAX_LITERAL:,} characters. Write it as "
                "JSON."
            ) from None
        try:
            if not is_literal:
                raise
            result = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise RowError(f"{name} is a string but not JSON ({error}). Fix it.") from None
    size_of(result)
    return result


def _collect_strings(container: Any, found: list[str], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise too_deep()
    for item in (*container, *container.values()) if isinstance(container, dict) else container:
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            _collect_strings(item, found, depth + 1)


def strings_in(value: Any) -> list[str]:
    """Every string in a JSON value, keys included."""
    found: list[str] = []
    _collect_strings([value], found, -1)
    return found


def check_word_breaks(text: str) -> None:
    """Rejects text with an unbroken run that is too long to tokenize in one window."""
    last = 0
    while len(text) - last > MAX_UNBROKEN:
        # One word end per stride is enough, so little of a normal text is scanned.
        start = last + _SEARCH_STRIDE
        found = WORD_END.search(text, start, start + MAX_UNBROKEN)
        if found is None and len(text) >= start + MAX_UNBROKEN:
            raise RowError(
                f"the row has over {MAX_UNBROKEN:,} characters in which no word ends, which is too "
                "many to tokenize. Break them into lines or rows, or remove the row."
            )
        last = found.start() if found else len(text)


def checked_text(value: Any) -> str:
    """Joins all strings in a value, and checks that they are valid Unicode."""
    text = value if isinstance(value, str) else "\n".join(strings_in(value))
    if not text.isascii() and (surrogate := _SURROGATE.search(text)):
        raise RowError(
            f"the text holds {surrogate[0]!r}, a lone surrogate (half of a character that was cut "
            "in two). Remove it, or restore the other half."
        )
    return text
