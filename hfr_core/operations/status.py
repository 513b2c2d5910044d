"""The state of a workspace: its live release and its recent runs."""

from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from hfr_core.gallery.api import Gallery
from hfr_core.gallery.exclusion import find_reenrolled
from hfr_core.gallery.releases import read_current_state
from hfr_core.gallery.responses import Status
from hfr_core.operations.history import RunRecord, list_recent_runs


class WorkspaceStatus(BaseModel):
    live: Status | None
    runs: list[RunRecord]  # the latest first
    reenrolled: list[str]  # erased subjects that are enrolled
    workspace: str
    store: str | None

    @model_serializer(mode="wrap")
    def _inline_live_status(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        document = serialize(self)
        for run in document["runs"]:
            del run["inputs"]
        return (document.pop("live") or {"release": None}) | document


def read_workspace_status(gallery: Gallery, run_count: int) -> WorkspaceStatus:
    database, workspace = gallery.database, gallery.database.workspace
    return WorkspaceStatus(
        live=gallery.status() if read_current_state(database).live else None,
        runs=list_recent_runs(database, run_count),
        reenrolled=find_reenrolled(database),
        workspace=str(workspace.root),
        store=str(workspace.store) if workspace.store else None,
    )
