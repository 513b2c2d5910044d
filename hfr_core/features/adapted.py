"""The embedding of a frozen network for gallery photos, and of a copy that is fine-tuned to match it for probes."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from hfr_core.config.schema import AdaptedSettings
from hfr_core.features.base import Feature, register_feature
from hfr_core.features.fit_context import FitContext
from hfr_core.features.frozen import GraphFeature, export_encoder
from hfr_core.networks.initial_weights import BackboneSource


@register_feature("adapted")
@dataclass(frozen=True)
class AdaptedFeature(GraphFeature):
    probe_graph: np.ndarray

    settings_class = AdaptedSettings

    @classmethod
    def fit(cls, settings: AdaptedSettings, context: FitContext) -> Self:
        from hfr_core.networks.weights import assign_weights
        from hfr_core.training.adaptation_task import AdaptationTask

        graph, tuning = export_encoder(settings, context), settings.tuning
        probe_count = sum(not sample.is_photo for sample in context.faces.samples)
        if not (steps := min(tuning.steps, math.ceil(tuning.epochs * probe_count / tuning.batch))):
            return cls(settings, graph, graph)
        tuning = tuning.model_copy(update={"steps": steps})
        source = BackboneSource.from_settings(settings, context.settings.seed)
        build_task = partial(AdaptationTask, tuning, context.create_portrait_loader(settings.view), source.load)
        inputs = (tuning.model_dump(), source.describe_origin())
        job = context.create_job("probe encoder", steps, inputs, build_task, "encoders")
        backbone = assign_weights(source.load(), context.trainer.get_or_train_weights(job))
        return cls(settings, graph, export_encoder(settings, context, backbone))

    def get_probe_encoder(self) -> Feature:
        return self._probe_encoder

    @cached_property
    def _probe_encoder(self) -> GraphFeature:
        return GraphFeature(self.settings, self.probe_graph)
