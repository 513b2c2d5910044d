"""Appends and reads the audit log, which records every search, every view of a subject and every change.

A change and its entry share one transaction. An entry's hash is the SHA-256 of the previous hash followed by the
entry's JSON, so changing or deleting an entry changes all later hashes.
"""

import json
import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic import BaseModel
from sqlalchemy import Connection

from hfr_core.errors import HfrError, replace_surrogates
from hfr_core.gallery.database.schema import audit, read_state, update_state
from hfr_core.storage.hashing import compute_sha256

_INSERT_ENTRY = audit.insert()


class Actor(NamedTuple):
    """The origin of an audited action. The field names are keys of the hashed JSON."""

    who: str  # `key:NAME` over HTTP, and otherwise `user:NAME`
    case: str | None = None
    request: str | None = None  # the id of the HTTP request

    @classmethod
    def from_system_user(cls) -> "Actor":
        """Identify the user by the process's uid, which an environment variable cannot override."""
        name = str(os.getuid())
        with suppress(KeyError):
            name = pwd.getpwuid(os.getuid()).pw_name
        return cls(f"user:{name}")

    def with_case(self, case: str | None) -> "Actor":
        return self._replace(case=None if case is None else replace_surrogates(str(case)))


class Entry(BaseModel):
    number: int
    time: str
    who: str
    case: str | None
    request: str | None
    action: str
    release: str | None
    details: dict[str, Any]
    hash: str


def append_audit_entries(
    connection: Connection, actor: Actor, action: str, release: str | None, *details: Mapping[str, Any]
) -> None:
    """Append one entry for each element of `details`."""
    state, timestamp = read_state(connection), datetime.now(UTC).isoformat(timespec="milliseconds")
    last_hash, rows = state.last_hash, []
    for number, entry_details in enumerate(details, state.last_entry + 1):
        fields = {"number": number, "time": timestamp, **actor._asdict(), "action": action, "release": release}
        entry_json = json.dumps({**fields, "details": entry_details})
        last_hash = compute_chained_hash(last_hash, entry_json)
        rows.append({"number": number, "entry": entry_json, "hash": last_hash})
    connection.execute(_INSERT_ENTRY, rows)
    update_state(connection, last_entry=state.last_entry + len(rows), last_hash=last_hash)


def copy_audit_entry(connection: Connection, entry: Entry) -> bool:
    """Append `entry` from another copy of the log if it continues the hash chain. Return whether it did."""
    if is_next := is_next_entry(read_state(connection).last_hash, entry):
        row = {"number": entry.number, "entry": _serialize_entry(entry), "hash": entry.hash}
        connection.execute(_INSERT_ENTRY, row)
        update_state(connection, last_entry=entry.number, last_hash=entry.hash)
    return is_next


def read_audit_entries(
    connection: Connection, after: int = 0, limit: int | None = None, **fields: str | None
) -> Iterator[Entry]:
    """Yield the entries numbered above `after` that have the values in `fields`, such as `case` or `action`.

    The database preselects up to `limit` rows by substring, and the parsed entries are then compared exactly.
    """
    expected = {name: value for name, value in fields.items() if value is not None}
    conditions = (audit.c.entry.contains(json.dumps(value), autoescape=True) for value in expected.values())
    for number, entry_json, stored_hash in read_audit_rows(connection, after, limit, *conditions):
        try:
            entry = Entry(**json.loads(entry_json), hash=stored_hash)
        except (ValueError, TypeError):
            raise HfrError(f"Entry {number} of the audit log has been tampered with, and cannot be read.") from None
        if all(getattr(entry, name) == value for name, value in expected.items()):
            yield entry


def read_audit_rows(
    connection: Connection, after: int = 0, limit: int | None = None, *conditions: Any
) -> Iterator[Any]:
    """Yield unparsed rows of (number, JSON, hash) in order."""
    query = audit.select().where(audit.c.number > after, *conditions).order_by(audit.c.number).limit(limit)
    with connection.execute(query.execution_options(yield_per=500)) as rows:
        yield from rows


def is_next_entry(last_hash: str, entry: Entry) -> bool:
    return entry.hash == compute_chained_hash(last_hash, _serialize_entry(entry))


def compute_chained_hash(previous_hash: str, entry_json: str) -> str:
    return compute_sha256(f"{previous_hash}{entry_json}".encode())


def _serialize_entry(entry: Entry) -> str:
    return json.dumps(entry.model_dump(exclude={"hash"}))
