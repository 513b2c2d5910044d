"""Training a pair generator: DVG with equation 9, or a baseline that has a subset of its components.

The VAE has one encoder, of the stacked pair. CoGAN has none; its two generators share all but their last layer,
which is equivalent to the joint decoder. The names of the losses are MLflow metric names.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hfr_core.config.schema import GeneratorSettings
from hfr_core.networks.backbones import Backbone
from hfr_core.networks.dvg import Decoder, Discriminator, Encoder
from hfr_core.storage.tensors import NamedArrays
from hfr_core.training.jobs import PortraitDataset
from hfr_core.training.losses import (
    compute_adversarial_loss,
    compute_alignment_loss,
    compute_diversity_loss,
    compute_identity_loss,
    compute_kl_loss,
    compute_reconstruction_loss,
)
from hfr_core.training.pairs import PairSampler, sample_warp_grids, stack_pairs, unstack_pairs
from hfr_core.training.task import NamedTensors, TrainingTask

BASELINE_LOSSES = {"vae": {"reconstruction", "kl"}, "cogan": {"adversarial"}}
ENCODER_IMAGE_COUNTS = {"dvg": (1, 1), "vae": (2,), "cogan": ()}  # per method, the input images of each encoder
IDENTITY_LOSSES = {"identity_pair", "identity_rebuilt", "diversity"}  # the losses that need the identity backbone
WARM_UP_LOSS_SCALE = 0.01  # multiplies all losses but reconstruction during warm-up
PRIOR_PAIR_COUNT = 1024


def get_loss_weights(settings: GeneratorSettings) -> dict[str, float]:
    """Return the weight of each loss that `settings.method` uses and whose weight is not 0."""
    weights = {
        "reconstruction": settings.reconstruction,
        "kl": settings.kl,
        "adversarial": settings.adversarial,
        "alignment": settings.lambda1,
        "identity_pair": settings.lambda2,
        "identity_rebuilt": settings.lambda3,
        "diversity": settings.lambda4,
    }
    method_losses = BASELINE_LOSSES.get(settings.method, weights)
    return {name: weight for name, weight in weights.items() if weight and name in method_losses}


class GeneratorTask(TrainingTask):
    network: Decoder

    def __init__(
        self, settings: GeneratorSettings, portraits: Callable[[], PortraitDataset], backbone: Callable[[], Backbone]
    ) -> None:
        super().__init__()
        self.settings, self.loss_weights = settings, get_loss_weights(settings)
        self.sampler = PairSampler(portraits())
        self.network = Decoder(settings)
        self.encoders = nn.ModuleList(Encoder(settings, count) for count in ENCODER_IMAGE_COUNTS[settings.method])
        self.discriminator = Discriminator(settings) if "adversarial" in self.loss_weights else None
        self.identity_backbone = (
            backbone().requires_grad_(False) if IDENTITY_LOSSES & self.loss_weights.keys() else None
        )

    def sample_inputs(self, step: int, rng: np.random.Generator) -> NamedArrays:
        settings, batch_size = self.settings, self.settings.batch
        comparison_count = (settings.identity_pair_count if self.encoders else batch_size) // 2
        is_warm_up = step < settings.warm_up and "reconstruction" in self.loss_weights
        return {
            "rows": self.sampler.sample_batch(rng, batch_size)["rows"],
            "grids": sample_warp_grids(rng, batch_size, settings.warp),
            "epsilon": rng.standard_normal((batch_size, 2 * settings.latent), np.float32),
            "noise": rng.standard_normal((comparison_count, 2, self.network.noise_length), np.float32),
            "loss_scale": np.full(batch_size, WARM_UP_LOSS_SCALE if is_warm_up else 1, np.float32),
        }

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        real = stack_pairs(self.sampler(inputs["rows"], inputs["grids"], self.settings.size))
        losses, codes = {}, []
        if self.encoders:
            means, log_variances = self._encode_pairs(real)
            losses["kl"] = compute_kl_loss(means, log_variances)
            losses["alignment"] = compute_alignment_loss(means, log_variances)
            codes.append(means + (log_variances / 2).exp() * inputs["epsilon"])
        if "diversity" in self.loss_weights or not self.encoders:
            codes.append(self.network.compute_codes(inputs["noise"].flatten(0, 1)))
        decoded = self.network(torch.cat(codes))
        # `fake` holds the reconstructions or, for CoGAN, samples from the prior. CoGAN's `sampled` is empty.
        fake, sampled = decoded[: len(real)], decoded[len(real) :]
        if self.encoders:
            losses["reconstruction"] = compute_reconstruction_loss(fake, real)
        if self.identity_backbone:
            losses |= self._compute_identity_losses(self.identity_backbone, real, fake, sampled, inputs["noise"])
        if self.discriminator:
            frozen_parameters = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
            scores = torch.func.functional_call(self.discriminator, frozen_parameters, fake)
            losses["adversarial"] = compute_adversarial_loss(scores, 1)

        scales = {name: 1 if name == "reconstruction" else inputs["loss_scale"][0] for name in self.loss_weights}
        losses = {name: losses[name] for name in self.loss_weights}
        total = sum(weight * scales[name] * losses[name] for name, weight in self.loss_weights.items())
        if self.discriminator:
            # The generator's and discriminator's losses affect disjoint parameters, so one backward pass suffices.
            real_scores, fake_scores = self.discriminator(torch.cat([real, fake.detach()])).chunk(2)
            real_loss, fake_loss = compute_adversarial_loss(real_scores, 1), compute_adversarial_loss(fake_scores, 0)
            losses["discriminator"] = real_loss + fake_loss
        return losses | {"total": total + losses.get("discriminator", real.new_zeros(()))}

    @torch.no_grad()
    def finalize_network(self) -> None:
        """Fit the decoder's prior to the posterior means of real pairs, if the setting `prior` is "fitted"."""
        if self.settings.prior == "fitted" and self.encoders:
            codes, device = [], self.network.centre.device
            for batch_index in range(-(-PRIOR_PAIR_COUNT // self.settings.batch)):
                inputs = self.sample_inputs(batch_index, np.random.default_rng(batch_index))
                rows, grids = (torch.tensor(inputs[name], device=device) for name in ("rows", "grids"))
                codes.append(self._encode_pairs(stack_pairs(self.sampler(rows, grids, self.settings.size)))[0])
            self.network.fit_prior(torch.cat(codes))

    def _encode_pairs(self, pairs: Tensor) -> list[Tensor]:
        """Return the posterior means and log-variances, each concatenated over the encoders."""
        chunks = pairs.chunk(len(self.encoders), dim=1)
        posteriors = [encoder(chunk) for encoder, chunk in zip(self.encoders, chunks, strict=True)]
        return [torch.cat(outputs, dim=1) for outputs in zip(*posteriors, strict=True)]

    def _compute_identity_losses(
        self, backbone: Backbone, real: Tensor, fake: Tensor, sampled: Tensor, noise: Tensor
    ) -> NamedTensors:
        """Return the losses that need the identity `backbone`.

        It is expensive, so it embeds only the first `settings.judged` pairs of a batch, and as many sampled pairs.
        """
        count = 2 * len(noise)
        crops = backbone.convert_generated_crops(unstack_pairs(torch.cat([fake[:count], sampled])))
        features = backbone(crops).unflatten(0, (-1, 2))
        fake_features = features[:count]
        losses = {"identity_pair": compute_identity_loss(*fake_features.unbind(1))}
        if "identity_rebuilt" in self.loss_weights:
            real_features = backbone(backbone.convert_generated_crops(unstack_pairs(real[:count])))
            losses["identity_rebuilt"] = compute_identity_loss(fake_features.flatten(0, 1), real_features)
        if "diversity" in self.loss_weights:
            losses["diversity"] = compute_diversity_loss(features[count:].unflatten(0, (-1, 2)), noise)
        return losses

    def create_optimizer(self) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(trainable, betas=(0.5, 0.99), fused=True)

    def get_learning_rates(self, step: int) -> Sequence[float]:
        return [self.settings.learning_rate]
