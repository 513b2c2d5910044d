"""A matcher as an MLflow `python_function` model. Registered models name this module, so it stays here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hfr_core.matching.matcher import Matcher, load_matcher
from hfr_core.scorers.base import Side


@dataclass(frozen=True)
class PairScorer:
    matcher: Matcher

    def predict(self, pairs: Any, params: Any = None) -> np.ndarray:
        """Return a score for each row of `pairs`, a data frame of image paths in the columns `probe` and `gallery`."""
        return np.einsum("ij,ij->i", self._embed_column(pairs, "probe"), self._embed_column(pairs, "gallery"))

    def _embed_column(self, pairs: Any, side: Side) -> np.ndarray:
        paths, rows = np.unique(list(pairs[side]), return_inverse=True)
        return self.matcher.embed_images(map(Path, paths), side)[rows]

    def get_raw_model(self) -> Matcher:
        return self.matcher


def _load_pyfunc(directory: str) -> PairScorer:
    return PairScorer(load_matcher(directory))
