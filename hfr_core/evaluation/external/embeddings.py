"""From one embedding per image to the scores of each fold."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.protocols import Fold
from hfr_core.datasets.tables import InMemoryTable, TableInput, TableSource, parse_table_source
from hfr_core.errors import HfrError
from hfr_core.evaluation.external.frames import convert_to_floats, read_frame
from hfr_core.evaluation.external.paths import ImageIndex
from hfr_core.evaluation.scoring import EvaluationOutcome, score_templates
from hfr_core.scorers.cosine import normalize_rows

Similarity = Literal["cosine", "inner_product"]
type EmbeddingsInput = TableInput | np.ndarray | list[Any] | Mapping[Any, Any]
PATH_KEYS, VECTOR_KEYS = ("path", "paths"), ("embedding", "embeddings")


class EmbeddingTable:
    """An image without an embedding, or with one of only NaN or zeros, is a failure of the system."""

    def __init__(self, embeddings: EmbeddingsInput, index: ImageIndex, similarity: str) -> None:
        if similarity not in get_args(Similarity):
            raise HfrError(f"`similarity=` is {similarity!r}. Choose from: {', '.join(get_args(Similarity))}.")
        data = embeddings if isinstance(embeddings, np.ndarray | list | Mapping) else parse_table_source(embeddings)
        self._source = "The input" if isinstance(data, np.ndarray | list | Mapping) else str(data)
        self._index = index
        paths, rows = self._split_paths(data)
        vectors = self._stack_vectors(rows)
        numbers = range(len(index.paths)) if paths is None else index.resolve_cells(paths, self._source)
        if len(numbers) != len(vectors):
            raise HfrError(f"{self._source} has {len(vectors):,} embeddings for {len(numbers):,} images.")
        if len(set(numbers)) < len(numbers):
            duplicate = index.paths[np.bincount(numbers).argmax()]
            raise HfrError(f"{self._source} has several embeddings of {duplicate}. Keep one.")
        is_present = ~np.isnan(vectors).all(axis=1) & vectors.any(axis=1)
        if (is_invalid := is_present & ~np.isfinite(vectors).all(axis=1)).any():
            path = index.paths[numbers[is_invalid.argmax()]]
            raise HfrError(f"{self._source} has a missing or infinite value in the embedding of {path}.")
        vectors = normalize_rows(vectors) if similarity == "cosine" else vectors
        self._vectors = {numbers[row]: vectors[row] for row in np.flatnonzero(is_present).tolist()}

    def score_fold(self, fold: Fold, distractors: Sequence[Sample], one_photo: bool) -> EvaluationOutcome:
        vectors = {s: self._vectors.get(self._index.get_number(s.image.path)) for s in (*fold.test, *distractors)}
        templates = {sample: vector for sample, vector in vectors.items() if vector is not None}
        if len({sample.is_photo for sample in templates}) < 2:
            raise HfrError(f"{self._source} needs embeddings of both test probes and test photos in fold {fold.name}.")
        failures = {sample: "it has no embedding" for sample in vectors if sample not in templates}
        return EvaluationOutcome(
            fold.name, None, fold.test, distractors, score_templates(fold.test, templates, one_photo), failures
        )

    def _split_paths(self, data: TableSource | np.ndarray | list[Any] | Mapping[Any, Any]) -> tuple[Any, Any]:
        """Return the paths and the vectors. Without paths, there is one vector per row of the manifests."""
        if isinstance(data, np.ndarray | list):
            return None, data
        if isinstance(data, Mapping):
            return self._split_mapping(data)
        if isinstance(data, InMemoryTable) or data.suffix.lower() not in (".npy", ".npz"):
            frame = read_frame(data, ["path"])
            return frame["path"], self._select_vectors(frame)
        try:
            arrays = np.load(io.BytesIO(data.read_bytes()))
            arrays = arrays if isinstance(arrays, np.ndarray) else dict(arrays)
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            remedy = " Save paths as a list of strings, with `.tolist()`." * ("allow_pickle" in str(error))
            raise HfrError(f"{data} cannot be read: {str(error).rstrip('.')}.{remedy}") from None
        return self._split_paths(arrays)

    def _split_mapping(self, arrays: Mapping[Any, Any]) -> tuple[Any, Any]:
        """Accept a vector per path, or a matrix. Only a matrix without other arrays is matched by position."""
        if not (matrix_keys := [key for key, value in arrays.items() if np.ndim(value) == 2 and len(value) > 1]):
            return list(arrays), list(arrays.values())
        vector_keys = [key for key in VECTOR_KEYS if key in arrays] or matrix_keys
        paths = next((arrays[key] for key in PATH_KEYS if key in arrays), None)
        if len(vector_keys) > 1 or (paths is None and len(arrays) > 1):
            names = ", ".join(map(str, list(arrays)[:5]))
            raise HfrError(f"{self._source} has the arrays {names}. Name them path and embedding.")
        return paths, arrays[vector_keys[0]]

    def _select_vectors(self, frame: pd.DataFrame) -> Any:
        """Use the column `embedding`, or else the largest group of numbered columns, so that no label is included."""
        if name := next(filter(frame.__contains__, VECTOR_KEYS), None):
            return [re.findall(r"[^\s,;\[\]()]+", cell) if isinstance(cell, str) else cell for cell in frame[name]]
        groups = defaultdict(list)
        for name in frame:
            if match := re.fullmatch(r"(.*?)\d+", name):
                groups[match[1]].append(name)
        if len(names := max(groups.values(), key=len, default=[])) < 2:
            raise HfrError(f"{self._source} needs a column embedding, or numbered columns such as e0, e1, e2.")
        return np.column_stack([convert_to_floats(frame[name], self._source) for name in names])

    def _stack_vectors(self, rows: Any) -> np.ndarray:
        """Return (images, dimensions) floats. A missing vector becomes a row of NaN."""
        try:
            if not (isinstance(rows, np.ndarray) and rows.dtype != object):
                rows = [np.ravel(np.asarray(np.nan if row is None else row, float)) for row in rows]
                missing = np.full(max(map(len, rows)), np.nan)
                rows = np.stack([missing if np.isnan(row).all() else row for row in rows])
            if rows.ndim != 2 or not rows.size:
                raise ValueError(f"its shape is {rows.shape}")
            return rows.astype(np.float64)
        except (ValueError, TypeError) as error:
            raise HfrError(f"{self._source} must hold one vector of equal length per image: {error}.") from None
