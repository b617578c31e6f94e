"""Reads Parquet and Arrow files, and the objects of `datasets`."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burnish.data.errors import RowError, too_large
from burnish.data.readers.files import DataFile, Record
from burnish.errors import InputError

PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
_BATCH = 256
_BATCH_BYTES = 64 << 20


def _plain(value: Any, kind: Any) -> Any:
    """Drops the nulls that Arrow adds to give all rows the same keys. JSON columns have none."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {k: _plain(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if hasattr(kind, "item_type"):  # a map
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_plain(item, getattr(kind, "value_type", None)) for item in value]
    return value


def _batches(file: DataFile) -> Iterator[Any]:
    import pyarrow as pa

    start = file.start()
    with file.binary() as stream:
        if start.startswith(ARROW_STREAM):
            yield from pa.ipc.open_stream(stream)
            return
        # The other layouts are read from their end.
        source = (
            stream if hasattr(stream, "raw") and stream.seekable() else pa.py_buffer(stream.read())
        )
        if start.startswith(ARROW_FILE):
            reader = pa.ipc.open_file(source)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            from pyarrow import parquet

            table = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
            at_once = min(_BATCH, 1 + _BATCH_BYTES // max(row_bytes, 1))
            yield from table.iter_batches(at_once, use_threads=False)


def read_arrow(file: DataFile) -> Iterator[Record]:
    """Rows count from 1."""
    import pyarrow as pa

    number = 0
    try:
        for whole in _batches(file):
            whole.validate(full=True)
            kinds = dict(zip(whole.schema.names, whole.schema.types, strict=True))
            at_once = _BATCH if whole.nbytes < 4 * file.limit else 1
            for first in range(0, len(whole), at_once):
                batch = whole.slice(first, at_once)
                if at_once == 1 and batch.nbytes > 4 * file.limit:
                    yield (number := number + 1), too_large(file.limit)
                    continue
                for row in batch.to_pylist():
                    try:
                        row = {name: _plain(value, kinds[name]) for name, value in row.items()}
                    except (ValueError, RecursionError) as error:
                        row = RowError(f"a JSON column is not JSON ({error}). Mend the row.")
                    yield (number := number + 1), row
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(
            f"{file.name} is damaged or cut short ({str(error).strip()}). Copy or write it again."
        ) from None


def saved_files(folder: Path) -> list[Path] | None:
    """The files of a data set that `save_to_disk` wrote, in its order."""
    try:
        entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / Path(entry["filename"]).name for entry in entries]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def drop_null_fields(value: Any, feature: Any) -> Any:
    """As `_plain`, by a feature of `datasets`."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {k: drop_null_fields(v, feature.get(k)) for k, v in value.items() if v is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [drop_null_fields(item, inner) for item in value]
    return value


def arrays_to_lists(row: Any) -> Any:
    """pandas gives a list of texts or objects as an array."""
    if not isinstance(row, dict):
        return row
    kinds = {
        key: getattr(getattr(value, "dtype", None), "kind", None) for key, value in row.items()
    }
    return row | {key: row[key].tolist() for key, kind in kinds.items() if kind in ("O", "U")}


def disable_image_decoding(data: Any) -> Any:
    """A data set of `datasets` that gives its images as it stores them. All else stays as it is."""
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
    """Of the values in a `datasets.Dataset`. Its own fingerprint can outlive a change to them."""
    if type(data).__name__ != "Dataset" or not type(data).__module__.startswith("datasets."):
        return None
    if data.format["type"] is not None:
        return None
    digest = hashlib.sha256(repr((data.features, data.format["columns"])).encode())
    for table in data.with_format("arrow").iter(8192):
        for batch in table.combine_chunks().to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()
