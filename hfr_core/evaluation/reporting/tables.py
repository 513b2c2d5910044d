"""The tables of a report, built once for the terminal, the HTML page, CSV and LaTeX."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hfr_core.datasets.tables import format_csv
from hfr_core.evaluation.breakdown import Breakdown
from hfr_core.evaluation.reporting.summary import Comparison, ReportSummary

NOT_MEASURABLE = "not measurable"
INTERVAL_HEADERS, NO_INTERVAL = ("95% low", "95% high"), (None, None)
LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # after a row's end, they would be its arguments
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
        "\r": " ",
    }
)


class NumberCell(NamedTuple):
    value: float | None
    format_spec: str = ".1%"

    def __str__(self) -> str:
        return NOT_MEASURABLE if self.value is None else format(self.value, self.format_spec)


Cell = str | NumberCell


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def to_csv(self, caption: str) -> str:
        """Rates are unrounded fractions from 0 to 1."""
        rows = ([*map(_get_csv_value, row), caption] for row in self.rows)
        return format_csv([*(name or "Measure" for name in self.header), "Conditions"], rows)

    def to_latex(self, caption: str, label: str) -> str:
        def format_row(cells: Sequence[Cell]) -> str:
            return "  " + " & ".join(map(_escape_latex, cells)) + r" \\"

        return "\n".join(
            [
                r"% Needs \usepackage{booktabs,graphicx}",
                r"\begin{table}",
                r"  \centering",
                rf"  \caption{{{_escape_latex(f'{self.title}. {caption}. {self.note}'.strip())}}}",
                rf"  \label{{tab:{label}}}",
                r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"  \begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
                *(r"  \toprule", format_row(self.header), r"  \midrule", *map(format_row, self.rows), r"  \bottomrule"),
                r"  \end{tabular}}",
                "\\end{table}\n",
            ]
        )


def list_table_stems(attributes: Iterable[str]) -> list[str]:
    """Return the file stem of every possible table. An attribute that is unsafe in a file name is numbered instead."""
    suffixes = (
        name if re.fullmatch(r"[a-z]\w{,40}", name, re.ASCII) else number for number, name in enumerate(attributes, 1)
    )
    return ["rates", "modalities", "comparison", *(f"by-{suffix}" for suffix in suffixes), "folds"]


def build_tables(report: ReportSummary) -> dict[str, Table]:
    """Return the tables by file stem."""
    tables = [
        _build_rates_table(report),
        _build_modalities_table(report) if report.modalities else None,
        _build_comparison_table(report, report.comparison) if report.comparison else None,
        *(_build_breakdown_table(report, name, breakdown) for name, breakdown in report.breakdown.items()),
        _build_folds_table(report),
    ]
    return {stem: table for stem, table in zip(list_table_stems(report.breakdown), tables, strict=True) if table}


def format_metric_label(name: str) -> str:
    if match := re.fullmatch(r"rank_(\d+)", name):
        return f"Rank-{match[1]}"
    if match := re.fullmatch(r"(\w+)_at_(\w+)_(.+)", name):
        return f"{match[1].upper()} at {match[2].upper()} {100 * float(match[3]):g}%"
    return name.upper()


def format_sign_test(comparison: Comparison) -> str:
    test = comparison.rank_1_sign_test
    return (
        f"At rank 1, {comparison.names[0]} is better on {test.better:,} of the subjects and worse on {test.worse:,}. "
        f"A two-sided sign test gives {'a p under 0.0001' if test.p < 1e-4 else f'p = {test.p:.2g}'}."
    )


def create_rate_cell(metric_name: str, value: float | None, sign: str = "") -> NumberCell:
    return NumberCell(value, sign + {"mrr": ".3f", "eer": ".2%"}.get(metric_name, ".1%"))


def _build_rates_table(report: ReportSummary) -> Table:
    has_folds = len(report.folds) > 1
    columns = {"Mean": report.metrics, "Deviation": report.deviations} if has_folds else {"Rate": report.metrics}
    rows: list[list[Cell]] = [
        [
            format_metric_label(name),
            *(create_rate_cell(name, column.get(name)) for column in columns.values()),
            *(create_rate_cell(name, bound) for bound in report.intervals.get(name, NO_INTERVAL)),
        ]
        for name in report.list_metric_names()
    ]
    note = f"The intervals come from resampling the probes' subjects. {report.describe_exclusion()}".strip()
    return Table(f"Accuracy of {report.name}", ["", *columns, *INTERVAL_HEADERS], rows, note)


def _build_modalities_table(report: ReportSummary) -> Table:
    results = report.modalities.values()
    rows: list[list[Cell]] = [["Probes", *(NumberCell(result.probes, ",d") for result in results)]]
    rows += [
        [format_metric_label(name), *(create_rate_cell(name, result.metrics.get(name)) for result in results)]
        for name in report.list_metric_names()
        if not name.startswith("fnir")
    ]
    note = "Each modality is searched in the same gallery, and has its own thresholds."
    note += " Probes are summed over the folds." * (len(report.folds) > 1)
    return Table("Each probe modality", ["", *report.modalities], rows, note)


def _build_comparison_table(report: ReportSummary, comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [
            format_metric_label(name),
            *(create_rate_cell(name, metrics[name]) for metrics in (report.metrics, comparison.metrics)),
            create_rate_cell(name, comparison.differences[name], "+"),
            *(create_rate_cell(name, bound, "+") for bound in comparison.intervals.get(name, NO_INTERVAL)),
        ]
        for name in report.list_metric_names()
        if name in comparison.differences
    ]
    note = f"The intervals are of the difference, from paired resampling. {format_sign_test(comparison)}"
    return Table("Paired comparison", ["", *comparison.names, "Difference", *INTERVAL_HEADERS], rows, note)


def _build_breakdown_table(report: ReportSummary, attribute: str, breakdown: Breakdown) -> Table:
    columns = {
        "subjects": ("Subjects", ",d"),
        "probes": ("Probes", ",d"),
        "rank_1": ("Rank-1", ".1%"),
        "false_rejects": ("False rejects", ",d"),
        "frr": ("FRR", ".1%"),
        "impostor_pairs": ("Impostor pairs", ",d"),
        "false_accepts": ("False accepts", ",d"),
        "far": ("FAR", ".2%"),
    }
    rows: list[list[Cell]] = [
        [group or "(not stated)", *(NumberCell(getattr(result, field), spec) for field, (_, spec) in columns.items())]
        for group, result in breakdown.groups.items()
    ]
    note = f"All groups share the threshold that gives all probes together a FAR of {100 * breakdown.far:g}%."
    note += " There are too few impostor pairs to set it." * (None in breakdown.thresholds)
    note += " Each fold has its own, and counts are summed over the folds." * (len(breakdown.thresholds) > 1)
    note += " Counts are summed over the gallery draws." * any(fold.draws > 1 for fold in report.folds)
    return Table(f"By {attribute}", [attribute, *(label for label, _ in columns.values())], rows, note)


def _build_folds_table(report: ReportSummary) -> Table:
    count_labels = {
        "training_subjects": "Training subjects",
        "probes": "Probes with a mate",
        "failed_probes": "Of those, without a face" if report.folds[0].matcher else "Of those, without a score",
        "unmated_probes": "Probes without a mate",
        **({"excluded_probes": "Probes with only their source photo"} if report.excludes_sources else {}),
        "gallery_size": "Gallery size",
    }
    rows: list[list[Cell]] = [
        [label, *(NumberCell(getattr(fold, field), ",d") for fold in report.folds)]
        for field, label in count_labels.items()
        if getattr(report.folds[0], field) is not None
    ]
    rows += [
        [format_metric_label(name), *(create_rate_cell(name, fold.metrics.get(name)) for fold in report.folds)]
        for name in report.list_metric_names()
    ]
    return Table("Each fold", ["", *(f"Fold {fold.name}" for fold in report.folds)], rows)


def _get_csv_value(cell: Cell) -> str | float:
    return str(cell) if isinstance(cell, str) or cell.value is None else cell.value


def _escape_latex(cell: Cell) -> str:
    text = str(cell).translate(LATEX_ESCAPES)
    return text if isinstance(cell, str) else text.replace("-", "$-$")
