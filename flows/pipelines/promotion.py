"""Registering, promoting and rolling back releases, so that MLflow's `champion` is always the live release."""

from collections.abc import Callable

from pydantic import BaseModel

from flows.integrations.platform import PlatformContext, open_platform
from flows.pipelines.gallery_mapper import create_gallery_mapper, open_gallery_mapper
from flows.terminal import print_status
from hfr_core.evaluation.record import load_record
from hfr_core.evaluation.reporting.model_card import CARD_FILE, load_card
from hfr_core.evaluation.thresholds import compute_calibration
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.releases import (
    activate_release,
    get_live_release,
    get_previous_release,
    get_release_directory,
    get_release_matcher,
    read_current_state,
    save_release_calibration,
)
from hfr_core.matching.calibration import Calibration, load_calibration
from hfr_core.matching.matcher import Matcher, load_matcher
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.locations import Location, parse_location
from hfr_core.storage.workspace import Workspace


class Registration(BaseModel):
    release: str
    version: int  # in MLflow's registry
    alias: str
    live: bool
    mlflow: str  # the tracking URI


def publish_release(
    platform: PlatformContext,
    matcher: Matcher,
    card: str | bytes,
    calibration: Calibration | None,
    should_promote: Callable[[], bool],
) -> Registration:
    """Store and register `matcher`, as `challenger` unless it goes live.

    It goes live if it is the first release, or if `should_promote`, which is called just before the switch.
    """
    database, directory = Database(platform.workspace), get_release_directory(platform.workspace, matcher.id)
    matcher.save(directory)
    write_file(directory / CARD_FILE, card)
    if calibration:
        save_release_calibration(database, calibration)
    platform.tracker.register_matcher(matcher, card)
    if is_live := should_promote() or read_current_state(database).live in (None, matcher.id):
        activate_release(database, matcher.id, create_gallery_mapper(platform, matcher))
    else:
        assign_release_alias(platform, get_live_release(database))  # its model version may have been deleted
    return assign_release_alias(platform, matcher.id, is_live)


def promote_model(workspace: Workspace, model: str, report_directory: Location | None) -> Registration:
    """Make `model`, a registered version number or a directory, live. `report_directory` recalibrates it."""
    with open_platform(workspace, prefect=False) as platform:
        matcher = platform.tracker.download_matcher(int(model)) if model.isdecimal() else load_matcher(model)
        directory = get_release_directory(workspace, matcher.id) if model.isdecimal() else parse_location(model)
        calibration = (
            compute_calibration(load_record(report_directory), matcher.id)
            if report_directory
            else load_calibration(directory, matcher.id)
        )
        return publish_release(platform, matcher, load_card(directory, matcher), calibration, lambda: True)


def roll_back_release(workspace: Workspace) -> Registration:
    """Switch to the previous release at once. MLflow is updated afterwards, since that may wait for a lock."""
    database = Database(workspace)
    release = get_previous_release(database)
    with open_gallery_mapper(workspace, release) as mapper:
        activate_release(database, release, mapper, "rollback")
    print_status(f"Searches now use release {release}.")
    with open_platform(workspace, prefect=False) as platform:
        return assign_release_alias(platform, get_live_release(database))


def assign_release_alias(platform: PlatformContext, release: str, is_live: bool = True) -> Registration:
    """Set the MLflow alias of `release`, and register it first if it has no version."""
    tracker, workspace = platform.tracker, platform.workspace
    if (version := tracker.find_version(release)) is None:
        matcher = get_release_matcher(workspace, release)
        version = tracker.register_matcher(matcher, load_card(get_release_directory(workspace, release), matcher))
    alias = tracker.assign_alias(version, is_live)
    return Registration(release=release, version=version, alias=alias, live=is_live, mlflow=tracker.uri)
