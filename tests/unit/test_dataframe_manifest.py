"""A DataFrame gives the same samples as the equivalent CSV manifest."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hfr_core import HfrError
from hfr_core.datasets.manifests import read_manifest
from hfr_core.datasets.protocols import build_protocol_folds
from hfr_core.datasets.tables import parse_table_source

CSV = """path,subject,modality,left_eye_x,left_eye_y,right_eye_x,right_eye_y,age,date,synthetic
a.png,7,photo,10.1,20,30.7,20.2,41,2020-01-31,True
b.png,7,sketch,,,,,,,False
c.png,12345678901234567,photo,1.5,2,9,2,8,2021-02-01,True
"""
LANDMARK_COLUMNS = ["left_eye_x", "left_eye_y", "right_eye_x", "right_eye_y"]


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png", "c.png"):
        Path(name).touch()
    Path("manifest.csv").write_text(CSV)
    return pd.read_csv("manifest.csv")


def read_samples(table):
    return read_manifest(parse_table_source(table))


def describe_samples(table):
    return [(sample.image, sample.subject, sample.modality, sample.attributes) for sample in read_samples(table)]


def box_scalars(values):
    return pd.Series(list(values), dtype=object)


CONVERSIONS = {
    "integer ids and NaN": lambda frame: frame,
    "pd.NA": lambda frame: frame.convert_dtypes(),
    "pyarrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda frame: frame.astype("category"),
    "None": lambda frame: frame.astype(object).where(frame.notna(), None),
    "float32": lambda frame: frame.astype(dict.fromkeys([*LANDMARK_COLUMNS, "age"], "float32")),
    "relative Path": lambda frame: frame.assign(path=frame.path.map(Path)),
    "absolute Path": lambda frame: frame.assign(path=[Path(path).absolute() for path in frame.path]),
    "numpy scalars": lambda frame: frame.assign(
        subject=box_scalars(frame.subject.to_numpy()),
        age=box_scalars(frame.age.to_numpy(np.float32)),
        synthetic=box_scalars(frame.synthetic.to_numpy()),
    ),
    "timestamps and NaT": lambda frame: frame.assign(date=pd.to_datetime(frame.date)),
    "named index": lambda frame: frame.set_index(["subject", "path"]),
    "duplicate index": lambda frame: frame.set_axis([5, 5, 1]),
    "headings": lambda frame: frame.rename(columns=lambda name: name.title().replace("_", " ")),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_dataframe_matches_csv_and_is_not_modified(frame, name):
    original = (converted := CONVERSIONS[name](frame)).copy()
    assert describe_samples(converted) == describe_samples("manifest.csv")
    pd.testing.assert_frame_equal(converted, original)


def test_float_ids_are_integers_unless_rounded(frame):
    frame = frame.astype({"subject": float})
    assert [sample.subject for sample in read_samples(frame[:2])] == ["7", "7"]
    with pytest.raises(HfrError, match=r"row 2: .* rounded the id"):
        read_samples(frame)


def test_rows_are_numbered_like_iloc(frame):
    frame = frame.set_axis([30, 20, 10])
    assert [sample.display_location for sample in read_samples(frame)][0::2] == [
        f"row 0, {Path.cwd() / 'a.png'}",
        f"row 2, {Path.cwd() / 'c.png'}",
    ]
    with pytest.raises(HfrError) as raised:
        read_samples(frame.assign(modality=[pd.NA, "sketch", "photo"], path=["a.png", "b.png", "a.png"]))
    assert str(raised.value).split("\n  ") == [
        "the DataFrame has 2 problem(s):",
        "row 0: modality is empty",
        f"row 2: {Path.cwd() / 'a.png'} is already in row 0",
    ]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda frame: frame.drop(columns="modality"), "columns path, subject, modality"),
        (lambda frame: frame[:0], "lists no images"),
        (lambda frame: frame[[*frame.columns, "age"]], "age occurs twice"),
        (lambda frame: frame.path, "not Series"),
    ],
)
def test_invalid_dataframe_names_cause(frame, convert, message):
    with pytest.raises(HfrError, match=message):
        read_samples(convert(frame))


def test_splits_table_accepts_dataframe(frame, settings):
    samples = read_samples(frame)
    splits = frame[["subject", "path"]].assign(fold=1, split=["train", "train", "test"])
    (fold,) = build_protocol_folds(samples, settings, parse_table_source(splits))
    assert (fold.name, fold.train, fold.test) == ("1", samples[:2], samples[2:])
