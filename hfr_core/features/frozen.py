"""A pretrained network's embedding or last inner maps, unchanged.

The embedding layer discards most of the last map, including much that a sketch preserves. A scorer that is fitted on
the map replaces that layer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from hfr_core.cache.store import CacheEntry
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import map_in_threads
from hfr_core.config.schema import ARCFACE_PORTRAIT, BackboneSettings
from hfr_core.features.base import PortraitFeature, register_feature
from hfr_core.features.exported import get_or_export_graph
from hfr_core.features.fit_context import FEATURE_VERSION, FitContext
from hfr_core.imaging.faces import Face
from hfr_core.networks.initial_weights import BackboneSource
from hfr_core.networks.serving.runtime import OnnxNetwork
from hfr_core.storage.hashing import compute_sha256

if TYPE_CHECKING:
    from hfr_core.networks.backbones import Backbone


class FrozenSettings(BackboneSettings):
    kind: Literal["frozen"] = "frozen"
    maps: bool = True


class NetworkOutputs(NamedTuple):
    embedding: np.ndarray
    maps: np.ndarray  # the last ones, each flattened and L2-normalized
    channel_means: np.ndarray  # of the last map, L2-normalized


@dataclass(frozen=True)
class GraphFeature(PortraitFeature):
    """The base of the features that run an exported `PortraitEncoder`. Its vector is the embedding."""

    graph: np.ndarray

    @classmethod
    def describe_origin(cls, settings: BackboneSettings) -> dict[str, str]:
        return BackboneSource.from_settings(settings, 0).validate_weights()

    @classmethod
    def fit(cls, settings: Any, context: FitContext) -> Self:
        return cls(settings, export_encoder(settings, context))

    @property
    def output_name(self) -> str:
        """The field of `NetworkOutputs` that is the vector."""
        return "embedding"

    def embed(self, portraits: Sequence[np.ndarray]) -> np.ndarray:
        return self._stack_vectors(map(self._compute_outputs, portraits))

    def encode_faces(self, faces: Sequence[Face]) -> np.ndarray:
        return self._stack_vectors(map(self._get_or_compute_outputs, faces))

    def encode_stored(self, faces: StoredFaces) -> np.ndarray:
        """Cache the vectors by the graph, so that a sweep's trials share them."""

        def encode_entries() -> np.ndarray:
            embed_batch = partial(_embed_entries, self)
            return np.concatenate(list(map_in_threads(embed_batch, faces.entries[ARCFACE_PORTRAIT], "Network")))

        inputs = (FEATURE_VERSION, faces.keys, self.graph_hash, self.output_name)
        return faces.get_or_compute_array("copies", inputs, encode_entries)

    def _get_or_compute_outputs(self, face: Face) -> NetworkOutputs:
        shared_outputs = {} if face.shared_outputs is None else face.shared_outputs
        if self.graph_hash not in shared_outputs:
            shared_outputs[self.graph_hash] = self._compute_outputs(face.portraits[ARCFACE_PORTRAIT])
        return shared_outputs[self.graph_hash]

    def _compute_outputs(self, portrait: np.ndarray) -> NetworkOutputs:
        return NetworkOutputs(*self._network.compute_outputs(portrait))

    def _stack_vectors(self, outputs: Iterable[NetworkOutputs]) -> np.ndarray:
        return np.concatenate([getattr(output, self.output_name) for output in outputs])

    @cached_property
    def _network(self) -> OnnxNetwork:
        return OnnxNetwork(self.graph)

    @cached_property
    def graph_hash(self) -> str:
        return compute_sha256(self.graph.data)

    def __reduce__(self) -> Any:
        return type(self), (self.settings, *self.get_arrays().values())  # omits the cached properties


@register_feature("frozen")
class FrozenFeature(GraphFeature):
    settings_class = FrozenSettings

    @property
    def output_name(self) -> str:
        return "maps" if self.settings.maps else "embedding"


def export_encoder(settings: BackboneSettings, context: FitContext, backbone: "Backbone | None" = None) -> np.ndarray:
    """Return the graph of `backbone`, by default the pretrained one that `settings` name."""
    from hfr_core.networks.backbones.portrait_encoder import PortraitEncoder

    backbone = backbone or BackboneSource.from_settings(settings, context.settings.seed).load()
    return get_or_export_graph(PortraitEncoder(backbone), context.faces, settings.view, bool(settings.int8), margin=0)


def _embed_entries(feature: GraphFeature, entries: Sequence[CacheEntry]) -> np.ndarray:
    return feature.embed([entry.read_array() for entry in entries])
