"""The quantized index, compared with exact inner products."""

import numpy as np
import pytest

from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.photos import PendingPhoto, PhotoDetails, store_photos
from hfr_core.gallery.database.schema import read_state
from hfr_core.gallery.index.template_index import TemplateIndex
from hfr_core.storage.workspace import Workspace
from tests.support.index import check_bounds, generate_cases


def test_bounds_hold_and_are_tight():
    check_bounds()


@pytest.mark.parametrize("top_k", [1, 50, 5000])
def test_top_hits_equal_exact_search(top_k, tmp_path):
    rng = np.random.default_rng(top_k)
    for case_index, (probes, gallery, offset_count) in enumerate(generate_cases(rng, 2400)):
        probes, gallery, length = probes.astype(np.float32)[:3], gallery.astype(np.float32), gallery.shape[1]
        subject_numbers = np.minimum(np.arange(len(gallery)) // 2, 700) + 1  # the last subject has a thousand photos
        is_excluded = (rng.random(702) < 0.3) | (np.arange(702) == 0)
        database = Database(Workspace(tmp_path / str(case_index)))
        with database.begin_write() as connection:
            photos = [
                PendingPhoto(str(subject), str(row), PhotoDetails(name=""), b"", {"r": gallery[row]})
                for row, subject in enumerate(subject_numbers)
            ]
            store_photos(connection, photos)
            index = TemplateIndex("r", np.arange(length) >= length - offset_count)
            index.refresh(connection, read_state(connection))
            hits_by_probe = index.find_top_hits(connection, probes, top_k, is_excluded)
        for probe, hits in zip(probes, hits_by_probe, strict=True):
            best_scores = np.full(702, -np.inf, np.float32)
            np.maximum.at(best_scores, subject_numbers, (gallery.astype(float) @ probe).astype(np.float32))
            min_score = np.sort(best_scores[~is_excluded])[-top_k:][0]
            expected = {
                subject: best_scores[subject] for subject in np.flatnonzero(~is_excluded & (best_scores >= min_score))
            }
            assert {subject_numbers[hit.photo - 1]: hit.score for hit in hits} == expected
