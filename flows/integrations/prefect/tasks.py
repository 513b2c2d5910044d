"""Jobs as Prefect flows, and their stages as Prefect tasks.

Arguments and error messages can name people, so Prefect receives neither.
"""

from collections.abc import Callable, Sequence
from typing import Any

import httpx
from prefect import Flow, flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogWorker

from flows.errors import diagnose_full_disk
from flows.terminal import show_progress
from hfr_core.errors import HfrError
from hfr_core.storage.workspace import Workspace

DRAIN_TIMEOUT_SECONDS = 5
START_FAILURE_MESSAGE = "The local Prefect server did not start. See logs/platform.log in the workspace."


class RedactedError(Exception):
    """The error that Prefect records instead of `reason`, whose message may name a file or a subject."""

    reason: Exception


def create_flow[Result](job: Callable[..., Result], *arguments: Any) -> Flow[[], Result]:
    """Return a flow without parameters that calls `job(*arguments)`. A job `run_job` gives the flow `hfr-run`."""
    return flow(name=f"hfr-{job.__name__.removesuffix('_job')}", persist_result=False)(_redact_call(job, arguments))


def run_flow[Result](job: Callable[..., Result], *arguments: Any) -> Result:
    """Run `job(*arguments)` as a flow. The caller gets the original error, not the redacted one."""
    check_prefect_connection()
    try:
        return create_flow(job, *arguments)()
    except RedactedError as error:
        raise error.reason from None
    except httpx.HTTPError as error:
        raise HfrError(
            f"The connection to Prefect was lost: {error}. `hfr status` shows what completed. Rerun the command."
        ) from None
    finally:  # flush events and logs before the server stops
        EventsWorker.drain_all(timeout=DRAIN_TIMEOUT_SECONDS)
        APILogWorker.drain_all(timeout=DRAIN_TIMEOUT_SECONDS)


def check_prefect_connection() -> None:
    """Wait for the Prefect server to respond, and raise `HfrError` if it does not or rejects the credentials."""
    with show_progress("Connecting to Prefect"), get_client(sync_client=True) as client:
        try:
            client.hello()
        except httpx.HTTPError as error:
            if not Workspace.from_environment().prefect_url:
                raise HfrError(diagnose_full_disk() or START_FAILURE_MESSAGE) from None
            cause = f"status {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else error
            remedy = "Check HFR_PREFECT_URL and PREFECT_API_AUTH_STRING."
            raise HfrError(f"Prefect at {client.api_url} cannot be used: {cause}. {remedy}") from None


def run_stage[Result](name: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Run `function(*arguments)` as a task. Prefect caches nothing, because the feature store does."""
    return task(name=name, cache_policy=NO_CACHE, persist_result=False)(_redact_call(function, arguments))()


def _redact_call[Result](function: Callable[..., Result], arguments: Sequence[Any]) -> Callable[[], Result]:
    """Return a closure that hides `arguments` from Prefect, and raises user errors as `RedactedError`."""

    def call_function() -> Result:
        try:
            return function(*arguments)
        except SystemError as error:  # Ray's wait wraps the TerminationSignal that Prefect raises on SIGTERM
            raise (error.__cause__ if isinstance(error.__cause__, TerminationSignal) else error) from None
        except (HfrError, OSError) as error:
            redacted_error = RedactedError("hfr stopped with an error, which it reported on its terminal.")
            redacted_error.reason = error
        raise redacted_error  # outside the handler, so that the original does not become its __context__

    return call_function
