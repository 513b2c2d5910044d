"""Adapting a copy of a backbone to probe images, while gallery photos keep the frozen original, the teacher.

Two kinds of term are minimized. "identity" is the cross-entropy of finding the probe's person among all training
photos. The others are the distances of the copy's embedding and inner maps from the teacher's for the probe's source
photo, under the same warp. That gives thousands of targets per pair, so a few hundred pairs suffice.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hfr_core.config.schema import AdaptationSettings
from hfr_core.networks.backbones.base import Backbone, Head
from hfr_core.storage.tensors import NamedArrays
from hfr_core.training.jobs import PortraitDataset
from hfr_core.training.losses import compute_distillation_loss, compute_map_loss, compute_retrieval_loss
from hfr_core.training.pairs import PairSampler, apply_warp_grids, sample_warp_grids
from hfr_core.training.task import NamedTensors, TrainingTask, compute_cosine_schedule

MAP_WEIGHT, IDENTITY_WEIGHT, TEMPERATURE = 2, 0.15, 0.07  # the weights are relative to the teacher's embedding term
SELF_TEACHER_WEIGHT = 0.25  # of the teacher's terms for a probe without a source, where they only limit the drift
WARP_PIXELS, SHIFT_PIXELS = 2.2, 3
SIMILARITY_DEVIATION, LOG_GAMMA_DEVIATION = 0.04, 0.3  # of the scale and the angle in radians; of a probe's tones
MIN_BIAS_SCALE = 0.1
TEACHER_BATCH_SIZE = 16


class AdaptationTask(TrainingTask):
    network: Backbone

    def __init__(
        self,
        settings: AdaptationSettings,
        portraits: Callable[[], PortraitDataset],
        backbone: Callable[[], Backbone],
    ) -> None:
        super().__init__()
        self.settings, self.sampler, self.network = settings, PairSampler(portraits()), backbone()
        self.teacher = copy.deepcopy(self.network).requires_grad_(False)
        # The head must keep mapping to the teacher's space. Depthwise kernels have the slowest gradient on a CPU.
        for module in self.network.modules():
            if isinstance(module, Head):
                module.requires_grad_(False)
            elif isinstance(module, nn.Conv2d) and module.groups > 1:
                module.weight.requires_grad_(False)
        # Folded batch norm leaves layers with very different scales, so each tensor's rate is relative to its own.
        self.rate_scales = [
            max(parameter.detach().square().mean().sqrt().item(), MIN_BIAS_SCALE * (parameter.ndim < 2))
            for parameter in self._list_trained_parameters()
        ]

    def sample_inputs(self, step: int, rng: np.random.Generator) -> NamedArrays:
        sampler, count = self.sampler, self.settings.batch
        probes = rng.choice(sampler.probes, count, replace=count > len(sampler.probes))
        subjects, sources = sampler.subjects[probes], sampler.sources[probes]
        has_one_photo = sampler.photo_counts[subjects] == 1
        # An only photo is assumed to be the source. Without a source, the teacher sees the probe itself.
        references = np.where(sources < 0, probes, sources)
        references = np.where(has_one_photo, sampler.photos_by_subject[sampler.photo_offsets[subjects]], references)
        x, y = sample_warp_grids(rng, count, WARP_PIXELS, SHIFT_PIXELS)[:, 0].swapaxes(0, 1)
        zoom, angle = rng.normal(0, SIMILARITY_DEVIATION, (2, count, 1, 1))
        points = (x + 1j * y) * (1 + zoom + 1j * angle)
        return {
            "rows": np.column_stack([probes, references]),
            "grids": np.stack([points.real, points.imag], axis=1, dtype=np.float32)[:, None],
            "gammas": rng.lognormal(0, LOG_GAMMA_DEVIATION, (count, 1, 1, 1)).astype(np.float32),
            "teacher_weights": np.where(references == probes, SELF_TEACHER_WEIGHT, 1).astype(np.float32),
            "is_mate": subjects[:, None] == sampler.subjects[sampler.photos_by_subject],
            "is_excluded": (sources[:, None] == sampler.photos_by_subject) & ~has_one_photo[:, None],
        }

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        probes, references = (self.sampler.images[rows] / 255 for rows in inputs["rows"].unbind(1))
        grids, weights, side = inputs["grids"], inputs["teacher_weights"], probes.shape[-1]
        embeddings, maps = self.network.compute_outputs(apply_warp_grids(probes ** inputs["gammas"], grids, side))
        targets, target_maps = self.teacher.compute_outputs(apply_warp_grids(references, grids, side))
        center, gallery = self._gallery
        embeddings, targets = embeddings - center, targets - center
        losses = {
            "identity": compute_retrieval_loss(
                embeddings, gallery, inputs["is_mate"], inputs["is_excluded"], TEMPERATURE
            ),
            "embedding": compute_distillation_loss(embeddings, targets, weights),
            "maps": torch.stack(list(map(partial(compute_map_loss, weights=weights), maps, target_maps))).mean(),
        }
        teacher_loss = losses["embedding"] + MAP_WEIGHT * losses["maps"]
        return losses | {"total": IDENTITY_WEIGHT * losses["identity"] + self.settings.teacher * teacher_loss}

    def create_optimizer(self) -> torch.optim.Optimizer:
        groups = [{"params": [parameter]} for parameter in self._list_trained_parameters()]
        return torch.optim.AdamW(groups, betas=(0.8, 0.99), weight_decay=0, fused=True)

    def get_learning_rates(self, step: int) -> Sequence[float]:
        rate = self.settings.learning_rate * compute_cosine_schedule(step, self.settings.steps)
        return [rate * scale for scale in self.rate_scales]

    def _list_trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.network.parameters() if parameter.requires_grad]

    @cached_property
    def _gallery(self) -> tuple[Tensor, Tensor]:
        """The mean of the teacher's embeddings of the photos, and their directions from it. Computed on the device."""
        batches = torch.from_numpy(self.sampler.photos_by_subject).split(TEACHER_BATCH_SIZE)
        embeddings = torch.cat([self.teacher.compute_outputs(self.sampler.images[rows] / 255)[0] for rows in batches])
        return (center := embeddings.mean(0)), normalize(embeddings - center)
