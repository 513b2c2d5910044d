"""The interface of the operations that SQLite and PostgreSQL implement differently."""

import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from hfr_core.errors import HfrError

LOCK_TIMEOUT_SECONDS = 60  # the maximum wait for another transaction
POLL_INTERVAL_SECONDS = 0.2


class Backend(ABC):
    def __init__(self, name: str, engine: Engine, read_engine: Engine) -> None:
        self.name = name  # identifies the database in messages, without credentials
        self.engine = engine
        self.read_engine = read_engine  # each of its transactions reads one snapshot
        # Queues this process's writers, because SQLite's busy handler polls at growing intervals.
        self.write_lock = threading.Lock()

    @abstractmethod
    def prepare_database(self) -> AbstractContextManager[object]:
        """Return the context in which the stored format is read and migrated."""

    @abstractmethod
    def begin_transaction(self) -> AbstractContextManager[Connection]:
        """Return a transaction that waits up to LOCK_TIMEOUT_SECONDS for a lock, and commits on success."""

    @abstractmethod
    def try_acquire_lock(self, name: str, exit_stack: ExitStack) -> bool:
        """Acquire the lock `name` until `exit_stack` closes. Return False at once if it is already held."""

    @abstractmethod
    def check_lock_held(self, name: str) -> None:
        """Raise HfrError if the acquired lock `name` has been lost."""

    @abstractmethod
    def scrub_secrets(self) -> bool:
        """Remove the previous values of overwritten rows from disk. Return False if a reader prevents it."""

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert a driver's exception to HfrError."""
        try:
            yield
        except (SQLAlchemyError, sqlite3.Error) as error:
            cause = str(getattr(error, "orig", None) or error).partition("\n")[0]  # later lines quote row values
            raise HfrError(f"The gallery {self.name} cannot be used: {cause}") from None


def wait_until(predicate: Callable[[], bool], timeout_seconds: float | None = None) -> bool:
    """Poll `predicate` until it is true, and return its last value. The default timeout is LOCK_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + (LOCK_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds)
    while not (is_satisfied := predicate()) and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_SECONDS)
    return is_satisfied
