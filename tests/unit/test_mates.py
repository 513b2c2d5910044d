"""The `source` column, and the valid mates of a probe."""

import pandas as pd

from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.datasets.mates import find_valid_mates
from hfr_core.datasets.tables import InMemoryTable


def test_valid_mates_are_the_other_photos_of_the_subject():
    rows = [
        ("a1.jpg", "a", "photo", 1),
        ("a2.jpg", "a", "photo", 2),
        ("a3.jpg", "a", "photo", None),
        ("b1.jpg", "b", "photo", 1),
        ("a1.png", "a", "sketch", 1),
        ("a4.png", "a", "sketch", None),
        ("b1.png", "b", "sketch", 1),
        ("b2.png", "b", "sketch", 2),
        ("c1.png", "c", "sketch", 1),
    ]
    frame = pd.DataFrame(rows, columns=["path", "subject", "modality", "source"])
    samples = read_manifest(InMemoryTable(frame), missing_ok=True)
    assert [sample.source for sample in samples[:3]] == ["1", "2", None]
    assert find_valid_mates(samples[4:], select_photos(samples)) == [[1, 2], [0, 1, 2], [], [3], []]
