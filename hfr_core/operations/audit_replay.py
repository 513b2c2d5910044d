"""Replay of later audit entries on a restored gallery: erasures, reinstatements, key revocations and backups."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, select

from hfr_core.gallery.backup_registry import register_backup
from hfr_core.gallery.database.audit_log import Actor, Entry, append_audit_entries, copy_audit_entry
from hfr_core.gallery.database.schema import audit, keys
from hfr_core.gallery.database.tombstones import add_tombstone, remove_tombstone
from hfr_core.gallery.erasure import remove_subject

REPLAYED_ACTIONS = ("erase", "reinstate", "revoke_key", "backup")


class _PendingEntry(NamedTuple):
    entry: Entry
    is_copied: bool  # whether the entry continued the hash chain, and so is already in the restored log


class AuditReplay:
    """Collects entries from later audit logs and applies them. `connection` is a write transaction on the gallery."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known_hashes = set(connection.scalars(select(audit.c.hash)))
        self._pending_entries: list[_PendingEntry] = []
        self.has_diverged = False  # whether any merged entry did not continue the hash chain

    def merge_log(self, entries: Iterable[Entry]) -> str | None:
        """Copy the `entries` that continue the hash chain, so that anchors stay valid, and queue new ones for replay.

        Return the time of the last entry, or None if the two logs have no entry in common (a different gallery).
        """
        is_same_gallery, last_time = False, None
        for entry in entries:
            last_time = entry.time
            if entry.hash in self._known_hashes:
                is_same_gallery = True
                continue
            self._known_hashes.add(entry.hash)
            is_copied = copy_audit_entry(self._connection, entry)
            self.has_diverged |= not is_copied
            if entry.action in REPLAYED_ACTIONS:
                self._pending_entries.append(_PendingEntry(entry, is_copied))
        return last_time if is_same_gallery else None

    def apply_entries(self) -> tuple[list[str], list[str]]:
        """Apply the queued entries in order of time, and return the erased subject ids and the revoked key names.

        A reinstatement only removes the tombstone; it restores no photo.
        """
        connection = self._connection
        erased_subjects, revoked_keys = [], []
        for entry, is_copied in sorted(self._pending_entries, key=lambda pending: pending.entry.time):
            if not is_copied:  # record it as a new entry, so that the next restore replays it too
                actor = Actor(entry.who, entry.case)
                append_audit_entries(connection, actor, entry.action, entry.release, entry.details)
            match entry.action, entry.details:
                case "erase", {"subject": subject}:
                    if remove_subject(connection, subject):
                        erased_subjects.append(subject)
                    add_tombstone(connection, subject)
                case "reinstate", {"subject": subject}:
                    remove_tombstone(connection, subject)
                case "revoke_key", {"name": name}:
                    if connection.execute(keys.delete().where(keys.c.name == name)).rowcount:
                        revoked_keys.append(name)
                case "backup", {"path": path}:
                    register_backup(connection, path)
        return erased_subjects, revoked_keys
