"""The text form of reports and of the ablation table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from flows.cli.views.common import print_failures, print_table
from flows.terminal import print_result, print_status

if TYPE_CHECKING:
    from hfr_core.evaluation.ablation import AblationTable
    from hfr_core.evaluation.reporting.summary import ReportSummary

FAILURES_HEADING = "No usable face (a probe or its mate counts as a miss; others are left out)"
EXTERNAL_FAILURES_HEADING = "Not scored (a probe or its mate counts as a miss; others are left out)"


def print_report(report: ReportSummary, directory: str) -> None:
    from hfr_core.evaluation.reporting.tables import build_tables

    _print_unscored_images(report)
    for stem, table in build_tables(report).items():
        if stem != "folds":
            print_table(f"{table.title}. {report.caption}", table.header, table.rows)
            print_result(table.note)
    print_result(f"\nProtocol: {report.conditions.protocol}")
    print_result(f"Report: {directory}/report.html")


def print_metric_columns(title: str, report: ReportSummary, columns: Mapping[str, Mapping[str, float]]) -> None:
    """Print the metrics of `report` for several systems, side by side, and then those of each probe modality."""
    from hfr_core.evaluation.reporting.tables import build_tables, create_rate_cell, format_metric_label

    _print_unscored_images(report)
    rows = (
        [format_metric_label(name), *(create_rate_cell(name, metrics.get(name)) for metrics in columns.values())]
        for name in report.list_metric_names()
    )
    print_table(title, ["", *columns], rows)
    if table := build_tables(report).get("modalities"):
        print_table(table.title, table.header, table.rows)
    if exclusion := report.describe_exclusion():
        print_result(exclusion)


def print_ablation(table: AblationTable, directory: str) -> None:
    print_failures(FAILURES_HEADING, table.failures)
    print_table(*table.format_cells())
    print_result(f"Table and sample sheets: {directory}")


def _print_unscored_images(report: ReportSummary) -> None:
    print_failures(FAILURES_HEADING if report.folds[0].matcher else EXTERNAL_FAILURES_HEADING, report.failures)
    if count := max(fold.unmated_probes for fold in report.folds):
        print_status(f"{count:,} probe(s) have no photo of their subject, and count only towards FPIR.", "yellow")
