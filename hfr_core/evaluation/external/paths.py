"""Matching the image paths in an external system's output to the rows of the manifests."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from hfr_core.datasets.manifests import read_manifest, resolve_image_path
from hfr_core.datasets.tables import TableSource, get_base_directory
from hfr_core.errors import HfrError, format_list
from hfr_core.storage.locations import Location


class ImageIndex:
    """Numbers the images of several manifests, in row order."""

    def __init__(self, manifests: Sequence[TableSource]) -> None:
        self._base_directories = list(dict.fromkeys(map(get_base_directory, manifests)))
        self._resolve_directory = cache(os.path.realpath)
        self.paths = [sample.image.path for table in manifests for sample in read_manifest(table, missing_ok=True)]
        self._numbers = {self._normalize_path(path): number for number, path in enumerate(self.paths)}

    def get_number(self, path: Location) -> int:
        return self._numbers[self._normalize_path(path)]

    def resolve_cells(self, cells: Iterable[object], source: str) -> list[int]:
        """Return the number of each of `cells`, which are paths as a manifest writes them, or absolute."""
        numbers, problems = [], []
        for cell in cells:
            text = str(cell).strip()
            paths = {self._normalize_path(resolve_image_path(base, text)) for base in self._base_directories}
            if len(matches := paths & self._numbers.keys()) == 1:
                numbers.append(self._numbers[matches.pop()])
            else:
                problems.append(f"{text!r} is in {'several manifests; make it absolute' if matches else 'no manifest'}")
        if problems:
            heading = f"{source} must hold only the manifest's paths, absolute or as the manifest writes them"
            raise HfrError(format_list(f"{heading}, such as {self.paths[0]}", problems, 5))
        return numbers

    def _normalize_path(self, path: Location) -> str:
        """A file may itself be a link to content that other images share, so only its directory is resolved."""
        return f"{self._resolve_directory(path.parent)}/{path.name}" if isinstance(path, Path) else str(path)
