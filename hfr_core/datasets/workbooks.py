"""Reading the sheets of a spreadsheet workbook as rows of cells."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from typing import Any

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_NUMBER_DIGITS = 15  # the significant digits that a spreadsheet stores
XLSX_STYLES = "xl/styles.xml"
# By archive member, the pattern that indicates a zero-padding number format such as 000, #000 or 000;@.
PADDING_PATTERNS = {
    XLSX_STYLES: rb'formatCode="#*00+[";]',
    "xl/styles.bin": rb"\0\0\0(#\0)*(0\0){2,}(?![^;]\0)",  # .xlsb: a length, and UTF-16
    "content.xml": rb'office:value="\d+"[^>]*>\s*<text:p>0\d+<',  # .ods: a number and its displayed text
}
XLS_PADDING_PATTERN = rb"(?s)\x1e\x04.{6}(\0#*00+|\x01(#\0)*(0\0){2,})(?![ -:<-~])"  # an 8- or 16-bit FORMAT record
UNSUPPORTED_PADDING_MESSAGE = (
    "it has a format such as 000, whose leading zeros are read only from an .xlsx file. Save it as one."
)


def read_sheets(content: bytes) -> Iterator[Iterator[Sequence[Any]]]:
    """Yield the rows of each sheet, with numbers zero-padded as displayed.

    Only openpyxl reads number formats. It is slower than calamine, so it is used only if a format pads with zeros.
    """
    from python_calamine import CalamineWorkbook

    is_archive = content.startswith(b"PK")  # all but .xls
    padded_members = _find_padded_members(content) if is_archive else []
    if XLSX_STYLES in padded_members:
        from openpyxl import load_workbook

        for sheet in load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs write wrong dimensions
            yield (list(map(_get_displayed_value, row)) for row in sheet.iter_rows())
    elif padded_members or (not is_archive and re.search(XLS_PADDING_PATTERN, content)):
        raise ValueError(UNSUPPORTED_PADDING_MESSAGE)
    else:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in workbook.sheet_names:
            yield iter(workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False))


def _find_padded_members(content: bytes) -> list[str]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    return [
        name
        for name in archive.namelist()
        if name in PADDING_PATTERNS and re.search(PADDING_PATTERNS[name], archive.read(name))
    ]


def _get_displayed_value(cell: Any) -> Any:
    """Return the value of an openpyxl `cell` as calamine would, except that zero padding is applied."""
    if cell.data_type == "e":  # such as #N/A
        return None
    if isinstance(cell.value, datetime) and cell.value.time() == time():
        return cell.value.date()
    if (
        type(cell.value) is int
        and cell.value < 10**MAX_NUMBER_DIGITS
        and (zeros := re.fullmatch("#*(00+)(;.*)?", cell.number_format))
    ):
        return str(cell.value).zfill(len(zeros[1]))
    return float(cell.value) if type(cell.value) is int else cell.value
