"""A load test of mixed requests, during which the model NEXT is promoted.

python -m benchmarks.load MANIFEST MODEL NEXT [COUNT]
"""

import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.commands import start_hfr, start_service
from benchmarks.galleries import create_gallery
from hfr_core import load_matcher
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.gallery.enrollment import enroll_samples
from hfr_core.gallery.security.audit import verify_audit_log

CLIENT_COUNT = 32
MEMORY_SAMPLE_COUNT = 10
REQUEST_WEIGHTS = {
    "search": 50,
    "verify": 5,
    "batch": 2,
    "invalid": 5,
    "enroll": 5,
    "erase": 3,
    "photo": 15,
    "subjects": 5,
    "status": 10,
}


def main(manifest: str, model: str, next_model: str, count: str = "20000") -> None:
    samples, request_count = read_manifest(Path(manifest)), int(count)
    photos, sketches = select_photos(samples), [sample for sample in samples if not sample.is_photo]
    with tempfile.TemporaryDirectory() as directory:
        gallery = create_gallery(load_matcher(model), Path(directory))
        gallery_size = enroll_samples(gallery.database, gallery.actor, photos).gallery_size
        enrolled_subjects: list[str] = []  # acknowledged by the service, and not erased since
        status_counts, release_counts, memory_samples = Counter[tuple[str, int]](), Counter[str](), []
        with start_service(gallery) as (server_pid, options), httpx.Client(**options) as client:

            def send_request(index: int) -> tuple[str, httpx.Response]:
                rng = random.Random(index)
                (kind,), photo = rng.choices(list(REQUEST_WEIGHTS), list(REQUEST_WEIGHTS.values())), rng.choice(photos)
                probe = [("image", rng.choice(sketches).image.read_bytes())]
                if kind == "erase" and len(enrolled_subjects) > CLIENT_COUNT:
                    return kind, client.delete(f"/v1/subjects/{enrolled_subjects.pop(0)}")
                if kind in ("enroll", "erase"):
                    response = client.post(
                        f"/v1/subjects/new-{index}/photos", files={"image": photo.image.read_bytes()}
                    )
                    enrolled_subjects.extend([f"new-{index}"] * response.is_success)
                    return "enroll", response
                return kind, {
                    "search": lambda: client.post("/v1/search", files=probe),
                    "verify": lambda: client.post("/v1/verify", files=probe, data={"subject": photo.subject}),
                    "batch": lambda: client.post("/v1/search/batch", files=probe * 4),
                    "invalid": lambda: client.post("/v1/search", files={"image": rng.randbytes(5000)}),
                    "photo": lambda: client.get(f"/v1/photos/{rng.randint(1, gallery_size)}/preview"),
                    "subjects": lambda: client.get(
                        "/v1/subjects", params={"after": rng.randrange(gallery_size), "limit": 20}
                    ),
                    "status": lambda: client.get(rng.choice(["/v1/release", "/metrics"])),
                }[kind]()

            start = time.perf_counter()
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                for completed_count, (kind, response) in enumerate(
                    pool.map(send_request, range(request_count)), start=1
                ):
                    status_counts[kind, response.status_code] += 1
                    if kind == "search" and response.is_success:
                        release_counts[response.json()["release"]] += 1
                    if completed_count == request_count * 2 // 5:
                        promotion = start_hfr(Path(directory), "promote", next_model)
                    if completed_count % (request_count // MEMORY_SAMPLE_COUNT) == 0:
                        processes = psutil.Process(server_pid).children(recursive=True)
                        memory_samples.append(sum(process.memory_full_info().pss for process in processes))
            rate = request_count / (time.perf_counter() - start)
            print(f"{rate:.0f} requests/s; the promotion's exit status is {promotion.wait()}")
        summaries = (f"{kind} {status}: {total:,}" for (kind, status), total in sorted(status_counts.items()))
        print("Responses:", ", ".join(summaries))
        print("Searches by release:", dict(release_counts))
        print("MB of all the service's processes:", np.round(np.divide(memory_samples, 1e6)).astype(int).tolist())
        ranked_subjects = {candidate.subject for candidate in gallery.search([sketches[0].image], 10**6).candidates}
        with gallery.database.begin_read() as connection:
            is_intact = verify_audit_log(connection).intact
        mismatched = set(enrolled_subjects) ^ {subject for subject in ranked_subjects if subject.startswith("new-")}
        print(f"Lost enrollments or erasures: {len(mismatched)}. The audit log is intact: {is_intact}")


if __name__ == "__main__":
    main(*sys.argv[1:])
