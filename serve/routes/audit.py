"""The route that reads the audit log."""

from collections.abc import Sequence

from fastapi import Request
from pydantic import BaseModel

from hfr_core.gallery import DEFAULT_PAGE_SIZE
from hfr_core.gallery.database.audit_log import Entry, read_audit_entries
from hfr_core.gallery.security.redaction import RedactedEntry, redact_entry
from serve.routes.parameters import PageCursor, PageSize
from serve.routes.roles import ViewerGallery, get_principal
from serve.routes.routing import create_router

router = create_router()


class EntryPage(BaseModel):
    entries: Sequence[Entry | RedactedEntry]
    next: int | None  # the `after` parameter of the next page; None on the last page


@router.get("/audit")
def list_entries(
    request: Request, gallery: ViewerGallery, after: PageCursor = 0, limit: PageSize = DEFAULT_PAGE_SIZE
) -> EntryPage:
    """Return a page of audit entries. A viewer key gets no subjects, filters, scores, decisions or hashes."""
    with gallery.database.begin_read() as connection:
        entries = list(read_audit_entries(connection, after, limit + 1))  # an extra entry means that a page follows
    next_cursor = entries[limit - 1].number if len(entries) > limit else None
    if get_principal(request).role == "viewer":
        return EntryPage(entries=[redact_entry(entry) for entry in entries[:limit]], next=next_cursor)
    return EntryPage(entries=entries[:limit], next=next_cursor)
