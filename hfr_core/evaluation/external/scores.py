"""From a table of `probe,gallery,score` rows to the scores of each fold."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import pandas as pd

from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.protocols import Fold
from hfr_core.datasets.tables import TableSource
from hfr_core.errors import HfrError
from hfr_core.evaluation.external.frames import convert_to_floats, read_frame
from hfr_core.evaluation.external.paths import ImageIndex
from hfr_core.evaluation.scoring import EvaluationOutcome
from hfr_core.evaluation.trials import assemble_scores

REQUIRED_COLUMNS = ("probe", "gallery", "score")


class ScoreTable:
    """An image without any score is a failure of the system. All other pairs of a fold must have a score."""

    def __init__(self, table: TableSource, index: ImageIndex, fold_names: Sequence[str]) -> None:
        self._source, self._index = str(table), index
        frame = read_frame(table, REQUIRED_COLUMNS)
        self._probes, self._photos = (self._resolve_column(frame[name]) for name in ("probe", "gallery"))
        self._values = convert_to_floats(frame["score"], self._source)
        self._fold_codes, self._fold_names = self._parse_folds(frame, fold_names)

    def score_fold(self, fold: Fold, distractors: Sequence[Sample], one_photo: bool) -> EvaluationOutcome:
        samples = [*fold.test, *distractors]
        probes = [sample for sample in samples if not sample.is_photo]
        photos = sorted((sample for sample in samples if sample.is_photo), key=lambda photo: photo.subject)
        matrix = self._build_matrix(fold.name, probes, photos)
        is_scored = ~np.isnan(matrix)
        has_probe, has_photo = is_scored.any(axis=1), is_scored.any(axis=0)
        if not has_probe.any():
            raise HfrError(
                f"{self._source} has no score of a test probe against a test photo in fold {fold.name}. The column "
                "gallery holds the rows of the modality `photo`, and the column probe holds the others."
            )
        if (is_missing := ~is_scored & has_probe[:, None] & has_photo).any():
            row, column = np.unravel_index(is_missing.argmax(), is_missing.shape)
            raise HfrError(
                f"{self._source} lacks {is_missing.sum():,} score(s) in fold {fold.name}, such as that of "
                f"{probes[row].image.path} against {photos[column].image.path}. Score every probe against every photo."
            )
        usable = dict.fromkeys(compress(probes + photos, [*has_probe, *has_photo]))  # an ordered set
        indices = {sample: index for side in (probes, photos) for index, sample in enumerate(side)}

        def score_subjects(selected_probes: Sequence[Sample], selected_photos: Sequence[Sample]) -> np.ndarray:
            first_columns = np.unique([photo.subject for photo in selected_photos], return_index=True)[1]
            rows, columns = ([indices[sample] for sample in side] for side in (selected_probes, selected_photos))
            values = np.nan_to_num(matrix[np.ix_(rows, columns)], copy=False)
            return np.maximum.reduceat(values, first_columns, axis=1)

        scores = assemble_scores(fold.test, usable, score_subjects, one_photo)
        failures = {sample: "it has no score" for sample in samples if sample not in usable}
        return EvaluationOutcome(fold.name, None, fold.test, distractors, scores, failures)

    def _parse_folds(self, frame: pd.DataFrame, expected_names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """Return each row's index into the fold names, and those names. They are empty if all folds share the rows."""
        if "fold" not in frame:
            return np.empty(0), []
        codes, cells = pd.factorize(frame["fold"], use_na_sentinel=False)
        names = [str(cell).strip() for cell in cells]
        names = [name if name in expected_names else name.removesuffix(".0") for name in names]
        if len(names) <= 1 == len(expected_names):
            return codes, []
        if sorted(names) != sorted(expected_names):
            raise HfrError(
                f"{self._source} has the folds {', '.join(sorted(names)[:20])}, but the protocol has "
                f"{', '.join(expected_names)}. Give `splits=` with the same fold names, or remove the column fold."
            )
        return codes, names

    def _resolve_column(self, column: pd.Series) -> np.ndarray:
        codes, cells = pd.factorize(column)
        if (codes < 0).any():
            raise HfrError(f"The column {column.name} of {self._source} has an empty cell.")
        return np.array(self._index.resolve_cells(cells, self._source), int)[codes]

    def _build_matrix(self, fold_name: str, probes: Sequence[Sample], photos: Sequence[Sample]) -> np.ndarray:
        """Return (probes, photos) scores, with NaN where there is none. Rows for other pairs are ignored."""
        rows, columns = self._map_positions(probes)[self._probes], self._map_positions(photos)[self._photos]
        is_used = (rows >= 0) & (columns >= 0) & ~np.isnan(self._values)
        if self._fold_names:
            is_used &= self._fold_codes == self._fold_names.index(fold_name)
        rows, columns, values = rows[is_used], columns[is_used], self._values[is_used]
        matrix = np.full((len(probes), len(photos)), np.nan)
        matrix[rows, columns] = values
        if (conflicts := np.flatnonzero(matrix[rows, columns] != values)).size:
            probe, photo = probes[rows[conflicts[0]]], photos[columns[conflicts[0]]]
            raise HfrError(
                f"{self._source} has different scores of {probe.image.path} against {photo.image.path}. "
                "Keep one, or add a column fold if they are from the models of different folds."
            )
        return matrix

    def _map_positions(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return, by image number, the position of the image in `samples`, or -1."""
        positions = np.full(len(self._index.paths), -1)
        positions[[self._index.get_number(sample.image.path) for sample in samples]] = range(len(samples))
        return positions
