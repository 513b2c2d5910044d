"""The scenarios that `make bench` times. Each runs twice, the second time on ten times the input."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import psutil

import hfr_core
from benchmarks.commands import HFR, start_service
from benchmarks.galleries import create_gallery, insert_templates, sample_templates
from benchmarks.inputs import DENSE_FLAG, ScenarioContext
from benchmarks.measurement import Cost, measure_call, measure_command
from benchmarks.service import measure_dlib
from hfr_core import load_matcher, open_gallery, phow
from hfr_core.compute.cpus import get_cpu_count
from hfr_core.evaluation.record import load_record
from hfr_core.gallery.api import Gallery
from hfr_core.gallery.enrollment import enroll_samples
from hfr_core.storage.workspace import Workspace

FILTERS = ["born=1950..1970", "district=district 7"]
PHONE_PHOTO_COUNT = 200
API_SUBJECT_COUNT = 80
# A few seconds of training that exercise every stage. benchmarks/training.py times a step of the full-size networks.
SHORT_DVG_FLAGS = ["--preset=dvg-small", "--set=generator.steps=20", "--set=tuning.steps=20", "--set=measured=50"]


class Timing(NamedTuple):
    job: str  # starts with a command, a route or a function, in backticks
    cost: Cost
    peer: tuple[str, float] | None = None  # a third-party baseline's description and seconds


def measure_startup(context: ScenarioContext) -> Iterator[Timing]:
    run_hfr = context.run_hfr
    if context.scale == 1:
        yield Timing("`hfr --help`", min(run_hfr("--help") for _ in range(3)))
        yield Timing("`hfr models`", run_hfr("models"))
        yield Timing("`hfr demo`", run_hfr("demo"))
        yield Timing("`hfr ui`, until it is open", run_hfr("ui", until="Ctrl-C"))
        cost = run_hfr("schedule", context.inputs.manifest, DENSE_FLAG, "--cron=0 3 1 1 *", until="Ctrl-C")
        yield Timing("`hfr schedule`, until it waits", cost)


def measure_manifests(context: ScenarioContext) -> Iterator[Timing]:
    import pandas

    inputs, directory, run_hfr = context.inputs, context.directory, context.run_hfr
    create_gallery(inputs.matcher, context.workspace)
    manifest = context.write_manifest((inputs.photos, 16), (inputs.sketches, 20_000 * context.scale - 16))
    pattern = "--pattern={modality}/{subject}.png"
    yield Timing("`hfr import`", run_hfr("import", "pattern", directory, pattern, "--out", directory / "imported.csv"))
    pandas.read_csv(manifest).to_excel(workbook := manifest.with_suffix(".xlsx"), index=False)
    for table, file_format, reader in ((manifest, "CSV", "read_csv"), (workbook, "XLSX", "read_excel")):
        peer = (
            "pandas, only to read it",
            _run_python(context, f"import pandas; pandas.{reader}({str(table)!r})").seconds,
        )
        yield Timing(f"`hfr enroll`, {file_format}", run_hfr("enroll", table), peer)


def measure_images(context: ScenarioContext) -> Iterator[Timing]:
    from cyvlfeat.sift import phow as vlfeat_phow

    gallery, phone_photo, scans = _build_gallery(context, 0), context.write_phone_photo(), context.write_scans()
    images = {"phone photo": phone_photo} | {f"scan, {scan.suffix[1:].upper()}": scan for scan in scans}
    dlib = {
        label: ("dlib, only to embed it", milliseconds["total"] / 1000)
        for label, path in images.items()
        if path.suffix != ".pdf"
        for milliseconds in measure_dlib([sys.executable], [path]).values()
    }
    with _open_route_timer(gallery) as measure_route:
        for label, path in images.items():
            yield Timing(f"`POST /v1/search`, {label}", measure_route("POST", "/v1/search", [path]), dlib.get(label))
        yield Timing("`POST /v1/preview`, scan, JPG", measure_route("POST", "/v1/preview", scans[:1]))
        urls = (f"/v1/subjects/new-{index}/photos" for index in count())
        yield Timing("`POST /v1/subjects/{id}/photos`, phone photo", measure_route("POST", urls, [phone_photo]))
        url = f"/v1/photos/{gallery.subject('new-0').photos[0].photo}"
        yield Timing("`GET /v1/photos/{photo}`, phone photo", measure_route("GET", url))
        yield Timing("`GET /v1/photos/{photo}/preview`, phone photo", measure_route("GET", f"{url}/preview?side=640"))
    cost = measure_call(lambda: gallery.search([phone_photo]))
    yield Timing("`gallery.search`, phone photo", cost, dlib["phone photo"])
    yield Timing("`hfr search`, scan, PNG", context.run_hfr("search", scans[1]))

    (directory := context.directory / "phones").mkdir()
    for index in range(PHONE_PHOTO_COUNT):
        (directory / f"{index}.jpg").symlink_to(phone_photo)
    peer = "dlib, scaled to all cores", dlib["phone photo"][1] * PHONE_PHOTO_COUNT / get_cpu_count()
    yield Timing(f"`hfr enroll`, {PHONE_PHOTO_COUNT} phone photos", context.run_hfr("enroll", directory), peer)

    image = np.random.default_rng(0).random([round(side * context.scale**0.5) for side in (300, 400)], np.float32)
    peer = "cyvlfeat", measure_call(lambda: vlfeat_phow(image, step=3), 3).seconds
    yield Timing("`phow`, 0.12 and 1.2 megapixels", measure_call(lambda: phow(image)), peer)


def measure_search(context: ScenarioContext) -> Iterator[Timing]:
    subject_count, sketches = 10_000 * context.scale, context.inputs.sketches
    gallery, probes = _build_gallery(context, subject_count), context.link_images(sketches, 600 * context.scale)
    sketch, subject = Path(str(sketches[0].image.path)), sketches[0].subject
    yield from _measure_gallery_commands(context, sketch, subject, probes)
    yield from _measure_gallery_routes(gallery, sketch, subject, probes[:64])
    yield from _measure_gallery_methods(context, gallery, subject_count, sketch, subject, probes[:64])


def _measure_gallery_commands(
    context: ScenarioContext, sketch: Path, subject: str, probes: list[Path]
) -> Iterator[Timing]:
    run_hfr, filter_flags = context.run_hfr, [f"--filter={expression}" for expression in FILTERS]
    run_hfr("search", sketch)  # a warm-up, which may compile kernels
    yield Timing("`hfr search`", min(run_hfr("search", sketch) for _ in range(3)))
    yield Timing("`hfr search`, two filters", min(run_hfr("search", sketch, *filter_flags) for _ in range(3)))
    yield Timing("`hfr search --each`, 600 and 6,000 probes", run_hfr("search", "--each", *probes))
    verify = ["verify", sketch, f"--subject={subject}"]
    for command in (verify, ["subjects"], ["status"], ["erase", "100"], ["reinstate", "100"], ["audit"]):
        yield Timing(f"`hfr {command[0]}`", run_hfr(*command))
    yield Timing("`hfr backup`", run_hfr("backup", backup := context.directory / "backup"))
    yield Timing("`hfr restore`", measure_command([HFR, "restore", backup, "--yes"], context.directory / "restored"))
    for command in (["add", "desk", "--role=viewer"], ["list"], ["revoke", "desk"]):
        yield Timing(f"`hfr keys {command[0]}`", run_hfr("keys", *command))
    yield Timing("`hfr serve`, until it answers", run_hfr("serve", "--port=0", until="/v1/search"))


def _measure_gallery_routes(gallery: Gallery, sketch: Path, subject: str, probes: list[Path]) -> Iterator[Timing]:
    with _open_route_timer(gallery) as measure_route:
        yield Timing("`POST /v1/search`", measure_route("POST", "/v1/search", [sketch], 31))
        yield Timing(
            "`POST /v1/search`, two filters", measure_route("POST", "/v1/search", [sketch], 31, filter=FILTERS)
        )
        yield Timing("`POST /v1/search/batch`, 64 probes", measure_route("POST", "/v1/search/batch", probes, 3))
        yield Timing("`POST /v1/verify`", measure_route("POST", "/v1/verify", [sketch], subject=subject))
        yield Timing("`GET /v1/subjects/{id}`", measure_route("GET", f"/v1/subjects/{subject}"))
        urls = (f"/v1/subjects/{index}" for index in count(200))
        yield Timing("`DELETE /v1/subjects/{id}`", measure_route("DELETE", urls))
        for name in ("subjects", "attributes", "audit", "release", "me"):
            yield Timing(f"`GET /v1/{name}`", measure_route("GET", f"/v1/{name}"))
        for url in ("/metrics", "/healthz", "/readyz", "/"):
            yield Timing(f"`GET {url}`", measure_route("GET", url))


def _measure_gallery_methods(
    context: ScenarioContext, gallery: Gallery, subject_count: int, sketch: Path, subject: str, probes: list[Path]
) -> Iterator[Timing]:
    import faiss

    cost = measure_call(lambda: open_gallery(gallery.database.workspace).search([sketch]), 1)
    yield Timing("`open_gallery`, and a first search", cost)
    new_ids, ids_to_erase, ids_to_reinstate = count(), map(str, count(300)), map(str, count(300))
    photo, matcher = context.inputs.photos[0].image, context.inputs.matcher
    calls: dict[str, Any] = {
        "`gallery.search`": lambda: gallery.search([sketch]),
        "`gallery.search`, two filters": lambda: gallery.search([sketch], filters=FILTERS),
        "`gallery.search_each`, 64 probes": lambda: gallery.search_each(probes),
        "`gallery.verify`": lambda: gallery.verify(sketch, subject=subject),
        "`gallery.enroll`": lambda: gallery.enroll(f"new-{next(new_ids)}", [photo]),
        "`gallery.erase`": lambda: gallery.erase(next(ids_to_erase)),
        "`gallery.reinstate`": lambda: gallery.reinstate(next(ids_to_reinstate)),
        "`gallery.subject`": lambda: gallery.subject(subject),
        "`gallery.subjects`": gallery.subjects,
        "`gallery.status`": gallery.status,
    }
    faiss_index, probe = faiss.IndexFlatIP(matcher.template_length), matcher.embed_images([photo], "probe")
    for templates in _generate_templates(context, subject_count):
        faiss_index.add(templates)
    peers = {"`gallery.search`": ("FAISS, only to scan", measure_call(lambda: faiss_index.search(probe, 50)).seconds)}
    gallery.search([sketch], filters=FILTERS)  # a warm-up
    yield from (Timing(job, measure_call(call), peers.get(job)) for job, call in calls.items())


def measure_releases(context: ScenarioContext) -> Iterator[Timing]:
    inputs, run_hfr = context.inputs, context.run_hfr
    matcher, photos = inputs.matcher, context.link_images(inputs.photos, 600 * context.scale)
    run_hfr("promote", model := inputs.get_or_train_model("dense"))
    yield Timing("`hfr enroll`", run_hfr("enroll", photos[0].parent))
    yield Timing(
        "`hfr promote`", run_hfr("promote", inputs.get_or_train_model("second", [DENSE_FLAG, "--set=words=100"]))
    )
    yield Timing("`hfr rollback`", run_hfr("rollback"))
    yield Timing("`load_matcher`", measure_call(lambda: load_matcher(model)))
    probes = context.link_images(inputs.sketches, 10 * context.scale)
    yield Timing("`matcher.score`, 110 and 1,100 images", measure_call(lambda: matcher.score(probes, photos[::6]), 1))


def measure_training(context: ScenarioContext) -> Iterator[Timing]:
    manifest, output_directory, run_hfr = context.directory / "manifest.csv", context.directory / "out", context.run_hfr
    yield Timing("`hfr synthesize`", run_hfr("synthesize", context.directory, "--subjects", 80 * context.scale))
    yield Timing("`hfr extract`", run_hfr("extract", manifest, DENSE_FLAG))
    yield Timing("`hfr train`, once extracted", run_hfr("train", manifest, DENSE_FLAG, "--out", output_directory))
    sweep_flags = [DENSE_FLAG, "--set=trials=2", "--set=folds_used=1"]
    yield Timing("`hfr sweep`, two trials of one fold", run_hfr("sweep", manifest, *sweep_flags))
    yield Timing("`hfr run`, after that sweep", run_hfr("run", manifest, *sweep_flags))
    yield Timing("`hfr run`, unchanged", run_hfr("run", manifest, *sweep_flags))
    run_hfr("retrain", manifest, *sweep_flags)
    yield Timing("`hfr retrain`, unchanged", run_hfr("retrain", manifest, *sweep_flags))
    cost = run_hfr("ablate", manifest, "--out", output_directory, "--row=dvg", *SHORT_DVG_FLAGS)
    yield Timing("`hfr ablate`, one row of 20 steps", cost)
    model = context.inputs.get_or_train_model("dvg", SHORT_DVG_FLAGS)
    cost = run_hfr("generate", model, "--pairs", 200 * context.scale, "--out", output_directory)
    yield Timing("`hfr generate`, 200 and 2,000 pairs", cost)


def measure_evaluation(context: ScenarioContext) -> Iterator[Timing]:
    from sklearn.metrics import roc_curve, top_k_accuracy_score

    inputs, run_hfr = context.inputs, context.run_hfr
    manifest = context.write_manifest((inputs.photos, 10_000 * context.scale), (inputs.sketches, 600 * context.scale))
    model, report_directory, peer = inputs.get_or_train_model("dense"), context.directory / "report", None
    yield Timing("`hfr evaluate --model`", run_hfr("evaluate", manifest, "--model", model, "--out", report_directory))
    if context.scale == 1:  # at scale 10, scikit-learn would need over 24 GB
        (scores,) = load_record(report_directory).scores

        def compute_metrics() -> None:
            roc_curve((scores.probes[:, None] == scores.gallery).ravel(), scores.values.ravel())
            top_k_accuracy_score(scores.probes, scores.values, k=1, labels=scores.gallery)

        peer = "scikit-learn, only rank-1 and the ROC", measure_call(compute_metrics, 1).seconds
    yield Timing("`hfr report`", run_hfr("report", report_directory), peer)


def measure_python_api(context: ScenarioContext) -> Iterator[Timing]:
    import pandas

    subject_count, manifest = API_SUBJECT_COUNT * context.scale, context.directory / "manifest.csv"
    cost = measure_call(lambda: hfr_core.synthesize_dataset(context.directory, subject_count, seed=0), 1)
    yield Timing("`synthesize_dataset`", cost)
    rows, random = pandas.read_csv(manifest), np.random.default_rng(0)
    test_rows = rows[rows["split"] == "test"]
    is_photo = test_rows["modality"] == "photo"
    pairs = pandas.MultiIndex.from_product([test_rows["path"][~is_photo], test_rows["path"][is_photo]])
    scores = pairs.to_frame(index=False, name=["probe", "gallery"]).assign(score=random.random(len(pairs)))
    embeddings = random.standard_normal((len(rows), 512), np.float32)
    model, report = context.directory / "model", context.directory / "report"
    workspace = Workspace(context.workspace)  # with none of the user's servers
    calls: dict[str, Callable[[], object]] = {
        "`build_splits`": lambda: hfr_core.build_splits(manifest),
        "`train_matcher`": lambda: hfr_core.train_matcher(manifest, "dense", out=model, workspace=workspace),
        "`evaluate_matcher`": lambda: hfr_core.evaluate_matcher(model, manifest, workspace=workspace, out=report),
        "`load_report`": lambda: hfr_core.load_report(report),
        "`evaluate_preset`, once extracted": lambda: hfr_core.evaluate_preset("dense", manifest, workspace=workspace),
        "`evaluate_scores`": lambda: hfr_core.evaluate_scores(scores, manifest, workspace=workspace),
        "`evaluate_embeddings`": lambda: hfr_core.evaluate_embeddings(embeddings, manifest, workspace=workspace),
    }
    yield from (Timing(job, measure_call(call, 1)) for job, call in calls.items())


def _run_python(context: ScenarioContext, code: str) -> Cost:
    return measure_command([sys.executable, "-c", code], context.workspace)


def _generate_templates(context: ScenarioContext, subject_count: int) -> Iterator[np.ndarray]:
    """Yield full-rank gallery templates. The few real photos supply only the mean and variance of each dimension."""
    templates = context.inputs.matcher.embed_images([photo.image for photo in context.inputs.photos], "gallery")
    noise = np.random.default_rng(0).standard_normal((4000, templates.shape[1]), np.float32)
    return sample_templates(templates.mean(axis=0) + templates.std(axis=0) * noise, subject_count)


def _build_gallery(context: ScenarioContext, subject_count: int) -> Gallery:
    """Return a gallery of the shared test photos and `subject_count` synthetic subjects."""
    gallery = create_gallery(context.inputs.matcher, context.workspace)
    enroll_samples(gallery.database, gallery.actor, context.inputs.photos)
    insert_templates(gallery, _generate_templates(context, subject_count))
    return gallery


@contextmanager
def _open_route_timer(gallery: Gallery) -> Iterator[Callable[..., Cost]]:
    """Run `hfr serve`, and yield a function that measures a route's latency and the replica's memory."""
    with start_service(gallery) as (server_pid, options), httpx.Client(**options) as client:
        descendants = psutil.Process(server_pid).children(recursive=True)
        (replica_pid,) = (process.pid for process in descendants if "ServeReplica" in process.cmdline()[0])

        def measure_route(
            method: str, url: str | Iterator[str], images: Any = (), repeat_count: int = 5, **fields: Any
        ) -> Cost:
            """If `url` is an iterator, each repetition requests its next value."""
            files = [("image", image.read_bytes()) for image in images]
            send_request = partial(client.request, method, files=files, data=fields)
            return measure_call(
                lambda: send_request(url if isinstance(url, str) else next(url)).raise_for_status(),
                repeat_count,
                replica_pid,
            )

        yield measure_route


# The table title and the function of each scenario, by the name that selects it on the command line.
SCENARIOS: dict[str, tuple[str, Callable[[ScenarioContext], Iterator[Timing]]]] = {
    "start": ("Start-up, which does not depend on input size", measure_startup),
    "manifests": ("Manifests of 20,000 and 200,000 rows, 16 of them photos", measure_manifests),
    "images": ("Phone photos of 1.2 and 12 megapixels; A4 scans at 190 and 600 dpi", measure_images),
    "searching": ("Galleries of 10,000 and 100,000 subjects, with three attributes", measure_search),
    "releases": ("Galleries of 600 and 6,000 photos", measure_releases),
    "training": ("Training sets of 80 and 800 subjects, with five images each", measure_training),
    "evaluation": (
        "600 probes against 10,000 photos, and 6,000 against 100,000: a hundred times the scores",
        measure_evaluation,
    ),
    "api": ("The Python API, on data sets of 80 and 800 subjects", measure_python_api),
}
