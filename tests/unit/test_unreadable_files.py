"""Oversized files, special files and unreadable directories are reported by name."""

import os
import subprocess
import sys

import pytest

from hfr_core import HfrError
from hfr_core.cache.store import FeatureStore
from hfr_core.datasets.directories import read_photo_directory
from hfr_core.features.extraction import extract_features
from hfr_core.gallery.enrollment import enroll_samples
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.workspace import Workspace
from tests.support.galleries import create_gallery


@pytest.fixture(params=["oversized", "fifo", "device"])
def unreadable_file(request, tmp_path):
    """The only file of a directory, and the expected reason for its rejection."""
    (path := tmp_path / "input/bad.jpg").parent.mkdir()
    if request.param == "oversized":
        path.touch()
        os.truncate(path, 6_000_000_000)  # sparse
        return path, "its size of 6,000,000,000 bytes exceeds the limit of 700,000,000"
    if request.param == "fifo":
        os.mkfifo(path)
    else:
        path.symlink_to("/dev/zero")
    return path, "not a regular file"


def test_unreadable_image_does_not_fail_batch(unreadable_file, matcher, fold, settings, tmp_path):
    path, reason = unreadable_file
    (sample,) = read_photo_directory(path.parent, cropped=True)
    gallery = create_gallery(Workspace(tmp_path / "workspace"), matcher, fold.test[:1])
    enrollment = enroll_samples(gallery.database, gallery.actor, [sample, fold.test[1]])
    assert enrollment.enrolled == 1
    assert [(rejection.path, rejection.reason) for rejection in enrollment.rejected] == [
        (str(path), f"it cannot be read ({reason})")
    ]
    with pytest.raises(HfrError, match=rf"bad\.jpg.*{reason}"):
        gallery.search(path, cropped=True)
    gallery.database.engine.dispose()
    faces = extract_features(
        [sample, *fold.train[:3]], settings.apply_overrides({"skip_failed": True}), FeatureStore(tmp_path)
    )
    assert (faces.failures, len(faces.samples)) == ({sample: f"it cannot be read ({reason})"}, 3)


def run_unprivileged(script, directory):
    """Return the stderr of `script`, run in a new user namespace, where even root is subject to file permissions."""
    command = ["unshare", "--user", sys.executable, "-c", f"from pathlib import Path; {script}"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True).stderr


@pytest.fixture
def photos(tmp_path):
    """A directory with one readable image, an unreadable subdirectory, and a symlink into that subdirectory."""
    for name in ("a.jpg", "private/subject/b.jpg"):
        write_file(tmp_path / "photos" / name, b"")
    (tmp_path / "photos/link.d").symlink_to("private/subject")
    (tmp_path / "photos/private").chmod(0)
    yield tmp_path / "photos"
    (tmp_path / "photos/private").chmod(0o700)


@pytest.mark.parametrize("entry", ["private", "link.d"])
def test_photo_directory_reports_unreadable_entry(entry, photos):
    if entry == "private":
        (photos / "link.d").unlink()
    script = "from hfr_core.datasets.directories import read_photo_directory; read_photo_directory(Path('photos'))"
    assert f"Permission denied: 'photos/{entry}'" in run_unprivileged(script, photos.parent)


def test_import_reports_every_unreadable_entry(photos):
    (photos / "lost+found").mkdir(mode=0)
    script = (
        "from hfr_core.datasets.importers import import_dataset; "
        "import_dataset('pattern', Path('photos'), Path('manifest.csv'), ['photo=**/{subject}.jpg'])"
    )
    assert run_unprivileged(script, photos.parent).endswith(
        "2 path(s) in photos cannot be read:\n  photos/link.d: Permission denied\n  photos/private: Permission denied\n"
    )
    assert not (photos.parent / "manifest.csv").exists()


def test_manifest_distinguishes_inaccessible_from_missing_file(photos):
    (photos / "m.csv").write_text("path,subject,modality\nprivate/subject/b.jpg,1,photo\nmissing.jpg,2,photo\n")
    script = "from hfr_core.datasets.manifests import read_manifest; read_manifest(Path('m.csv'))"
    assert run_unprivileged(script, photos).splitlines()[-2:] == [
        f"  row 2: {photos}/private/subject/b.jpg cannot be accessed (Permission denied)",
        f"  row 3: there is no file {photos}/missing.jpg",
    ]
