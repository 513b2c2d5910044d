"""Checksummed Parquet files of the feature store. pyarrow is imported lazily, so that a search does not load it."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hfr_core.errors import StoreError
from hfr_core.storage.atomic_writes import open_atomic
from hfr_core.storage.locations import Location, read_with


def compute_checksum(data: Any, *labels: str) -> int:
    """Return the CRC-32 of `labels` and the contiguous buffer `data`."""
    return zlib.crc32(data, zlib.crc32(" ".join(labels).encode()))


def read_file[Result](path: Location, read: Callable[[Any], Result]) -> Result:
    """Return `read(ParquetFile)`. A damaged file raises OSError, as a missing one does."""
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        return read_with(path, lambda file: read(ParquetFile(file)))
    except StoreError:
        raise
    except (ArrowException, ValueError, LookupError, TypeError, AttributeError):  # a damaged schema can be any schema
        raise OSError(f"{path} is damaged.") from None


def read_columns(path: Location, names: Sequence[str]) -> list[list[Any]]:
    def read_lists(file: Any) -> list[list[Any]]:
        table = file.read(names, use_threads=False)
        return [table[name].to_pylist() for name in names]

    return read_file(path, read_lists)


def write_columns(path: Location, columns: Mapping[str, Any], metadata: Any = None, **options: bool) -> None:
    from pyarrow import table
    from pyarrow.parquet import write_table

    with open_atomic(path) as temp_file:
        write_table(table(columns, metadata=metadata), temp_file, **options)


def read_array(path: Location) -> np.ndarray:
    """Return the array of `write_array`. Raise OSError unless it matches its checksum."""

    def read_verified_array(file: Any) -> np.ndarray:
        table = file.read(use_threads=False)
        array = table.column(0).to_numpy().reshape(json.loads(table.schema.metadata[b"shape"]))
        if int(table.schema.metadata[b"checksum"]) != _compute_array_checksum(array):
            raise OSError(f"{path} does not match its checksum.")
        return array

    return read_file(path, read_verified_array)


def write_array(path: Location, name: str, array: np.ndarray) -> None:
    metadata = {"shape": json.dumps(array.shape), "checksum": str(_compute_array_checksum(array))}
    write_columns(path, {name: array.ravel()}, metadata, use_dictionary=array.dtype.kind != "f")


def _compute_array_checksum(array: np.ndarray) -> int:
    return compute_checksum(array.ravel(), array.dtype.str, str(array.shape))


def read_row(file: Any, index: int, name: str) -> Any:
    """Return the buffer in column `name` of row `index` of `write_rows`. Raise OSError unless the row is intact."""
    row = file.read_row_group(index, use_threads=False)
    data = row[name][0].as_buffer()
    if compute_checksum(data, row["key"][0].as_py(), row["pixels"][0].as_py()) != row["checksum"][0].as_py():
        raise OSError(f"Row {index} does not match its checksum.")
    return data


def write_rows(path: Location, name: str, rows: Iterable[tuple[str, str, np.ndarray]]) -> None:
    """Write `rows` of (key, pixel hash, array), one row group each, with the array in the column `name`.

    Each array is written as soon as it is produced, while it is still in the CPU cache.
    """
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    schema = pa.schema({"key": pa.string(), "pixels": pa.string(), "checksum": pa.uint32(), name: pa.large_binary()})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with open_atomic(path, bulk=True) as temp_file, ParquetWriter(temp_file, schema, **options) as writer:
        for key, pixel_hash, array in rows:
            data = pa.py_buffer(np.ascontiguousarray(array))
            column = pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(np.array([0, data.size])), data])
            writer.write(
                pa.table([[key], [pixel_hash], [compute_checksum(data, key, pixel_hash)], column], schema=schema)
            )
