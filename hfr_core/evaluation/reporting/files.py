"""Writing the files of a report into a directory."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hfr_core.datasets.tables import format_csv
from hfr_core.errors import HfrError
from hfr_core.evaluation.record import REPORT_FILE, SCORES_FILE, EvaluationRecord
from hfr_core.evaluation.reporting.page import render_page
from hfr_core.evaluation.reporting.plots import PLOTS
from hfr_core.evaluation.reporting.summary import ReportSummary
from hfr_core.evaluation.reporting.tables import build_tables, list_table_stems
from hfr_core.storage.atomic_writes import TEMP_FILE_PATTERN, FileContent, format_json, write_files
from hfr_core.storage.locations import Location, is_file
from hfr_core.storage.locks import create_host_lock

PAGE_FILE, METRICS_FILE = "report.html", "metrics.json"
PLOT_FORMATS = ("png", "svg", "pdf")


def write_report_files(
    directory: Location,
    summary: ReportSummary,
    records: Mapping[str, EvaluationRecord],
    sheets: Mapping[str, bytes],
    with_scores: bool,
) -> list[str]:
    """Replace any earlier report in `directory`, and return the value of `summary.files`.

    `records` holds the evaluated system and then any baseline, by name.
    """
    check_report_directory(directory, summary.conditions.by)
    files = _render_files(summary, records, sheets)
    file_names = sorted(files)
    data_files: dict[str, FileContent] = {SCORES_FILE: next(iter(records.values())).save_scores} if with_scores else {}
    data_files[REPORT_FILE] = format_json(summary.model_dump(mode="json") | {"files": file_names})
    data_files[METRICS_FILE] = format_json({"synthetic": summary.synthetic, **summary.metrics})
    with create_host_lock(directory):
        stale_names = _read_file_names(directory) - files.keys()
        for temp_file in directory.glob(f".{SCORES_FILE}{TEMP_FILE_PATTERN}"):
            temp_file.unlink(missing_ok=True)
        write_files({directory / name: content for name, content in (data_files | files).items()})
        for name in stale_names:
            (directory / Path(name).name).unlink(missing_ok=True)
    return file_names


def check_report_directory(directory: Location, attributes: Sequence[str]) -> None:
    """Raise an error if a report would overwrite a file, such as folds.csv, that no earlier report wrote."""
    if not (earlier_names := _read_file_names(directory)) and is_file(directory / SCORES_FILE):
        return  # a report of format 1, or a damaged one
    names = {f"{stem}.{suffix}" for stem in list_table_stems(attributes) for suffix in ("csv", "tex")} | {PAGE_FILE}
    names |= {f"{stem}.{suffix}" for stem in PLOTS for suffix in ("csv", *PLOT_FORMATS)}
    names |= set() if earlier_names else {REPORT_FILE, METRICS_FILE}
    if conflicts := [name for name in sorted(names - earlier_names) if is_file(directory / name)]:
        raise HfrError(f"{directory / conflicts[0]} is not part of a report, and would be lost. Choose another `out=`.")


def _render_files(
    summary: ReportSummary, records: Mapping[str, EvaluationRecord], sheets: Mapping[str, bytes]
) -> dict[str, FileContent]:
    files: dict[str, FileContent] = dict(sheets)
    for stem, table in (tables := build_tables(summary)).items():
        files |= {f"{stem}.csv": table.to_csv(summary.caption), f"{stem}.tex": table.to_latex(summary.caption, stem)}
    svg_plots = []
    for stem, plot in PLOTS.items():
        curves = {name: plot.compute_curve(record.scores) for name, record in records.items()}
        x, y = next(iter(curves.values()))
        if len(x):
            images = plot.render(curves, summary.caption, PLOT_FORMATS)
            files |= {f"{stem}.{suffix}": content for suffix, content in images.items()}
            files[f"{stem}.csv"] = format_csv(plot.csv_columns, zip(x.tolist(), y.tolist(), strict=True))
            svg_plots.append((plot.title, images["svg"].decode()))
    return files | {PAGE_FILE: render_page(summary, tables, svg_plots, sheets)}


def _read_file_names(directory: Location) -> set[str]:
    """Return the names that an earlier report in `directory` lists as its own."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return set(json.loads((directory / REPORT_FILE).read_bytes())["files"])
    return set()
