"""The stored form of a matcher: a JSON description that names one safetensors file by its hash."""

from typing import NamedTuple

import numpy as np
import safetensors.numpy

from hfr_core.config.schema import MatcherSettings
from hfr_core.errors import HfrError
from hfr_core.features.exported import GRAPH_KEY
from hfr_core.imaging.faces import CROP_VERSION
from hfr_core.matching.channels import Channel
from hfr_core.matching.provenance import Provenance
from hfr_core.registry import FEATURES, SCORERS
from hfr_core.storage.atomic_writes import format_json, write_files
from hfr_core.storage.hashing import compute_content_hash, compute_sha256
from hfr_core.storage.locations import Location, is_file, list_files
from hfr_core.storage.locks import create_host_lock
from hfr_core.storage.tensors import NamedArrays
from hfr_core.storage.versioned_json import StoredFormat

MATCHER_FILE = "matcher.json"
MATCHER_FORMAT = StoredFormat("matcher", 2, "It or its weights file is invalid; copy or train the matcher again.")


class SerializedMatcher(NamedTuple):
    description: dict[str, object]
    weights: bytes


def serialize_matcher(
    settings: MatcherSettings, channels: dict[str, Channel], training: Provenance
) -> SerializedMatcher:
    arrays = {
        f"{name}/{role}/{key}": np.ascontiguousarray(array)
        for name, channel in channels.items()
        for role, named_arrays in (("feature", channel.feature.get_arrays()), ("scorer", channel.scorer.get_arrays()))
        for key, array in named_arrays.items()
    }
    weights = safetensors.numpy.save(arrays)
    description: dict[str, object] = {
        # Format 2 adds exported networks. The format is part of the id, so a matcher without one stays in format 1.
        "format": 2 if any(key.endswith(f"/feature/{GRAPH_KEY}") for key in arrays) else 1,
        "weights_sha256": compute_sha256(weights),
        "settings": settings.model_dump(mode="json", exclude_none=True),
        "training": training.model_dump(exclude_defaults=True),
    }
    return SerializedMatcher(description, weights)


def compute_matcher_id(description: dict[str, object]) -> str:
    return compute_content_hash(description)[:12]


def write_matcher(directory: Location, matcher: SerializedMatcher) -> None:
    """Write the weights and then the description that names them, so `directory` always holds a complete matcher."""
    weights_path = _get_weights_path(directory, str(matcher.description["weights_sha256"]))
    with create_host_lock(directory):
        write_files({weights_path: matcher.weights, directory / MATCHER_FILE: format_json(matcher.description)})
        for obsolete_path in set(list_files(directory, "matcher-????????????.safetensors")) - {weights_path}:
            obsolete_path.unlink(missing_ok=True)


def read_matcher(directory: Location) -> tuple[MatcherSettings, dict[str, Channel], Provenance]:
    """Return the arguments of `serialize_matcher` for the matcher in `directory`."""
    if not is_file(path := directory / MATCHER_FILE):
        raise HfrError(f"{directory} holds no matcher: it has no {MATCHER_FILE}. Training with `out=` writes one.")
    with MATCHER_FORMAT.parse(path, path.read_bytes()) as description:
        if (version := description["training"]["crop_version"]) > CROP_VERSION:
            raise HfrError(f"{directory} has crop_version {version}, and this hfr has {CROP_VERSION}; upgrade hfr.")
        # Resolve the kinds first: inside validation, a missing plugin would be reported as a damaged file.
        classes = {
            name: (FEATURES.get_class(channel["feature"]["kind"]), SCORERS.get_class(channel["scorer"]["kind"]))
            for name, channel in description["settings"]["channels"].items()
        }
        for name, channel in description["settings"]["channels"].items():
            channel["feature"] = dict.fromkeys(classes[name][0].settings_class.none_if_not_stored) | channel["feature"]
        settings = MatcherSettings.model_validate(description["settings"])
        training = Provenance.model_validate(description["training"])
        weights = _get_weights_path(directory, description["weights_sha256"]).read_bytes()
        if compute_sha256(weights) != description["weights_sha256"]:
            raise ValueError("checksum mismatch")
    arrays = safetensors.numpy.load(weights)
    channels = {
        name: Channel(
            feature_class.load(settings.channels[name].feature, _select_arrays(arrays, f"{name}/feature/")),
            scorer_class.load(settings.channels[name].scorer, _select_arrays(arrays, f"{name}/scorer/")),
        )
        for name, (feature_class, scorer_class) in classes.items()
    }
    return settings, channels, training


def _select_arrays(arrays: NamedArrays, prefix: str) -> NamedArrays:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _get_weights_path(directory: Location, sha256: str) -> Location:
    return directory / f"matcher-{sha256[:12]}.safetensors"
