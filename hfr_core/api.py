"""The Python API for training and evaluation. The command line calls the same functions."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hfr_core.cache.store import FeatureStore
from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.config.overrides import load_settings
from hfr_core.config.presets import DEFAULT_PRESET, find_matching_preset
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import TEST, TRAIN, read_manifest
from hfr_core.datasets.protocols import build_protocol_folds
from hfr_core.datasets.tables import TableInput, parse_table_source
from hfr_core.errors import HfrError, format_list
from hfr_core.evaluation.plan import build_plan, check_setting_keys
from hfr_core.evaluation.reporting.report import DirectoryInput, Report, load_report
from hfr_core.evaluation.scoring import EvaluationCase, SettingsSelector, fit_folds, score_cases
from hfr_core.gallery.api import open_gallery
from hfr_core.matching.matcher import Matcher, load_matcher
from hfr_core.matching.validation import validate_training_data
from hfr_core.operations.evaluation import build_report, evaluate_external, parse_options, prepare_plan
from hfr_core.operations.training import TrainingSummary, run_training_job
from hfr_core.storage.locations import S3Path, parse_location
from hfr_core.storage.workspace import WorkspaceInput, resolve_workspace
from hfr_core.training.trainer import LOCAL_TRAINER, Trainer

if TYPE_CHECKING:
    from pandas import DataFrame

    from hfr_core.evaluation.external.embeddings import EmbeddingsInput, Similarity

__all__ = [
    "build_splits",
    "evaluate_embeddings",
    "evaluate_matcher",
    "evaluate_preset",
    "evaluate_scores",
    "load_matcher",
    "load_report",
    "open_gallery",
    "train_matcher",
]

log = logging.getLogger(__name__)

SettingsInput = Mapping[str, Any] | Settings | None  # overrides of a preset, or complete settings
MATCHER_SECTIONS, EXTERNAL_SECTIONS = (
    ("report", "protocol.one_photo"),
    ("report", "protocol", "seed"),
)  # the settings that apply


def train_matcher(
    manifest: TableInput,
    preset: str = DEFAULT_PRESET,
    settings: SettingsInput = None,
    *,
    out: DirectoryInput | None = None,
    cropped: bool = False,
    workspace: WorkspaceInput = None,
    mapper: Mapper = map_in_threads,
    trainer: Trainer = LOCAL_TRAINER,
    on_summary: Callable[[TrainingSummary], None] | None = None,
) -> Matcher:
    """Fit a matcher on the rows of `manifest` that are not marked `test`.

    Args:
        manifest: A table file or a DataFrame with the columns `path`, `subject` and `modality`.
        preset: The name of the settings to start from.
        settings: Overrides of the preset, such as `{"words": 100, "scorer.kind": "lda"}`.
        out: A directory for the model and its card. Rows marked `test` then give it an accuracy and a calibration.
        cropped: Whether the images are tight face crops, so that no face is detected.
        workspace: The directory that caches features and records erased subjects; by default HFR_WORKSPACE.
        mapper: Runs the work on batches of images.
        trainer: Runs the training of networks.
        on_summary: Receives the counts of images and subjects, the skipped images, and the quality of any generator.
            Without it, skipped images are logged as a warning.
    """
    matcher, summary = run_training_job(
        parse_table_source(manifest),
        _resolve_settings(preset, settings, cropped),
        None if out is None else parse_location(out),
        resolve_workspace(workspace),
        mapper,
        trainer,
    )
    if on_summary:
        on_summary(summary)
    elif failures := summary.extraction.failures:
        log.warning("%s", format_list(f"{len(failures):,} training image(s) were skipped", list(map(str, failures))))
    return matcher


def evaluate_matcher(
    matcher: Matcher | DirectoryInput,
    manifest: TableInput,
    settings: SettingsInput = None,
    *,
    workspace: WorkspaceInput = None,
    mapper: Mapper = map_in_threads,
    **options: Any,
) -> Report:
    """Test a trained matcher on the rows of `manifest` that are not marked `train`.

    Args:
        matcher: A matcher, or the directory of one.
        manifest: A table file or a DataFrame. It must not contain a subject that `matcher` was trained on, unless that
            subject is marked `train`.
        settings: Overrides of the `report` settings, such as `{"ranks": [1, 50]}`, and of `one_photo`.
        workspace: As in `train_matcher`.
        mapper: As in `train_matcher`.
        **options: `out`, `name`, `distractors`, `unmated`, `photo_probes`, `landmark_error`, `warp`, `by`,
            `against`, `faces` and `cropped`, which mean the same as the flags of `hfr evaluate`.
    """
    if not isinstance(matcher, Matcher | str | os.PathLike | S3Path):
        raise HfrError(f"`matcher` is a Matcher or its directory, not {type(matcher).__name__}.")
    name = matcher.id if isinstance(matcher, Matcher) else parse_location(matcher).resolve().name
    matcher = matcher if isinstance(matcher, Matcher) else load_matcher(matcher)
    parsed = parse_options(options)
    parsed.reject_options(("splits", "train"), "The model is already trained")
    if matcher.settings.faces.cropped:
        parsed.reject_options(["landmark_error"], "The model takes pre-cropped images, which have no landmarks")
    resolved = _resolve_settings(find_matching_preset(matcher.settings), settings, sections=MATCHER_SECTIONS)
    system = f"with the model {matcher.id}"
    plan = build_plan(parse_table_source(manifest), resolved, parsed, name, system, use_protocol_folds=False)
    plan = prepare_plan(plan, parsed, workspace)
    cases = [EvaluationCase(fold.name, matcher, fold.test, resolved.protocol.one_photo) for fold in plan.folds]
    return build_report(score_cases(cases, plan.distractors, mapper), plan, parsed)


def evaluate_preset(
    preset: str,
    manifest: TableInput,
    settings: SettingsInput = None,
    *,
    workspace: WorkspaceInput = None,
    mapper: Mapper = map_in_threads,
    trainer: Trainer = LOCAL_TRAINER,
    select_settings: SettingsSelector | None = None,
    **options: Any,
) -> Report:
    """Fit and test a matcher in each fold of a protocol.

    The folds are those of `splits`; else that of the manifest's `split` column; else five random ones.

    Args:
        preset: The name of the settings to start from.
        manifest: A table file or a DataFrame.
        settings: Overrides of the preset.
        workspace: As in `train_matcher`.
        mapper: As in `train_matcher`.
        trainer: As in `train_matcher`.
        select_settings: Chooses a fold's settings from its training images alone, as a sweep does.
        **options: Those of `evaluate_matcher`, and `splits` or `train`.
    """
    parsed = parse_options(options)
    resolved = _resolve_settings(preset, settings, parsed.cropped)
    plan = build_plan(
        parse_table_source(manifest), resolved, parsed, preset, use_protocol_folds=True, is_swept=bool(select_settings)
    )
    for fold in plan.folds:
        validate_training_data(fold.train, resolved)
    plan = prepare_plan(plan, parsed, workspace)
    store = FeatureStore.from_workspace(resolve_workspace(workspace))
    cases, training_failures = fit_folds(plan.folds, resolved, store, mapper, select_settings, trainer)
    return build_report(score_cases(cases, plan.distractors, mapper), plan, parsed, training_failures)


def evaluate_scores(
    scores: TableInput,
    manifest: TableInput,
    settings: SettingsInput = None,
    *,
    workspace: WorkspaceInput = None,
    **options: Any,
) -> Report:
    """Evaluate an external system from its scores, on the rows of `manifest` that are not marked `train`.

    Args:
        scores: A table file or a DataFrame with the columns `probe`, `gallery` and `score`, and optionally `fold`. The
            first two hold the manifest's paths, and a higher score means more similar.
        manifest: A table file or a DataFrame. Its images are read only with `faces=True`.
        settings: Overrides of the `report` and `protocol` settings, and of `seed`.
        workspace: As in `train_matcher`.
        **options: `out`, `name`, `splits`, `distractors`, `unmated`, `photo_probes`, `by`, `against` and `faces`.
    """
    from hfr_core.evaluation.external.scores import ScoreTable

    table = parse_table_source(scores)
    return evaluate_external(
        partial(ScoreTable, table),
        table,
        "with external scores",
        manifest,
        _resolve_external_settings(settings),
        workspace,
        options,
    )


def evaluate_embeddings(
    embeddings: "EmbeddingsInput",
    manifest: TableInput,
    settings: SettingsInput = None,
    *,
    similarity: "Similarity" = "cosine",
    workspace: WorkspaceInput = None,
    **options: Any,
) -> Report:
    """Evaluate an external system from one embedding per image.

    Args:
        embeddings: An array with a row for each row of the manifest, and then of each manifest of distractors; a
            mapping from paths to vectors; either as .npy or .npz; or a table with the column `path`, and the column
            `embedding` or numbered columns.
        manifest: As in `evaluate_scores`.
        settings: As in `evaluate_scores`.
        similarity: `cosine`, or `inner_product` for vectors that must not be normalized, such as hfr's templates.
        workspace: As in `train_matcher`.
        **options: As in `evaluate_scores`.
    """
    from hfr_core.evaluation.external.embeddings import EmbeddingTable

    system = f"with external embeddings ({similarity})"
    return evaluate_external(
        lambda index, _: EmbeddingTable(embeddings, index, similarity),
        embeddings,
        system,
        manifest,
        _resolve_external_settings(settings),
        workspace,
        options,
    )


def build_splits(manifest: TableInput, settings: SettingsInput = None) -> "DataFrame":
    """Return the folds that `evaluate_preset` uses by default, as a table for `splits=`.

    Args:
        manifest: A table file or a DataFrame.
        settings: Overrides of the `protocol` settings and of `seed`.
    """
    from pandas import DataFrame

    samples = read_manifest(parse_table_source(manifest), missing_ok=True)
    folds = build_protocol_folds(samples, _resolve_external_settings(settings))
    rows = [
        (f.name, s.subject, split) for f in folds for split, side in ((TRAIN, f.train), (TEST, f.test)) for s in side
    ]
    return DataFrame(dict.fromkeys(rows).keys(), columns=["fold", "subject", "split"])


def _resolve_settings(
    preset: str, settings: SettingsInput, cropped: bool = False, sections: Sequence[str] = ()
) -> Settings:
    """If `sections` is given, overrides of any other section are an error."""
    if not isinstance(preset, str):
        raise HfrError(f"`preset=` is a name such as {DEFAULT_PRESET!r}, not {type(preset).__name__}.")
    resolved = settings if isinstance(settings, Settings) else load_settings(preset, overrides=settings)
    if sections and isinstance(settings, Mapping):
        check_setting_keys(resolved, settings, sections)
    return resolved.apply_overrides({"faces.cropped": True}) if cropped else resolved


def _resolve_external_settings(settings: SettingsInput) -> Settings:
    return _resolve_settings(DEFAULT_PRESET, settings, sections=EXTERNAL_SECTIONS)
