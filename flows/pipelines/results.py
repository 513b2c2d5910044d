"""The results of the pipelines. Their JSON form is the output of the commands' --json."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, SerializeAsAny, SerializerFunctionWrapHandler, model_serializer

from flows.pipelines.promotion import Registration
from hfr_core.cache.stored_faces import ExtractionSummary
from hfr_core.evaluation.gate import GateDecision
from hfr_core.evaluation.generator_quality import ExportedGenerator
from hfr_core.evaluation.model_selection import SweepSummary
from hfr_core.evaluation.reporting.summary import ReportSummary
from hfr_core.operations.history import RunOutcome
from hfr_core.operations.retraining import SkippedImages


class SweepResult(BaseModel):
    extraction: ExtractionSummary
    sweep: SweepSummary
    params: str  # the path of winner.yaml


class SelectionResult(BaseModel):
    extraction: ExtractionSummary
    preset: str  # the winner
    presets: dict[str, dict[str, float]]  # the validation metrics of each preset's best trial
    sweep: SweepSummary


class ReleaseResult(Registration):
    generator: ExportedGenerator | None
    report: ReportSummary
    report_directory: Annotated[str, Field(serialization_alias="report_folder")]


class RunResult(SelectionResult, ReleaseResult):
    starting_metrics: dict[str, float]  # of the settings before the sweep, on the held-out subjects


class RetrainingResult(BaseModel):
    """Each optional part is present only if the run reached its stage."""

    outcome: RunOutcome
    reason: str
    erased_count: int = 0
    release: str | None = None
    gate: GateDecision | None = None
    selection: SelectionResult | None = None
    skipped: SkippedImages | None = None
    registration: SerializeAsAny[Registration] | None = None

    @model_serializer(mode="wrap")
    def _inline_parts(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        document = {key: value for key, value in serialize(self).items() if value is not None}
        for name in ("selection", "skipped", "registration"):
            document |= document.pop(name, {})
        return document
