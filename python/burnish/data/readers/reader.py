"""Reads rows from files, the Hub or memory, and tracks each row's location."""

import os
import shutil
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from burnish.console import Note
from burnish.data.errors import MAX_ROW_SIZE, LocatedRowError, RowError, size_of, too_large
from burnish.data.formats.convert import COLUMNS, map_columns
from burnish.data.readers import arrow_reader, json_reader
from burnish.data.readers.csv_reader import read_csv
from burnish.data.readers.discovery import (
    FILE_TYPES,
    MissingSplit,
    UnreadFiles,
    find_files,
    suffix_of,
)
from burnish.data.readers.files import DataFile, Record
from burnish.data.readers.text_reader import read_plain_text, reject_table
from burnish.data.values import MAX_UNBROKEN, check_word_breaks, strings_in
from burnish.errors import InputError

__all__ = ["MissingSplit", "ReadOptions", "Reader", "Rows", "Split", "read_rows"]

CHUNK_ROWS = 1000
CHUNK_SIZE = 1 << 20
# The names of the `datasets` builders for local files.
LOCAL_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_MAX_COMPARED = 100  # unread files whose columns are compared with the data's


def _file_index(location: int, starts: Sequence[tuple[Any, int]]) -> int:
    """The index of the last file that starts before `location`, or -1."""
    return bisect_left(starts, location, key=itemgetter(1)) - 1


@dataclass
class Rows:
    """Raw rows. A location is a line or row number, which follows `location_prefix` in messages."""

    rows: list[Any]
    locations: list[int]
    location_prefix: str
    # For a multi-file source: each file's prefix and location offset.
    files: list[tuple[str, int]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # Each file's folder, against which its rows' paths are resolved, and its location offset.
    folders: list[tuple[Path | None, int]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def location(self, index: int) -> str:
        """Formats a row's location, such as "train.jsonl, line 7"."""
        location = self.locations[index]
        number = _file_index(location, self.files)
        prefix, offset = self.files[number] if number >= 0 else (self.location_prefix, 0)
        return f"{prefix}{location - offset}"

    def folder(self, index: int) -> Path | None:
        number = _file_index(self.locations[index], self.folders)
        return self.folders[number][0] if number >= 0 else None

    def take(self, indices: Sequence[int]) -> "Rows":
        rows, locations = [self.rows[i] for i in indices], [self.locations[i] for i in indices]
        return replace(self, rows=rows, locations=locations)


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # Burnish's name to the data's
    text_field: str = "text"
    sample_by: str = "line"
    max_row_size: int = MAX_ROW_SIZE

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"dataset_encoding is {self.encoding!r}, which is not a text encoding. Use a name "
                "such as cp1252, gbk or shift_jis."
            ) from None
        if self.max_row_size < 1:
            raise InputError(f"max_row_size must be 1 or more, but is {self.max_row_size}.")
        if not all(isinstance(name, str) for pair in self.columns.items() for name in pair):
            raise InputError('dataset_columns must pair names, as in {"prompt": "question"}.')


class Split(NamedTuple):
    """A description of rows to read. A single file or dataset counts as any split."""

    source: Any
    split: str = "train"
    config: str | None = None  # a Hub dataset's configuration, or a subfolder
    name: str = "dataset"  # identifies in-memory rows in messages
    streaming: bool = False
    data_dir: str | None = None
    data_files: Any = None
    keep: Sequence[str] | None = None  # the only columns to read
    columns: Mapping[str, str] | None = None  # overrides ReadOptions.columns

    def read(
        self, options: ReadOptions | None = None, max_rows: int | None = None, strict: bool = False
    ) -> Rows:
        """Reads all rows, or about `max_rows` of a stream.

        An unparsable row raises if `strict`, and is otherwise returned as a RowError.
        """
        reader, chunks, count = Reader(self, options or ReadOptions()), [], 0
        for chunk in reader.chunks():
            if strict and isinstance(error := chunk.rows[-1], RowError):
                raise LocatedRowError.of(error, chunk.location(-1), chunk.locations[-1])
            chunks.append(chunk)
            if max_rows and reader.is_stream and (count := count + len(chunk)) >= max_rows:
                reader.note_early_end(count)
                break
        rows = [row for chunk in chunks for row in chunk.rows]
        locations = [location for chunk in chunks for location in chunk.locations]
        return Rows(
            rows, locations, reader.location_prefix, reader.starts, reader.notices, reader.folders
        )


def read_rows(
    source: Any,
    *,
    split: str = "train",
    config: str | None = None,
    name: str = "train_dataset",
    options: ReadOptions | None = None,
) -> Rows:
    """Reads files, a Hub dataset, a `datasets` object or an iterable of dicts into memory."""
    return Split(source, split, config, name).read(options, strict=True)


class Reader:
    """Resolves a source on construction, and then streams its rows in chunks."""

    def __init__(self, split: Split, options: ReadOptions) -> None:
        self.split = split
        self.options = options if split.columns is None else replace(options, columns=split.columns)
        self.notices: list[str] = []
        self.location_prefix = ""
        self.starts: list[tuple[str, int]] = []  # see Rows.files
        self.folders: list[tuple[Path | None, int]] = []  # see Rows.folders
        self.paths: list[Path] = []
        self.object: Any = None
        if isinstance(split.source, str | os.PathLike):
            self.name = os.fspath(split.source)
            self._find()
        else:
            self.name, self.object = split.name, _as_iterable(split.source, split.split, split.name)

    def _find(self) -> None:
        split, names = self.split, [self.name]
        is_builder = self.name in LOCAL_BUILDERS and (split.data_files or split.data_dir)
        is_local = is_builder or (self.name and Path(self.name).expanduser().is_dir())
        if is_local and (split.data_files or split.data_dir):
            given = split.data_files or "."
            if isinstance(given, Mapping):
                if split.split not in given:
                    raise MissingSplit(f"data_files has no split {split.split!r}. Add it.")
                given = given[split.split]
            base = Path("." if is_builder else self.name, split.data_dir or ".").expanduser()
            names = list(given) if isinstance(given, list | tuple) else [given]
            if not names or not all(isinstance(name, str | os.PathLike) for name in names):
                raise InputError(f"data_files is {given!r:.80}. Give a path or a list of paths.")
            names = [str(base / Path(name).expanduser()) for name in names]
            self.name = ", ".join(names)
        elif (split.data_files or split.data_dir) and Path(self.name).expanduser().is_file():
            raise InputError(f"{self.name} is one file. Drop data_files and data_dir.")
        for name in names:
            unread: list[UnreadFiles] = []
            if (paths := find_files(name, split.split, split.config, unread)) is None:
                if is_local:
                    raise InputError(f"{name!r}: no such file or folder. Check data_files.")
                self.name = f"{name} ({split.split})"
                self.object = _from_hub(split)
                return
            self.paths += paths
            for files in unread:
                self._report_unread(files, paths[0], Path(name, split.config or ""))

    def _report_unread(self, unread: UnreadFiles, read: Path, folder: Path) -> None:
        """Warns about unread files. Raises if one has the same columns as the data."""
        if not unread.paths:
            return
        expected = self._columns_in(read) if unread.doubtful else None
        for path in unread.doubtful[:_MAX_COMPARED] if expected else ():
            if self._columns_in(path) == expected:
                raise InputError(
                    f"{path} has rows like those of {read}, but files that {unread.why} are not "
                    "read. Name the files to read with a pattern, such as "
                    f"'{folder}/**/*{read.suffix}', or list them in datasets."
                )
        self.notices.append(
            f"{len(unread.paths)} file(s) {unread.why} and were not read (first: "
            f"{unread.paths[0]}). To read them, name the files with a pattern."
        )

    def _columns_in(self, path: Path) -> set[str] | None:
        """The known columns of a file's first row or, for plain text, its suffix."""
        if FILE_TYPES[suffix := suffix_of(path)] in ("text", "megatron"):
            return {suffix}
        reader = Reader(Split(path), self.options)
        with suppress(InputError), closing(reader._from_files()) as records:
            _, row = next(records, (0, None))
            names = {str(key).strip().lower() for key in row} if isinstance(row, Mapping) else set()
            return names & self._known_columns or names
        return None

    @property
    def _known_columns(self) -> set[str]:
        """The columns that are read, in lower case."""
        named = (*self.options.columns, *self.options.columns.values(), self.options.text_field)
        return {*COLUMNS, *(name.lower() for name in named)}

    @property
    def is_stream(self) -> bool:
        return self.split.streaming or not (self.paths or isinstance(self.object, Sized))

    def plain_text_file(self) -> Path | None:
        """The first file that is read as plain text."""
        for path in self.paths:
            if FILE_TYPES.get(suffix_of(path)) == "text" and path.is_file():
                file = DataFile(path, str(path), self.options.encoding, self.options.max_row_size)
                if not json_reader.starts_with_row(file):
                    return path
        return None

    def note_early_end(self, rows: int) -> None:
        self.notices.append(
            Note(
                f"only the first {rows:,} rows of {self.name} were read, as it is a stream and "
                "max_steps needs no more."
            )
        )

    def chunks(self) -> Iterator[Rows]:
        rows, size, count = list[Any](), 0, 0
        locations: list[int] = []
        limit, columns, keep = self.options.max_row_size, self.options.columns, self.split.keep
        for location, row in self._from_files() if self.paths else self._from_object():
            try:
                size += (row_size := size_of(row))
                if row_size > limit:
                    raise too_large(limit)
                if keep is not None and isinstance(row, Mapping):
                    row = map_columns(row, {}, keep)
                if columns and isinstance(row, Mapping):
                    row = map_columns(row, columns)
                for text in strings_in(row) if row_size > MAX_UNBROKEN else ():
                    check_word_breaks(text)
            except RowError as error:
                row = error
            rows.append(row)
            locations.append(location)
            count += 1
            # Yield a bad row immediately, since skipping to the next one may take long.
            if len(rows) == CHUNK_ROWS or size >= CHUNK_SIZE or isinstance(row, RowError):
                yield self._chunk(rows, locations)
                rows, locations, size = [], [], 0
        if rows:
            yield self._chunk(rows, locations)
        if not count:
            raise InputError(f"{self.name} has no rows. Give it at least one.")

    def _chunk(self, rows: list[Any], locations: list[int]) -> Rows:
        first = max(_file_index(locations[0], self.starts), 0)
        return Rows(
            rows, locations, self.location_prefix, self.starts[first:], [], self.folders[first:]
        )

    def _from_object(self) -> Iterator[Record]:
        self.location_prefix = f"{self.name}, row "
        features = getattr(self.object, "features", None)
        try:
            for location, row in enumerate(arrow_reader.disable_image_decoding(self.object)):
                if isinstance(features, dict):  # Null columns stay, for formatting_func.
                    row = {
                        k: arrow_reader.drop_null_fields(v, features.get(k)) for k, v in row.items()
                    }
                yield location, arrow_reader.arrays_to_lists(row)
        except Exception as error:
            if not self.split.streaming:
                raise
            raise InputError(
                f"the stream of {self.name} failed with {type(error).__name__}: {error} Check "
                "the connection, and run again."
            ) from None

    def _from_files(self) -> Generator[Record, None, None]:
        """Locations continue across files, and the prefix lists where each file starts."""
        offset, described = 0, []
        for path in self.paths:
            with ExitStack() as stack:
                file = DataFile(path, str(path), self.options.encoding, self.options.max_row_size)
                if path.exists() and not path.is_file():  # A pipe can be read only once.
                    copy = stack.enter_context(NamedTemporaryFile())
                    with file.binary() as stream:
                        shutil.copyfileobj(stream, copy)
                    copy.flush()
                    file = replace(file, path=Path(copy.name))
                self.location_prefix, records = self._open(file, suffix_of(path))
                self.folders.append((path.absolute().parent, offset))
                if len(self.paths) > 1:
                    self.starts.append((self.location_prefix, offset))
                    described.append(f"{path.name} from {offset + 1}")
                last = 0
                for last, row in records:
                    yield offset + last, row
                offset += last
        if len(self.paths) > 1:
            if len(described) > 8:
                described[2:-1] = ["and so on in name order"]
            self.location_prefix = f"{self.name} ({', '.join(described)}), line "

    def _open(self, file: DataFile, suffix: str) -> tuple[str, Iterator[Record]]:
        """Returns the file's location prefix and its rows."""
        file_type, lines = FILE_TYPES.get(suffix, "json"), f"{file.name}, line "
        if file_type == "megatron":
            raise InputError(
                f"{file.name} is a Megatron token file, which only sft and pretrain read, and not "
                "together with other files. Give it as a separate source."
            )
        magic = (arrow_reader.PARQUET + b"\x15", arrow_reader.ARROW_FILE, arrow_reader.ARROW_STREAM)
        if file_type == "arrow" or file.first_bytes.startswith(magic):
            return f"{file.name}, row ", arrow_reader.read_arrow(file)
        if file_type == "csv":
            return lines, read_csv(file, suffix != ".csv", self._known_columns, self.notices)
        if file_type == "text":
            if not json_reader.starts_with_row(file):
                reject_table(file, self._known_columns)
                return lines, read_plain_text(file, self.options.sample_by, self.options.text_field)
            self.notices.append(
                Note(f"{file.name} starts with a JSON row, and was read as JSON Lines.")
            )
        return json_reader.read_json(file, suffix == ".json")


def _from_hub(split: Split) -> Any:
    name = split.source
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name!r} is not a file or folder. To read it from the Hub, `pip install datasets`."
        ) from None
    requested = {key: getattr(split, key) for key in ("streaming", "data_dir", "data_files")}
    try:
        given = {key: value for key, value in requested.items() if value}
        return datasets.load_dataset(name, split.config, split=split.split, **given)
    except Exception as error:  # datasets, the hub client and pyarrow share no base class
        missing = "Unknown split" in str(error) or "Bad split" in str(error)
        raise (MissingSplit if missing else InputError)(
            f"{name!r} is not a file or folder, and the Hub did not return its split "
            f"{split.split!r}: {error} Check the name, dataset_config, the split and the "
            "connection."
        ) from None


def has_splits(source: Any) -> bool:
    return isinstance(source, Mapping) and all(
        hasattr(part, "features") for part in source.values()
    )


def _as_iterable(source: Any, split: str, name: str) -> Iterable[Any]:
    if has_splits(source):
        if split not in source:
            raise MissingSplit(f"{name} has no split {split!r}. Pick one of {list(source)}.")
        source = source[split]
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        raise InputError(f"{name} is a table of columns. Pass a list with one dict for each row.")
    if isinstance(source, Iterable):
        return source
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise InputError(f"{name} is a {type(source).__name__}. Pass a path or a list of dicts.")
    return [source[i] for i in range(len(source))]
