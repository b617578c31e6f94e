"""Streams the rows of JSON and JSON Lines files, each with the line that it starts on.

All parsing is the `json` module's. Streaming parsers such as ijson report neither line numbers,
duplicate keys nor a number's original digits, so a top-level array is fed to it item by item.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from burnish.data.errors import RowError, too_deep, too_large
from burnish.data.formats.convert import has_known_column
from burnish.data.readers.files import BLOCK_SIZE, DataFile, Record, find_invalid
from burnish.data.values import FloatLiteral
from burnish.errors import InputError

_BLANK = re.compile("[ \t\n\ufeff\x1a]*")
_COMMON_MISTAKES = {
    "```": "this is a Markdown fence",
    "'": "text must be in double quotes",
    **dict.fromkeys(("//", "/*", "#"), "comments are not allowed"),
}
_WRAPPER_KEYS = ("data", "rows", "examples", "instances", "records", "items")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key[:60]!r} appears twice in one object")
            seen.add(key)
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=FloatLiteral)


def _common_mistake(text: str, at: int) -> str | None:
    if text.startswith(("]", "}"), at) and text[:at].rstrip().endswith(","):
        return f"a comma comes before the closing {text[at]}"
    return next(
        (why for start, why in _COMMON_MISTAKES.items() if text.startswith(start, at)), None
    )


def _as_row_error(error: Exception, column: int) -> RowError:
    if isinstance(error, RowError):
        return error
    if isinstance(error, RecursionError):
        return too_deep()
    if not isinstance(error, json.JSONDecodeError):
        return RowError(f"{error}. Fix or remove the row.")
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    row_error = RowError(f"not valid JSON ({reason}). Fix or remove the row.")
    row_error.column = column
    return row_error


class _ParseError(Exception):
    """An error after which the rest of the stream cannot be parsed."""

    def __init__(self, line: int, error: RowError) -> None:
        self.line, self.error = line, error


class _ValueStream:
    """Values that may span lines. A top-level array yields its items."""

    def __init__(self, file: DataFile, read: Callable[[int], str], text: str = "") -> None:
        self.file, self.read, self.text = file, read, text
        self.at, self.line = 0, 1
        self.column_offset = 0  # discarded characters of the buffer's first line
        self.ends_at_invalid = False  # whether an undecodable byte follows the buffer

    def refill(self) -> bool:
        """Drops what was consumed and reads on. Doubling keeps the retries of a value linear."""
        if self.ends_at_invalid:
            raise self.error_at(self.file.decode_error(), len(self.text))
        if not (block := self.read(max(BLOCK_SIZE, len(self.text) - self.at))):
            return False
        invalid = None if block.isascii() else find_invalid(block)
        self.ends_at_invalid = invalid is not None
        newline = self.text.rfind("\n", 0, self.at)
        self.column_offset = self.column_offset + self.at if newline < 0 else self.at - newline - 1
        self.text, self.at = self.text[self.at :] + block[:invalid], 0
        return True

    def advance(self, to: int) -> str:
        """Moves to the first non-blank character from `to` on, and returns it."""
        while True:
            end = blank.end() if (blank := _BLANK.match(self.text, to)) else to
            self.at, self.line = end, self.line + self.text.count("\n", self.at, end)
            if end < len(self.text) or not self.refill():
                return self.text[self.at : self.at + 1]
            to = self.at

    def error_at(self, error: Exception, at: int) -> _ParseError:
        newline = self.text.rfind("\n", 0, at)
        column = at - newline + self.column_offset * (newline < 0)
        if isinstance(error, json.JSONDecodeError) and error.msg.startswith("Expecting"):
            error.msg = _common_mistake(self.text, at) or error.msg
        line = self.line + self.text.count("\n", self.at, at)
        return _ParseError(line, _as_row_error(error, column))

    def value(self) -> tuple[Any, int]:
        """The next value, and its end offset."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                is_partial = error.pos > len(self.text) - 16 or "Unterminated" in error.msg
                if is_partial and len(self.text) - self.at > self.file.limit:
                    raise self.error_at(too_large(self.file.limit), self.at) from None
                if not (is_partial and self.refill()):
                    raise self.error_at(error, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.error_at(error, self.at) from None
            else:
                if end < len(self.text) or not self.refill():
                    return value, end

    def __iter__(self) -> Iterator[Record]:
        while next_char := self.advance(self.at):
            in_array = next_char == "["
            if in_array and self.advance(self.at + 1) == "]":
                self.at += 1
                continue
            while True:
                value, end = self.value()
                yield self.line, value
                next_char = self.advance(end)
                if not in_array:
                    break
                if next_char not in (",", "]"):
                    error = json.JSONDecodeError("Expecting ',' or ']'", "", 0)
                    raise self.error_at(error, self.at)
                self.advance(self.at + 1)
                if next_char == "]":
                    break


def _read_lines(file: DataFile) -> Iterator[Record]:
    """Parses each line separately, so that a truncated row affects no other and can be skipped."""
    for number, line in file.lines():
        if isinstance(line, RowError):
            yield number, line
            continue
        try:
            row, end = _DECODER.raw_decode(line)
        except (ValueError, RecursionError):
            row, end = None, 0
        if type(row) is dict and line[end:] == "\n":
            yield number, row
            continue
        try:
            values = [v for _, v in _ValueStream(file, lambda _: "", line.removesuffix("\n"))]
        except _ParseError as failure:
            values = [failure.error]
        for value in values:
            yield number, value


def _read_document(file: DataFile) -> Iterator[Record]:
    with file.text() as text:
        try:
            yield from _ValueStream(file, text.read)
        except _ParseError as failure:
            raise InputError(failure.error.at(f"{file.name}, line {failure.line}")) from None


def _wrapped_rows(value: Any, name: str) -> list[Any] | None:
    """The rows of a file that is one object, such as {"version": 1, "data": [...]}."""
    found = {
        key: rows
        for key in (
            _WRAPPER_KEYS if isinstance(value, dict) and not has_known_column(value) else ()
        )
        if isinstance(rows := value.get(key), list)
        if rows and all(isinstance(row, dict) for row in rows)
    }
    if len(known := [key for key, rows in found.items() if has_known_column(rows[0])]) > 1:
        raise InputError(
            f"{name} has rows under both {known[0]!r} and {known[1]!r}. Keep one, or join them."
        )
    return found[known[0]] if known else next(iter(found.values()), None)


def read_json(file: DataFile, has_json_suffix: bool) -> tuple[str, Iterator[Record]]:
    """Returns the location prefix and the rows. Rows that share a line are numbered as items.

    The content decides the layout, as JSON Lines is often saved as .json and vice versa.
    """
    first_line, _, rest = file.head.lstrip().partition("\n")
    first_line = first_line.strip()
    is_array = first_line.startswith("[")
    spans_lines = has_json_suffix and not first_line.endswith("}") and not rest.startswith("{")
    records = (_read_document if is_array or first_line == "{" or spans_lines else _read_lines)(
        file
    )

    prefix, first = f"{file.name}, line ", list(islice(records, 1))
    if not first or isinstance(first[0][1], RowError):
        return prefix, chain(first, records)
    first += islice(records, 1)
    items: Iterable[Any] | None = None
    if len(first) == 1:
        items = _wrapped_rows(first[0][1], file.name)
    elif is_array and first[0][0] == first[1][0]:
        items = (row for _, row in chain(first, records))
    if items is None:
        return prefix, chain(first, records)
    return f"{prefix}{first[0][0]}, item ", enumerate(items, 1)


def starts_with_row(file: DataFile) -> bool:
    """Whether the first line is a JSON object with a known column."""
    if not file.head.lstrip().startswith("{"):
        return False
    row = next(_read_lines(file))[1]
    return isinstance(row, dict) and has_known_column(row)
