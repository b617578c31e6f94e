"""Errors and warnings about individual rows, and their aggregation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from burnish.console import Note
from burnish.errors import InputError

Notify = Callable[[str], None]

MAX_DEPTH = 64
MAX_ROW_SIZE = 32_000_000
MAX_SKIPPED_SHOWN = 5


def count_notice(count: int, total: int, first: str, what: str, unit: str = "rows") -> str:
    notice = f"{count:,} of {total:,} {unit} (first: {first}): {what}"
    return Note(notice) if isinstance(what, Note) else notice


class RowError(InputError):
    """A problem with one row, and its fix. The caller adds the location.

    Readers yield one in place of a row that they cannot parse, and continue.
    """

    column: int | None = None

    def at(self, location: str) -> str:
        return f"{location}{'' if self.column is None else f', column {self.column}'}: {self}"


class LocatedRowError(InputError):
    """A RowError with its location, which is the row's entry in `Rows.locations`."""

    location = 0

    @classmethod
    def of(cls, error: RowError, where: str, location: int) -> "LocatedRowError":
        located = cls(error.at(where))
        located.location, located.__cause__ = location, error.__cause__
        return located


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
    """Estimates a value's size as JSON, in characters. Raises if it is nested too deeply."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (list, tuple)):
        return len(value) if isinstance(value, (str, bytes)) else 2
    elif value and type(value[0]) is int and all(type(item) is int for item in value):
        return 2 * len(value)
    if depth >= MAX_DEPTH:
        raise too_deep()
    size = 2
    for item in value:
        size += len(item) if type(item) is str else size_of(item, depth + 1)
    return size


def short_repr(value: Any) -> str:
    """A short description of a value for messages, with control characters escaped."""
    if isinstance(value, Mapping | list | tuple):
        return ("an " if value else "an empty ") + ("object" if hasattr(value, "keys") else "array")
    text = "null or missing" if value is None else repr(value)
    return text if len(text) <= 40 else text[:37] + "..."


@dataclass
class RowReport:
    """Aggregates notices about rows: a count and the first location for each kind."""

    rows: int = 0  # rows seen
    # By kind: the count, the first location and the message.
    counts: dict[str, tuple[int, str, str]] = field(default_factory=dict)
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)

    def note(self, kind: str, location: str, message: str, count: int = 1) -> None:
        before, location, message = self.counts.get(kind, (0, location, message))
        self.counts[kind] = (before + count, location, message)

    def skip(self, message: str) -> None:
        self.skipped += 1
        self.first_skipped = [*self.first_skipped, message][:MAX_SKIPPED_SHOWN]

    def add(self, other: "RowReport") -> None:
        self.rows += other.rows
        for kind, (count, location, message) in other.counts.items():
            self.note(kind, location, message, count)
        self.skipped += other.skipped
        self.first_skipped = (self.first_skipped + other.first_skipped)[:MAX_SKIPPED_SHOWN]

    def require_good_row(self) -> None:
        if self.skipped == self.rows > 0:
            raise InputError(f"all {self.rows:,} rows are bad. {self.first_skipped[0]}")

    def notices(self) -> list[str]:
        more = self.skipped - len(self.first_skipped)
        return [
            *(f"skipped {message}" for message in self.first_skipped),
            *([f"skipped {more:,} more bad rows."] if more else []),
            *(
                count_notice(count, self.rows, location, message)
                for count, location, message in self.counts.values()
            ),
        ]
