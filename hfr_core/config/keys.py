"""Dotted settings keys: flattening nested mappings, and expanding a suffix such as `words` to its full key."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hfr_core.errors import HfrError

SEARCH_SPACE_KEY = "space"


def flatten_mapping(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of `tree` with its dotted key. A search space is one leaf, since its keys name other settings."""
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key.split(".")[-1] != SEARCH_SPACE_KEY:
            yield from flatten_mapping(value, f"{key}.")
        else:
            yield key, value


def is_kind_key(key: str) -> bool:
    """Return whether `key` selects the kind of a feature or scorer."""
    return key.split(".")[-2:] in (["feature", "kind"], ["scorer", "kind"])


def find_full_keys(suffix: str, full_keys: Collection[str]) -> list[str]:
    """Return the `full_keys` whose last components are `suffix`."""
    return [key for key in full_keys if f".{key}".endswith(f".{suffix}")]


def resolve_full_key(suffix: str, full_keys: Collection[str]) -> str:
    """Return the one key that ends in `suffix`. Raise `HfrError` with the candidates if there is not exactly one."""
    matches = find_full_keys(suffix, full_keys)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise HfrError(f"The setting {suffix!r} could be {' or '.join(matches)}.")
    key_by_suffix = {key.split(".", depth)[-1]: key for key in full_keys for depth in range(key.count(".") + 1)}
    query = f"{suffix}.kind" if f"{suffix}.kind" in key_by_suffix else suffix
    nearest = difflib.get_close_matches(query, key_by_suffix, n=1, cutoff=0)[0]
    raise HfrError(f"There is no setting {suffix!r}. The nearest is {key_by_suffix[nearest]!r}.")
