"""Procedurally drawn faces with known landmarks, as photos, sketches and near-infrared images.

A subject is a vector of traits. Each image adds noise to the traits, most for a sketch, and has its own pose and
lighting. Shapes are arrays of complex numbers, with the midpoint of the eyes at 0 and the mouth at 1j.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from hfr_core.compute.mappers import map_in_threads
from hfr_core.datasets.manifests import REQUIRED_COLUMNS, check_manifest_replaceable
from hfr_core.datasets.tables import format_csv
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.encoding import encode_labeled_png
from hfr_core.storage.atomic_writes import write_file

IMAGE_SIDE = 200
IMAGE_LABEL = "Synthetic face: drawn by hfr, and of no real person"
SUBJECT_MODALITIES = ("photo", "photo", "sketch", "sketch", "nir")
TRAIT_NOISE = {"photo": 0.25, "nir": 0.45, "sketch": 0.65}
# The mean and standard deviation of each trait across subjects.
TRAITS = {
    "cheek": (1.02, 0.07),
    "jaw": (0.85, 0.1),
    "chin": (1.65, 0.09),
    "fringe": (-0.75, 0.14),
    "parting": (0.0, 0.16),
    "eye_apart": (0.48, 0.035),
    "eye_width": (0.2, 0.025),
    "eye_height": (0.08, 0.016),
    "eye_slant": (0.0, 0.12),
    "brow_height": (0.27, 0.045),
    "brow_arch": (0.06, 0.035),
    "brow_slant": (0.0, 0.13),
    "brow_weight": (0.06, 0.016),
    "nose_length": (0.62, 0.05),
    "nose_width": (0.21, 0.035),
    "mouth_width": (0.36, 0.05),
    "upper_lip": (0.07, 0.02),
    "lower_lip": (0.1, 0.025),
    "smile": (0.02, 0.025),
    "crease": (0.3, 0.2),
    "skin": (0.66, 0.09),
    "hair": (0.22, 0.08),
}


def synthesize_dataset(output_directory: str | Path, subject_count: int, seed: int = 0) -> Path:
    """Write the images and return the path of their manifest, in which 40% of the subjects are marked `test`."""
    path = Path(output_directory, "manifest.csv")
    check_manifest_replaceable(path, "synthetic-")
    batches = map_in_threads(partial(_write_subjects, path.parent, seed), range(subject_count), "Synthetic faces")
    rows = chain.from_iterable(batches)
    write_file(path, format_csv([*REQUIRED_COLUMNS, "split", "synthetic", *Landmarks._fields], rows))
    return path


def _write_subjects(output_directory: Path, seed: int, subject_indices: Sequence[int]) -> list[list[object]]:
    """Write the images of the subjects, and return their manifest rows."""
    rows = []
    for subject_index in subject_indices:
        rng = np.random.default_rng([seed, subject_index])
        subject, subject_traits = f"synthetic-{subject_index:04}", rng.normal(size=len(TRAITS))
        for index, modality in enumerate(SUBJECT_MODALITIES):
            image, landmarks = draw_face(subject_traits, modality, rng)
            name = f"{modality}/{subject}-{index}.png"
            write_file(output_directory / name, encode_labeled_png(image, IMAGE_LABEL))
            split = "test" if subject_index % 5 >= 3 else "train"
            rows.append([name, subject, modality, split, "true", *np.round(landmarks, 1)])
    return rows


def draw_face(subject_traits: np.ndarray, modality: str, rng: np.random.Generator) -> tuple[np.ndarray, Landmarks]:
    """Return a (200, 200) uint8 image and its landmarks, for the standard-normal vector `subject_traits`."""
    deviations = np.clip(subject_traits + TRAIT_NOISE[modality] * rng.normal(size=len(subject_traits)), -2.5, 2.5)
    traits = {
        name: mean + deviation * z for (name, (mean, deviation)), z in zip(TRAITS.items(), deviations, strict=True)
    }
    canvas = _Canvas(rng)
    if modality == "sketch":
        _draw_sketch(canvas, traits)
    else:
        _draw_photo(canvas, traits, is_nir=modality == "nir")
    image = canvas.image + rng.normal(0, 0.012, canvas.image.shape)
    points = canvas.to_pixels(np.array([-traits["eye_apart"], traits["eye_apart"], 1j]))
    return np.rint(255 * image.clip(0, 1)).astype(np.uint8), Landmarks(*points.ravel().tolist())


class _Canvas:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.image = np.ones((IMAGE_SIDE, IMAGE_SIDE), np.float32)
        self.center = complex(100, 84) + complex(*rng.normal(0, 3, 2))
        self.unit = rng.uniform(48, 56) * np.exp(1j * rng.normal(0, 0.06))

    def to_pixels(self, shape: np.ndarray) -> np.ndarray:
        points = self.center + self.unit * shape
        return np.column_stack([points.real, points.imag])

    def paint_shape(
        self, shape: np.ndarray, tone: float | np.ndarray, width: float = 0, blur: float = 0.5, opacity: float = 1
    ) -> None:
        """Fill `shape`, or stroke it if `width` is not zero."""
        mask, points = (
            np.zeros((IMAGE_SIDE, IMAGE_SIDE), np.uint8),
            [np.rint(16 * self.to_pixels(shape)).astype(np.int32)],
        )
        if width:
            cv2.polylines(mask, points, False, (255,), max(round(width * abs(self.unit)), 1), cv2.LINE_AA, 4)
        else:
            cv2.fillPoly(mask, points, (255,), cv2.LINE_AA, 4)
        self.image += (tone - self.image) * cv2.GaussianBlur(mask * np.float32(opacity / 255), (0, 0), blur)

    def generate_texture(self, sigma_x: float, sigma_y: float) -> np.ndarray:
        """Return blurred Gaussian noise with unit standard deviation."""
        noise = self.rng.standard_normal((IMAGE_SIDE, IMAGE_SIDE), np.float32)
        smooth = cv2.GaussianBlur(noise, (0, 0), sigmaX=sigma_x, sigmaY=sigma_y)
        return smooth / smooth.std()


def _build_shapes(traits: dict[str, float]) -> dict[str, list[np.ndarray]]:
    x = np.linspace(-1, 1, 24)
    parabola, circle = 1 - x**2, np.exp(1j * np.pi * x)

    def build_lens(width: float, above: float, below: float) -> np.ndarray:
        return np.concatenate([width * x - 1j * above * parabola, (width * x + 1j * below * parabola)[::-1]])

    def mirror_shape(right: np.ndarray) -> list[np.ndarray]:
        return [right, -right.conj()]

    semicircle = np.exp(1j * np.pi * (x + 1) / 2)  # the lower half of a circle, from right to left
    jaw = (
        traits["cheek"] * np.sign(semicircle.real) * np.abs(semicircle.real) ** traits["jaw"]
        + 1j * traits["chin"] * semicircle.imag
    )
    brow_line = traits["cheek"] * x + 1j * (traits["fringe"] + traits["parting"] * x) * np.sqrt(parabola)
    eye, nose = traits["eye_apart"], 1j * traits["nose_length"]
    smile = 1j + 1j * traits["smile"] * parabola
    return {
        "hair": [(traits["cheek"] + 0.2) * circle.real + 1.3j * circle.imag - 0.05j],
        "neck": [np.array([0.6 + 1j, 0.66 + 2.8j, -0.66 + 2.8j, -0.6 + 1j])],
        "face": [np.concatenate([jaw, brow_line])],
        "eye": mirror_shape(
            eye
            + build_lens(traits["eye_width"], traits["eye_height"], 0.7 * traits["eye_height"])
            * np.exp(1j * traits["eye_slant"])
        ),
        "iris": mirror_shape(eye + 0.85 * traits["eye_height"] * circle),
        "brow": mirror_shape(
            eye
            - 1j * traits["brow_height"]
            + (0.25 * x - 1j * traits["brow_arch"] * parabola) * np.exp(1j * traits["brow_slant"])
        ),
        "bridge": mirror_shape(0.09 + (traits["nose_width"] - 0.09) * ((x + 1) / 2) ** 3 + nose * (0.53 + 0.42 * x)),
        "nostrils": [nose + traits["nose_width"] * x + 0.05j * parabola + 0.02j * np.cos(3 * np.pi * x)],
        "crease": mirror_shape(traits["nose_width"] + 0.07 + 0.95 * nose + (x + 1) * (0.13 + 0.2j) + 0.03 * parabola),
        "lips": [
            build_lens(traits["mouth_width"], traits["upper_lip"], traits["lower_lip"]) + np.concatenate([smile, smile])
        ],
        "mouth": [traits["mouth_width"] * x + smile],
    }


def _draw_photo(canvas: _Canvas, traits: dict[str, float], is_nir: bool) -> None:
    """Draw a photo. In near infrared, skin is pale, hair and irises are lighter, and the light is at the camera."""
    shapes, rng = _build_shapes(traits), canvas.rng
    skin, hair = (0.85, 0.3 + traits["hair"]) if is_nir else (traits["skin"], traits["hair"])
    canvas.image[:] = 0.08 if is_nir else rng.uniform(0.5, 0.9)
    layers: dict[str, tuple[float | np.ndarray, float, float, float]] = {  # tone, width, blur, opacity
        "hair": (hair + 0.04 * canvas.generate_texture(0.7, 6), 0, 1, 1),
        "neck": (0.8 * skin, 0, 1, 1),
        "face": (skin + 0.012 * canvas.generate_texture(4, 4), 0, 1, 1),
        "crease": (0.5 * skin, 0.04, 2, max(traits["crease"], 0)),
        "bridge": (0.6 * skin, 0.05, 2.2, 0.55),
        "nostrils": (0.35 * skin, 0.04, 1.2, 0.8),
        "brow": (hair, traits["brow_weight"], 1.2, 0.9),
        "eye": (0.55 if is_nir else 0.9, 0, 0.6, 1),
        "iris": (0.3 if is_nir else 0.12, 0, 0.6, 1),
        "lips": ((0.9 if is_nir else 0.68) * skin, 0, 0.9, 1),
        "mouth": (0.3 * skin, 0.02, 0.7, 1),
    }
    for name, style in layers.items():
        for shape in shapes[name]:
            canvas.paint_shape(shape, *style)
    for eye in shapes["eye"]:
        canvas.paint_shape(eye[: len(eye) // 2], 0.15, 0.03, 0.7, 0.8)
    y, x = np.indices((IMAGE_SIDE, IMAGE_SIDE)) / IMAGE_SIDE - 0.5
    light = 1 - 2.2 * (x**2 + y**2) if is_nir else 1 + rng.normal(0, 0.35) * x + rng.normal(0, 0.2) * y
    canvas.image = cv2.GaussianBlur(canvas.image * light, (0, 0), 1.1 if is_nir else 0.5)


def _draw_sketch(canvas: _Canvas, traits: dict[str, float]) -> None:
    shapes, rng = _build_shapes(traits), canvas.rng
    pencil = 0.25 + 0.12 * canvas.generate_texture(0.6, 0.6)
    canvas.paint_shape(shapes["hair"][0], 0.4 + traits["hair"] + 0.16 * canvas.generate_texture(0.5, 7))
    for name in ("neck", "face"):
        canvas.paint_shape(shapes[name][0], 0.96 + 0.015 * canvas.generate_texture(0.6, 3))
        canvas.paint_shape(shapes[name][0], pencil, 0.02)
    opacities = {"bridge": 0.45, "crease": max(traits["crease"], 0), "lips": 0.55}
    for name in ("crease", "bridge", "nostrils", "brow", "eye", "iris", "lips", "mouth"):
        width = {"brow": traits["brow_weight"], "iris": 0}.get(name, 0.02)
        for shape in shapes[name]:
            jitter = np.cumsum(rng.normal(0, 0.003, (len(shape), 2)) @ [1, 1j])
            canvas.paint_shape(shape + jitter - jitter.mean(), pencil, width, opacity=opacities.get(name, 0.9))
