"""Reads rows from files, the hub or memory, and remembers where each came from."""

import os
import shutil
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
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
from burnish.data.readers.files import DataFile, Record, read_plain_text
from burnish.data.tokenize import long_text
from burnish.data.values import iter_strings
from burnish.errors import InputError

__all__ = ["MissingSplit", "ReadOptions", "Reader", "Rows", "Split", "read_rows"]

CHUNK_ROWS = 1000
CHUNK_SIZE = 1 << 20
# What `datasets` calls its readers of local files.
LOCAL_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_MOST_COMPARED = 100  # unread files, with those that are read


def _file_of(place: int, starts: Sequence[tuple[Any, int]]) -> int:
    """The last file that starts before `place`, or -1."""
    return bisect_left(starts, place, key=itemgetter(1)) - 1


@dataclass
class Rows:
    """Rows as they were read. `places` and `place_prefix` are as in `Encoded`."""

    rows: list[Any]
    locations: list[int]
    location_prefix: str
    # Where several files are read as one: each file's own prefix, and the places before it.
    files: list[tuple[str, int]] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # Likewise each file's folder, which its rows' paths start from.
    folders: list[tuple[Path | None, int]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def location(self, index: int) -> str:
        """Names a row for a message, such as "train.jsonl, line 7"."""
        place = self.locations[index]
        number = _file_of(place, self.files)
        prefix, before = self.files[number] if number >= 0 else (self.location_prefix, 0)
        return f"{prefix}{place - before}"

    def folder(self, index: int) -> Path | None:
        number = _file_of(self.locations[index], self.folders)
        return self.folders[number][0] if number >= 0 else None

    def take(self, indices: Sequence[int]) -> "Rows":
        rows, places = [self.rows[i] for i in indices], [self.locations[i] for i in indices]
        return replace(self, rows=rows, locations=places)


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # each name here, and the data's
    text_field: str = "text"
    sample_by: str = "line"
    max_row_size: int = MAX_ROW_SIZE

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"dataset_encoding is {self.encoding!r}, which is no text encoding. Use a name "
                "such as cp1252, gbk or shift_jis."
            ) from None
        if self.max_row_size < 1:
            raise InputError(f"max_row_size must be 1 or more, but is {self.max_row_size}.")
        if not all(isinstance(name, str) for pair in self.columns.items() for name in pair):
            raise InputError('dataset_columns must pair names, as in {"prompt": "question"}.')


class Split(NamedTuple):
    """Rows that are yet to be read. A single file or data set counts as any split."""

    source: Any
    split: str = "train"
    config: str | None = None  # a hub data set's configuration, or a folder's subfolder
    name: str = "dataset"  # stands for rows in memory in messages
    streaming: bool = False
    data_dir: str | None = None
    data_files: Any = None
    keep: Sequence[str] | None = None  # the only columns to read
    columns: Mapping[str, str] | None = None  # in place of the options'

    def read(
        self, how: ReadOptions | None = None, most: int | None = None, strict: bool = False
    ) -> Rows:
        """All rows. One that cannot be read raises if `strict`, and is a RowError otherwise.

        A stream ends after `most`.
        """
        reader, chunks, count = Reader(self, how or ReadOptions()), [], 0
        for chunk in reader.chunks():
            if strict and isinstance(fault := chunk.rows[-1], RowError):
                raise LocatedRowError.of(fault, chunk.location(-1), chunk.locations[-1])
            chunks.append(chunk)
            if most and reader.is_stream and (count := count + len(chunk)) >= most:
                reader.note_early_end(count)
                break
        rows = [row for chunk in chunks for row in chunk.rows]
        places = [place for chunk in chunks for place in chunk.locations]
        return Rows(
            rows, places, reader.location_prefix, reader.starts, reader.notices, reader.folders
        )


def read_rows(
    source: Any,
    *,
    split: str = "train",
    config: str | None = None,
    name: str = "train_dataset",
    how: ReadOptions | None = None,
) -> Rows:
    """Reads files, a hub data set, a `datasets` object or an iterable of dicts into memory."""
    return Split(source, split, config, name).read(how, strict=True)


class Reader:
    """Finds a source when it is made, and then gives its rows a chunk at a time."""

    def __init__(self, split: Split, how: ReadOptions) -> None:
        self.split = split
        self.how = how if split.columns is None else replace(how, columns=split.columns)
        self.notices: list[str] = []
        self.location_prefix = ""
        self.starts: list[tuple[str, int]] = []  # as a Rows' `files`
        self.folders: list[tuple[Path | None, int]] = []  # and its `folders`
        self.paths: list[Path] = []
        self.object: Any = None
        if isinstance(split.source, str | os.PathLike):
            self.name = os.fspath(split.source)
            self._find()
        else:
            self.name, self.object = split.name, _rows_of(split.source, split.split, split.name)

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
                self._account_for(files, paths[0], Path(name, split.config or ""))

    def _account_for(self, unread: UnreadFiles, read: Path, folder: Path) -> None:
        """Refuses to leave out files that hold the same kind of rows as the one that is read."""
        if not unread.paths:
            return
        ours = self._columns_in(read) if unread.doubtful else None
        for path in unread.doubtful[:_MOST_COMPARED] if ours else ():
            if self._columns_in(path) == ours:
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
        """Those of a file's first row that could be trained on, or for plain text its ending."""
        if FILE_TYPES[suffix := suffix_of(path)] in ("text", "megatron"):
            return {suffix}
        reader = Reader(Split(path), self.how)
        with suppress(InputError), closing(reader._from_files()) as records:
            _, row = next(records, (0, None))
            names = {str(key).strip().lower() for key in row} if isinstance(row, Mapping) else set()
            return names & self._wanted or names
        return None

    @property
    def _wanted(self) -> set[str]:
        """The columns that are read, in lower case."""
        named = (*self.how.columns, *self.how.columns.values(), self.how.text_field)
        return {*COLUMNS, *(name.lower() for name in named)}

    @property
    def is_stream(self) -> bool:
        return self.split.streaming or not (self.paths or isinstance(self.object, Sized))

    def plain_text_file(self) -> Path | None:
        """The first file that is read as plain text."""
        for path in self.paths:
            if FILE_TYPES.get(suffix_of(path)) == "text" and path.is_file():
                file = DataFile(path, str(path), self.how.encoding, self.how.max_row_size)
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
        places: list[int] = []
        limit, columns, keep = self.how.max_row_size, self.how.columns, self.split.keep
        for place, row in self._from_files() if self.paths else self._from_object():
            try:
                size += (own := size_of(row))
                if own > limit:
                    raise too_large(limit)
                if keep is not None and isinstance(row, Mapping):
                    row = map_columns(row, {}, keep)
                if columns and isinstance(row, Mapping):
                    row = map_columns(row, columns)
                for text in iter_strings(row) if own > long_text.MAX_UNBROKEN else ():
                    long_text.check_breaks(text)
            except RowError as error:
                row = error
            rows.append(row)
            places.append(place)
            count += 1
            # A bad row goes out at once, since reading on to the next may take long.
            if len(rows) == CHUNK_ROWS or size >= CHUNK_SIZE or isinstance(row, RowError):
                yield self._chunk(rows, places)
                rows, places, size = [], [], 0
        if rows:
            yield self._chunk(rows, places)
        if not count:
            raise InputError(f"{self.name} has no rows. Give it at least one.")

    def _chunk(self, rows: list[Any], places: list[int]) -> Rows:
        first = max(_file_of(places[0], self.starts), 0)
        return Rows(
            rows, places, self.location_prefix, self.starts[first:], [], self.folders[first:]
        )

    def _from_object(self) -> Iterator[Record]:
        self.location_prefix = f"{self.name}, row "
        features = getattr(self.object, "features", None)
        try:
            for place, row in enumerate(arrow_reader.disable_image_decoding(self.object)):
                if isinstance(features, dict):  # Null columns stay, for formatting_func.
                    row = {
                        k: arrow_reader.drop_null_fields(v, features.get(k)) for k, v in row.items()
                    }
                yield place, arrow_reader.arrays_to_lists(row)
        except Exception as error:
            if not self.split.streaming:
                raise
            raise InputError(
                f"the stream of {self.name} broke off with {type(error).__name__}: {error} Check "
                "the connection, and run again."
            ) from None

    def _from_files(self) -> Generator[Record, None, None]:
        """Numbers run on from file to file, and the prefix says where each file starts."""
        before, shown = 0, []
        for path in self.paths:
            with ExitStack() as stack:
                file = DataFile(path, str(path), self.how.encoding, self.how.max_row_size)
                if path.exists() and not path.is_file():  # A pipe can be read only once.
                    copy = stack.enter_context(NamedTemporaryFile())
                    with file.binary() as stream:
                        shutil.copyfileobj(stream, copy)
                    copy.flush()
                    file = replace(file, path=Path(copy.name))
                self.location_prefix, records = self._open(file, suffix_of(path))
                self.folders.append((path.absolute().parent, before))
                if len(self.paths) > 1:
                    self.starts.append((self.location_prefix, before))
                    shown.append(f"{path.name} from {before + 1}")
                last = 0
                for last, row in records:
                    yield before + last, row
                before += last
        if len(self.paths) > 1:
            shown = shown if len(shown) <= 8 else [*shown[:2], "and so on in name order", shown[-1]]
            self.location_prefix = f"{self.name} ({', '.join(shown)}), line "

    def _open(self, file: DataFile, suffix: str) -> tuple[str, Iterator[Record]]:
        """What a file's places follow, and its rows."""
        kind, lines = FILE_TYPES.get(suffix, "json"), f"{file.name}, line "
        if kind == "megatron":
            raise InputError(
                f"{file.name} holds Megatron's tokens, which only sft and pretrain read, and not "
                "beside other files. Give it as a source of its own."
            )
        magic = (arrow_reader.PARQUET + b"\x15", arrow_reader.ARROW_FILE, arrow_reader.ARROW_STREAM)
        if kind == "columns" or file.start().startswith(magic):
            return f"{file.name}, row ", arrow_reader.read_arrow(file)
        if kind == "table":
            return lines, read_csv(file, suffix != ".csv", self._wanted, self.notices)
        if kind == "text":
            if not json_reader.starts_with_row(file):
                return lines, read_plain_text(file, self.how.sample_by, self.how.text_field)
            self.notices.append(
                Note(f"{file.name} starts with a JSON row, and was read as JSON Lines.")
            )
        records = json_reader.read_values(file, suffix == ".json")
        first = list(islice(records, 1))
        if not first or isinstance(first[0][1], RowError):
            return lines, chain(first, records)
        first += islice(records, 1)
        items: Iterable[Any] | None = None
        if len(first) == 1:
            items = json_reader.wrapped_rows(first[0][1], file.name)
        elif len(first) == 2 and first[0][0] == first[1][0] and file.head().lstrip()[:1] == "[":
            items = (row for _, row in chain(first, records))
        if items is None:
            return lines, chain(first, records)
        return f"{lines}{first[0][0]}, item ", enumerate(items, 1)


def _from_hub(split: Split) -> Any:
    name = split.source
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name!r} is not a file or folder. To read it from the hub, `pip install datasets`."
        ) from None
    asked = {key: getattr(split, key) for key in ("streaming", "data_dir", "data_files")}
    try:
        given = {key: value for key, value in asked.items() if value}
        return datasets.load_dataset(name, split.config, split=split.split, **given)
    except Exception as error:  # datasets, the hub client and pyarrow share no base class
        missing = "Unknown split" in str(error) or "Bad split" in str(error)
        raise (MissingSplit if missing else InputError)(
            f"{name!r} is not a file or folder, and the hub did not give its split "
            f"{split.split!r}: {error} Check the name, dataset_config, the split and the "
            "connection."
        ) from None


def has_splits(source: Any) -> bool:
    return isinstance(source, Mapping) and all(
        hasattr(part, "features") for part in source.values()
    )


def _rows_of(source: Any, split: str, name: str) -> Iterable[Any]:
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
