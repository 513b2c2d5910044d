"""`hfr run` with the default preset on a few real people, whose sketches have a `source`."""

import json
from collections import Counter

import hfr_core
from tests.support.commands import SINGLE_CPU_VARIABLES, HfrCommand
from tests.support.manifests import read_rows, write_rows
from tests.support.settings import SMALL_PERSON_OVERRIDES, build_set_flags


def test_run_sweeps_and_releases_a_matcher_that_finds_people_in_other_photos(
    real_data, dlib_file, pretrained_models, tmp_path
):
    rows = [row for row in read_rows(real_data / "people/manifest.csv") if row["split"] == "train"]
    subjects = [subject for subject, count in Counter(row["subject"] for row in rows).items() if count == 4][:11]
    rows = [
        row
        | {"path": real_data / "people" / row["path"], "split": "train" if row["subject"] in subjects[:6] else "test"}
        for row in rows
        if row["subject"] in subjects
    ]
    hfr = HfrCommand(tmp_path / "workspace", **SINGLE_CPU_VARIABLES)
    space = json.dumps({"teacher": [1], "adapted.weight": [0.8, 0.6]})
    flags = build_set_flags(*SMALL_PERSON_OVERRIDES, f"sweep.space={space}", "rungs=[1]")
    result = hfr.run_json("run", write_rows(tmp_path / "manifest.csv", rows), *flags)
    assert (len(result["sweep"]["trials"]), result["alias"], result["live"]) == (2, "champion", True)
    assert "source photos excluded" in result["sweep"]["caption"]

    # Each test subject's first photo is enrolled. The probes are the second photo and the sketch that was made from it.
    photos, sketches = ([r for r in rows if (r["split"], r["modality"]) == ("test", m)] for m in ("photo", "sketch"))
    hfr("enroll", write_rows(tmp_path / "gallery.csv", photos[::2]))
    assert [row["source"] for row in photos] == [row["source"] for row in sketches]
    gallery = hfr_core.open_gallery(hfr.workspace)
    hit_counts = [
        sum(gallery.search(row["path"]).candidates[0].subject == row["subject"] for row in probes[1::2])
        for probes in (photos, sketches)
    ]
    assert hit_counts[0] == 5 and hit_counts[1] >= 3
