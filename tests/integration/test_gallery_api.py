"""The Python interface of Gallery: image arguments, result tables and docstrings."""

import inspect
import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from hfr_core.datasets.manifests import select_photos
from hfr_core.errors import RequestError
from hfr_core.gallery.api import Gallery
from hfr_core.gallery.responses import NOTICE
from hfr_core.gallery.subjects import read_enrolled_image
from hfr_core.storage.workspace import Workspace
from tests.support.galleries import create_gallery, list_candidate_ids
from tests.support.images import format_landmarks, replace_with_blank

CANDIDATE_COLUMNS = ["rank", "subject", "score", "photo"]
IMAGE_CONVERTERS = {
    "path": str,
    "bytes": lambda path: path.read_bytes(),
    "file": lambda path: io.BytesIO(path.read_bytes()),
    "pil": lambda path: Image.open(io.BytesIO(path.read_bytes())),
    "array": lambda path: np.asarray(Image.open(path)),
}


@pytest.fixture
def gallery(tmp_path, matcher, fold):
    """Three subjects with two photos each, on SQLite."""
    gallery = create_gallery(Workspace(tmp_path), matcher, select_photos(fold.test)[:6])
    with closing(gallery.database):
        yield gallery


@pytest.mark.parametrize("convert", IMAGE_CONVERTERS.values(), ids=IMAGE_CONVERTERS)
def test_image_forms_give_equal_results(gallery, fold, convert):
    photo, probe = fold.train[0], fold.test[2]
    photo_path, probe_path = photo.image.path, probe.image.path
    landmarks = [format_landmarks(probe), format_landmarks(photo)]
    expected_score = gallery.verify(probe_path, photo=photo_path, landmarks=landmarks).score
    assert gallery.verify(convert(probe_path), photo=convert(photo_path), landmarks=landmarks).score == expected_score
    assert gallery.enroll("new", convert(photo_path), landmarks=landmarks[1]).enrolled == 1

    expected = gallery.search(probe_path, landmarks=landmarks[0]).candidates
    assert {candidate.subject: candidate.score for candidate in expected}["new"] == pytest.approx(expected_score, 1e-4)
    assert gallery.search(convert(probe_path), landmarks=landmarks[0]).candidates == expected
    assert gallery.search_each([convert(probe_path)], landmarks=landmarks[:1]).results[0].candidates == expected


def test_enrolled_array_is_read_back_losslessly(gallery, fold):
    array, landmarks = np.asarray(Image.open(fold.train[0].image.path)), fold.train[0].image.landmarks
    assert [gallery.enroll("new", array, landmarks=landmarks).enrolled for _ in range(2)] == [1, 0]
    (photo,) = gallery.subject("new").photos
    content = read_enrolled_image(gallery.database, gallery.actor, photo.photo).read_bytes()
    np.testing.assert_array_equal(np.asarray(Image.open(io.BytesIO(content))), array)


def test_unsupported_image_type_raises(gallery):
    with pytest.raises(RequestError, match="int"):
        gallery.search(7)


def test_answer_table_prefixes_attribute_columns(gallery, fold):
    gallery.enroll("new", fold.train[0].image, {"rank": "sergeant", "score": "7"})
    answer = gallery.search(fold.test[2].image)
    table = answer.to_dataframe()
    assert list(table.columns[:4]) == CANDIDATE_COLUMNS
    assert (list(table["rank"]), list(table["subject"])) == ([1, 2, 3, 4], list_candidate_ids(answer))
    assert list(table.set_index("subject").loc["new", ["attributes.rank", "attributes.score"]]) == ["sergeant", "7"]


def test_batch_table_keeps_row_of_rejected_image(gallery, fold):
    probe = fold.test[2]
    table = gallery.search_each([replace_with_blank(probe).image, probe.image], 2).to_dataframe()
    assert (list(table["image_index"]), set(table["image"])) == ([0, 1, 1], {str(probe.image.path)})
    assert (list(table["rank"].fillna(0)), table["rank"].dtype) == ([0, 1, 2], "Int64")
    assert ("blank" in table["rejected"][0], list(table["rejected"].isna())) == (True, [False, True, True])


def test_empty_results_keep_columns(gallery, fold):
    probe, filters = fold.test[2].image, ["synthetic=no"]
    answer_table = gallery.search(probe, filters=filters).to_dataframe()
    assert (len(answer_table), list(answer_table.columns)) == (0, CANDIDATE_COLUMNS)
    assert list(gallery.search_each(probe, filters=filters).to_dataframe()["subject"].isna()) == [True]
    page_table = gallery.subjects(after=99).to_dataframe()
    assert (len(page_table), list(page_table.columns)) == (0, ["subject", "photo", "name", "sha256", "landmarks"])


def test_subject_tables_have_one_row_per_photo(gallery):
    page = gallery.subjects(limit=2)
    ids = [subject.subject for subject in page.subjects]
    assert list(page.to_dataframe()["subject"]) == [ids[0], ids[0], ids[1], ids[1]]
    assert list(gallery.subject(ids[0]).to_dataframe()["attributes.synthetic"]) == ["true", "true"]
    assert f"after={page.next}" in page._repr_html_()


def test_summary_results_have_one_row(gallery, fold):
    photo, probe = fold.train[0], fold.test[2]
    enrollment = gallery.enroll("new", [photo.image, replace_with_blank(photo).image])
    assert "it is blank" in enrollment._repr_html_()
    verdict = gallery.verify(probe.image, subject="new")
    for result, expected in [
        (enrollment, {"enrolled": 1, "rejected": 1}),
        (verdict, {"score": verdict.score, "match": None}),
        (gallery.status(), {"gallery_size": 4}),
        (gallery.erase("new"), {"subject": "new", "photos": 1}),
        (gallery.reinstate("new"), {"subject": "new"}),
    ]:
        assert result.to_dataframe()[list(expected)].to_dict("records") == [expected]


def test_html_shows_notice_and_escapes_user_text(gallery, fold):
    markup, probe = "<script>alert(1)</script>", fold.test[2].image
    gallery.enroll(markup, fold.train[0].image, {markup: markup})
    results = [
        gallery.search(probe),
        gallery.search_each(probe),
        gallery.verify(probe, subject=markup, modality=markup),
    ]
    assert NOTICE in results[0]._repr_html_()
    assert all("for a trained examiner" in result._repr_html_() for result in results)
    for result in (*results, gallery.subject(markup), gallery.subjects(), gallery.erase(markup)):
        html = result._repr_html_()
        assert ("<script" in html, "&lt;script&gt;" in html) == (False, True)


def test_docstrings_name_every_parameter():
    methods = [method for name, method in inspect.getmembers(Gallery, inspect.isfunction) if not name.startswith("_")]
    assert len(methods) >= 9
    for method in methods:
        _, *parameters = inspect.signature(method).parameters
        assert method.__doc__
        assert [name for name in parameters if f" {name}: " not in method.__doc__] == [], method.__name__
