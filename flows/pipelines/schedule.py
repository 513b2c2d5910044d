"""Retraining as a scheduled Prefect deployment, which this process serves. Each run has its own process."""

import asyncio
import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from zoneinfo import available_timezones

import httpx
from prefect import runtime
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.server.schemas.schedules import CronSchedule
from prefect.states import Crashed

from flows.errors import explain_error
from flows.integrations.platform import open_platform
from flows.integrations.prefect.tasks import RedactedError, check_prefect_connection, create_flow
from flows.pipelines.results import RetrainingResult
from flows.pipelines.retraining import RetrainingPlan, retrain_job
from flows.terminal import print_result, print_status
from hfr_core.errors import HfrError
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.workspace import Workspace

RETRY_SECONDS = 30
CONNECTION_ERRORS = (httpx.HTTPError, RuntimeError, OSError, ExceptionGroup)


def compute_first_run_time(cron: str, timezone: str) -> datetime:
    if timezone not in available_timezones():
        raise HfrError(f"{timezone!r} is not a valid time zone. Give one such as UTC or Europe/Paris.")
    try:
        return asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(1))[0]
    except ValueError:
        raise HfrError(
            f"{cron!r} is not a valid cron expression, or never triggers. Quote the minute (0-59), the hour (0-23), "
            "the day, the month and the weekday, such as '0 3 * * *' for 03:00 each day."
        ) from None


def serve_schedule(
    workspace: Workspace,
    plan: RetrainingPlan,
    cron: str,
    timezone: str,
    print_outcome: Callable[[RetrainingResult], None],
) -> None:
    """Serve the deployment until interrupted. While an external Prefect server is unreachable, retry."""

    def retrain() -> None:  # its name is that of the flow
        _run_scheduled_job(workspace, plan, print_outcome)

    compute_first_run_time(cron, timezone)  # validates both
    check_prefect_connection()
    # Workspaces that share a server must not take each other's runs.
    name = f"schedule-{compute_content_hash(str(workspace.get_shared_location('runs')))[:8]}"
    flow = create_flow(retrain)
    deployment_name = f"{flow.name}/{name}"
    while True:
        try:
            is_paused, is_active = _read_pause_state(deployment_name)
            if is_paused or not is_active:
                print_result(
                    f"Retraining on {cron!r} is paused. Resume the deployment {deployment_name} on Prefect's page."
                )
            else:
                first_time = compute_first_run_time(cron, timezone)
                print_result(f"Retraining on {cron!r}, first at {first_time:%Y-%m-%d %H:%M} ({timezone}).")
            print_result("`hfr status` shows the runs, and Ctrl-C ends the schedule.")
            flow.serve(
                name,
                schedule=Cron(cron, timezone, active=is_active),
                paused=is_paused,
                limit=1,
                pause_on_shutdown=False,  # it would be indistinguishable from a user's pause
                print_starting_message=False,
            )
            break
        except CONNECTION_ERRORS:
            if not workspace.prefect_url:
                raise
            print_status(f"Prefect is unreachable. Retrying in {RETRY_SECONDS} s.", style="yellow")
        time.sleep(RETRY_SECONDS)
    with suppress(ObjectNotFound, *CONNECTION_ERRORS):
        _delete_active_schedules(deployment_name)


def _read_pause_state(deployment_name: str) -> tuple[bool, bool]:
    """Return whether the deployment is paused and whether its schedule is active: the UI has a toggle for each."""
    with suppress(ObjectNotFound), get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(deployment_name)
        return deployment.paused, all(schedule.active for schedule in deployment.schedules)
    return False, True


def _delete_active_schedules(deployment_name: str) -> None:
    """Stop the server from queueing runs. An inactive schedule stays, as the record of a user's pause."""
    with get_client(sync_client=True) as client:
        deployment = client.read_deployment_by_name(deployment_name)
        for schedule in deployment.schedules:
            if schedule.active:
                client.delete_deployment_schedule(deployment.id, schedule.id)


def _run_scheduled_job(
    workspace: Workspace, plan: RetrainingPlan, print_outcome: Callable[[RetrainingResult], None]
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logging.getLogger("hfr_core").addHandler(logging.NullHandler())
    logging.getLogger("hfr_core").propagate = False
    print_result(f"\n{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC: retraining.")
    try:
        with open_platform(workspace, prefect=False) as platform:
            print_outcome(retrain_job(platform, plan))
    except Exception as error:
        reason = error.reason if isinstance(error, RedactedError) else error
        print_status(f"Error: {explain_error(reason) or repr(reason)}", style="red")
        raise
    finally:
        _clean_up_runs()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _clean_up_runs() -> None:
    """Delete the runs that became due during this one, and mark those of a killed schedule as crashed."""
    run_filter = {
        "deployment_id": {"any_": [runtime.deployment.id]},
        "id": {"not_any_": [runtime.flow_run.id]},
        "expected_start_time": {"before_": datetime.now(UTC)},
        "state": {"type": {"any_": ["SCHEDULED", "RUNNING"]}},
    }
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(run_filter)):
            if run.state_type == "RUNNING":
                client.set_flow_run_state(run.id, Crashed(message="Its schedule was killed."), force=True)
            elif run.auto_scheduled:
                client.delete_flow_run(run.id)
