"""Loading settings from a preset and the user's overrides: YAML files, `key=value` assignments and a mapping."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml

from hfr_core.config.keys import SEARCH_SPACE_KEY, find_full_keys, flatten_mapping, is_kind_key
from hfr_core.config.presets import DEFAULT_PRESET, PRESET_NAMES, load_preset
from hfr_core.config.schema import Settings
from hfr_core.errors import HfrError

MAX_YAML_DEPTH = 16
MAX_YAML_VALUES = 100_000  # at one depth, with aliases expanded

type Override = tuple[str, Any]  # a dotted key and its value


def load_settings(
    preset: str = DEFAULT_PRESET,
    files: Sequence[str | os.PathLike[str]] = (),
    assignments: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Settings:
    """Return `preset` with the YAML `files`, the `key=value` `assignments` and `overrides` applied in that order.

    Keys are nested or dotted, and may be shortened to any unambiguous suffix.
    """
    return load_preset_settings([preset], files, assignments, overrides)[preset]


def load_preset_settings(
    presets: Sequence[str],
    files: Sequence[str | os.PathLike[str]] = (),
    assignments: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Settings]:
    """Return `load_settings` for each of several `presets` that are to be compared.

    All use the cross-validation folds of the first. An override applies to each preset that has its key.
    """
    defaults = {name: load_preset(name) for name in presets}
    folds = {"sweep": defaults[presets[0]].sweep.model_dump(include={"folds", "folds_used"})}
    candidates = {name: settings.apply_overrides(folds) for name, settings in defaults.items()}
    changes = list(_collect_overrides(files, assignments, overrides))
    has_user_space = any(key.split(".")[-1] == SEARCH_SPACE_KEY for key, _ in changes)
    if has_user_space and len(candidates) > 1:
        raise HfrError("Each preset has its own sweep.space, so it cannot be set for several presets.")
    for key, value in changes:
        _reject_ambiguous_key(key, candidates)
        targets = [name for name, settings in candidates.items() if settings.has_key(key)]
        if not targets:
            _reject_key_of_other_preset(key, candidates)
        candidates |= {name: candidates[name].apply_overrides({key: value}) for name in targets or candidates}
    if has_user_space:
        (settings,) = candidates.values()
        for key in settings.sweep.space:
            _reject_ambiguous_key(key, candidates)
            if not settings.has_key(key):
                _reject_key_of_other_preset(key, candidates)
        return candidates
    return {name: _adapt_search_space(settings, defaults[name]) for name, settings in candidates.items()}


def _reject_ambiguous_key(key: str, candidates: Mapping[str, Settings]) -> None:
    """Name the single-channel preset `dense` if `key` fits several channels of the default preset."""
    matches = find_full_keys(key, candidates[DEFAULT_PRESET].flatten()) if DEFAULT_PRESET in candidates else []
    if len(matches) > 1 and len(find_full_keys(key, load_preset("dense").flatten())) == 1:
        raise HfrError(f'The setting {key!r} could be {" or ".join(matches)}. Name one, or use `preset="dense"`.')


def _reject_key_of_other_preset(key: str, selected: Collection[str]) -> None:
    if other_names := [name for name in PRESET_NAMES if name not in selected and load_preset(name).has_key(key)]:
        alternatives = " or ".join(f'`preset="{name}"`' for name in other_names)
        raise HfrError(f"The setting {key!r} does not apply to {' or '.join(selected)}. It belongs to {alternatives}.")


def _adapt_search_space(settings: Settings, preset: Settings) -> Settings:
    """Return `settings` with the search space of `preset`, extended so that a sweep starts from the current values.

    A change of kind may have removed a swept setting, which is then dropped, or made its short key ambiguous.
    """
    space, current = {}, settings.flatten()
    for key, values in preset.sweep.space.items():
        if (full_key := preset.resolve_key(key)) in current:
            unambiguous_key = key if len(find_full_keys(key, current)) == 1 else full_key
            space[unambiguous_key] = values if current[full_key] in values else [current[full_key], *values]
    return settings.apply_overrides({"sweep.space": space})


def _collect_overrides(
    files: Sequence[str | os.PathLike[str]], assignments: Sequence[str], overrides: Mapping[str, Any] | None
) -> Iterator[Override]:
    """Yield the overrides in order. Within each source a kind comes first, since it decides which keys exist."""
    if not isinstance(overrides, Mapping | None):
        raise HfrError(f"Settings must be a mapping from keys to values, not {type(overrides).__name__}.")
    sources = [
        *map(_parse_file, files),
        chain.from_iterable(map(_parse_assignment, assignments)),
        flatten_mapping(overrides or {}),
    ]
    for source in sources:
        yield from sorted(source, key=lambda override: not is_kind_key(override[0]))


def _parse_file(path: str | os.PathLike[str]) -> Iterator[Override]:
    document = _parse_yaml(Path(path).read_bytes(), str(path)) or {}
    if not isinstance(document, dict):
        raise HfrError(f"{path} must hold settings as `key: value`.")
    return flatten_mapping(document)


def _parse_assignment(assignment: str) -> Iterator[Override]:
    key, separator, value = assignment.partition("=")
    if not separator:
        raise HfrError(f"Write the setting {assignment!r} as key=value.")
    return flatten_mapping({key.strip(): _parse_yaml(value, f"The value of the setting {key!r}")})


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse `text` within the limits on depth and size. `origin` is the subject of the error messages."""
    depth_error = HfrError(f"{origin} is nested more than {MAX_YAML_DEPTH} levels deep, or has a circular alias.")
    try:
        document = yaml.safe_load(text)
    except RecursionError:
        raise depth_error from None
    # PyYAML's scalar constructors raise the built-in errors.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise HfrError(f"{origin} is not valid YAML: {error}") from None
    nodes = [document]
    for _ in range(MAX_YAML_DEPTH + 1):
        nodes = list(islice(chain.from_iterable(map(_get_children, nodes)), MAX_YAML_VALUES + 1))
        if len(nodes) > MAX_YAML_VALUES:
            raise HfrError(f"{origin} expands to more than {MAX_YAML_VALUES:,} values. Check its aliases.")
    if nodes:
        raise depth_error
    return document


def _get_children(node: Any) -> Collection[Any]:
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, list | tuple) else ()
