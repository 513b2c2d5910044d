"""The history of `hfr run` and of retraining. It needs neither MLflow nor Prefect, and serializes the runs."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from hfr_core.errors import HfrError, replace_surrogates
from hfr_core.gallery.database.connection import Database
from hfr_core.storage.atomic_writes import write_json
from hfr_core.storage.locations import Location
from hfr_core.storage.versioned_json import StoredFormat
from hfr_core.storage.workspace import Workspace

log = logging.getLogger(__name__)

HISTORY_FILE = "runs.json"
HISTORY_FORMAT = StoredFormat("run history", 1, "Restore it from a backup, or delete it.")
MAX_STORED_RUNS = 100
MAX_REASON_LINES = 12
RUN_LOCK = "run"

RunCommand = Literal["run", "retrain"]
RunOutcome = Literal["running", "interrupted", "failed", "unchanged", "refused", "challenger", "live"]


class RunRecord(BaseModel):
    """One entry of `runs.json`. The field names are stored keys."""

    command: RunCommand
    started: datetime
    ended: datetime | None = None
    outcome: RunOutcome = "running"
    reason: str = ""
    release: str | None = None
    version: int | None = None
    inputs: str | None = None  # hash of the data and the settings, set once a retraining has processed them
    times: int = 1  # number of consecutive "unchanged" runs that this entry represents


@dataclass(frozen=True)
class RunHistory:
    """The stored runs of a workspace, oldest first."""

    database: Database
    runs: list[RunRecord]

    @classmethod
    def load(cls, database: Database) -> "RunHistory":
        """Return the stored history, which is empty if the file does not exist."""
        path = get_runs_directory(database.workspace) / HISTORY_FILE
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return cls(database, [])
        with HISTORY_FORMAT.parse(path, content) as document:
            return cls(database, [RunRecord.model_validate(run) for run in document["runs"]])

    def save(self) -> None:
        """Write the latest `MAX_STORED_RUNS` runs. The caller must hold `RUN_LOCK`."""
        self.database.check_lock_held(RUN_LOCK)
        runs = [run.model_dump(mode="json") for run in self.runs[-MAX_STORED_RUNS:]]
        path = get_runs_directory(self.database.workspace) / HISTORY_FILE
        write_json(path, {"format": HISTORY_FORMAT.version, "runs": runs})


def get_runs_directory(workspace: Workspace) -> Location:
    return workspace.get_shared_location("runs")


def list_recent_runs(database: Database, count: int) -> list[RunRecord]:
    """Return at most `count` runs, latest first. A run whose process was killed is reported as interrupted."""
    if (runs := RunHistory.load(database).runs) and runs[-1].outcome == "running":
        with database.acquire_lock(RUN_LOCK) as is_acquired:
            if is_acquired:
                runs = _load_history_under_lock(database).runs
    return runs[::-1][:count]


@contextmanager
def record_run(database: Database, command: RunCommand) -> Iterator[RunHistory]:
    """Append a run to the history and yield the history; the block fills in `history.runs[-1]`.

    Blocks until any other run, on any machine, has finished. An exception in the block is recorded and re-raised.
    """
    with ExitStack() as stack:
        if not stack.enter_context(database.acquire_lock(RUN_LOCK, 1)):
            log.warning("Waiting for another run to finish.")
            stack.enter_context(database.acquire_lock(RUN_LOCK, math.inf))
        history = _load_history_under_lock(database)
        history.runs.append(run := RunRecord(command=command, started=_get_current_time()))
        history.save()
        try:
            yield history
        except BaseException as error:
            cause = getattr(error, "reason", None) or error
            run.outcome = "failed" if isinstance(error, Exception) else "interrupted"
            run.reason = replace_surrogates("\n".join(str(cause).splitlines()[:MAX_REASON_LINES]))
            run.inputs, run.ended = None, _get_current_time()
            with suppress(HfrError, OSError):  # do not mask the original error
                history.save()
            raise
        run.ended = _get_current_time()
        if [record.outcome for record in history.runs[-2:]] == ["unchanged", "unchanged"]:
            run.times += history.runs.pop(-2).times
        history.save()


def _load_history_under_lock(database: Database) -> RunHistory:
    """Load the history and mark stale runs as interrupted: no other run is active while the caller holds `RUN_LOCK`."""
    history = RunHistory.load(database)
    for run in history.runs:
        if run.outcome == "running":
            run.outcome = "interrupted"
    return history


def _get_current_time() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
