"""Dataset importers. Most tests use empty files, because no importer opens an image."""

import json
import os
import shutil
from collections import Counter

import pytest

from hfr_core import HfrError
from hfr_core.datasets.importers import import_dataset
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.datasets.protocols import build_protocol_folds


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


@pytest.fixture
def lists(real_data):
    return real_data / "lists"


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_listed_paths(*files):
    return [line.split()[0].replace("\\", "/") for file in files for line in file.read_text().splitlines()]


def run_import(kind, root, **options):
    result = import_dataset(kind, root, root.parent / "out/manifest.csv", **options)
    return result.model_dump(), read_manifest(root.parent / "out/manifest.csv")


def describe_samples(samples):
    return {(sample.image.path.resolve(), sample.subject, sample.modality, sample.split) for sample in samples}


def count_by_split(samples):
    return Counter((sample.split, sample.modality) for sample in samples)


def test_cufs_matches_reference_manifest_and_prefers_crops(real_data, tmp_path):
    result = import_dataset("cufs", real_data / "cufs", tmp_path / "cufs.csv").model_dump()
    assert describe_samples(read_manifest(tmp_path / "cufs.csv")) == describe_samples(
        read_manifest(real_data / "cufs/manifest.csv")
    )
    assert (result["paired_subjects"], len(result["left_out"])) == (123, 22)
    import_dataset("cufs", real_data / "cufs/original", tmp_path / "original.csv")
    expected = read_manifest(real_data / "cufs/uncropped.csv")
    assert describe_samples(read_manifest(tmp_path / "original.csv")) == describe_samples(expected)


def test_fs2k_uses_annotation_splits(real_data, root):
    expected = read_manifest(real_data / "fs2k/manifest.csv")
    root.mkdir()
    for modality in ("photo", "sketch"):
        (root / modality).symlink_to(real_data / "fs2k" / modality)
    for split in ("train", "test"):
        photos = [photo.image.path for photo in select_photos(expected) if photo.split == split]
        entries = [
            {"image_name": f"{path.parent.name}/{path.stem}", "style": 2, "eye_color": [1, 2, 3]} for path in photos
        ]
        (root / f"anno_{split}.json").write_text(json.dumps(entries))
    _, samples = run_import("fs2k", root)
    assert describe_samples(samples) == describe_samples(expected)
    assert select_photos(samples)[0].attributes == {"style": "2"}


def test_casia_first_fold_has_published_size(lists, root):
    shutil.copytree(lists / "casia-nir-vis-2", root / "protocols")
    listed = [
        name.replace(".jpg", ".bmp") for name in read_listed_paths(*(root / "protocols").iterdir())
    ]  # only stems count
    unlisted = ["s1/VIS/99999/001.jpg", "s1/NIR/99999/001.bmp"]
    create_files(root, [*listed, *unlisted, "s2/VIS/10153/099.jpg", "s2/VIS_128x128/10153/003.bmp"])
    result, samples = run_import("casia", root)
    assert count_by_split(samples) == {
        ("test", "photo"): 358,
        ("test", "nir"): 6208,
        ("train", "photo"): 1,
        ("train", "nir"): 1,
    }
    assert (result["folds"], len(result["left_out"])) == ({"1": {"train": 1, "test": 358}}, 2)


def test_casia_folds_use_their_listed_images(root, settings):
    create_files(
        root,
        [
            f"s1/{modality}/{number:05}/{image:03}.bmp"
            for modality in ("VIS", "NIR")
            for number in range(12)
            for image in (1, 2)
        ],
    )
    (root / "protocols").mkdir()
    for fold in [*range(1, 11), "dev"]:
        test_subjects = {0, 1} if fold == "dev" else {fold, fold + 1}
        list_contents = {"vis_gallery": (test_subjects, [1 + (fold == 10)]), "nir_probe": (test_subjects, [1, 2])}
        list_contents |= dict.fromkeys(["vis_train", "nir_train"], (set(range(12)) - test_subjects, [1, 2]))
        for name, (subjects, images) in list_contents.items():
            lines = [
                f"s1\\{name[:3].upper()}\\{number:05}\\{image:03}.jpg\r\n" for number in subjects for image in images
            ]
            (root / f"protocols/{name}_{fold}.txt").write_text("".join(lines))
    result, samples = run_import("casia", root)
    folds = build_protocol_folds(samples, settings, root.parent / "out/manifest-splits.csv")
    assert result["splits"].endswith("manifest-splits.csv")
    assert [(fold.name, len(fold.train), len(fold.test)) for fold in folds] == [
        (str(number), 40, 6) for number in range(1, 11)
    ]
    gallery = [(photo.subject, photo.image.path.name) for photo in select_photos(folds[9].test)]
    assert gallery == [("casia-00010", "002.bmp"), ("casia-00011", "002.bmp")]


def test_oulu_tests_listed_subjects_and_trains_on_20_others(lists, root):
    list_files = sorted((lists / "oulu").iterdir())
    create_files(root, read_listed_paths(*list_files))
    create_files(
        root, [f"{modality}/Dark/P{number:03}/Fear/000.jpeg" for modality in ("NI", "VL") for number in range(1, 81)]
    )
    result, samples = run_import("oulu", root, lists=list_files)
    assert count_by_split(samples) == {
        ("test", "nir"): 960,
        ("test", "photo"): 960,
        ("train", "nir"): 20,
        ("train", "photo"): 20,
    }
    assert result["folds"] == {"1": {"train": 20, "test": 20}}
    assert samples[0].attributes == {"lighting": "dark", "expression": "fear"}


def test_buaa_tests_listed_subjects_and_trains_on_50_others(lists, root):
    shutil.copytree(lists / "buaa", root / "lists")
    create_files(root, [f"{number}/{image}.bmp" for number in range(1, 151) for image in range(1, 29)])
    _, samples = run_import("buaa", root)
    assert count_by_split(samples) == {
        ("test", "photo"): 100,
        ("test", "nir"): 1284,
        ("train", "photo"): 700,
        ("train", "nir"): 700,
    }


def test_cufsf_reads_listed_photos_and_both_landmark_formats(lists, root):
    shutil.copytree(lists / "cufsf", root / "points")
    photos = read_listed_paths(lists / "cufsf/feret_filenames.txt")
    create_files(root, [f"feret/{name.replace('.jpg', '.tif')}" for name in [*photos, "00001fa010_930831.jpg"]])
    create_files(
        root, [f"{directory}/{name[:5]}.jpg" for name in photos for directory in ("original_sketch", "cropped_sketch")]
    )
    result, samples = run_import("cufsf", root)
    assert (result["paired_subjects"], len(samples), result["with_landmarks"]) == (1194, 2388, 6)
    first = {sample.modality: sample.image for sample in samples if sample.subject == "feret-00001"}
    photo, sketch = first["photo"], first["sketch"]
    assert (photo.path.name, photo.landmarks[:4]) == ("00001fb010_930831.tif", (101, 164, 163, 160))
    assert (sketch.path.parent.name, sketch.landmarks) == ("original_sketch", (312, 348, 450, 352, 387, 497))


def test_iiitd_pairs_by_stem_or_by_number_within_each_part(root):
    pairs = [("a", "p1", "s1"), ("a", "2", "s2"), ("b", "p1", "s1"), ("b", "sam", "sam"), ("b", "pam", "pam")]
    pairs += [("FG-NET", "001A02", "s001A02"), ("FG-NET", "002A43b", "S002a43b"), ("LFW", "Sam_0001", "Sam_0001")]
    for part, photo, sketch in pairs:
        create_files(root / "Viewed sketch database" / part, [f"photo/{photo}.JPG", f"sketch/{sketch}.jpg"])
    create_files(root, ["Semi-forensic database/a/photo/p1.jpg"])
    result, samples = run_import("iiitd", root)
    assert (result["subjects"], result["paired_subjects"], len(result["left_out"])) == (8, 8, 1)
    subjects = {sample.image.path.stem: sample.subject for sample in samples}
    assert subjects["s001A02"] == subjects["001A02"] == "iiitd-fg-net-001a02"
    assert subjects["Sam_0001"] == "iiitd-lfw-sam_0001"


def test_dvg_lists_define_subjects_modalities_and_splits(root):
    create_files(root, ["a/1 x.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"])
    (root / "train.txt").write_text("a/1 x.jpg 0 0\na\\2.jpg 0 1\n\n")
    (root / "probe_unconstrained.txt").write_text("b/1.jpg 7 0\nb/2.jpg 7 1\n", "utf-16")
    actual = {
        (sample.image.path.name, sample.subject, sample.modality, sample.split) for sample in run_import("dvg", root)[1]
    }
    assert actual == {
        ("1 x.jpg", "dvg-0", "nir", "train"),
        ("2.jpg", "dvg-0", "photo", "train"),
        ("1.jpg", "dvg-7", "nir", "test"),
        ("2.jpg", "dvg-7", "photo", "test"),
    }
    (root / "probe_unconstrained.txt").write_text("b/1.jpg 0 0\nb/2.jpg 0 1\n")
    with pytest.raises(HfrError, match="dvg-0 is listed for both"):
        run_import("dvg", root)
    (root / "probe_unconstrained.txt").write_text("a/2.jpg 7 1\n")
    with pytest.raises(HfrError, match="another label"):
        run_import("dvg", root)
    (root / "probe_unconstrained.txt").write_text("b/1.jpg 7 0\nb/3.jpg 7 1\n")
    with pytest.raises(HfrError, match=r"(?s)1 of the 2 images .* are missing.*b/3\.jpg"):
        run_import("dvg", root)


def test_pattern_keeps_subject_text_and_stores_attributes(root):
    subjects = ["007", "=1+1", "'=x", "zoë, jr"]
    create_files(
        root,
        [
            f"{modality}/{subject}_f.{suffix}"
            for subject in subjects
            for modality, suffix in [("Photos", "JPG"), ("nir", "jpg")]
        ],
    )
    create_files(root, ["nir/._007_f.jpg", "nir/notes.txt", "nir/stray.png"])
    result, samples = run_import("pattern", root, patterns=["{modality}/{subject}_{pose}.jpg"])
    assert {(sample.subject, sample.modality) for sample in samples} == {
        (subject, modality) for subject in subjects for modality in ("photo", "nir")
    }
    assert (samples[0].attributes, result["left_out"]) == ({"pose": "f"}, ["nir/stray.png"])
    assert ",=" not in (root.parent / "out/manifest.csv").read_text()


def test_patterns_per_modality_reject_ambiguous_subject(root):
    create_files(root, ["mug/ann_lee.jpg", "drawn/2024/ann_lee_1.png"])
    with pytest.raises(HfrError, match="could be 'ann' or 'ann_lee'"):
        run_import("pattern", root, patterns=["sketch=**/{subject}_*.png"])
    result, _ = run_import("pattern", root, patterns=["photo=mug/{subject}.jpg", "sketch=**/{subject:[^/]+}_*.png"])
    assert (result["subjects"], result["paired_subjects"]) == (1, 1)


def test_import_follows_symlinks_except_cycles(root, tmp_path):
    create_files(tmp_path, ["set/1/1.bmp", "set/.hidden/3/1.bmp", "external/1.bmp"])
    (root / "2").symlink_to(tmp_path / "external")
    (root / "1/cycle").symlink_to(root)
    result, samples = run_import("buaa", root)
    assert ([sample.subject for sample in samples], result["left_out"]) == (["buaa-1", "buaa-2"], [])


def test_manifest_is_not_overwritten_and_is_relocatable(root, tmp_path):
    create_files(root, ["1/1.bmp", "1/2.bmp"])
    assert run_import("buaa", root)[0] == run_import("buaa", root)[0]
    create_files(root, ["2/1.bmp"])
    with pytest.raises(HfrError, match="exists and differs"):
        run_import("buaa", root)
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    shutil.rmtree(root)
    assert len(read_manifest(moved / "out/manifest.csv")) == 2


@pytest.mark.parametrize(
    ("kind", "options", "files", "message"),
    [
        ("feret", {}, [], "Choose from: cufs"),
        ("cufs", {}, [], "no directory"),
        ("casia", {}, ["a/b.jpg"], "named like s1/VIS.*first image is a/b.jpg"),
        ("buaa", {}, ["1/1.bmp", "1/1.jpg"], "copies of one image"),
        ("dvg", {}, ["a.jpg"], "`lists=`"),
        ("pattern", {}, ["a.jpg"], "`patterns=`"),
        ("pattern", {"patterns": ["{subject}.jpg"]}, ["a.jpg"], "either {modality} or"),
        ("pattern", {"patterns": ["nir={subject:(}.jpg"]}, ["a.jpg"], "cannot be read"),
        ("pattern", {"patterns": ["nir={subject}.jpg"]}, [os.fsdecode(b"\xe9.jpg")], "not UTF-8"),
        ("pattern", {"patterns": ["nir=*_{subject}.jpg"]}, ["img_ann_lee.jpg"], "could be 'lee' or 'ann_lee'"),
        ("pattern", {"patterns": ["photo={subject}.jpg", "nir=n/{subject}.*"]}, ["a.jpg"], "named like nir=n/"),
        ("cufsf", {}, ["00001.jpg", "00001.3pts"], "x and y of two eyes"),
    ],
)
def test_invalid_input_names_cause_and_writes_nothing(kind, options, files, message, root):
    create_files(root, files)
    with pytest.raises(HfrError, match=message):
        run_import(kind, root, **options)
    assert not (root.parent / "out").exists()
