"""Contact sheets of test faces, which a report contains only on request."""

from collections.abc import Sequence
from itertools import batched

import cv2
import numpy as np

from hfr_core.config.schema import FaceSettings, PortraitSettings
from hfr_core.datasets.manifests import Sample
from hfr_core.evaluation.record import Miss
from hfr_core.evaluation.scoring import EvaluationOutcome
from hfr_core.imaging.faces import Face, extract_face
from hfr_core.storage.locations import Location, is_file

CROPS_FILE, MISSES_FILE = "crops.png", "misses.png"
MAX_PAIRS, MAX_MISSES, FACES_PER_ROW = 20, 12, 9
LABEL_HEIGHT, GROUP_GAP = 22, 10  # in pixels


def render_contact_sheets(outcomes: Sequence[EvaluationOutcome]) -> tuple[dict[str, bytes], list[Miss]]:
    """Return the PNG files by name, and the misses that MISSES_FILE shows."""
    first = outcomes[0]
    scored_rows = np.intersect1d(np.flatnonzero(np.isfinite(first.scores.ranks)), first.scores.distinct_rows)
    probes = [first.probes[row] for row in scored_rows[:: max(len(scored_rows) // MAX_PAIRS, 1)][:MAX_PAIRS]]
    misses = _select_worst_misses(outcomes)
    groups = {
        CROPS_FILE: [[probe, first.find_mate(probe)] for probe in probes],
        MISSES_FILE: [samples for _, samples in misses],
    }
    settings = first.matcher.settings.faces if first.matcher else FaceSettings()
    sheets = {name: _render_sheet(samples, settings) for name, samples in groups.items() if samples}
    return sheets, [miss for miss, _ in misses]


def load_contact_sheets(directory: Location) -> dict[str, bytes]:
    return {name: (directory / name).read_bytes() for name in (CROPS_FILE, MISSES_FILE) if is_file(directory / name)}


def _select_worst_misses(outcomes: Sequence[EvaluationOutcome]) -> list[tuple[Miss, list[Sample]]]:
    """Return at most one miss per subject, each with its probe, its mate and the highest-scoring impostor."""
    ranked = [(rank, outcome, row) for outcome in outcomes for row, rank in enumerate(outcome.scores.ranks)]
    misses: dict[str, tuple[Miss, list[Sample]]] = {}
    for rank, outcome, row in sorted(ranked, key=lambda entry: -entry[0]):
        probe, scores = outcome.probes[row], outcome.scores
        if 1 < rank < np.inf and len(misses) < MAX_MISSES and probe.subject not in misses:
            impostor_scores = np.where(scores.gallery != probe.subject, scores.values[row], -np.inf)
            impostor = str(scores.gallery[impostor_scores.argmax()])
            miss = Miss(fold=outcome.name, subject=probe.subject, rank=int(rank), instead=impostor)
            misses[probe.subject] = miss, [probe, outcome.find_mate(probe), outcome.photos[impostor]]
    return list(misses.values())


def _render_sheet(groups: Sequence[Sequence[Sample]], settings: FaceSettings) -> bytes:
    portrait_settings, tiles = PortraitSettings(), []
    placeholder = np.full((portrait_settings.side, portrait_settings.side, 3), 192, np.uint8)
    for number, group in enumerate(groups, start=1):
        # An external system may have scored an image in which hfr finds no face.
        faces = [extract_face(sample.image, settings, portrait_settings) for sample in group]
        strip = np.hstack([face.portrait if isinstance(face, Face) else placeholder for face in faces])
        tiles.append(tile := np.pad(strip, [(LABEL_HEIGHT, 0), (0, GROUP_GAP), (0, 0)], constant_values=255))
        cv2.putText(tile, str(number), (2, LABEL_HEIGHT - 5), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    tiles_per_row = FACES_PER_ROW // len(groups[0])
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % tiles_per_row)
    sheet = np.vstack([np.hstack(row) for row in batched(tiles, tiles_per_row)])
    return cv2.imencode(".png", sheet[..., ::-1])[1].tobytes()
