"""Table 1 of the DVG paper: the same fine-tuning, with pairs from each of several generators."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from hfr_core.cache.store import FeatureStore
from hfr_core.compute.mappers import Mapper
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import FailedImage, list_failed_images
from hfr_core.datasets.protocols import Fold
from hfr_core.datasets.tables import format_markdown_table
from hfr_core.errors import HfrError
from hfr_core.evaluation.aggregation import MetricSummary, format_caption, summarize_folds
from hfr_core.evaluation.generator_quality import GeneratorQuality, PairQuality, measure_generator, render_sample_sheet
from hfr_core.evaluation.leakage import validate_test_data
from hfr_core.evaluation.metrics import Scores
from hfr_core.evaluation.reporting.tables import format_metric_label
from hfr_core.evaluation.scoring import EvaluationCase, extract_folds, score_cases
from hfr_core.features.fit_context import FitContext
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.validation import validate_training_data
from hfr_core.storage.atomic_writes import write_file, write_json
from hfr_core.training.trainer import Trainer


class Variant(NamedTuple):
    title: str
    overrides: dict[str, Any]

    @property
    def varies_generator(self) -> bool:
        return all(key.startswith("generator.") for key in self.overrides)


class MeanQuality(BaseModel):
    md: float | None = Field(None, exclude_if=lambda value: value is None)
    fid: float | None = Field(None, exclude_if=lambda value: value is None)


class AblationRow(MeanQuality, MetricSummary):
    title: str


class AblationTable(BaseModel):
    """The content of table.json."""

    format: Literal[1] = 1
    synthetic: bool
    caption: str
    seeds: int
    draws: int  # the number of generated pairs that one fine-tuning uses
    settings: dict[str, Any]
    real_pairs: MeanQuality
    rows: dict[str, AblationRow]
    failures: list[FailedImage]

    def format_cells(self) -> tuple[str, list[str], list[list[str]]]:
        """Return the title, header and rows, with the first rank and the strictest verification rate."""

        def format_rate(row: AblationRow, name: str) -> str:
            deviation = f" ± {100 * row.deviations[name]:.1f}" if name in row.deviations else ""
            return f"{100 * row.metrics[name]:.1f}{deviation}"

        available = list(next(iter(self.rows.values())).metrics)
        names = [available[0], *[name for name in available if name.startswith("vr_")][-1:]]
        rows = [[row.title, *format_quality(row), *(format_rate(row, n) for n in names)] for row in self.rows.values()]
        if self.real_pairs.md is not None:
            rows.append(["The training pairs", *format_quality(self.real_pairs), *[""] * len(names)])
        title = f"{self.caption}; {self.seeds} seed(s); {self.draws:,} generated pairs drawn; rates in %"
        return title, ["", "MD", "FID", *map(format_metric_label, names)], rows


def format_quality(quality: MeanQuality | PairQuality) -> list[str]:
    return ["" if value is None else f"{value:#.3g}" for value in (quality.md, quality.fid)]


def build_variants(settings: Settings, row_names: Sequence[str] = ()) -> dict[str, Variant]:
    """Return the rows in `row_names`, or all rows."""
    if len(settings.networks) != 1 or not settings.networks[0].tuning.needs_generator:
        raise HfrError(
            "The table needs a network that learns from generated pairs: the preset dvg or dvg-small, "
            "with `generated`, `alpha1` and `tuning.steps` above 0."
        )
    other_loss = "contrastive" if settings.networks[0].tuning.loss == "paper" else "paper"
    loss_title = "The paper's loss" if other_loss == "paper" else "Contrastive loss"
    loss_overrides = {"tuning.loss": other_loss, "tuning.learning_rate": None}  # each loss has its own default rate
    variants = {
        "untuned": Variant("Untuned network", {"tuning.steps": 0}),
        "real": Variant("Real pairs alone", {"tuning.generated": 0}),
        "cogan": Variant("CoGAN", {"generator.method": "cogan"}),
        "vae": Variant("VAE", {"generator.method": "vae"}),
        "dvg": Variant("DVG", {"generator.method": "dvg"}),
        "no-dist": Variant("DVG without L_dist", {"generator.lambda1": 0}),
        "no-ip-pair": Variant("DVG without L_ip-pair", {"generator.lambda2": 0}),
        "no-div": Variant("DVG without L_div", {"generator.lambda4": 0}),
        **{f"{k}k": Variant(f"DVG, pool of {k},000", {"tuning.pool": 1000 * k}) for k in (1, 5, 10, 50)},
        f"{other_loss}-real": Variant(f"{loss_title}, real pairs alone", loss_overrides | {"tuning.generated": 0}),
        f"{other_loss}-dvg": Variant(f"{loss_title}, DVG", loss_overrides),
    }
    if unknown := set(row_names) - variants.keys():
        raise HfrError(f"There is no row {min(unknown)!r}. Choose from: {', '.join(variants)}.")
    return {name: variant for name, variant in variants.items() if name in row_names or not row_names}


def run_ablation(
    folds: Sequence[Fold],
    settings: Settings,
    variants: dict[str, Variant],
    seed_count: int,
    output_directory: Path,
    store: FeatureStore,
    mapper: Mapper,
    trainer: Trainer,
) -> AblationTable:
    """Train each variant for each fold and seed, and write the table. A rerun reuses the networks in `store`."""
    for fold in folds:
        validate_training_data(fold.train, settings)
        validate_test_data(fold.test)
    output_directory.mkdir(parents=True, exist_ok=True)
    faces = extract_folds(folds, settings, store, mapper)
    scores: dict[str, list[Scores]] = defaultdict(list)
    qualities: dict[str, list[GeneratorQuality]] = defaultdict(list)
    failures, synthetic = dict(faces.failures), False
    for fold, seed in product(folds, range(settings.seed, settings.seed + seed_count)):
        cases, fold_faces = [], faces.select_subset(fold.train)
        for name, variant in variants.items():
            context = FitContext(settings.apply_overrides(variant.overrides | {"seed": seed}), fold_faces, trainer)
            matcher = Matcher.fit(context.settings, fold_faces, trainer)
            cases.append(EvaluationCase(name, matcher, fold.test, settings.protocol.one_photo))
            if variant.varies_generator:
                if not qualities[name]:
                    write_file(output_directory / f"samples-{name}.png", render_sample_sheet(context))
                qualities[name].append(measure_generator(context))
        for outcome in score_cases(cases, (), mapper):
            scores[outcome.name].append(outcome.scores)
            failures, synthetic = failures | outcome.failures, synthetic or outcome.synthetic
    table = AblationTable(
        synthetic=synthetic,
        caption=format_caption(next(iter(scores.values()))[::seed_count], synthetic),
        seeds=seed_count,
        draws=settings.networks[0].tuning.steps * settings.networks[0].tuning.generated,
        settings=settings.model_dump(mode="json", include={"seed", "channels", "generator"}),
        real_pairs=_average_quality([quality.real for quality in chain(*qualities.values())]),
        rows={
            name: AblationRow(
                title=variant.title,
                **dict(summarize_folds(scores[name], settings.report)),
                **dict(_average_quality([quality.generated for quality in qualities[name]])),
            )
            for name, variant in variants.items()
        },
        failures=list_failed_images(failures),
    )
    title, header, rows = table.format_cells()
    write_json(output_directory / "table.json", table.model_dump())
    write_file(output_directory / "table.md", "\n".join([title, "", *format_markdown_table(header, rows), ""]))
    return table


def _average_quality(qualities: Sequence[PairQuality]) -> MeanQuality:
    columns = {name: [getattr(quality, name) for quality in qualities] for name in MeanQuality.model_fields}
    means = {name: float(np.mean(values)) for name, values in columns.items() if values and None not in values}
    return MeanQuality(**means)
