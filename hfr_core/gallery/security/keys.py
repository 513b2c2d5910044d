"""Manages the named API keys of the HTTP service. Only their hashes are stored."""

import secrets
from typing import NamedTuple

from sqlalchemy import bindparam, select

from hfr_core.errors import HfrError, replace_surrogates
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.schema import keys
from hfr_core.storage.hashing import compute_sha256

ROLES = ("viewer", "examiner", "admin")  # each role includes the permissions of the preceding ones
_SELECT_PRINCIPALS = select(keys.c.name, keys.c.role)
_SELECT_PRINCIPAL_BY_HASH = _SELECT_PRINCIPALS.where(keys.c.sha256 == bindparam("sha256"))


class Principal(NamedTuple):
    name: str
    role: str


def add_key(database: Database, name: str, role: str) -> str:
    """Create a key and return its secret value, which cannot be retrieved later."""
    if role not in ROLES:
        raise HfrError(f"There is no role {role!r}. Choose from: {', '.join(ROLES)}.")
    if not name.strip() or not name.isprintable():
        raise HfrError(f"A key needs a printable name, which identifies it in the audit log, not {name!r}.")
    key = f"hfr_{secrets.token_urlsafe(32)}"
    with database.begin_write(increment_revision=False) as connection:
        if connection.execute(_SELECT_PRINCIPALS.where(keys.c.name == name)).first():
            raise HfrError(f"There is already a key named {name!r}. Choose another name, or `hfr keys revoke` it.")
        connection.execute(keys.insert(), {"name": name, "role": role, "sha256": compute_sha256(key.encode())})
        append_audit_entries(connection, Actor.from_system_user(), "add_key", None, {"name": name, "role": role})
    return key


def revoke_key(database: Database, name: str) -> None:
    with database.begin_write(increment_revision=False) as connection:
        if not connection.execute(keys.delete().where(keys.c.name == replace_surrogates(name))).rowcount:
            raise HfrError(f"There is no key named {name!r}.")
        append_audit_entries(connection, Actor.from_system_user(), "revoke_key", None, {"name": name})


def authenticate_key(database: Database, key: str) -> Principal | None:
    """Return the name and role of the secret value `key`, or None if it is unknown or revoked."""
    with database.begin_read() as connection:
        row = connection.execute(_SELECT_PRINCIPAL_BY_HASH, {"sha256": compute_sha256(key.encode())}).first()
    return Principal(*row) if row else None


def list_principals(database: Database) -> list[Principal]:
    with database.begin_read() as connection:
        return sorted(Principal(*row) for row in connection.execute(_SELECT_PRINCIPALS))
