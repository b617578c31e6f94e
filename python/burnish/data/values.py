"""Reads one value of a row as the text, list or flag that its place calls for."""

import ast
import json
import math
import re
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from burnish.data.errors import MAX_DEPTH, RowError, short_repr, size_of, too_deep

_SURROGATE = re.compile("[\ud800-\udfff]")
# Characters. Python's parser takes hundreds of bytes for each.
MAX_LITERAL = 2_000_000
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class FloatLiteral(float):
    """A number that remembers its digits, for a column that wants text."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: Any) -> "FloatLiteral":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


class CsvRow(dict[str, Any]):
    """A row of a table, in which a list can only be written as text."""


def is_number(value: Any) -> bool:
    return isinstance(value, Integral | float) and not isinstance(value, bool)


def as_string(value: Any, name: str) -> str:
    """Text, or a number whose digits are not in doubt."""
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
            f"{name} is the number {value!r}, whose digits were not kept: it may have been "
            f"{value:g}. Store the column as text."
        )
    raise RowError(f"{name} is {short_repr(value)}. Make it a string.")


def as_flag(value: Any, name: str) -> bool:
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise RowError(f"{name} is {short_repr(value)}. Make it 1 or 0, or true or false.")
    return flag


def parse_structured(value: Any, name: str) -> Any:
    """A list or an object that may be written as JSON text, or as pandas writes it to a table."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        result = json.loads(value)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        # Between the items of a NumPy array there is no comma, so 'a' 'b' would be one text.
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
            raise RowError(f"{name} is a string but not JSON ({error}). Mend it.") from None
    size_of(result)
    return result


def iter_strings(value: Any, depth: int = 0) -> Iterator[str]:
    """Every string in a JSON value, keys included."""
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if isinstance(item, str):
                yield item
            else:
                yield from iter_strings(item, depth + 1)


def checked_text(value: Any) -> str:
    """All of a value's strings joined, once they are known to be text that can be tokenised."""
    text = value if isinstance(value, str) else "\n".join(iter_strings(value))
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise RowError(
            f"the text holds {half[0]!r}, a lone surrogate (half of a character that was cut in "
            "two). Remove it, or restore the other half."
        )
    return text
