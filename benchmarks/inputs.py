"""Synthetic inputs of realistic sizes for the benchmark suite."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from benchmarks.commands import HFR
from benchmarks.measurement import Cost, measure_command
from hfr_core import load_matcher
from hfr_core.datasets.manifests import REQUIRED_COLUMNS, Sample, read_manifest, select_photos
from hfr_core.datasets.synthetic import synthesize_dataset
from hfr_core.datasets.tables import format_csv
from hfr_core.imaging.alignment import Landmarks
from hfr_core.matching.matcher import Matcher

DENSE_FLAG = "--preset=dense"
# Width and height in pixels, at scale 10.
PHONE_PHOTO_SIZE = (3024, 4032)
SCAN_SIZE = (4961, 7016)  # A4 at 600 dpi


@dataclass
class SharedInputs:
    """The inputs that all scenarios share: trained models, and test faces that none of them was trained on."""

    directory: Path

    def get_or_train_model(self, name: str, options: Sequence[str] = (DENSE_FLAG,)) -> Path:
        """Return the directory of the model `name`. On first use, train it with the `hfr train` flags `options`."""
        if not (model := self.directory / name).exists():
            measure_command([HFR, "train", self.manifest, "--out", model, *options], self.directory / "workspace")
        return model

    @cached_property
    def manifest(self) -> Path:
        return synthesize_dataset(self.directory / "faces", 80, seed=0)

    @cached_property
    def matcher(self) -> Matcher:
        return load_matcher(self.get_or_train_model("dense"))

    @cached_property
    def photos(self) -> list[Sample]:
        return select_photos(self._test_samples)

    @cached_property
    def sketches(self) -> list[Sample]:
        return [sample for sample in self._test_samples if sample.modality == "sketch"]

    @property
    def _test_samples(self) -> list[Sample]:
        return [sample for sample in read_manifest(self.manifest) if sample.split == "test"]


@dataclass(frozen=True)
class ScenarioContext:
    """The directory and inputs of one scenario at one scale."""

    inputs: SharedInputs
    directory: Path
    scale: int  # 1 or 10

    @property
    def workspace(self) -> Path:
        return self.directory / "workspace"

    def run_hfr(self, *arguments: object, until: str = "") -> Cost:
        return measure_command([HFR, *arguments], self.workspace, until)

    def link_images(self, samples: Sequence[Sample], count: int) -> list[Path]:
        """Create `count` symbolic links MODALITY/INDEX.png, which cycle through the images of `samples`."""
        (directory := self.directory / samples[0].modality).mkdir()
        links = [directory / f"{index:06}.png" for index in range(count)]
        for link, sample in zip(links, cycle(samples)):
            link.symlink_to(str(sample.image.path))
        return links

    def write_manifest(self, *groups: tuple[Sequence[Sample], int]) -> Path:
        """Write a manifest of linked images and their landmarks. Each group is a pair of samples and a link count.

        Links with the same index belong to the same subject.
        """
        rows = [
            [f"{sample.modality}/{link.name}", f"n{link.stem}", sample.modality, *(sample.image.landmarks or ())]
            for samples, count in groups
            for link, sample in zip(self.link_images(samples, count), islice(cycle(samples), count), strict=True)
        ]
        manifest = self.directory / "manifest.csv"
        manifest.write_text(format_csv([*REQUIRED_COLUMNS, *Landmarks._fields], rows))
        return manifest

    def write_phone_photo(self) -> Path:
        """Write a JPEG as a phone does: rotated by 90 degrees, with an EXIF orientation."""
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        image = self._upscale_face(self.inputs.photos[0], PHONE_PHOTO_SIZE, 1).convert("RGB")
        image.transpose(Image.Transpose.ROTATE_90).save(path := self.directory / "phone.jpg", quality=92, exif=exif)
        return path

    def write_scans(self) -> list[Path]:
        """Write one scanned sketch as JPEG, PNG and PDF."""
        page = self._upscale_face(self.inputs.sketches[0], SCAN_SIZE, 0.6)
        paths = [self.directory / f"scan.{suffix}" for suffix in ("jpg", "png", "pdf")]
        for path in paths:
            page.save(path, compress_level=1, resolution=600, quality=90)
        return paths

    def _upscale_face(self, sample: Sample, max_size: tuple[int, int], width_fraction: float) -> Image.Image:
        """Return an image with sensor noise, in which the face spans `width_fraction` of the width."""
        width, height = (round(side * (self.scale / 10) ** 0.5) for side in max_size)
        face = np.asarray(Image.open(str(sample.image.path)).resize([round(width_fraction * width)] * 2))
        margins = [((side - len(face)) // 2, (side - len(face) + 1) // 2) for side in (height, width)]
        noise = 3 * np.random.default_rng(0).standard_normal((height, width), np.float32)
        return Image.fromarray((np.pad(face, margins, constant_values=230) + noise).clip(0, 255).astype(np.uint8))
