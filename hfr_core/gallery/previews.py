"""Renders an image of any supported format as a JPEG for the browser, with the landmarks that align its face."""

import base64

import cv2
import numpy as np
from pydantic import BaseModel, Field

from hfr_core.config.schema import FaceSettings
from hfr_core.errors import HfrError, ImageError, replace_surrogates
from hfr_core.imaging.alignment import Landmarks, get_crop_landmarks
from hfr_core.imaging.decoding import ImageDecoder
from hfr_core.imaging.faces import detect_landmarks
from hfr_core.imaging.pixel_formats import convert_to_uint8
from hfr_core.imaging.sources import ImageSource


class Preview(BaseModel):
    image: str = Field(description="A data URL of the upright image, downscaled.")
    width: int = Field(description="Of the full-size upright image, in whose pixels the landmarks are given.")
    height: int
    landmarks: Landmarks | None
    whole: bool = Field(description="Whether the image is treated as a face crop, so that landmarks have no effect.")
    problem: str | None = Field(description="The reason that no landmarks were found, or null.")


def render_preview(source: ImageSource, settings: FaceSettings, long_side: int) -> Preview:
    """Return `source` downscaled to at most `long_side` pixels. Landmarks are detected if it has none."""
    try:
        decoder = ImageDecoder(source.read_bytes(), with_color=True)
        gray, rgb = decoded = decoder.decode(max(decoder.size) / long_side)
    except ImageError as error:
        raise ImageError(f"{replace_surrogates(source.path.name)}: {error}") from None
    (width, height), landmarks, problem = decoder.size, source.landmarks, None
    if source.is_precropped(settings):
        landmarks = Landmarks(*np.multiply(get_crop_landmarks(1), (width, height) * 3))
    elif not landmarks:
        try:
            landmarks = detect_landmarks(decoder).landmarks
        except HfrError as error:  # including a missing detector; the user can still set the landmarks manually
            problem = str(error)
    image = convert_to_uint8(gray) if rgb is None else cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    if (scale := long_side / max(decoded.size)) < 1:
        image = cv2.resize(image, [max(1, round(scale * side)) for side in decoded.size], interpolation=cv2.INTER_AREA)
    url = f"data:image/jpeg;base64,{base64.b64encode(cv2.imencode('.jpg', image)[1].data).decode()}"
    return Preview(
        image=url,
        width=width,
        height=height,
        landmarks=landmarks,
        whole=source.is_precropped(settings),
        problem=problem,
    )
