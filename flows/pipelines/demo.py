"""The demo: the main job on synthetic faces, then enrollment and one search over HTTP."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from random import Random

import httpx

from flows.integrations.platform import PlatformContext
from flows.integrations.prefect.tasks import run_flow
from flows.pipelines.results import RunResult
from flows.pipelines.run import run_job
from flows.terminal import add_progress_bar, show_progress
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import Sample, read_manifest, select_photos
from hfr_core.datasets.protocols import split_holdout
from hfr_core.datasets.synthetic import synthesize_dataset
from hfr_core.gallery.database.audit_log import Actor
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.enrollment import enroll_samples
from hfr_core.gallery.responses import Answer
from hfr_core.gallery.security.keys import add_key, revoke_key
from serve.deployment import deploy_service


class DemoResult(RunResult):
    probe: str
    probe_subject: str
    answer: Answer
    workspace: str


def run_demo(platform: PlatformContext, preset_settings: Mapping[str, Settings], subject_count: int) -> DemoResult:
    with show_progress("Synthetic faces"):
        manifest = synthesize_dataset(platform.workspace.ensure_directory("faces"), subject_count, 0)
        fold = split_holdout(read_manifest(manifest), next(iter(preset_settings.values())))
    result = run_flow(run_job, platform, fold, preset_settings, "the demo's faces", True)
    database, photos = Database(platform.workspace), list(map(_add_attributes, select_photos(fold.test)))
    enroll_samples(database, Actor.from_system_user(), photos, add_progress_bar())
    sketches = [sample for sample in fold.test if sample.modality == "sketch"]
    probes = [sketch for sketch in sketches if sketch.subject == sketches[0].subject]
    return DemoResult(
        **dict(result),
        probe=str(probes[0].image.path),
        probe_subject=probes[0].subject,
        answer=_search_over_http(platform, database, probes),
        workspace=str(platform.workspace.root),
    )


def _search_over_http(platform: PlatformContext, database: Database, probes: list[Sample]) -> Answer:
    key_name = f"demo-{secrets.token_hex(4)}"
    key = add_key(database, key_name, "examiner")
    platform.cluster.start()
    try:
        with show_progress("Search over HTTP"):
            response = httpx.post(
                f"{deploy_service(platform.workspace, '127.0.0.1', 0)}/v1/search",
                headers={"Authorization": f"Bearer {key}"},
                files=[("image", probe.image.read_bytes()) for probe in probes],
                data={"top_k": "5", "landmarks": [",".join(map(str, probe.image.landmarks or ())) for probe in probes]},
                timeout=60,
            )
    finally:
        revoke_key(database, key_name)
    return Answer.model_validate_json(response.raise_for_status().content)


def _add_attributes(photo: Sample) -> Sample:
    """Add random attributes, so that the examiner's page has filters to show."""
    random = Random(photo.subject)
    attributes = {"district": random.choice(["north", "south", "east"]), "born": str(random.randint(1960, 2000))}
    return replace(photo, attributes=photo.attributes | attributes)
