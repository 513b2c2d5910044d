"""The text form of retraining, the status, the dashboards, the audit check and a restore."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from flows.cli.views.common import print_warnings
from flows.cli.views.training import print_registration
from flows.terminal import print_result, print_status
from hfr_core.errors import format_list

if TYPE_CHECKING:
    from flows.integrations.dashboards import Dashboard
    from flows.pipelines.results import RetrainingResult
    from hfr_core.gallery.responses import Status
    from hfr_core.gallery.security.audit import AuditCheck
    from hfr_core.operations.restore import Restoration
    from hfr_core.operations.status import WorkspaceStatus

DASHBOARD_TITLES = {"mlflow": "MLflow", "prefect": "Prefect", "ray": "Ray"}
LOGIN_TEMPLATES = {"mlflow": "user hfr, password {}", "prefect": "password hfr:{}", "ray": "token {}"}


def print_retraining(result: RetrainingResult) -> None:
    """Print no subject id or image path, since a service manager or Ray may log this output."""
    from flows.pipelines.results import ReleaseResult

    if result.erased_count:
        print_result(f"{result.erased_count:,} erased subject(s) were skipped.")
    if result.skipped and result.skipped.set_aside:
        print_result(f"{len(result.skipped.set_aside):,} file(s) were skipped: {result.skipped.set_aside_file}")
    if result.selection:
        extraction = result.selection.extraction
        print_result(f"Trained on {extraction.images:,} images, of which {extraction.computed:,} were new.")
    print_result(f"{result.outcome.capitalize()}. {result.reason}")
    if result.gate and result.gate.interval:
        print_result(result.gate.format_interval())
    if result.outcome == "refused":
        print_result("`hfr run` registers a model without the gate.")
    if isinstance(result.registration, ReleaseResult):
        print_result(f"Report: {result.registration.report_directory}/report.html")
    if result.registration:
        print_registration(result.registration)


def print_workspace_status(result: WorkspaceStatus, dashboards: Mapping[str, Dashboard]) -> None:
    if result.live:
        _print_live_release(result.live)
    else:
        print_result(f"No model is live in {result.workspace}. `hfr run MANIFEST` makes one.")
    if result.reenrolled:
        heading = "These subjects were erased, yet are enrolled. Use `hfr erase` or `hfr reinstate`"
        print_result(format_list(heading, list(map(repr, result.reenrolled))))
    print_result("\nThe last runs, the latest first:" if result.runs else "\nNo run is on record.")
    for run in result.runs:
        repeats = f", {run.times:,} times in a row" * (run.times > 1)
        model = f": version {run.version}, release {run.release}" if run.version else ""
        print_result(f"  {run.started:%Y-%m-%d %H:%M:%S} UTC  {run.command:<7}  {run.outcome}{repeats}{model}")
        if run.outcome != "unchanged":
            print_warnings(f"    {line}" for line in run.reason.splitlines())
    print_result(f"\nStore    {result.store}" if result.store else "")
    print_dashboards(dashboards)


def print_dashboards(dashboards: Mapping[str, Dashboard], secret: str = "") -> None:
    for name, dashboard in dashboards.items():
        notes = {"closed": "once `hfr ui` runs", "open": secret and LOGIN_TEMPLATES[name].format(secret)}
        print_result(f"{DASHBOARD_TITLES[name]:<8} {dashboard.url}  {notes.get(dashboard.state, '')}".rstrip())


def print_restoration(result: Restoration) -> None:
    print_result(f"Restored into {result.workspace}: release {result.release}, {result.gallery_size:,} subjects.")
    print_result(f"Erased again: {', '.join(result.erased) or 'none'}.")
    print_result(f"Keys revoked again: {', '.join(result.revoked) or 'none'}.")
    print_warnings(result.warnings)


def print_audit_check(result: AuditCheck, gallery_name: str) -> None:
    if not result.intact:
        print_status(format_list("The log has been tampered with", result.problems, 20), "red")
    elif result.entries:
        print_result(f"The log is intact, up to entry {result.entries:,}. Keep this elsewhere, for the next check:")
        print_result(f"  hfr audit --anchor {result.anchor}")
    else:
        print_result(f"Nothing has been logged in the gallery {gallery_name}. Check HFR_WORKSPACE.")


def _print_live_release(status: Status) -> None:
    print_result(f"Release {status.release} is live, with a gallery of {status.gallery_size:,} subjects.")
    print_result(f"It was trained on probes of these kinds: {', '.join(status.modalities)}.")
    rates = ", ".join(f"{rate:g}" for rate in status.false_match_rates)
    print_result(f"False-match rates that `hfr verify` can decide at: {rates or 'none'}.")
    if status.next:
        print_result(
            f"A promotion of {status.next} is under way. If it was killed, promote it, or the live one, again."
        )
    if status.previous:
        print_result(f"`hfr rollback` would make {status.previous} live.")
    print_warnings(status.warnings)
