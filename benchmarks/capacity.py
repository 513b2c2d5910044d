"""Measure a PostgreSQL gallery's throughput and storage: `python -m benchmarks.capacity MANIFEST MODEL URL`.

URL is that of an empty database, which the benchmark fills.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import psutil
from sqlalchemy import Connection, text

from benchmarks.galleries import compute_templates, insert_templates, sample_templates
from benchmarks.measurement import measure_median_milliseconds
from hfr_core import load_matcher
from hfr_core.compute.mappers import map_serially
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.gallery.api import Gallery
from hfr_core.gallery.database.audit_log import Actor
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.enrollment import enroll_samples
from hfr_core.gallery.releases import activate_release, get_release_directory, read_current_state
from hfr_core.gallery.search import Searcher
from hfr_core.storage.workspace import Workspace

TEMPLATE_COUNT = 200_000


class TimedDatabase(Database):
    """Accumulates the time in write transactions. They are serialized, so it bounds the throughput of all writers."""

    write_seconds = 0.0

    @override
    @contextmanager
    def begin_write(self, *args: Any, **kwargs: Any) -> Iterator[Connection]:
        start = time.perf_counter()
        with super().begin_write(*args, **kwargs) as connection:
            yield connection
        self.write_seconds += time.perf_counter() - start

    def read_size_kilobytes(self) -> float:
        with self.begin_read() as connection:
            return connection.execute(text("SELECT pg_database_size(current_database())")).scalar_one() / 1000


def main(manifest: str, model: str, url: str) -> None:
    matcher, photos = load_matcher(model), select_photos(read_manifest(Path(manifest)))
    with tempfile.TemporaryDirectory() as directory:
        database = TimedDatabase(Workspace(Path(directory), url))
        if read_current_state(database).live:
            sys.exit("The database at URL already contains a gallery. Pass an empty one.")
        matcher.save(get_release_directory(database.workspace, matcher.id))
        activate_release(database, matcher.id)
        gallery = Gallery(database, Searcher(database), Actor.from_system_user())
        warm_up_photos = [replace(photo, subject="warm-up") for photo in photos[:16]]
        enroll_samples(database, gallery.actor, warm_up_photos, map_serially)

        initial_kilobytes, database.write_seconds, start = database.read_size_kilobytes(), 0, time.perf_counter()
        photo_count = enroll_samples(database, gallery.actor, photos, map_serially).enrolled
        print(f"One worker enrolls {photo_count / (time.perf_counter() - start):.0f} photos/s")
        print(f"The write lock allows {photo_count / database.write_seconds:.0f} photos/s in total")
        file_kilobytes = sum(len(photo.image.read_bytes()) for photo in photos) / len(photos) / 1000
        photo_kilobytes = (database.read_size_kilobytes() - initial_kilobytes) / photo_count
        print(f"A photo of {file_kilobytes:.1f} kB takes {photo_kilobytes:.1f} kB")

        probes = compute_templates(matcher, [photo.image for photo in photos], "gallery")
        initial_kilobytes = database.read_size_kilobytes()
        insert_templates(gallery, sample_templates(probes, TEMPLATE_COUNT))
        subject_kilobytes = (database.read_size_kilobytes() - initial_kilobytes) / TEMPLATE_COUNT
        print(f"A synthetic subject without an image takes {subject_kilobytes:.1f} kB")

        initial_rss, start = psutil.Process().memory_info().rss, time.perf_counter()
        gallery.searcher.refresh_caches()
        print(f"Loading {TEMPLATE_COUNT:,} templates: {time.perf_counter() - start:.1f} s")
        print(f"Their memory: {(psutil.Process().memory_info().rss - initial_rss) / 1e6:.0f} MB")
        milliseconds = measure_median_milliseconds(
            {"search": lambda probe: gallery.searcher.rank_templates(matcher.id, probe[None], 50)}, probes[:100]
        )
        print(f"A top-50 search: {milliseconds['search']:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
