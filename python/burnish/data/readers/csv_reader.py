"""Reads CSV and TSV with the `csv` module, as spreadsheets save them.

The header and the delimiter are the ones that yield the most known column names.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple

from burnish.data.errors import RowError, short_repr, too_large
from burnish.data.readers.files import DataFile, Record
from burnish.data.values import CsvRow
from burnish.errors import InputError

_HEADER_SEARCH_ROWS = 50
_MAX_CAPTION_ROWS = 2  # full-width rows above the header, such as "Exported,today"
_DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}


class _Header(NamedTuple):
    known: int  # the number of known column names
    width: int
    delimiter: str
    row: int
    names: list[str]


def _width(cells: list[str]) -> int:
    """The number of cells without the trailing blank ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _find_header(head: str, delimiter: str, known_columns: Collection[str]) -> _Header:
    """The first row with the most known names, or else the first of the usual width."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += islice(csv.reader(io.StringIO(head), delimiter=delimiter), _HEADER_SEARCH_ROWS)
    widths = Counter(width for row in rows if (width := _width(row)))
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    found = []
    for number, row in enumerate(rows):
        known = sum(cell.strip().strip('"').lower() in known_columns for cell in row)
        if _width(row):
            found.append(_Header(known, _width(row), delimiter, number, row))
        if known and _width(row) >= usual:
            break  # What follows is data, even if it looks like names.
    return max(
        found,
        key=lambda header: (header.known, header.width >= usual),
        default=_Header(0, 0, delimiter, 0, []),
    )


def _best_header(headers: list[_Header]) -> _Header:
    """Known names below a multi-column header are just its data, split on another delimiter."""
    first = min((h.row for h in headers if h.known and h.width > 1), default=_HEADER_SEARCH_ROWS)
    return max(headers, key=lambda h: (h.known * (h.row <= first), h.width))


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """As in concatenated files. With a single column, it may be data."""
    return len(cells) > 1 and cells[0].strip() == names[0] and [c.strip() for c in cells] == names


def read_csv(
    file: DataFile, prefer_tabs: bool, known_columns: Collection[str], notices: list[str]
) -> Iterator[Record]:
    """`known_columns` holds the lowercase names that distinguish a header from a title."""
    csv.field_size_limit(2**31 - 1)  # The size limit is enforced per row, below.
    head = file.head
    delimiters = ["\t", ",", ";", "|"] if prefer_tabs else [",", ";", "\t", "|"]
    if sep_line := re.match(r'"?sep=(.)"?\n', head):
        delimiters = [sep_line[1]]
    header = _best_header(
        [_find_header(head, delimiter, known_columns) for delimiter in delimiters]
    )
    names = [name.strip().strip('"') for name in header.names[: header.width]]
    spaced = header.width > 1 and all(
        name.startswith(" ") for name in header.names[1 : header.width]
    )
    delimiter_name = _DELIMITER_NAMES.get(header.delimiter, repr(header.delimiter))
    bad_lines: list[tuple[int, RowError]] = []
    size = 0  # of the row so far

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in file.lines():
            if isinstance(line, str):
                if (size := size + len(line)) > file.limit + 1:
                    raise csv.Error("field limit")
                yield line
            elif '"' in head:  # It may be in a quoted field, whose end would be lost.
                raise InputError(line.at(f"{file.name}, line {number}"))
            else:
                bad_lines.append((number, line))
                yield "\n"  # An empty row keeps the reader's line count.

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    above = wide_above = 0
    for number in range(2**62):
        line, size = reader.line_num + 1, 0
        try:
            cells = next(reader, None)
        except csv.Error as cause:
            if number < header.row:
                continue
            error = bad_lines[0][1] if bad_lines else RowError(
                f"the quotes do not pair up ({cause}). Put a field that holds a quote in quotes, "
                'and write each quote in it as "".'
            )  # fmt: skip
            error = too_large(file.limit) if "field limit" in str(cause) else error
            # The start of the next row is unknown, so this one cannot be skipped.
            raise InputError(error.at(f"{file.name}, line {line}")) from None
        if cells is None:
            return
        width = _width(cells)
        if bad_lines:
            if number <= header.row or reader.line_num > line:
                raise InputError(bad_lines[0][1].at(f"{file.name}, line {bad_lines[0][0]}"))
            yield bad_lines.pop()
        elif number < header.row:
            is_content = bool(width) and not (sep_line and number == 0)
            above += is_content
            wide_above += is_content and width >= len(names)
        elif number == header.row:
            if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
                raise InputError(
                    f"{file.name}, line {line}: two columns are called "
                    f"{short_repr(duplicates[0])}. Rename one."
                )
            if wide_above > _MAX_CAPTION_ROWS:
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
            message = (
                f"the row has {len(cells)} fields, but the header has {len(names)}. Put a field "
                f"that holds a {delimiter_name} or a line break in quotes."
            )
            yield line, RowError(message)
        elif width and not _repeats_header(cells[:width], names):
            row = CsvRow(zip_longest(names, cells[: len(names)]))
            row.pop("", None)  # unnamed columns, such as pandas' index
            yield line, row
