"""Checks that run before training."""

from collections.abc import Sequence

from hfr_core.config.schema import AdaptedSettings, Settings
from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.protocols import find_paired_subjects
from hfr_core.errors import HfrError
from hfr_core.features.fit_context import select_generator_modality
from hfr_core.matching.channels import validate_weight_fitting
from hfr_core.matching.provenance import describe_pretrained_weights
from hfr_core.networks.initial_weights import get_identity_backbone


def validate_training_data(samples: Sequence[Sample], settings: Settings) -> None:
    """Raise `HfrError` for whatever would make training fail, before any process starts or image is extracted."""
    if not samples:
        raise HfrError("There are no training images: every row is marked test.")
    if (paired_count := len(find_paired_subjects(samples))) < 2:
        raise HfrError(
            f"Training needs at least 2 subjects with both a photo and a probe image, and has {paired_count}, besides "
            "those held out for the test. The gallery side has the modality `photo` or `vis`."
        )
    if settings.fits_weights:
        validate_weight_fitting(settings, paired_count)
    describe_pretrained_weights(settings)
    tunings = [network.tuning for network in settings.networks if network.tuning.steps]
    batch_sizes = {f"tuning.{name}": getattr(tuning, name) for tuning in tunings for name in ("real", "generated")}
    for name, channel in settings.channels.items():
        if isinstance(channel.feature, AdaptedSettings) and channel.feature.tuning.steps:
            batch_sizes[f"{name}.feature.tuning.batch"] = channel.feature.tuning.batch
    if generator := settings.active_generator:
        get_identity_backbone(settings)
        select_generator_modality(samples, generator.modality)
        from hfr_core.training.generator_task import get_loss_weights

        if not get_loss_weights(generator):
            raise HfrError(f"Every term of the {generator.method} generator's loss has the weight 0.")
        batch_sizes |= {
            "generator.batch": generator.batch,
            "half of generator.judged": generator.identity_pair_count // 2,
        }
    for name, pair_count in batch_sizes.items():
        if pair_count % settings.compute.workers:
            raise HfrError(f"{name} ({pair_count}) must be divisible by compute.workers ({settings.compute.workers}).")
