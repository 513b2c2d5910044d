"""A matcher's verification thresholds, and the distribution of the images for which they are valid."""

import base64
from typing import Literal

import safetensors.numpy
from pydantic import BaseModel, Field, InstanceOf
from pydantic.json_schema import SkipJsonSchema

from hfr_core.matching.out_of_distribution import ReferenceDistribution
from hfr_core.storage.atomic_writes import write_json
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import Location
from hfr_core.storage.versioned_json import StoredFormat

CALIBRATION_FILE = "calibration.json"
RECALIBRATION_HINT = "Test the model with `hfr evaluate --model`, and give the report to `hfr promote --report`."
# Format 1 has no reference distribution and no checksum.
CALIBRATION_FORMAT = StoredFormat(
    "calibration", 2, f"A damaged or edited calibration is not used. {RECALIBRATION_HINT}"
)


class Threshold(BaseModel, frozen=True):
    false_match_rate: float  # at most this fraction of impostor pairs scored higher
    score: float
    false_non_match_rate: float


class Calibration(BaseModel, frozen=True):
    format: Literal[1, 2] = 2
    matcher: str
    subjects: int
    impostor_pairs: int
    thresholds: list[Threshold]  # from the least strict
    reference: SkipJsonSchema[InstanceOf[ReferenceDistribution] | None] = Field(None, exclude=True, repr=False)

    @property
    def usable_rates(self) -> set[float]:
        """The false-match rates that allow a decision. That needs a reference distribution for both sides."""
        is_testable = (
            self.reference and self.reference.get_modalities("probe") and self.reference.get_modalities("gallery")
        )
        return {threshold.false_match_rate for threshold in self.thresholds if is_testable}

    def save(self, directory: Location) -> None:
        reference = self.reference and base64.b64encode(safetensors.numpy.save(dict(self.reference.arrays))).decode()
        document = self.model_dump() | {"format": CALIBRATION_FORMAT.version, "reference": reference}
        write_json(directory / CALIBRATION_FILE, {"checksum": compute_content_hash(document), **document})


def load_calibration(directory: Location, matcher_id: str) -> Calibration | None:
    """Return the calibration in `directory`, or None if there is none for `matcher_id`."""
    path = directory / CALIBRATION_FILE
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    with CALIBRATION_FORMAT.parse(path, content) as document:
        needs_checksum = document["format"] != 1 or "reference" in document
        if needs_checksum and document.pop("checksum") != compute_content_hash(document):
            raise ValueError("checksum mismatch")
        encoded = document.pop("reference", None)
        reference = encoded and ReferenceDistribution(safetensors.numpy.load(base64.b64decode(encoded)))
        calibration = Calibration(**document, reference=reference)
    return calibration if calibration.matcher == matcher_id else None
