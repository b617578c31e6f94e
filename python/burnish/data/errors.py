"""What is wrong or doubtful in rows, and how it is counted and named."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from burnish.console import Note
from burnish.errors import InputError

Notify = Callable[[str], None]

MAX_DEPTH = 64
MAX_ROW_SIZE = 32_000_000
NAMED = 5  # skipped rows


def rows_notice(count: int, rows: int, first: str, what: str) -> str:
    notice = f"{count:,} of {rows:,} rows (first: {first}): {what}"
    return Note(notice) if isinstance(what, Note) else notice


class RowError(InputError):
    """What is wrong with a row, and the mend. The caller adds the place.

    A reader gives one in place of a row that it could not read, and goes on.
    """

    column: int | None = None

    def at(self, place: str) -> str:
        return f"{place}{'' if self.column is None else f', column {self.column}'}: {self}"


class LocatedRowError(InputError):
    """A RowError with its place. `number` is the row's entry in `places`."""

    number = 0

    @classmethod
    def of(cls, error: RowError, place: str, number: int) -> "LocatedRowError":
        placed = cls(error.at(place))
        placed.number, placed.__cause__ = number, error.__cause__
        return placed


def too_deep() -> RowError:
    return RowError(
        f"the row is nested too deeply. Nothing may be nested more than {MAX_DEPTH} deep, so "
        "flatten or remove it."
    )


def too_large(limit: int) -> RowError:
    return RowError(
        f"the row has more than {limit:,} characters. Split or remove it, or raise max_row_size."
    )


def size_of(value: Any, depth: int = 0) -> int:
    """About how many characters a value would take as JSON. Refuses one that is too deep."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return len(value) if isinstance(value, str | bytes) else 2
    elif value and type(value[0]) is int and all(type(item) is int for item in value):
        return 2 * len(value)
    if depth >= MAX_DEPTH:
        raise too_deep()
    size = 2
    for item in value:
        size += len(item) if type(item) is str else size_of(item, depth + 1)
    return size


def short_repr(value: Any) -> str:
    """A value for a message: short, and with control characters escaped."""
    if isinstance(value, Mapping | list | tuple):
        return ("an " if value else "an empty ") + ("object" if hasattr(value, "keys") else "array")
    shown = "null or missing" if value is None else repr(value)
    return shown if len(shown) <= 40 else shown[:37] + "..."


@dataclass
class RowReport:
    """Notices about rows, each with its count and its first row."""

    rows: int = 0  # that were looked at
    noted: dict[str, tuple[int, str, str]] = field(default_factory=dict)  # count, place, words
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)

    def note(self, kind: str, place: str, words: str, count: int = 1) -> None:
        before, place, words = self.noted.get(kind, (0, place, words))
        self.noted[kind] = (before + count, place, words)

    def skip(self, message: str) -> None:
        self.skipped += 1
        self.first_skipped = [*self.first_skipped, message][:NAMED]

    def add(self, later: "RowReport") -> None:
        self.rows += later.rows
        for kind, (count, place, words) in later.noted.items():
            self.note(kind, place, words, count)
        self.skipped += later.skipped
        self.first_skipped = (self.first_skipped + later.first_skipped)[:NAMED]

    def require_some(self) -> None:
        if self.skipped == self.rows > 0:
            raise InputError(f"all {self.rows:,} rows are bad. {self.first_skipped[0]}")

    def notices(self) -> list[str]:
        more = self.skipped - len(self.first_skipped)
        return [
            *(f"skipped {message}" for message in self.first_skipped),
            *([f"skipped {more:,} more bad rows."] if more else []),
            *(
                rows_notice(count, self.rows, place, words)
                for count, place, words in self.noted.values()
            ),
        ]
