"""Opens a data file as bytes, text or lines."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from burnish.data.errors import MAX_ROW_SIZE, RowError, too_large
from burnish.errors import InputError

Record = tuple[int, Any]  # a location, and the row or RowError there

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
BLOCK_SIZE = 1 << 16  # characters

# Files that users mistake for data, and what to do about each.
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV",
    b"%PDF-": "is a PDF. Extract its text first",
}


def find_invalid(text: str) -> int | None:
    """The offset of the first invalid byte in what `DataFile.text` returned, if there is one."""
    try:
        text.encode("utf-16")  # The fastest encoder that rejects lone surrogates.
    except UnicodeEncodeError as error:
        return error.start
    return None


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # for messages
    encoding: str | None = None  # a byte-order mark overrides it
    limit: int = MAX_ROW_SIZE

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes. An error while they are read is raised as an InputError."""
        from xopen import xopen

        # Given a bare descriptor, xopen goes by the content, so a .gz that a browser has already
        # decompressed is read too. Only pzstd's output cannot be recognized that way.
        is_zstd = self.path.suffix.lower() in (".zst", ".zstd")
        try:
            with (
                os.fdopen(os.open(self.path, os.O_RDONLY), "rb") as file,
                xopen(file, "rb", threads=0, format="zst" if is_zstd else None) as stream,
            ):
                yield stream
        except (InputError, MemoryError):
            raise
        except Exception as error:  # The decompressors' errors have no common base class.
            if reason := getattr(error, "strerror", None):
                raise InputError(
                    f"{self.name}: {reason}. Check the path and its permissions."
                ) from None
            raise self.corrupt(error) from None

    def corrupt(self, cause: object) -> InputError:
        return InputError(
            f"{self.name} is corrupt or truncated ({str(cause).strip()}). Copy, download or write "
            "it again."
        )

    @cached_property
    def first_bytes(self) -> bytes:
        """Raises for a file that is clearly not data."""
        with self.binary() as stream:
            start = stream.read(512)
        for magic, problem in _NOT_DATA.items():
            if start.startswith(magic):
                raise InputError(f"{self.name} {problem}.")
        if start[257:262] == b"ustar":
            raise InputError(f"{self.name} is a tar archive. Unpack it, and name the folder.")
        return start

    @cached_property
    def codec(self) -> str:
        detected = json.detect_encoding(self.first_bytes)
        has_bom = detected in ("utf-8-sig", "utf-16", "utf-32")
        return detected if has_bom else self.encoding or detected

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """The text, with universal newlines. Callers must check it with `find_invalid`.

        Invalid input is not raised here but kept, as in PEP 383, so that it fails only its own row.
        """
        is_wide = codecs.lookup(self.codec).name.startswith(("utf-16", "utf-32"))
        errors = "surrogatepass" if is_wide else "surrogateescape"
        with self.binary() as stream:
            try:
                yield io.TextIOWrapper(stream, self.codec, errors)
            except UnicodeError as error:
                if not self.encoding:
                    raise self.corrupt(error) from None
                raise InputError(
                    f"{self.name} cannot be read as {self.codec} ({error}). Name the file's code "
                    "page with dataset_encoding, or leave that out for Unicode, which is detected."
                ) from None

    @cached_property
    def head(self) -> str:
        with self.text() as text:
            return text.read(BLOCK_SIZE)

    def decode_error(self) -> RowError:
        return RowError(
            f"this is not {self.codec.removesuffix('-sig').upper()} text. Name the file's code "
            "page with dataset_encoding, such as cp1252 for Windows in Western Europe or gbk for "
            "Chinese, or save it as UTF-8."
        )

    def lines(self) -> Iterator[tuple[int, str | RowError]]:
        """Numbered lines with their newlines. At most `limit` characters are held at a time."""
        with self.text() as text:
            number = 0
            while line := text.readline(self.limit + 1):
                number += 1
                if len(line) > self.limit and not line.endswith("\n"):
                    yield number, too_large(self.limit)
                    while line and not line.endswith("\n"):
                        line = text.readline(BLOCK_SIZE)
                elif not line.isascii() and find_invalid(line) is not None:
                    yield number, self.decode_error()
                else:
                    # Concatenated files have byte-order marks at line starts. DOS ends with ^Z.
                    yield number, line.removeprefix("\ufeff").rstrip("\x1a")
