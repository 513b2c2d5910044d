"""The results of a search, a verification and a status query, shared by Python, the CLI and HTTP.

The class names and field descriptions are part of the OpenAPI document, as a class docstring would be.
"""

from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from hfr_core.gallery.tables import GalleryResult, Record, flatten_attributes
from hfr_core.matching.calibration import Calibration

if TYPE_CHECKING:
    from pandas import DataFrame

NOTICE = "Candidates are leads for a trained examiner, not identifications. The person may not be in the gallery."
SCORE_DESCRIPTION = "Higher is more similar. It is not a probability, and is comparable only within a release."
CANDIDATE_COLUMNS = ("rank", "subject", "score", "photo")


class Candidate(BaseModel):
    rank: int
    subject: str
    score: float = Field(description=SCORE_DESCRIPTION)
    photo: int = Field(description="The number of the subject's best photo.")
    attributes: dict[str, str] = Field(description="The attributes of that photo.")


class Context(BaseModel):
    release: str
    gallery_size: int = Field(description="The number of subjects, before filtering.")
    case: str | None
    notice: str = NOTICE
    warnings: list[str]


class Result(BaseModel):
    candidates: list[Candidate]
    probes: list[str] = Field(description="The SHA-256 of each image, as recorded in the audit log.")
    out_of_distribution: bool = Field(
        description="Whether an image is out of the distribution of the release's test probes."
    )


class ExcludedValue(BaseModel):
    value: str = Field(description="The attribute value, as stored.")
    subject_count: int


class Exclusion(BaseModel):
    attribute: str
    values: list[ExcludedValue] = Field(description="Values that contain a filter's text, then the most frequent.")
    unlisted_value_count: int


class Filtered(Context):
    filters: list[str]
    excluded: int = Field(description="The number of subjects that the filters excluded.")
    exclusions: list[Exclusion] = Field(description="The stored values that text filters excluded, by attribute.")


class Answer(Filtered, Result, GalleryResult):
    _leading_columns = CANDIDATE_COLUMNS

    def _list_records(self) -> list[Record]:
        return list(map(flatten_attributes, self.candidates))


class ProbeResult(Result):
    image: str
    rejected: str | None = Field(description="The reason that the image is unusable, or null.")


class Batch(Filtered, GalleryResult):
    _leading_columns = ("image_index", "image", *CANDIDATE_COLUMNS, "out_of_distribution", "rejected")

    results: list[ProbeResult]

    def to_dataframe(self) -> "DataFrame":
        """Return one row per image and candidate. An image without candidates has one row, with missing values.

        `image_index` is the image's position in the search, since images from memory all have the same name.
        """
        return super().to_dataframe().astype({"rank": "Int64", "photo": "Int64"})

    def _list_records(self) -> list[Record]:
        return [
            {"image_index": index, **result.model_dump(include={"image", "out_of_distribution", "rejected"}), **record}
            for index, result in enumerate(self.results)
            for record in list(map(flatten_attributes, result.candidates)) or [{}]
        ]


class Verdict(Context, GalleryResult):
    score: float = Field(description=SCORE_DESCRIPTION)
    match: bool | None = Field(description="Null where no calibrated threshold applies; a warning says why.")
    threshold: float | None = None
    false_match_rate: float | None = Field(
        None, description="The rate of this decision, measured on held-out subjects."
    )
    false_non_match_rate: float | None = None
    calibration: Calibration | None = None


class Status(GalleryResult):
    release: str
    next: str | None = Field(description="The release that a promotion is indexing.")
    previous: str | None = Field(description="The release that a rollback would make live.")
    gallery_size: int
    modalities: list[str] = Field(description="The probe modalities that the model was trained on.")
    synthetic: bool
    calibration: Calibration | None
    false_match_rates: list[float] = Field(description="The per-pair rates at which `verify` can decide.")
    notice: str = NOTICE
    warnings: list[str]
