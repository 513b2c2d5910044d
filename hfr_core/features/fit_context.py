"""The inputs of fitting a feature: the training faces, a trainer, and the generator that all channels share."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hfr_core.cache.store import CacheEntry
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import PortraitSettings, Settings
from hfr_core.datasets.manifests import Sample, normalize_modality
from hfr_core.datasets.mates import find_source_indices
from hfr_core.datasets.protocols import find_paired_subjects
from hfr_core.errors import HfrError
from hfr_core.networks.generator import PairGenerator
from hfr_core.networks.initial_weights import get_identity_backbone
from hfr_core.training.jobs import PortraitDataset, TrainingJob
from hfr_core.training.trainer import Trainer

if TYPE_CHECKING:
    from hfr_core.training.task import TrainingTask

FEATURE_VERSION = 1  # of the features, networks, losses and checkpoints; part of every trained cache key


@dataclass(frozen=True)
class FitContext:
    settings: Settings
    faces: StoredFaces
    trainer: Trainer

    @cached_property
    def generator(self) -> PairGenerator:
        from hfr_core.training.generator_task import GeneratorTask

        settings, identity_backbone = self.settings.generator, get_identity_backbone(self.settings)
        modality = select_generator_modality(self.faces.samples, settings.modality)
        build_task = partial(
            GeneratorTask, settings, self.create_portrait_loader(settings.view, modality), identity_backbone.load
        )
        inputs = (settings.model_dump(exclude={"measured", "scorer_pairs"}), identity_backbone.describe_origin())
        job = self.create_job("generator", settings.steps, inputs, build_task)
        return PairGenerator(settings, modality, self.trainer.get_or_train_weights(job), job.directory.name)

    def create_job(
        self, name: str, steps: int, inputs: Any, build_task: "Callable[[], TrainingTask]", kind: str = "networks"
    ) -> TrainingJob:
        """Return a job that is cached under `kind`, by `inputs` with the faces, the seed and the precision."""
        seed, compute = self.settings.seed, self.settings.compute
        key = (FEATURE_VERSION, name, self.faces.fingerprint, seed, compute.precision, inputs)
        return TrainingJob(name, steps, seed, compute, self.faces.store.get_location(kind, key), build_task)

    def create_portrait_loader(
        self, view: PortraitSettings, modality: str | None = None
    ) -> Callable[[], PortraitDataset]:
        """Return a picklable loader of the portraits of the subjects that have both a photo and a probe image."""
        samples = _filter_by_modality(self.faces.samples, modality)
        paired = find_paired_subjects(samples)
        faces = self.faces.select_subset([sample for sample in samples if sample.subject in paired])
        subjects = np.unique([sample.subject for sample in faces.samples], return_inverse=True)[1]
        is_photo = np.array([sample.is_photo for sample in faces.samples])
        return partial(_load_portraits, faces.entries[view], subjects, is_photo, find_source_indices(faces.samples))


def select_generator_modality(samples: Sequence[Sample], requested: str | None) -> str:
    """Return the modality that the generator pairs with photos: `requested`, or else the most frequent."""
    photo_subjects = {sample.subject for sample in samples if sample.is_photo}
    counts = Counter(sample.modality for sample in samples if not sample.is_photo and sample.subject in photo_subjects)
    modality = normalize_modality(requested) if requested else max(sorted(counts), key=counts.__getitem__, default="")
    if len(find_paired_subjects(_filter_by_modality(samples, modality))) < 2:
        raise HfrError(
            f"The generator needs at least 2 training subjects with both a photo and an image of the modality "
            f"{modality!r}. The probe modalities are: {', '.join(sorted(counts)) or 'none'}."
        )
    return modality


def _filter_by_modality(samples: Sequence[Sample], modality: str | None) -> list[Sample]:
    return [sample for sample in samples if sample.is_photo or modality in (None, sample.modality)]


def _load_portraits(entries: Sequence[CacheEntry], *labels: np.ndarray) -> PortraitDataset:
    images = np.fromiter(
        (entry.read_array() for entry in entries), (np.uint8, entries[0].read_array().shape), len(entries)
    )
    return PortraitDataset(images, *labels)
