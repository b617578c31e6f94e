"""Opens a file as bytes or as text, whatever it is compressed with."""

import codecs
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from burnish.data.errors import MAX_ROW_SIZE, RowError, too_large
from burnish.errors import InputError

Record = tuple[int, Any]  # A row or a RowError, after its place.

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
HEAD = 1 << 16
_UNPACKERS = {b"\x1f\x8b": "gzip", rb"BZh\d1AY": "bz2", b"\xfd7zXZ\x00": "lzma"}
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV",
    b"%PDF-": "is a PDF. Extract its text first",
}
# Stands for bytes that are not text. No decoder gives it.
UNDECODED = "\udcff"
codecs.register_error("burnish", lambda error: (UNDECODED, getattr(error, "end", 0)))


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # for messages
    encoding: str | None = None  # unless a byte-order mark says otherwise
    limit: int = MAX_ROW_SIZE

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Its bytes, unpacked. A failure while they are read is bad input too."""
        try:
            with ExitStack() as stack:
                stream: Any = stack.enter_context(self.path.open("rb"))
                start = stream.peek(8)
                if start.startswith(_ZSTD):
                    unpacked = import_module("pyarrow").CompressedInputStream(stream, "zstd")
                    stream = stack.enter_context(io.BufferedReader(unpacked, HEAD))
                elif module := next((m for p, m in _UNPACKERS.items() if re.match(p, start)), None):
                    stream = stack.enter_context(import_module(module).open(stream))
                yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if reason := getattr(error, "strerror", None):
                raise InputError(
                    f"{self.name}: {reason}. Check the path and its permissions."
                ) from None
            raise InputError(
                f"{self.name} is damaged or cut short ({error}). Copy or download it again."
            ) from None

    def start(self) -> bytes:
        with self.binary() as stream:
            start = stream.read(512)
        for magic, what in _NOT_DATA.items():
            if start.startswith(magic):
                raise InputError(f"{self.name} {what}.")
        if start[257:262] == b"ustar":
            raise InputError(f"{self.name} is a tar archive. Unpack it, and name the folder.")
        return start

    def codec(self) -> str:
        start = self.start()
        found = json.detect_encoding(start)
        return found if found in ("utf-8-sig", "utf-16", "utf-32") else self.encoding or found

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """With every line end as a newline, and UNDECODED where the bytes are not text."""
        codec = self.codec()
        with self.binary() as stream:
            try:
                yield io.TextIOWrapper(stream, codec, "burnish")
            except UnicodeError as error:
                raise InputError(
                    f"{self.name} cannot be read as {codec} ({error}). Leave dataset_encoding out "
                    "for Unicode, which is recognised, or name the file's code page."
                ) from None

    def head(self) -> str:
        with self.text() as text:
            return text.read(HEAD)

    def not_text(self) -> RowError:
        return RowError(
            f"this is not {self.codec().removesuffix('-sig').upper()} text. Name the file's code "
            "page with dataset_encoding, such as cp1252 for Windows in Western Europe or gbk for "
            "Chinese, or save it as UTF-8."
        )

    def lines(self) -> Iterator[tuple[int, str | RowError]]:
        """Each line with its end. No more than the limit is ever held."""
        with self.text() as text:
            number = 0
            while line := text.readline(self.limit + 1):
                number += 1
                if len(line) > self.limit and not line.endswith("\n"):
                    yield number, too_large(self.limit)
                    while line and not line.endswith("\n"):
                        line = text.readline(HEAD)
                elif UNDECODED in line:
                    yield number, self.not_text()
                else:
                    # Joined files leave byte-order marks at line starts, and DOS a ^Z at the end.
                    yield number, line.removeprefix("\ufeff").rstrip("\x1a")


def read_plain_text(file: DataFile, sample_by: str, column: str) -> Iterator[Record]:
    """Rows of text: each line, each paragraph, or the whole file. Blank ones are left out."""
    first, size, held, is_bad = 0, 0, list[str](), False

    def row() -> Iterator[Record]:
        nonlocal first, size, held, is_bad
        if first and not is_bad:
            text = "".join(held)
            yield first, {column: text if sample_by == "document" else text.removesuffix("\n")}
        first, size, held, is_bad = 0, 0, [], False

    for number, line in file.lines():
        blank = isinstance(line, str) and not line.strip()
        if blank and not (first and sample_by == "document"):
            yield from row()
            continue
        first = first or number
        # A bad row is reported at once, as its end may be far away.
        if isinstance(line, RowError) and not is_bad:
            is_bad = True
            yield number, line
        elif isinstance(line, str) and not is_bad:
            held.append(line)
            if is_bad := (size := size + len(line)) > file.limit + 1:
                yield first, too_large(file.limit)
        if sample_by == "line":
            yield from row()
    yield from row()
