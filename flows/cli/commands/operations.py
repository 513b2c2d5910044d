"""Commands that operate a workspace: retraining, the status, the dashboards, backup and restore."""

import os
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer, confirm

import hfr_core
from flows.cli.options import (
    AsJson,
    Assignments,
    Cropped,
    Manifest,
    Params,
    Presets,
    open_database,
    parse_preset_settings,
)
from flows.cli.views import operations as views
from flows.cli.views.common import print_output
from flows.terminal import print_result, print_status, redirect_output, wait_for_interrupt
from hfr_core.config.presets import DEFAULT_PRESET, find_matching_preset
from hfr_core.errors import HfrError
from hfr_core.storage.workspace import Workspace

app = Typer()
Promote = Annotated[bool, Option("--promote", help="Make a significantly better model live at once.")]


@app.command("retrain")
def retrain_model(
    manifest: Manifest,
    promote: Promote = False,
    presets: Presets = None,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
    as_json: AsJson = False,
) -> None:
    """If the data or the settings have changed, train a challenger, and keep it only if it beats the champion."""
    from flows.integrations.platform import open_platform

    load_settings = partial(parse_preset_settings, presets, params, assignments, cropped)
    load_settings()  # validates them before anything starts
    _warn_if_preset_differs(presets)
    with open_platform(Workspace.from_environment()) as platform:
        from flows.integrations.prefect.tasks import run_flow
        from flows.pipelines.retraining import RetrainingPlan, retrain_job

        result = run_flow(retrain_job, platform, RetrainingPlan(manifest, load_settings, promote))
    print_output(result, views.print_retraining, as_json)


@app.command("schedule")
def schedule_retraining(
    manifest: Manifest,
    cron: Annotated[str, Option(help="Such as '0 3 * * *' for 03:00 each day.")],
    timezone: Annotated[str, Option(help="Of the cron expression, such as Europe/Paris.")] = "UTC",
    promote: Promote = False,
    presets: Presets = None,
    params: Params = None,
    assignments: Assignments = None,
    cropped: Cropped = False,
) -> None:
    """Run `hfr retrain` on a cron schedule, until Ctrl-C."""
    from flows.integrations.prefect.server import start_prefect_server
    from hfr_core.datasets.manifests import read_manifest

    load_settings = partial(parse_preset_settings, presets, params, assignments, cropped)
    load_settings()  # validates them, like the manifest, before anything starts
    read_manifest(manifest, missing_ok=True)
    _warn_if_preset_differs(presets)
    database = open_database()
    with database.acquire_lock("schedule") as is_acquired:
        if not is_acquired:
            raise HfrError("Another `hfr schedule` is running for this gallery. Stop that one first.")
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        with start_prefect_server(database.workspace, "schedule"):
            from flows.pipelines.retraining import RetrainingPlan
            from flows.pipelines.schedule import serve_schedule

            plan = RetrainingPlan(manifest, load_settings, promote)
            serve_schedule(database.workspace, plan, cron, timezone, views.print_retraining)


def _warn_if_preset_differs(presets: Presets) -> None:
    """Warn if no preset is named, and the default has other channels than the live model."""
    if presets:
        return
    from hfr_core.gallery.releases import get_release_matcher, read_current_state

    with closing(open_database()) as database:
        release = read_current_state(database).live
    if not release:
        return
    if (preset := find_matching_preset(get_release_matcher(database.workspace, release).settings)) != DEFAULT_PRESET:
        message = f"Retraining uses the default preset, {DEFAULT_PRESET}. The live model has the channels of {preset}"
        print_status(f"{message}: add --preset {preset} to keep them.", style="yellow")


@app.command("status")
def show_status(
    runs: Annotated[int, Option(min=0, help="The number of recent runs to show.")] = 5, as_json: AsJson = False
) -> None:
    """Show the live release, the recent runs, and the addresses of the MLflow, Prefect and Ray dashboards."""
    from flows.integrations.dashboards import locate_dashboards
    from hfr_core.operations.status import read_workspace_status

    gallery = hfr_core.open_gallery()
    status, dashboards = read_workspace_status(gallery, runs), locate_dashboards(gallery.database.workspace)
    pages = {name: dashboard.model_dump() for name, dashboard in dashboards.items()}
    print_output(status, partial(views.print_workspace_status, dashboards=dashboards), as_json, pages=pages)


@app.command("ui")
def serve_dashboards() -> None:
    """Serve the MLflow, Prefect and Ray dashboards on this machine, until Ctrl-C."""
    from flows.integrations.dashboard_servers import start_dashboards
    from flows.integrations.dashboards import locate_dashboards

    redirect_output(workspace := Workspace.from_environment())
    with start_dashboards(workspace) as running:
        views.print_dashboards(locate_dashboards(workspace), running.secret)
        if running.ports:
            print_result("Ctrl-C closes them.")
            wait_for_interrupt()


@app.command("backup")
def back_up_workspace(directory: Annotated[Path, Argument(help="A new directory.")]) -> None:
    """Copy the gallery, the releases and the runs, even while they are in use."""
    from hfr_core.operations.backup import create_backup

    create_backup(Workspace.from_environment(), directory)
    print_result(f"{directory} holds the backup, faces included. `hfr restore` restores it.")


@app.command("restore")
def restore_workspace(
    backup: Annotated[Path, Argument(help="A directory that `hfr backup` wrote.")],
    audit: Annotated[
        Path | None, Option(help="A later export of the audit log, for a workspace that is lost or damaged.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    as_json: AsJson = False,
) -> None:
    """Restore a backup into HFR_WORKSPACE, and apply the later erasures and revocations again."""
    from hfr_core.operations.restore import restore_backup

    def confirm_risks(risks: list[str]) -> None:
        if yes:
            return
        if not sys.stdin.isatty():
            raise HfrError(" ".join([*risks, "Nothing was restored; --yes confirms."]))
        print_status("\n".join(risks), "yellow")
        confirm("Restore?", abort=True, err=True)

    result = restore_backup(Workspace.from_environment(), backup, audit, confirm_risks)
    print_output(result, views.print_restoration, as_json)
