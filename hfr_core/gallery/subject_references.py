"""Finds the releases and holdout records that refer to a subject. `spellings` are the variants of the subject's id."""

from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO
from zipfile import BadZipFile

import numpy as np

from hfr_core.matching.serialization import MATCHER_FILE
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import Location, is_file, list_files, read_with
from hfr_core.storage.workspace import HELD_OUT_FILE, Workspace


def find_releases_trained_on(workspace: Workspace, spellings: set[str]) -> list[str]:
    """Return the ids of the releases whose training data included the subject."""
    paths = sorted(list_files(workspace.get_shared_location("releases"), f"*/{MATCHER_FILE}"))
    return [path.parent.name for path in paths if _contains_subject_hash(path, spellings)]


def is_held_out(workspace: Workspace, spellings: set[str]) -> bool:
    """Return whether the subject is in the holdout set of retraining, or a release was tested on it."""
    holdout_path = workspace.get_shared_location("runs") / HELD_OUT_FILE
    if is_file(holdout_path) and _contains_subject_hash(holdout_path, spellings):
        return True
    for scores_path in list_files(workspace.get_shared_location("releases"), "*/report/scores.npz"):
        with suppress(BadZipFile, LookupError):  # a damaged report must not block an erasure
            if spellings.intersection(read_with(scores_path, _read_tested_subjects)):
                return True
    return False


def _read_tested_subjects(scores_file: BinaryIO) -> list[str]:
    arrays = np.load(scores_file)
    return [*arrays["1/probes"], *arrays.get("1/excluded", ())]


def _contains_subject_hash(json_path: Location, spellings: Iterable[str]) -> bool:
    """Search the raw bytes, so that a damaged file or a newer format does not block an erasure."""
    content = json_path.read_bytes()
    return any(f'"{compute_content_hash(spelling)}"'.encode() in content for spelling in spellings)
