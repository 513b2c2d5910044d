"""Reading tables (CSV, TSV, workbook, Parquet or DataFrame) as text, and writing CSV and Markdown."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from hfr_core.datasets.workbooks import WORKBOOK_SUFFIXES, read_sheets
from hfr_core.errors import HfrError, format_list, replace_surrogates
from hfr_core.storage.locations import Location, S3Path, parse_location

if TYPE_CHECKING:
    from pandas import DataFrame

TableRow = dict[str, str]
FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")  # a spreadsheet evaluates such text unless an apostrophe precedes it


class NumericCell(str):
    """The text of a cell that was stored as a number, and has therefore lost any leading zeros."""


@dataclass(frozen=True, eq=False)
class InMemoryTable:
    """A DataFrame that is used instead of a table file."""

    frame: "DataFrame"

    def __str__(self) -> str:
        return "the DataFrame"


TableSource = Location | InMemoryTable
type TableInput = str | os.PathLike[str] | S3Path | DataFrame | InMemoryTable


def parse_table_source(table: TableInput) -> TableSource:
    if isinstance(table, InMemoryTable):
        return table
    if isinstance(table, str | os.PathLike | S3Path):
        return parse_location(table)
    if not hasattr(table, "itertuples"):
        raise HfrError(f"A table is a path or a pandas DataFrame, not {type(table).__name__}.")
    return InMemoryTable(table)


def get_base_directory(table: TableSource) -> Location:
    """Return the directory that the relative paths in `table` start from."""
    return Path.cwd() if isinstance(table, InMemoryTable) else table.absolute().parent


def read_table(table: TableSource, required: Sequence[str]) -> list[tuple[int, TableRow]]:
    """Return the number and the non-empty cells of each non-empty row, by normalized column name.

    The header is the first row that has the `required` columns, so a title may precede it. The rows of a file are
    numbered as a spreadsheet shows them, and those of a DataFrame from 0, as by `iloc`.
    """
    start = -1 if isinstance(table, InMemoryTable) else 1  # a DataFrame's column names precede its row 0
    try:
        for rows in _generate_row_readers(table):
            numbered_rows = enumerate((list(map(_format_cell, row)) for row in rows), start)
            if header := _find_header(numbered_rows, required):
                return _build_records(table, header, numbered_rows)
    except csv.Error as error:
        raise HfrError(f"{table} cannot be read, because of a stray or unclosed quote: {error}") from None
    except IsADirectoryError:
        raise HfrError(f"{table} is a directory. Pass its manifest, or write one with `hfr import`.") from None
    except HfrError:
        raise
    except Exception as error:  # the readers have no common exception type
        raise HfrError(f"{table} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    raise HfrError(f"{table} needs a header row with the columns {', '.join(required)}.")


def read_text(path: Location) -> str:
    """Return the text of `path`, in the encoding of its byte order mark, else UTF-8, else Windows-1252."""
    from bs4 import UnicodeDammit

    if not (content := path.read_bytes()):
        raise HfrError(f"{path} is empty.")
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def format_table_name(table: TableSource) -> str:
    """Return `directory/name` for reports and model cards. The name alone is often the same for different datasets."""
    if isinstance(table, InMemoryTable):
        return "a DataFrame"
    return replace_surrogates(f"{table.resolve().parent.name}/{table.name}".lstrip("/"))


def normalize_column_name(heading: str) -> str:
    return heading.strip().lower().replace(" ", "_")


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return the lines of a Markdown table. All columns but the first are right-aligned."""
    return [f"| {' | '.join(map(str, row))} |" for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows)]


def format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    write_csv(text, chain([header], rows))
    return text.getvalue()


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows`, escaping text that a spreadsheet would evaluate. `read_table` reverses the escaping."""
    escaped = (
        [f"'{cell}" if isinstance(cell, str) and FORMULA_PREFIX.match(cell) else cell for cell in row] for row in rows
    )
    csv.writer(file, lineterminator="\n").writerows(escaped)


def _generate_row_readers(table: TableSource) -> Iterator[Iterator[Sequence[Any]]]:
    """Yield each candidate interpretation of `table` as rows: one per sheet, or one per delimiter."""
    if isinstance(table, InMemoryTable):
        yield _read_frame_rows(table.frame)
    elif table.suffix.lower() == ".parquet":
        from pyarrow.parquet import ParquetFile

        parquet_table = ParquetFile(io.BytesIO(table.read_bytes())).read()
        yield iter(
            [parquet_table.column_names, *zip(*(column.to_pylist() for column in parquet_table.columns), strict=True)]
        )
    elif table.suffix.lower() in WORKBOOK_SUFFIXES:
        yield from read_sheets(table.read_bytes())
    else:
        text = read_text(table)
        for delimiter in ",;\t":
            yield csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)


def _read_frame_rows(frame: "DataFrame") -> Iterator[Sequence[Any]]:
    """Yield the column names, then each row, with None for a missing value. A named index level counts as a column."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    yield list(frame.columns)
    columns = (zip(column.array, column.isna(), strict=True) for _, column in frame.items())
    for row in zip(*columns, strict=True):
        yield [None if is_missing else _convert_frame_cell(cell) for cell, is_missing in row]


def _convert_frame_cell(cell: Any) -> Any:
    """Return the value that `DataFrame.to_csv` would write."""
    if isinstance(cell, Real) and not isinstance(cell, Integral):
        return float(str(cell))  # float() alone would turn the float32 10.1 into 10.100000381
    return cell.date() if isinstance(cell, datetime) and cell.time() == time() else cell


def _find_header(rows: Iterator[tuple[int, list[str]]], required: Sequence[str]) -> list[str] | None:
    with suppress(csv.Error):  # the quoting is for another delimiter
        for _, cells in rows:
            names = list(map(normalize_column_name, cells))
            if set(required) <= set(names):
                return names
    return None


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):  # a spreadsheet stores a numeric id as a float, and pandas an empty cell as NaN
        return "" if cell != cell else NumericCell(int(cell) if cell.is_integer() else cell)
    text = "" if cell is None else str(cell).strip()
    return text[1:] if text[:1] == "'" and FORMULA_PREFIX.match(text) else text


def _build_records(
    table: TableSource, header: list[str], rows: Iterator[tuple[int, list[str]]]
) -> list[tuple[int, TableRow]]:
    problems = [f"the column {name} occurs twice" for name in sorted(set(header)) if name and header.count(name) > 1]
    records = []
    for row_number, cells in rows:
        if any(cells[len(header) :]):
            problems.append(f"row {row_number}: more cells than the header has; quote a value that holds the delimiter")
        elif any(cells):
            records.append(
                (row_number, {name: cell for name, cell in zip(header, cells, strict=False) if name and cell})
            )
    if problems:
        raise HfrError(format_list(f"{table} is not a regular table", problems))
    return records
