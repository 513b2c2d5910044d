"""Reading manifests from table files, and photo directories."""

import shutil
import unicodedata
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfr_core import HfrError
from hfr_core.datasets.directories import read_photo_directory
from hfr_core.datasets.manifests import read_manifest

STORED_MANIFESTS = (
    Path(__file__).parents[1] / "stored/manifests"
)  # ROWS, as LibreOffice and, for .xlsb, SheetJS save them
HEADER = ["path", "subject", "modality", "left_eye_x", "left_eye_y", "right_eye_x", "right_eye_y", "town"]
ROWS = [
    ["in/a.png", "007", "photo", 10.5, 20.0, 30.5, 20.0, "Köln"],
    ["in/é.png", "NA", "sketch", None, None, None, None, "x"],
]


def format_rows(delimiter=",", rows=(HEADER, *ROWS)):
    return "".join(delimiter.join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.png", "é.png", "c.png", "d.png"):
        (tmp_path / "in" / name).touch()
    return tmp_path


def assert_matches_rows(path):
    actual = [
        (sample.image.path, sample.subject, sample.modality, sample.image.landmarks, sample.attributes)
        for sample in read_manifest(path)
    ]
    assert actual == [
        (path.parent / "in/a.png", "007", "photo", (10.5, 20, 30.5, 20, 20.5, 40), {"town": "Köln"}),
        (path.parent / "in/é.png", "NA", "sketch", None, {"town": "x"}),
    ]


@pytest.mark.parametrize(
    "content",
    [
        format_rows().encode(),
        format_rows("\t").encode("utf-16"),
        format_rows().replace("\n", "\r\n").encode("utf-8-sig"),
        format_rows(";").replace(".5", ",5").encode("cp1252"),
        f"Faces, 2nd batch\n\n{format_rows()},,,\n\n".encode(),
        unicodedata.normalize("NFD", format_rows().replace("Köln", "{}")).format("Köln").encode(),
        format_rows(" , ").replace("path", "Path").replace("photo", "VIS").replace("/", "\\").encode(),
    ],
    ids=["clean", "utf-16 tabs", "bom crlf", "german excel", "title", "decomposed", "spaces and case"],
)
def test_csv_encodings_and_delimiters_are_read(directory, content):
    (directory / "m.csv").write_bytes(content)
    assert_matches_rows(directory / "m.csv")


def test_parquet_is_read(directory):
    pq.write_table(pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) for row in ROWS]), directory / "m.parquet")
    assert_matches_rows(directory / "m.parquet")


def test_xlsx_is_read_with_zero_padding(directory):
    workbook = openpyxl.Workbook()
    for row in (HEADER, *ROWS):
        workbook.active.append(row)
    workbook.save(directory / "m.xlsx")
    assert_matches_rows(directory / "m.xlsx")
    workbook.active["B2"] = 12
    workbook.save(directory / "m.xlsx")
    assert read_manifest(directory / "m.xlsx")[0].subject == "12"
    for number_format in ("000", "#000", "000;@"):
        workbook.active["B2"], workbook.active["B2"].number_format = 7, number_format
        workbook.save(directory / "m.xlsx")
        assert_matches_rows(directory / "m.xlsx")


@pytest.mark.parametrize("suffix", ["ods", "xls", "xlsb"])
def test_other_workbook_formats_reject_zero_padding(directory, suffix):
    assert_matches_rows(Path(shutil.copy(STORED_MANIFESTS / f"text.{suffix}", directory)))
    with pytest.raises(HfrError, match=r"leading zeros.*\.xlsx"):
        read_manifest(Path(shutil.copy(STORED_MANIFESTS / f"padded.{suffix}", directory)))


@pytest.mark.parametrize(
    ("ids", "message"),
    [((7, "007"), "row 2: the id 7 is held as a number"), ((1, 12345678901234567), "row 3: a spreadsheet has rounded")],
)
def test_spreadsheet_altered_ids_are_rejected(directory, ids, message):
    workbook = openpyxl.Workbook()
    for row in (HEADER[:3], ["in/a.png", ids[0], "photo"], ["in/c.png", ids[1], "sketch"]):
        workbook.active.append(row)
    workbook.save(directory / "m.xlsx")
    with pytest.raises(HfrError, match=message):
        read_manifest(directory / "m.xlsx")


def test_csv_ids_are_literal_and_modality_typo_warns(directory, caplog):
    (directory / "m.csv").write_text("path,subject,modality\nin/a.png,7,photo\nin/c.png,007,phtoo\nin/d.png,7,nir\n")
    assert [sample.subject for sample in read_manifest(directory / "m.csv")] == ["7", "007", "7"]
    assert caplog.messages == ["1 row(s) have the modality 'phtoo', which is not 'photo'."]


def test_error_lists_all_problems_by_row(directory):
    rows = [
        [*HEADER[:7], "split"],
        [directory / "in/a.png", "1", "photo", "", "", "", "", "train"],
        ["in/gone.png", "", "photo", "", "", "", "", "train"],
        ["in/a.png", "1", "sketch", "", "", "", "", "test"],
        ["in/c.png", "2", "sketch", "ten", 1, 30, 1, "dev"],
        ["in/d.png", "3", "", 1, 1, "", "", "test"],
    ]
    (directory / "m.csv").write_text(format_rows(rows=rows))
    with pytest.raises(HfrError) as raised:
        read_manifest(directory / "m.csv")
    assert [line.strip() for line in str(raised.value).splitlines()[1:]] == [
        "row 3: subject is empty",
        f"row 3: there is no file {directory / 'in/gone.png'}",
        f"row 4: {directory / 'in/a.png'} is already in row 2",
        "row 4: subject '1' is in test here and in train in row 2",
        "row 5: split is 'dev'; it must be train or test in every row",
        "row 5: left_eye_x is 'ten', not a number",
        "row 6: modality is empty",
        "row 6: its landmarks lack right_eye_x, right_eye_y",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "", "is empty"),
        ("m.csv", "path,subject\n", "needs a header"),
        ("m.csv", "path,subject,modality\n", "lists no images"),
        ("m.csv", "path,subject,modality,subject\n", "twice"),
        ("m.csv", f"path,subject,modality\n{'a' * 5000},1,photo\n", "row 2: .*File name too long"),
        ("m.csv", "path,subject,modality\nin/a.png,Doe, Jo,photo\n", "row 2: more cells"),
        ("m.csv", 'path,subject,modality,note\nin/a.png,1,photo,"5 ft\nin/c.png,2,photo,x\n', "cannot be read"),
        ("m.csv", "path;subject;modality\nin/a.png;1,23457E+15;photo\n", "rounded the id"),
        ("m.csv", "path,subject,modality\nC:\\faces\\a.png,1,photo\n", "instead of a drive"),
        ("m.xlsx", "text", "cannot be read"),
        ("m.parquet", "text", "cannot be read"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_table_error_names_cause(directory, name, content, message):
    (directory / name).write_text(content)
    with pytest.raises(HfrError, match=message):
        read_manifest(directory / name)


def test_photo_directory_takes_subject_from_file_or_subdirectory(directory):
    for name in ("007.JPG", "notes.txt", "._007.JPG"):
        (directory / name).touch()
    assert [sample.subject for sample in read_photo_directory(directory)] == ["007", "in", "in", "in", "in"]
    (directory / "linked").symlink_to(directory / "in")
    assert len(read_photo_directory(directory)) == 9


@pytest.mark.parametrize("name", ["in/deeper/x.png", "Sketches/x.png", "manifest.csv"])
def test_photo_directory_with_ambiguous_subjects_is_rejected(directory, name):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).touch()
    with pytest.raises(HfrError, match="manifest"):
        read_photo_directory(directory)


@pytest.mark.parametrize("subject", ["№12", "Иван", "李"])
def test_utf_8_is_not_misdetected(directory, subject):
    (directory / "m.csv").write_text(f"path,subject,modality\nin/a.png,{subject},photo\n", "utf-8")
    assert read_manifest(directory / "m.csv")[0].subject == subject
