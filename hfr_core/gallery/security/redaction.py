"""Redacts audit entries for the viewer role, which may see no subject, attribute, filter, score or decision."""

from pydantic import Field

from hfr_core.gallery.database.audit_log import Entry

# An allow-list, so that a new action or detail is withheld until it is added here. `view` has no details, since
# the page fetches the candidates' photos in rank order.
VIEWER_DETAILS = {
    "search": {"probes", "top_k", "modality", "gallery_size", "refused"},
    "verify": {"probes", "refused"},
    "preview": {"probes"},
    "erase": {"models"},
    "promote": {"replaced"},
    "rollback": {"replaced"},
    "add_key": {"name", "role"},
    "revoke_key": {"name"},
    "migrate": {"from_format"},
    "refuse": {"status", "route", "counts", "since"},
}


class RedactedEntry(Entry):
    hash: None = Field(description="Withheld: consecutive hashes would confirm a guess at the withheld details.")  # type: ignore[assignment]


def redact_entry(entry: Entry) -> RedactedEntry:
    allowed_names = VIEWER_DETAILS.get(entry.action, set())
    details = {name: value for name, value in entry.details.items() if name in allowed_names}
    return RedactedEntry(**dict(entry) | {"details": details, "hash": None})
