"""Helpers that encode test images and replace the image of a sample."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image

from hfr_core.imaging.decoding import ImageDecoder


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, image_format, **options)
    return buffer.getvalue()


def decode_gray(content):
    return ImageDecoder(content).decode().gray


def replace_content(sample, content):
    return replace(sample, image=replace(sample.image, content=content))


def replace_with_blank(sample):
    return replace_content(sample, encode_image(Image.new("L", (200, 200), 255)))


def format_landmarks(sample):
    return ",".join(map(str, sample.image.landmarks))


# For each EXIF orientation, the transform from the upright image to the stored one.
STORED_ORIENTATIONS = {
    1: lambda array: array,
    2: np.fliplr,
    3: lambda array: np.rot90(array, 2),
    4: np.flipud,
    5: lambda array: array.swapaxes(0, 1),
    6: np.rot90,
    7: lambda array: np.rot90(array, 2).swapaxes(0, 1),
    8: lambda array: np.rot90(array, -1),
}


def build_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()
