"""Audit entries for rejected requests, rate-limited so that no caller can fill the disk or block other writers."""

import logging
import threading
import time
from collections import Counter, defaultdict
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Insert, event
from starlette.concurrency import run_in_threadpool

from hfr_core.errors import HfrError
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.schema import audit

log = logging.getLogger(__name__)

ANONYMOUS = "anonymous"  # the caller of a request without a valid key
WINDOW_SECONDS = 300
FLUSH_INTERVAL_SECONDS = 30
# Entries per caller in one window. Further rejections are only counted.
MAX_ENTRIES_PER_KEY = 100
MAX_ANONYMOUS_ENTRIES = 10


@dataclass
class RequestContext:
    """The audit state of the request in progress."""

    actor: Actor
    is_audited: bool = False  # whether the request has written an audit entry


request_context: ContextVar[RequestContext] = ContextVar("request_context")


class RejectionLog:
    """Writes an audit entry with the action `refuse` for each rejected request, or for a count of them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._window_end = 0.0
        self._entry_counts: Counter[str] = Counter()  # by caller
        self._pending_lock = threading.Lock()
        self._pending_since: str | None = None
        self._pending_counts: dict[str, Counter[str]] = defaultdict(Counter)  # by caller and HTTP status
        event.listen(database.engine, "after_execute", _mark_audited)

    async def record_rejection(self, context: RequestContext, status: int, route_name: str | None) -> None:
        """Write an entry, unless the request has one. A 5xx is only counted: overload must not wait for a write."""
        if context.is_audited:
            return
        caller = context.actor.who
        is_reserved = status < 500 and self._reserve_entry(caller)
        details = {"status": status, "route": route_name}
        if not (is_reserved and await run_in_threadpool(self._write_entry, context.actor, details)):
            self._add_pending_counts(caller, Counter([str(status)]))

    def flush_counts(self) -> None:
        """Write one entry per caller for the rejections that have no individual entry."""
        with self._pending_lock:
            pending_counts, since = self._pending_counts, self._pending_since
            self._pending_counts, self._pending_since = defaultdict(Counter), None
        for caller, counts in pending_counts.items():
            if not self._write_entry(Actor(caller), {"counts": counts, "since": since}):
                self._add_pending_counts(caller, counts)

    def _reserve_entry(self, caller: str) -> bool:
        """Count an entry against the current window, and return whether `caller` is within its limit."""
        if (current_time := time.monotonic()) >= self._window_end:
            self._window_end, self._entry_counts = current_time + WINDOW_SECONDS, Counter()
        self._entry_counts[caller] += 1
        return self._entry_counts[caller] <= (MAX_ANONYMOUS_ENTRIES if caller == ANONYMOUS else MAX_ENTRIES_PER_KEY)

    def _add_pending_counts(self, caller: str, counts: Counter[str]) -> None:
        """Add `counts` to the next flush, and schedule that flush if none is scheduled."""
        with self._pending_lock:
            self._pending_counts[caller] += counts
            if self._pending_since is None:
                self._pending_since = datetime.now(UTC).isoformat(timespec="milliseconds")
                timer = threading.Timer(FLUSH_INTERVAL_SECONDS, self.flush_counts)
                timer.daemon = True
                timer.start()

    def _write_entry(self, actor: Actor, details: dict[str, Any]) -> bool:
        """Append an audit entry, and return whether that succeeded."""
        try:
            with self._database.begin_write(increment_revision=False) as connection:
                append_audit_entries(connection, actor, "refuse", None, details)
        except HfrError as error:
            log.error("%s", error)
            return False
        return True


def _mark_audited(connection: Connection, statement: object, *_: object) -> None:
    """Record that the gallery has audited the current request itself, as it does for a probe without a face."""
    if isinstance(statement, Insert) and statement.table is audit and (context := request_context.get(None)):
        context.is_audited = True
