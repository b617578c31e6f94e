"""Reads Parquet and Arrow files, and `datasets` objects."""

import hashlib
import io
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from burnish.data.errors import RowError, too_large
from burnish.data.readers.files import DataFile, Record

PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
_BATCH_ROWS = 256
_BATCH_BYTES = 64 << 20


def _drop_padding_nulls(value: Any, dtype: Any) -> Any:
    """Drops the nulls that Arrow adds to give all rows one schema, and parses JSON columns."""
    if value is None:
        return None
    if getattr(dtype, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {
            k: _drop_padding_nulls(v, dtype.field(k).type)
            for k, v in value.items()
            if v is not None
        }
    if hasattr(dtype, "item_type"):  # a map
        return {key: _drop_padding_nulls(item, dtype.item_type) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_drop_padding_nulls(item, getattr(dtype, "value_type", None)) for item in value]
    return value


def _batches(file: DataFile) -> Iterator[Any]:
    import pyarrow as pa

    start = file.first_bytes
    with file.binary() as stream, ExitStack() as stack:
        if start.startswith(ARROW_STREAM):
            yield from pa.ipc.open_stream(stream)
            return
        source = stream
        if not isinstance(getattr(stream, "raw", None), io.FileIO):
            # The other layouts need random access, which a decompressor cannot give.
            source = stack.enter_context(TemporaryFile())
            shutil.copyfileobj(stream, source)
            source.flush()
        if start.startswith(ARROW_FILE):
            reader = pa.ipc.open_file(source)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            from pyarrow import parquet

            table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
            batch_rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // max(row_bytes, 1))
            yield from table.iter_batches(batch_rows, use_threads=False)


def read_arrow(file: DataFile) -> Iterator[Record]:
    """Rows count from 1."""
    import pyarrow as pa

    number = 0
    try:
        for stored in _batches(file):
            stored.validate(full=True)
            dtypes = dict(zip(stored.schema.names, stored.schema.types, strict=True))
            batch_rows = _BATCH_ROWS if stored.nbytes < 4 * file.limit else 1
            for first in range(0, len(stored), batch_rows):
                batch = stored.slice(first, batch_rows)
                if batch_rows == 1 and batch.nbytes > 4 * file.limit:
                    yield (number := number + 1), too_large(file.limit)
                    continue
                for row in batch.to_pylist():
                    try:
                        row = {
                            name: _drop_padding_nulls(value, dtypes[name])
                            for name, value in row.items()
                        }
                    except (ValueError, RecursionError) as error:
                        row = RowError(f"a JSON column is not JSON ({error}). Fix the row.")
                    yield (number := number + 1), row
    except (pa.ArrowException, UnicodeError) as error:
        raise file.corrupt(error) from None


def saved_files(folder: Path) -> list[Path] | None:
    """The files of a dataset that `save_to_disk` wrote, in order."""
    try:
        entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / Path(entry["filename"]).name for entry in entries]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def drop_null_fields(value: Any, feature: Any) -> Any:
    """Like `_drop_padding_nulls`, but guided by a `datasets` feature."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {k: drop_null_fields(v, feature.get(k)) for k, v in value.items() if v is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [drop_null_fields(item, inner) for item in value]
    return value


def arrays_to_lists(row: Any) -> Any:
    """pandas returns lists of strings or objects as NumPy arrays."""
    if not isinstance(row, dict):
        return row
    dtypes = {
        key: getattr(getattr(value, "dtype", None), "kind", None) for key, value in row.items()
    }
    return row | {key: row[key].tolist() for key, dtype in dtypes.items() if dtype in ("O", "U")}


def disable_image_decoding(data: Any) -> Any:
    """Makes a `datasets` object yield images as stored. Anything else is returned unchanged."""
    if not type(data).__module__.startswith("datasets.") or not getattr(data, "features", None):
        return data
    from datasets import Image

    def raw(feature: Any) -> Any:
        if isinstance(getattr(feature, "feature", None), Image):
            return type(feature)(Image(decode=False), feature.length)
        return Image(decode=False) if isinstance(feature, Image) else feature

    if getattr(data, "format", {}).get("type") in ("numpy", "torch", "jax", "tensorflow"):
        data = data.with_format(None, data.format["columns"])
    has_transform = getattr(data, "format", {}).get("type") is not None
    for name, feature in () if has_transform else data.features.items():
        data = data if raw(feature) == feature else data.cast_column(name, raw(feature))
    return data


def dataset_digest(data: Any) -> str | None:
    """Hashes the content of a `datasets.Dataset`, whose own fingerprint can be stale."""
    if type(data).__name__ != "Dataset" or not type(data).__module__.startswith("datasets."):
        return None
    if data.format["type"] is not None:
        return None
    digest = hashlib.sha256(repr((data.features, data.format["columns"])).encode())
    for table in data.with_format("arrow").iter(8192):
        for batch in table.combine_chunks().to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()
