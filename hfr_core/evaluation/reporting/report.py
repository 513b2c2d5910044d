"""The result of an evaluation, as the Python API returns it."""

import base64
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from hfr_core.errors import HfrError
from hfr_core.evaluation.metrics import Scores
from hfr_core.evaluation.record import EvaluationRecord, load_record
from hfr_core.evaluation.reporting.contact_sheets import load_contact_sheets
from hfr_core.evaluation.reporting.files import write_report_files
from hfr_core.evaluation.reporting.plots import PLOTS
from hfr_core.evaluation.reporting.summary import ReportSummary
from hfr_core.evaluation.reporting.tables import format_sign_test
from hfr_core.results import TabularResult
from hfr_core.storage.locations import Location, S3Path, parse_location

if TYPE_CHECKING:
    from pandas import DataFrame

DirectoryInput = str | os.PathLike[str] | S3Path


class Report(ReportSummary, TabularResult):
    """The fields are those of report.json. It contains faces only if contact sheets were requested."""

    _record: EvaluationRecord
    _baseline: EvaluationRecord | None = None
    _sheets: Mapping[str, bytes] = {}

    @classmethod
    def from_record(
        cls, record: EvaluationRecord, baseline: EvaluationRecord | None = None, sheets: Mapping[str, bytes] = {}
    ) -> Self:
        report = super().from_record(record, baseline)
        report._record, report._baseline, report._sheets = record, baseline, sheets
        return report

    @property
    def record(self) -> EvaluationRecord:
        return self._record

    @property
    def scores(self) -> list[Scores]:
        """The raw scores of each fold."""
        return self._record.scores

    def compare(self, baseline: "Report | DirectoryInput") -> Self:
        """Return this report with a paired comparison against `baseline`, a report on the same subjects."""
        return self.from_record(self._record, resolve_record(baseline), self._sheets)

    def save(self, directory: DirectoryInput, *, with_scores: bool = True) -> None:
        """Write the page, tables, plots and scores into `directory`, replacing any earlier report."""
        self.files = write_report_files(parse_location(directory), self, self._named_records, self._sheets, with_scores)

    def to_dataframe(self) -> "DataFrame":
        """Return one row per metric, with its 95% interval and any paired difference. NaN is unmeasurable."""
        return super().to_dataframe().set_index("metric").astype(float)

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return [("name", self.name), ("caption", self.caption), ("metrics", self.metrics)]

    @property
    def _named_records(self) -> dict[str, EvaluationRecord]:
        names = self.comparison.names if self.comparison else [self.name]
        return dict(zip(names, filter(None, [self._record, self._baseline]), strict=True))

    def _list_records(self) -> list[dict[str, Any]]:
        rows = []
        for name in self.list_metric_names():
            low, high = self.intervals.get(name, (None, None))
            row = {"metric": name, "value": self.metrics.get(name), "low": low, "high": high}
            if len(self.folds) > 1:
                row["deviation"] = self.deviations.get(name)
            if comparison := self.comparison:
                row |= {"baseline": comparison.metrics.get(name), "difference": comparison.differences.get(name)}
                row["difference_low"], row["difference_high"] = comparison.intervals.get(name, (None, None))
            rows.append(row)
        return rows

    def _list_notes(self) -> list[str]:
        notes = [f"{self.name}. {self.caption}. Protocol: {self.conditions.protocol}.", *self.warnings]
        if self.comparison:
            notes.append(f"The baseline is {self.comparison.names[1]}. {format_sign_test(self.comparison)}")
        return notes + [f"{len(self.failures):,} image(s) failed; `failures` lists them."] * bool(self.failures)

    def _repr_html_(self) -> str:
        plot = PLOTS["cmc"]
        curves = {name: plot.compute_curve(record.scores) for name, record in self._named_records.items()}
        image = base64.b64encode(plot.render(curves, self.caption)["png"]).decode()
        return f'{super()._repr_html_()}<img alt="{plot.title}" width="540" src="data:image/png;base64,{image}">'


def load_report(directory: DirectoryInput, against: Report | DirectoryInput | None = None) -> Report:
    """Recompute a report from the scores in `directory`, with a paired comparison only if `against` is given."""
    record = load_record(location := parse_location(directory))
    sheets = {} if record.misses is None else load_contact_sheets(location)
    return Report.from_record(record, None if against is None else resolve_record(against), sheets)


def resolve_record(report: Report | DirectoryInput) -> EvaluationRecord:
    if isinstance(report, Report):
        return report.record
    if not isinstance(report, str | os.PathLike | S3Path):
        raise HfrError(f"A baseline is a Report or its directory, not {type(report).__name__}.")
    return load_record(parse_location(report))


def write_report(directory: Location, record: EvaluationRecord) -> Report:
    (report := Report.from_record(record)).save(directory)
    return report
