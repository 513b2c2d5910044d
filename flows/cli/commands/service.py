"""Commands that run the service: releases, the HTTP server, keys and the audit log."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from flows.cli.options import AsJson, LocationArgument, open_database, path
from flows.cli.views.common import print_json, print_output
from flows.cli.views.gallery import print_columns
from flows.cli.views.operations import print_audit_check
from flows.cli.views.training import print_registration
from flows.terminal import print_result, print_status, redirect_output, show_progress, wait_for_interrupt
from hfr_core.errors import HfrError
from hfr_core.storage.workspace import Workspace

if TYPE_CHECKING:
    from flows.pipelines.promotion import Registration

app = Typer()
keys_app = Typer(help="Keys for the HTTP interface.", no_args_is_help=True)
app.add_typer(keys_app, name="keys")


@app.command("promote")
def promote_version(
    model: Annotated[str, Argument(help="A registered version's number, or a model's directory.")],
    report: Annotated[
        LocationArgument | None,
        Option(parser=path, help="From `hfr evaluate --model`: the test that sets the thresholds of `hfr verify`."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a model the champion: index the gallery with it, then switch to it."""
    from flows.pipelines.promotion import promote_model

    _print_live_release(promote_model(Workspace.from_environment(), model, report), as_json)


@app.command("rollback")
def restore_previous_release(as_json: AsJson = False) -> None:
    """Go back to the release that was live before. Enrolments and erasures since then still hold."""
    from flows.pipelines.promotion import roll_back_release

    _print_live_release(roll_back_release(Workspace.from_environment()), as_json)


def _print_live_release(registration: Registration, as_json: bool) -> None:
    from hfr_core.gallery.exclusion import ErasedSubjects
    from hfr_core.gallery.releases import get_release_matcher

    print_output(registration, print_registration, as_json)
    workspace = Workspace.from_environment()
    for warning in ErasedSubjects.load(workspace).get_warnings(get_release_matcher(workspace, registration.release)):
        print_status(warning, "yellow")


@app.command("serve")
def serve_gallery(
    host: Annotated[str, Option(help="Any address but loopback needs a proxy with TLS.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 selects a free port.")] = 8000,
    replicas: Annotated[int, Option(min=1, help="The number of processes. Each holds the index.")] = 1,
) -> None:
    """Serve the examiner's page and the HTTP interface, until Ctrl-C."""
    from hfr_core.config.schema import ARCFACE_PORTRAIT
    from hfr_core.gallery.releases import get_live_release, get_release_matcher
    from hfr_core.storage.pretrained import YUNET

    workspace, release = Workspace.from_environment(), get_live_release(open_database())
    if workspace.ray_address and not workspace.gallery_url:
        raise HfrError(
            "A cluster's replicas cannot reach a SQLite gallery. Set HFR_GALLERY_URL, or unset HFR_RAY_ADDRESS."
        )
    if not (matcher := get_release_matcher(workspace, release)).settings.faces.cropped:
        try:
            YUNET.fetch()
        except HfrError as error:
            remedy = "fails" if ARCFACE_PORTRAIT in matcher.portrait_views else "must include its landmarks"
            print_status(f"{error} Until then, each search {remedy}.", "yellow")
    redirect_output(workspace)

    from flows.integrations.ray.cluster import RayCluster, is_head_node
    from serve.deployment import deploy_service, undeploy_service

    with RayCluster(workspace) as cluster:
        cluster.start()
        if not is_head_node():
            raise HfrError("Run `hfr serve` on Ray's head node, the only node that is guaranteed an HTTP proxy.")
        with show_progress("Starting Serve"):
            address = deploy_service(workspace, host, port, replicas)
        if workspace.ray_address:
            cluster.callback(undeploy_service)
        print_result(f"Release {release} answers POST {address}/v1/search, with a key from `hfr keys add`.")
        print_result(f"The examiner's page is at {address}/. Ctrl-C stops the service.")
        wait_for_interrupt()


@app.command("audit")
def check_audit_log(
    out: Annotated[Path | None, Option(help="A new .jsonl or .csv file to export the log to.")] = None,
    case: Annotated[str | None, Option(help="Export only the entries of this case.")] = None,
    anchor: Annotated[str | None, Option(help="From an earlier check. The log must still contain it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check that the audit log is intact. If it is not, the exit status is 1."""
    from hfr_core.gallery.database.audit_log import read_audit_entries
    from hfr_core.gallery.security.audit import export_audit_log, verify_audit_log

    if case is not None and not out:
        raise HfrError("--case selects the entries to export. Add --out FILE.")
    with (database := open_database()).begin_read() as connection:
        check = verify_audit_log(connection, anchor)
        export = {"exported": export_audit_log(read_audit_entries(connection, case=case), out)} if out else {}
    print_text = partial(print_audit_check, gallery_name=database.name)
    print_output(check, print_text, as_json, gallery=database.name, out=out and str(out), **export)
    if out and not as_json:
        print_result(f"{export['exported']:,} entries are exported to {out}.")
    raise Exit(not check.intact)


@keys_app.command("add")
def create_key(
    name: str,
    role: Annotated[
        str, Option(help="viewer (status, metrics, audit), examiner (also search) or admin (also changes).")
    ],
) -> None:
    """Print a new key. It is stored hashed, so it cannot be shown again."""
    from hfr_core.gallery.security.keys import add_key

    print_result(add_key(database := open_database(), name, role))
    print_status(f"It opens the gallery {database.name}.")


@keys_app.command("revoke")
def delete_key(name: str) -> None:
    """Revoke a key, with immediate effect."""
    from hfr_core.gallery.security.keys import revoke_key

    revoke_key(open_database(), name)
    print_status(f"The key {name!r} is revoked.")


@keys_app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """Show the name and the role of each key."""
    from hfr_core.gallery.security.keys import list_principals

    principals = list_principals(open_database())
    if as_json:
        print_json(keys=[principal._asdict() for principal in principals])
    else:
        print_columns("Keys", ["Name", "Role"], map(list, principals))
