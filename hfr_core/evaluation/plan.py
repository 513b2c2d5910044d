"""From the options of an evaluation to its folds and conditions, validated before anything is trained."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, GetPydanticSchema, InstanceOf, ValidationError
from pydantic_core.core_schema import no_info_plain_validator_function

from hfr_core.config.keys import flatten_mapping
from hfr_core.config.schema import Settings
from hfr_core.datasets import protocols
from hfr_core.datasets.manifests import Sample, read_manifest
from hfr_core.datasets.protocols import Fold
from hfr_core.datasets.tables import TableSource, format_table_name, parse_table_source
from hfr_core.errors import HfrError, format_list, replace_surrogates
from hfr_core.evaluation.breakdown import resolve_attribute_names
from hfr_core.evaluation.leakage import validate_test_data
from hfr_core.evaluation.record import Conditions, EvaluationRecord
from hfr_core.imaging.augmentation import Distortion
from hfr_core.storage.locations import Location, parse_location


def _wrap_single_value(value: Any) -> list[Any]:
    is_single = isinstance(value, str | os.PathLike) or hasattr(value, "itertuples") or not isinstance(value, Iterable)
    return [] if value is None else [value] if is_single else list(value)


# pydantic would otherwise inspect the fields of these dataclasses.
_Table = Annotated[TableSource, GetPydanticSchema(lambda *_: no_info_plain_validator_function(parse_table_source))]
_Directory = Annotated[Location, GetPydanticSchema(lambda *_: no_info_plain_validator_function(parse_location))]


class EvaluationOptions(BaseModel, frozen=True, extra="forbid"):
    """The options that all kinds of evaluation share. docs/api.md describes each."""

    out: _Directory | None = None
    name: str | None = None
    splits: _Table | None = None
    train: _Table | None = None
    distractors: Annotated[list[_Table], BeforeValidator(_wrap_single_value)] = []
    unmated: float = Field(0, ge=0, le=0.9)
    photo_probes: bool = False
    landmark_error: float = Field(0, ge=0, le=0.2)
    warp: float = Field(0, ge=0, le=0.2)
    by: Annotated[list[str], BeforeValidator(_wrap_single_value)] = []
    against: InstanceOf[EvaluationRecord] | None = None
    faces: bool = False
    cropped: bool = False

    @classmethod
    def from_keywords(cls, **options: Any) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            problems = [f"`{problem['loc'][0]}=`: {problem['msg']}" for problem in error.errors()]
            raise HfrError(format_list("Invalid options", problems)) from None

    def reject_options(self, names: Iterable[str], reason: str) -> None:
        """Raise an error if any option in `names` is set."""
        if given := [f"`{name}=`" for name in names if getattr(self, name)]:
            raise HfrError(f"{reason}, so it takes no {' or '.join(given)}.")


def check_setting_keys(settings: Settings, overrides: Mapping[str, Any], sections: Sequence[str]) -> None:
    """Raise an error if `overrides` has a key outside `sections`, which a trained system would silently ignore."""
    for key, _ in flatten_mapping(overrides):
        if not any(f"{settings.resolve_key(key)}.".startswith(f"{section}.") for section in sections):
            raise HfrError(
                f"The system is already trained, so {key!r} has no effect. `settings=` takes: {', '.join(sections)}."
            )


@dataclass(frozen=True)
class EvaluationPlan:
    folds: list[Fold]
    distractors: list[Sample]
    conditions: Conditions


def build_plan(
    manifest: TableSource,
    settings: Settings,
    options: EvaluationOptions,
    default_name: str,
    system: str = "",
    *,
    use_protocol_folds: bool,
    needs_images: bool = True,
    is_swept: bool = False,
) -> EvaluationPlan:
    """Read the manifests, and split them into folds.

    `system` describes what is evaluated, for the report. With `use_protocol_folds`, the folds are those of
    `build_protocol_folds`; otherwise every row that is not marked `train` is tested, in one fold.
    """
    cropped = settings.faces.cropped or options.cropped
    if options.train and options.splits:
        raise HfrError("`train=` and `splits=` each select the training subjects. Give only one of them.")
    if options.landmark_error and cropped:
        raise HfrError("Pre-cropped images have no landmarks for `landmark_error=` to perturb. Use `warp=`.")
    samples = read_manifest(manifest, cropped, missing_ok=not needs_images)
    distractors = protocols.read_distractors(options.distractors, cropped, missing_ok=not needs_images)
    description = [format_table_name(manifest), *filter(None, [system])]
    if options.train:
        training = protocols.select_training_samples(read_manifest(options.train, cropped))
        folds = [Fold("1", training, protocols.select_test_samples(samples))]
        description.append(f"trained on {format_table_name(options.train)}")
    elif use_protocol_folds:
        folds = protocols.build_protocol_folds(samples, settings, options.splits)
        default_folds = "in its own split" if samples[0].split else "in random splits"
        description.append(f"in the folds of {format_table_name(options.splits)}" if options.splits else default_folds)
    else:
        folds = [Fold("1", [], protocols.select_test_samples(samples))]
    clauses = [", ".join(description), *(f"distractors from {format_table_name(t)}" for t in options.distractors)]
    clauses += ["settings swept in each fold"] * is_swept
    clauses += ["photos as probes"] * options.photo_probes
    clauses += [f"{100 * options.unmated:g}% of subjects not enrolled"] * bool(options.unmated)
    conditions = Conditions(
        name=replace_surrogates(options.name or default_name),
        protocol="; ".join(clauses),
        distortion=Distortion(options.landmark_error, options.warp),
        by=resolve_attribute_names(options.by, samples),
        report=settings.report,
    )
    if options.photo_probes:
        folds = list(map(protocols.replace_probes_with_photos, folds))
    folds = protocols.distort_probes(folds, conditions.distortion)
    folds = [protocols.withhold_mates(fold, options.unmated, settings.seed) for fold in folds]
    for fold in folds:
        validate_test_data(fold.test, distractors, fold.train)
    return EvaluationPlan(folds, distractors, conditions)
