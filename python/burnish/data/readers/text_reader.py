"""Reads plain text files."""

from collections.abc import Collection, Iterator

from burnish.data.errors import RowError, too_large
from burnish.data.readers.files import DataFile, Record
from burnish.errors import InputError


def reject_table(file: DataFile, known_columns: Collection[str]) -> None:
    """Excel saves tab-separated tables as .txt, whose rows must not be trained as plain text."""
    header = file.head.partition("\n")[0].lower().split("\t")
    columns = [name for name in header if name.strip() in known_columns]
    if len(columns) > 1:
        raise InputError(
            f"{file.name} is a tab-separated table with the columns {', '.join(columns)}. Rename "
            "it to end in .tsv, or remove its first line to train on it as plain text."
        )


def read_plain_text(file: DataFile, sample_by: str, column: str) -> Iterator[Record]:
    """A row for each line, each paragraph, or the whole file. Blank rows are omitted."""
    first, size, lines, is_bad = 0, 0, list[str](), False

    def flush() -> Iterator[Record]:
        nonlocal first, size, lines, is_bad
        if first and not is_bad:
            text = "".join(lines)
            yield first, {column: text if sample_by == "document" else text.removesuffix("\n")}
        first, size, lines, is_bad = 0, 0, [], False

    for number, line in file.lines():
        blank = isinstance(line, str) and not line.strip()
        if blank and not (first and sample_by == "document"):
            yield from flush()
            continue
        first = first or number
        # A bad row is reported immediately, as its end may be far away.
        if isinstance(line, RowError) and not is_bad:
            is_bad = True
            yield number, line
        elif isinstance(line, str) and not is_bad:
            lines.append(line)
            if is_bad := (size := size + len(line)) > file.limit + 1:
                yield first, too_large(file.limit)
        if sample_by == "line":
            yield from flush()
    yield from flush()
