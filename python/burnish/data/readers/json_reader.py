"""Parses JSON and JSON Lines into values and the lines that they start on, a piece at a time."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from burnish.data.errors import RowError, too_deep, too_large
from burnish.data.formats.convert import has_known_column
from burnish.data.readers.files import HEAD, UNDECODED, DataFile, Record
from burnish.data.values import FloatLiteral
from burnish.errors import InputError

_BLANK = re.compile("[ \t\n\ufeff\x1a]*")
_SLIPS = {
    "```": "this is a Markdown fence",
    "'": "text must be in double quotes",
    **dict.fromkeys(("//", "/*", "#"), "comments are not allowed"),
}
_WRAPPERS = ("data", "rows", "examples", "instances", "records", "items")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key[:60]!r} appears twice in one object")
            seen.add(key)
    return value


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=FloatLiteral)


def _slip(text: str, at: int) -> str | None:
    """Names what people write at `at` that JSON does not allow."""
    if text.startswith(("]", "}"), at) and text[:at].rstrip().endswith(","):
        return f"a comma comes before the closing {text[at]}"
    return next((what for start, what in _SLIPS.items() if text.startswith(start, at)), None)


def _fault(error: Exception, column: int | None = None) -> RowError:
    if isinstance(error, RecursionError):
        return too_deep()
    if not isinstance(error, json.JSONDecodeError):
        return RowError(f"{error}. Mend or remove the row.")
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    fault = RowError(f"not valid JSON ({reason}). Mend or remove the row.")
    fault.column = column
    return fault


class _Stop(Exception):
    """A fault past which the rest of the text cannot be read, and its line."""


class _Document:
    """Values that may span lines. Those of a top-level array come one by one."""

    def __init__(self, file: DataFile, read: Callable[[int], str], text: str = "") -> None:
        self.file, self.read, self.text = file, read, text
        self.at, self.line = 0, 1
        self.cut = 0  # characters of the first line of `text` that are no longer held

    def more(self) -> bool:
        added = self.read(max(HEAD, len(self.text) - self.at))
        if added:
            newline = self.text.rfind("\n", 0, self.at)
            self.cut = self.cut + self.at if newline < 0 else self.at - newline - 1
            self.text, self.at = self.text[self.at :] + added, 0
        return bool(added)

    def advance(self, to: int) -> str:
        """Moves to the first character from `to` on that is not blank, and gives it."""
        while True:
            end = blank.end() if (blank := _BLANK.match(self.text, to)) else to
            self.at, self.line = end, self.line + self.text.count("\n", self.at, end)
            if end < len(self.text) or not self.more():
                return self.text[self.at : self.at + 1]
            to = self.at

    def stop(self, error: Exception, at: int) -> _Stop:
        newline = self.text.rfind("\n", 0, at)
        column = at - newline + self.cut * (newline < 0)
        if isinstance(error, json.JSONDecodeError) and error.msg.startswith("Expecting"):
            error.msg = _slip(self.text, at) or error.msg
        fault = error if isinstance(error, RowError) else _fault(error, column)
        return _Stop(self.line + self.text.count("\n", self.at, at), fault)

    def value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self.text) - 16 or "Unterminated" in error.msg
                if may_go_on and len(self.text) - self.at > self.file.limit:
                    raise self.stop(too_large(self.file.limit), self.at) from None
                if not (may_go_on and self.more()):
                    last = None if "Unterminated" in error.msg else error.pos + 1
                    if (odd := self.text.find(UNDECODED, self.at, last)) >= 0:
                        raise self.stop(self.file.not_text(), odd) from None
                    raise self.stop(error, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.stop(error, self.at) from None
            else:
                if (odd := self.text.find(UNDECODED, self.at, end)) >= 0:
                    raise self.stop(self.file.not_text(), odd)
                if end < len(self.text) or not self.more():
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
                    raise self.stop(json.JSONDecodeError("Expecting ',' or ']'", "", 0), self.at)
                self.advance(self.at + 1)
                if next_char == "]":
                    break


def _by_line(file: DataFile) -> Iterator[Record]:
    """A row that is cut short is not blamed on the next one, and can be skipped."""
    for number, line in file.lines():
        if isinstance(line, RowError):
            yield number, line
            continue
        line = line.removesuffix("\n")
        try:
            values = [DECODER.decode(line)] if line.startswith("{") else None
        except (ValueError, RecursionError):
            values = None
        if values is None:
            try:
                values = [value for _, value in _Document(file, lambda _: "", line)]
            except _Stop as stop:
                values = [stop.args[1]]
        for value in values:
            yield number, value


def _whole(file: DataFile) -> Iterator[Record]:
    with file.text() as text:
        try:
            yield from _Document(file, text.read)
        except _Stop as stop:
            raise InputError(stop.args[1].at(f"{file.name}, line {stop.args[0]}")) from None


def read_values(file: DataFile, named_json: bool) -> Iterator[Record]:
    """The content decides the layout, as JSON Lines is often saved as .json and the reverse."""
    first, _, rest = file.head().lstrip().partition("\n")
    first = first.strip()
    spans_lines = named_json and not first.endswith("}") and not rest.startswith("{")
    return (_whole if first == "{" or first.startswith("[") or spans_lines else _by_line)(file)


def starts_with_row(file: DataFile) -> bool:
    """Whether the first line is an object with a column that could be trained on."""
    if not file.head().lstrip().startswith("{"):
        return False
    row = next(_by_line(file))[1]
    return isinstance(row, dict) and has_known_column(row)


def wrapped_rows(value: Any, name: str) -> list[Any] | None:
    """The rows in a file that is one object, such as {"version": 1, "data": [...]}."""
    found = {
        key: rows
        for key in (_WRAPPERS if isinstance(value, dict) and not has_known_column(value) else ())
        if isinstance(rows := value.get(key), list)
        if rows and all(isinstance(row, dict) for row in rows)
    }
    if len(known := [key for key, rows in found.items() if has_known_column(rows[0])]) > 1:
        raise InputError(
            f"{name} has rows under both {known[0]!r} and {known[1]!r}. Keep one, or join them."
        )
    return found[known[0]] if known else next(iter(found.values()), None)


def read_text(path: Path) -> str:
    lines = []
    for number, line in DataFile(path, str(path)).lines():
        if isinstance(line, RowError):
            raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save it as UTF-8.")
        lines.append(line)
    return "".join(lines)
