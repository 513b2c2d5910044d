"""Measuring a trained generator, and exporting it with its measures and a sample sheet."""

from itertools import batched
from typing import Literal

import numpy as np
from pydantic import BaseModel

from hfr_core.compute.mappers import BATCH_SIZE
from hfr_core.config.schema import PortraitSettings
from hfr_core.evaluation.generator_metrics import compute_fid, compute_mean_distance
from hfr_core.features.fit_context import FitContext
from hfr_core.imaging.encoding import encode_labeled_png
from hfr_core.networks.generator import GENERATED_IMAGE_LABEL, GENERATOR_DIRECTORY, GENERATOR_FILE
from hfr_core.networks.initial_weights import get_identity_backbone
from hfr_core.storage.atomic_writes import format_json, write_files
from hfr_core.storage.locations import Location

QUALITY_FILE, SAMPLES_FILE = "quality.json", "samples.png"
SHEET_ROWS, SHEET_COLUMNS = 6, 5


class PairQuality(BaseModel):
    pairs: int
    md: float
    fid: float | None  # None with too few subjects


class GeneratorQuality(BaseModel):
    """The content of QUALITY_FILE."""

    format: Literal[1] = 1
    modality: str
    synthetic: bool
    generated: PairQuality
    real: PairQuality  # its FID is between two halves of the subjects


class ExportedGenerator(GeneratorQuality):
    samples: str  # the path of the sample sheet


def measure_generator(context: FitContext) -> GeneratorQuality:
    """Measure generated and real pairs on the features of the face network before fine-tuning."""
    from hfr_core.compute.devices import select_device
    from hfr_core.training.pairs import PairSampler

    settings, generator = context.settings, context.generator
    backbone = get_identity_backbone(settings).load().to(select_device(settings.compute))
    batches = generator.generate_pairs(settings.generator.measured, settings.seed, settings.compute)
    generated = np.concatenate([backbone.embed_crops(batch.flatten(0, 1)) for batch in batches])
    generated = generated.reshape(-1, 2, backbone.dimensions)

    portraits = context.create_portrait_loader(PortraitSettings(), generator.modality)()
    features = np.concatenate([backbone.embed_portraits(np.stack(b)) for b in batched(portraits.images, BATCH_SIZE)])
    sampler = PairSampler(portraits)
    pairs = sampler.sample_batch(np.random.default_rng(settings.seed), len(sampler.probes))
    real, is_odd = features[pairs["rows"]], pairs["subjects"] % 2 == 1
    real_fid = compute_fid(real[is_odd], real[~is_odd]) if min(is_odd.sum(), (~is_odd).sum()) > 1 else None
    return GeneratorQuality(
        modality=generator.modality,
        synthetic=context.faces.synthetic,
        generated=PairQuality(
            pairs=len(generated), md=compute_mean_distance(generated), fid=compute_fid(generated, real)
        ),
        real=PairQuality(pairs=len(real), md=compute_mean_distance(real), fid=real_fid),
    )


def render_sample_sheet(context: FitContext) -> bytes:
    """Return a PNG of the first generated pairs, without any selection. Each is a probe image beside its photo."""
    settings = context.settings
    batches = context.generator.generate_pairs(SHEET_ROWS * SHEET_COLUMNS, settings.seed, settings.compute)
    tiles = np.concatenate([np.hstack(pair)[None] for batch in batches for pair in batch.cpu().numpy()])
    tiles = np.pad(tiles, [(0, 0), (2, 2), (4, 4), (0, 0)], constant_values=255)
    sheet = np.vstack([np.hstack([*row]) for row in np.split(tiles, SHEET_ROWS)])
    return encode_labeled_png(sheet, GENERATED_IMAGE_LABEL)


def export_generator(context: FitContext, model_directory: Location) -> ExportedGenerator | None:
    """Write the model's generator into `model_directory`. If it has none, delete any that an earlier model left."""
    directory = model_directory / GENERATOR_DIRECTORY
    if not context.settings.active_generator:
        for name in (GENERATOR_FILE, QUALITY_FILE, SAMPLES_FILE):
            (directory / name).unlink(missing_ok=True)
        return None
    quality = measure_generator(context)
    write_files(
        {
            directory / GENERATOR_FILE: context.generator.serialize(),
            directory / SAMPLES_FILE: render_sample_sheet(context),
            directory / QUALITY_FILE: format_json(quality.model_dump()),
        }
    )
    return ExportedGenerator(**dict(quality), samples=str(directory / SAMPLES_FILE))
