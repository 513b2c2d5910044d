"""Reading large numeric tables into pandas."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from hfr_core.datasets.tables import InMemoryTable, TableSource, normalize_column_name, read_table, read_text
from hfr_core.errors import HfrError

THOUSANDS_PATTERN = r"-?[1-9]\d{0,2}(?:,\d{3})+"
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".zst")
MISSING_VALUES = ["", "nan", "NaN", "NA", "N/A", "#N/A", "None", "null"]


def read_frame(table: TableSource, required_columns: Sequence[str]) -> pd.DataFrame:
    """Return `table` with normalized column names. Whatever pandas cannot read directly goes through `read_table`."""
    if not isinstance(table, InMemoryTable) and table.suffix.lower() in COMPRESSED_SUFFIXES:
        raise HfrError(f"{table} is compressed. Decompress it, or save it as Parquet.")
    with suppress(OSError, ValueError, csv.Error):  # `read_table` names the cause
        frame = _read_with_pandas(table, required_columns)
        if frame is not None and frame.columns.is_unique and set(required_columns) <= set(frame):
            return frame
    frame = pd.DataFrame(row for _, row in read_table(table, required_columns))
    return frame.reindex(columns=frame.columns.union(required_columns, sort=False))


def convert_to_floats(column: pd.Series, source: str) -> np.ndarray:
    """Parse numbers with a decimal point or comma. An empty cell is NaN."""
    if not pd.api.types.is_numeric_dtype(column):
        column = column.astype("str").str.strip().replace(MISSING_VALUES, np.nan)
        has_comma = column.str.contains(",")
        is_grouped = has_comma.any() and column[has_comma].str.fullmatch(THOUSANDS_PATTERN).all()
        if is_grouped and column[~has_comma].notna().any():
            raise HfrError(
                f"The column {column.name} of {source} has {column[has_comma].iloc[0]}, whose comma may separate "
                "thousands or decimals. Save it without thousands separators, or with a decimal point."
            )
        column = column.str.replace(",", ".")
    try:
        values = column.to_numpy(float, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise HfrError(f"The column {column.name} of {source} must hold numbers: {error}.") from None
    if np.isinf(values).any():
        raise HfrError(f"The column {column.name} of {source} has an infinite value. Leave it empty for a failure.")
    return values


def _read_with_pandas(table: TableSource, required_columns: Sequence[str]) -> pd.DataFrame | None:
    if isinstance(table, InMemoryTable):
        frame = table.frame
    elif table.suffix.lower() == ".parquet":
        frame = pd.read_parquet(io.BytesIO(table.read_bytes()))
    elif table.suffix.lower() in (".csv", ".tsv", ".txt"):
        text = read_text(table).removeprefix("# ")  # np.savetxt comments its header out
        delimiter = max(",;\t", key=(first_line := text[: text.find("\n")]).count)
        header = next(csv.reader([first_line], delimiter=delimiter))
        text_columns = [name for name in header if normalize_column_name(name) in ("probe", "gallery", "path", "fold")]
        frame = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=delimiter,
            dtype=dict.fromkeys(text_columns, "category"),
            keep_default_na=False,
            na_values=MISSING_VALUES,
            low_memory=False,
        )
        if not isinstance(frame.index, pd.RangeIndex) or len(set(header)) < len(header):  # ragged, or duplicate names
            return None
    else:
        return None
    if any(normalize_column_name(str(name)) in required_columns for name in frame.index.names):
        frame = frame.reset_index()
    return frame.rename(columns=lambda name: normalize_column_name(str(name))).dropna(how="all")
