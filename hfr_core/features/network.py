"""A face network as a feature: optionally fine-tuned on real and generated pairs, and served by ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hfr_core.config.schema import NetworkSettings
from hfr_core.features.base import PortraitFeature, register_feature
from hfr_core.features.exported import GRAPH_KEY, get_or_export_graph
from hfr_core.features.fit_context import FitContext
from hfr_core.features.realignment import apply_correction, convert_to_gamma_gray, estimate_correction, fit_regression
from hfr_core.networks.initial_weights import BackboneSource
from hfr_core.networks.serving.runtime import OnnxNetwork
from hfr_core.storage.tensors import NamedArrays

if TYPE_CHECKING:
    from hfr_core.networks.backbones import Backbone

REGRESSION_KEY = "regression"


@register_feature("network")
@dataclass(frozen=True)
class NetworkFeature(PortraitFeature):
    settings: NetworkSettings
    # The exported network under GRAPH_KEY, or torch weights in matcher format 1; and the realignment model.
    weights: NamedArrays

    settings_class = NetworkSettings

    @classmethod
    def describe_origin(cls, settings: NetworkSettings) -> dict[str, str]:
        return BackboneSource.from_settings(settings, 0).validate_weights()

    @classmethod
    def fit(cls, settings: NetworkSettings, context: FitContext) -> "NetworkFeature":
        backbone, faces = train_backbone(settings, context), context.faces
        graph = get_or_export_graph(backbone, faces, settings.view, bool(settings.int8), maps=bool(settings.maps))
        regression = {REGRESSION_KEY: fit_regression(faces, context.settings.seed)} if settings.realign else {}
        return cls(settings, {GRAPH_KEY: graph} | regression)

    @classmethod
    def load(cls, settings: NetworkSettings, arrays: NamedArrays) -> "NetworkFeature":
        return cls(settings, arrays)

    @property
    def is_exported(self) -> bool:
        return GRAPH_KEY in self.weights

    def embed(self, portraits: Sequence[np.ndarray]) -> np.ndarray:
        if steps := self.settings.realign:
            portraits = [
                apply_correction(
                    portrait, estimate_correction(convert_to_gamma_gray(portrait), self.weights[REGRESSION_KEY], steps)
                )
                for portrait in portraits
            ]
        if self.is_exported:
            return self._network.embed(portraits)
        return self._backbone.embed_portraits(np.stack(portraits), bool(self.settings.maps))

    def get_arrays(self) -> NamedArrays:
        return self.weights

    @cached_property
    def _network(self) -> OnnxNetwork:
        return OnnxNetwork(self.weights[GRAPH_KEY])

    @cached_property
    def _backbone(self) -> "Backbone":
        from hfr_core.compute.devices import select_device
        from hfr_core.networks.backbones import BACKBONES
        from hfr_core.networks.weights import build_with_weights

        weights = {key: array for key, array in self.weights.items() if key != REGRESSION_KEY}
        return build_with_weights(BACKBONES[self.settings.backbone], weights).to(select_device())

    def __reduce__(self) -> Any:
        return type(self), (self.settings, self.weights)  # omits the cached session or torch module


def train_backbone(settings: NetworkSettings, context: FitContext) -> "Backbone":
    """Return the backbone of `settings` on the CPU, fine-tuned unless `tuning.steps` is 0."""
    from hfr_core.networks.sampling import load_decoder
    from hfr_core.networks.weights import assign_weights
    from hfr_core.training.finetuning_task import FINETUNING_TASKS

    tuning, seed = settings.tuning, context.settings.seed
    source = BackboneSource.from_settings(settings, seed)
    if not tuning.steps:
        return source.load()
    generator = context.generator if tuning.needs_generator else None
    decoder = partial(load_decoder, generator.settings, generator.weights) if generator else None
    portraits = context.create_portrait_loader(settings.view)
    build_task = partial(FINETUNING_TASKS[tuning.loss], tuning, seed, portraits, source.load, decoder)
    inputs = (tuning.model_dump(), source.describe_origin(), generator and generator.id)
    job = context.create_job("recogniser", tuning.steps, inputs, build_task)
    weights = context.trainer.get_or_train_weights(job)
    return assign_weights(source.load(), weights)
