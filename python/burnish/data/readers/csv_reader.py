"""Parses CSV and TSV as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from burnish.data.errors import RowError, short_repr, too_large
from burnish.data.readers.files import DataFile, Record
from burnish.data.values import CsvRow
from burnish.errors import InputError

_SEARCHED = 50  # rows, for the header
_MOST_CAPTIONS = 2  # rows above the header that are as wide as it, such as "Exported,today"
_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}


class _Header(NamedTuple):
    known: int  # of its names
    width: int
    delimiter: str
    row: int
    names: list[str]


def _width(cells: list[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)


def _find_header(head: str, delimiter: str, wanted: Collection[str]) -> _Header:
    """The first row with the most known names, or else the first of the usual width."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += islice(csv.reader(io.StringIO(head), delimiter=delimiter), _SEARCHED)
    widths = Counter(width for row in rows if (width := _width(row)))
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    found = []
    for number, row in enumerate(rows):
        known = sum(cell.strip().strip('"').lower() in wanted for cell in row)
        if _width(row):
            found.append(_Header(known, _width(row), delimiter, number, row))
        if known and _width(row) >= usual:
            break  # What follows is data, even if it looks like names.
    return max(
        found,
        key=lambda header: (header.known, header.width >= usual),
        default=_Header(0, 0, delimiter, 0, []),
    )


def _likeliest(headers: list[_Header]) -> _Header:
    """Names that stand below a header of several columns are its data, cut another way."""
    first = min((h.row for h in headers if h.known and h.width > 1), default=_SEARCHED)
    return max(headers, key=lambda h: (h.known * (h.row <= first), h.width))


def read_csv(
    file: DataFile, tabs: bool, wanted: Collection[str], notices: list[str]
) -> Iterator[Record]:
    """`wanted` holds, in lower case, the names that tell a header from a title."""
    csv.field_size_limit(2**31 - 1)  # The limit is on rows, below.
    head = file.head()
    delimiters = ["\t", ",", ";", "|"] if tabs else [",", ";", "\t", "|"]
    if stated := re.match(r'"?sep=(.)"?\n', head):
        delimiters = [stated[1]]
    header = _likeliest([_find_header(head, delimiter, wanted) for delimiter in delimiters])
    names = [name.strip().strip('"') for name in header.names[: header.width]]
    spaced = header.width > 1 and all(
        name.startswith(" ") for name in header.names[1 : header.width]
    )
    between = _NAMES.get(header.delimiter, repr(header.delimiter))
    faults: list[tuple[int, RowError]] = []
    size = 0  # of the row so far

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in file.lines():
            if isinstance(line, str) and (size := size + len(line)) > file.limit + 1:
                raise csv.Error("field limit")
            if isinstance(line, RowError):
                if '"' in head:  # It may be inside a field, whose end would be lost with it.
                    raise InputError(line.at(f"{file.name}, line {number}"))
                faults.append((number, line))
            yield "?\n" if isinstance(line, RowError) else line

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    above = wide_above = 0
    for number in range(2**62):
        line, size = reader.line_num + 1, 0
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if number < header.row:
                continue
            fault = faults[0][1] if faults else RowError(
                f"the quotes do not pair up ({error}). Put a field that holds a quote in quotes, "
                'and write each quote in it as "".'
            )  # fmt: skip
            fault = too_large(file.limit) if "field limit" in str(error) else fault
            # Where the next row starts is not known, so this one cannot be skipped.
            raise InputError(fault.at(f"{file.name}, line {line}")) from None
        if cells is None:
            return
        width = _width(cells)
        if faults:
            if number <= header.row or reader.line_num > line:
                raise InputError(faults[0][1].at(f"{file.name}, line {faults[0][0]}"))
            yield faults.pop()
        elif number < header.row:
            is_read = bool(width) and not (stated and number == 0)
            above += is_read
            wide_above += is_read and width >= len(names)
        elif number == header.row:
            if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                raise InputError(
                    f"{file.name}, line {line}: two columns are called {short_repr(twice[0])}. "
                    "Rename one."
                )
            if wide_above > _MOST_CAPTIONS:
                raise InputError(
                    f"{file.name}, line {line} looks like the header, but {wide_above} rows above "
                    "it look like data, and would be lost. Make the header the first line, and "
                    "name its columns with dataset_columns if they are not Burnish's."
                )
            if above:
                notices.append(
                    f"{file.name}: the header is on line {line}, and what is above it was not read."
                )
        elif width > len(names) or (width and len(cells) < len(names) and reader.line_num > line):
            words = (
                f"the row has {len(cells)} fields, but the header has {len(names)}. Put a field "
                f"that holds a {between} or a line break in quotes."
            )
            yield line, RowError(words)
        elif width and (
            width < len(names) or [c.strip() for c in cells[:width]] != names or width == 1
        ):
            values = [*cells, *[None] * (len(names) - len(cells))]
            yield line, CsvRow(pair for pair in zip(names, values, strict=False) if pair[0])
