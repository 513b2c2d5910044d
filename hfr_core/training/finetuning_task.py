"""Fine-tuning a backbone on real and generated pairs, with the paper's equation 12 or a contrastive loss."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hfr_core.config.schema import TuningSettings
from hfr_core.networks.backbones import Backbone
from hfr_core.networks.dvg import Decoder
from hfr_core.networks.sampling import generate_noise
from hfr_core.storage.tensors import NamedArrays
from hfr_core.training.distributed import all_gather_rows, all_reduce_mean
from hfr_core.training.jobs import PortraitDataset
from hfr_core.training.losses import compute_contrastive_loss, compute_distillation_loss, compute_pair_distance_loss
from hfr_core.training.pairs import PairSampler, apply_warp_grids, sample_warp_grids, unstack_pairs
from hfr_core.training.task import NamedTensors, TrainingTask, compute_cosine_schedule

PAPER_ALPHA1 = 0.001


class FinetuningTask(TrainingTask):
    """The base of both losses: each step embeds a batch of real pairs and a batch generated on the fly."""

    network: Backbone

    def __init__(
        self,
        settings: TuningSettings,
        seed: int,
        portraits: Callable[[], PortraitDataset],
        backbone: Callable[[], Backbone],
        decoder: Callable[[], Decoder] | None,
    ) -> None:
        super().__init__()
        self.settings, self.seed = settings, seed
        self.sampler, self.network = PairSampler(portraits()), backbone()
        self.build_loss_modules()
        self.decoder = decoder().requires_grad_(False) if decoder else None

    def build_loss_modules(self) -> None:
        """Create the submodules that the loss needs, before the decoder is built."""
        raise NotImplementedError

    def compute_losses(self, real: Tensor, generated: Tensor, crops: Tensor, inputs: NamedTensors) -> NamedTensors:
        """Return the named losses for the (pairs, 2, d) `real` and `generated` features. `crops` are the real ones."""
        raise NotImplementedError

    def sample_inputs(self, step: int, rng: np.random.Generator) -> NamedArrays:
        settings = self.settings
        # A separate random stream keeps the real batches identical with and without generated pairs.
        (generated_rng,) = rng.spawn(1)
        inputs = self.sampler.sample_batch(rng, settings.real)
        inputs["grids"] = sample_warp_grids(rng, settings.real, settings.warp, settings.shift)
        if self.decoder:
            inputs["pair_indices"] = generated_rng.integers(settings.pool or 2**62, size=settings.generated)
            inputs["noise"] = generate_noise(inputs["pair_indices"], self.seed, self.decoder.noise_length)
            inputs["generated_grids"] = sample_warp_grids(
                generated_rng, settings.generated, settings.warp, settings.shift
            )
        return inputs

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        size = self.network.crop_size
        batches = [self.sampler(inputs["rows"], inputs["grids"], size, size)]
        if self.decoder:
            pairs = self.decoder(self.decoder.compute_codes(inputs["noise"]))
            crops = self.network.convert_generated_crops(unstack_pairs(pairs))
            batches.append(apply_warp_grids(crops, inputs["generated_grids"], size))
        features, real_count = self.network(torch.cat(batches)).unflatten(0, (-1, 2)), len(inputs["rows"])
        return self.compute_losses(features[:real_count], features[real_count:], batches[0], inputs)


class SoftmaxFinetuningTask(FinetuningTask):
    """Softmax loss on the real images plus the distance within generated pairs. At first, only the head is trained."""

    DEFAULT_LEARNING_RATE, HEAD_ONLY_FRACTION = 1e-3, 0.25

    def build_loss_modules(self) -> None:
        self.head = nn.Linear(self.network.dimensions, len(self.sampler.photo_counts))

    def sample_inputs(self, step: int, rng: np.random.Generator) -> NamedArrays:
        inputs = super().sample_inputs(step, rng)
        return inputs | {"dropout_mask": rng.random((self.settings.real, 2, self.network.dimensions)) < 0.5}

    def compute_losses(self, real: Tensor, generated: Tensor, crops: Tensor, inputs: NamedTensors) -> NamedTensors:
        scale = self.network.feature_scale
        # Center the features first: dropout noise on their common mean would dominate the differences between faces.
        centered = real - all_reduce_mean(real.detach().mean((0, 1)))
        logits = self.head(centered * scale * 2 * inputs["dropout_mask"]).float()
        softmax = cross_entropy(logits.flatten(0, 1), inputs["subjects"][:, None].expand(-1, 2).flatten())
        if not self.decoder:
            return {"softmax": softmax, "total": softmax}
        distance = compute_pair_distance_loss(*(generated * scale).unbind(1))
        return {"softmax": softmax, "pair_distance": distance, "total": softmax + self.settings.alpha1 * distance}

    def create_optimizer(self) -> torch.optim.Optimizer:
        groups = [{"params": self.network.parameters()}, {"params": self.head.parameters()}]
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=5e-4, fused=True)

    def get_learning_rates(self, step: int) -> Sequence[float]:
        rate = self.settings.learning_rate or self.DEFAULT_LEARNING_RATE
        progress = (step / self.settings.steps - self.HEAD_ONLY_FRACTION) / (1 - self.HEAD_ONLY_FRACTION)
        if progress < 0:
            return [0, 10 * rate]
        return [scale * rate * (1 - progress / 2) for scale in (self.network.learning_rate_scale, 1)]


class ContrastiveFinetuningTask(FinetuningTask):
    """InfoNCE within each batch, plus distillation from a frozen teacher, which limits the drift of photo features."""

    DEFAULT_LEARNING_RATE = 3e-4

    def build_loss_modules(self) -> None:
        self.teacher = copy.deepcopy(self.network).requires_grad_(False) if self.settings.teacher else None

    def compute_losses(self, real: Tensor, generated: Tensor, crops: Tensor, inputs: NamedTensors) -> NamedTensors:
        def compute_global_loss(features: Tensor, subjects: Tensor) -> Tensor:
            probes, photos = all_gather_rows(features).unbind(1)
            return compute_contrastive_loss(probes, photos, all_gather_rows(subjects), self.settings.temperature)

        losses = {"real": compute_global_loss(real, inputs["subjects"])}
        if self.decoder:
            losses["generated"] = compute_global_loss(generated, inputs["pair_indices"])
        if self.teacher:
            losses["drift"] = compute_distillation_loss(real[:, 1], self.teacher(crops[1::2]))
        # At the paper's alpha1, generated and real pairs have equal weight.
        weights = {"real": 1, "generated": self.settings.alpha1 / PAPER_ALPHA1, "drift": self.settings.teacher}
        return losses | {"total": torch.stack([weights[name] * loss for name, loss in losses.items()]).sum()}

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.network.parameters(), fused=True)

    def get_learning_rates(self, step: int) -> Sequence[float]:
        schedule = compute_cosine_schedule(step, self.settings.steps)
        return [(self.settings.learning_rate or self.DEFAULT_LEARNING_RATE) * schedule]


FINETUNING_TASKS = {"paper": SoftmaxFinetuningTask, "contrastive": ContrastiveFinetuningTask}
