"""Any ONNX face model as a frozen feature. The matcher stores the model's bytes and its preprocessing settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat

from hfr_core.compute.onnx_runtime import create_onnx_session
from hfr_core.config.schema import ARCFACE_PORTRAIT, DEFAULT_PORTRAIT, FeatureSettings, OpenUnitFloat, PortraitSettings
from hfr_core.errors import HfrError
from hfr_core.features.base import PortraitFeature, register_feature
from hfr_core.features.fit_context import FitContext
from hfr_core.imaging.alignment import (
    EYE_CENTER,
    EYES_TO_MOUTH,
    NETWORK_CROP_SIZE,
    PORTRAIT_MARGIN,
    resample_square,
)
from hfr_core.imaging.arcface import ARCFACE_CROP_SIZE
from hfr_core.imaging.pixel_formats import LUMA
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.pretrained import find_model_file

# ArcFace's crop, which most face models take, as fractions of the input's height.
ARCFACE_EYES_AT, ARCFACE_EYES_TO_MOUTH = 0.461, 0.363
INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxSettings(FeatureSettings):
    kind: Literal["onnx"] = "onnx"
    file: str | None = None
    mean: float | tuple[float, float, float] | None = None
    scale: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    colours: Literal["rgb", "bgr"] = "rgb"
    eyes_at: OpenUnitFloat = ARCFACE_EYES_AT
    eyes_to_mouth: OpenUnitFloat = ARCFACE_EYES_TO_MOUTH
    five_points: bool | None = True
    licence: str = "not stated"

    none_if_not_stored = ("five_points",)

    @property
    def view(self) -> PortraitSettings:
        """Five points define only ArcFace's crop. Any other is resampled from the default portrait."""
        is_arcface_crop = (self.eyes_at, self.eyes_to_mouth) == (ARCFACE_EYES_AT, ARCFACE_EYES_TO_MOUTH)
        return ARCFACE_PORTRAIT if self.five_points and is_arcface_crop else DEFAULT_PORTRAIT


@register_feature("onnx")
@dataclass(frozen=True)
class OnnxFeature(PortraitFeature):
    settings: OnnxSettings
    model: np.ndarray  # the file's bytes

    settings_class = OnnxSettings

    @classmethod
    def describe_origin(cls, settings: OnnxSettings) -> dict[str, str]:
        feature = cls.fit(settings)
        feature.embed([np.zeros((settings.view.side, settings.view.side, 3), np.uint8)])
        return {"sha256": compute_sha256(feature.model.data), "licence": settings.licence}

    @classmethod
    def fit(cls, settings: OnnxSettings, context: FitContext | None = None) -> "OnnxFeature":
        if settings.file is None or settings.mean is None or settings.scale is None:
            raise HfrError(
                'An ONNX model needs `settings={"file": "MODEL.onnx"}`, and the settings `mean` and `scale`, which '
                "convert pixel values from 0 to 255 to its input: (value - mean) / scale. See the model's "
                "documentation; 127.5 for both is common."
            )
        return cls(settings, np.fromfile(find_model_file(settings.file), np.uint8))

    def embed(self, portraits: Sequence[np.ndarray]) -> np.ndarray:
        """Run one image at a time, since many models have a fixed batch size of 1."""
        try:
            (input_spec,) = self._session.get_inputs()
            runs = (
                self._session.run(None, {input_spec.name: self._preprocess_portrait(portrait, input_spec)})
                for portrait in portraits
            )
            vectors = np.concatenate([outputs[0] for outputs in runs], dtype=np.float32)
            if vectors.shape[2:] not in ((), (1, 1)) or vectors.shape[1] < 2:  # a detector, for example
                raise ValueError(f"its first output has the shape {vectors.shape[1:]}")
            return vectors.reshape(len(portraits), -1)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise HfrError(
                f"{self.settings.file} cannot be used. It must be one file, whose one input is a square image "
                f"of floats, and whose first output is the face's vector. ({error})"
            ) from None

    def _preprocess_portrait(self, portrait: np.ndarray, input_spec: Any) -> np.ndarray:
        settings, channels_first = self.settings, input_spec.shape[1] in (1, 3)
        side = input_spec.shape[2] if isinstance(input_spec.shape[2], int) else ARCFACE_CROP_SIZE
        image = self._crop_portrait(portrait, side)
        if input_spec.shape[1 if channels_first else 3] == 1:
            image = (image @ LUMA)[..., None]
        image = (image[..., :: 1 if settings.colours == "rgb" else -1] - np.array(settings.mean)) / settings.scale
        return (image.transpose(2, 0, 1) if channels_first else image)[None].astype(INPUT_DTYPES[input_spec.type])

    def _crop_portrait(self, portrait: np.ndarray, side: int) -> np.ndarray:
        settings, margin = self.settings, complex(PORTRAIT_MARGIN, PORTRAIT_MARGIN)
        if settings.view == ARCFACE_PORTRAIT:
            return resample_square(portrait, margin, ARCFACE_CROP_SIZE / side, side)
        pixel_size = EYES_TO_MOUTH * NETWORK_CROP_SIZE / (settings.eyes_to_mouth * side)
        eyes = complex(*EYE_CENTER) * NETWORK_CROP_SIZE + margin
        return resample_square(portrait, eyes - pixel_size * side * complex(0.5, settings.eyes_at), pixel_size, side)

    @cached_property
    def _session(self) -> Any:
        return create_onnx_session(self.model.tobytes())

    def __reduce__(self) -> Any:
        return type(self), (self.settings, self.model)  # omits the cached session
