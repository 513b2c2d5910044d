"""Applying overrides to a settings model, including a change of a feature's or scorer's kind."""

import os
from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from pydantic import BaseModel, ValidationError

from hfr_core.config.keys import flatten_mapping, is_kind_key, resolve_full_key
from hfr_core.errors import HfrError, format_list
from hfr_core.registry import FEATURES, SCORERS


def update_settings[Model: BaseModel](settings: Model, overrides: Mapping[str, Any]) -> Model:
    """Return a validated copy of `settings`. Kinds are applied first, since they decide which other keys exist."""
    tree = settings.model_dump(mode="json")
    try:
        for key, value in sorted(flatten_mapping(overrides), key=lambda override: not is_kind_key(override[0])):
            full_key = resolve_full_key(key, dict(flatten_mapping(tree)))
            *path, name = full_key.split(".")
            section = reduce(getitem, path, tree)
            if is_kind_key(full_key) and value != section[name]:
                _switch_kind(section, path[-1], value)
            section[name] = _to_builtin(value)
        return type(settings).model_validate(tree)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc']))} = {problem['input']!r}: {problem['msg']}"
            for problem in error.errors()
        ]
        raise HfrError(format_list("Bad settings", problems)) from None


def _switch_kind(section: dict[str, Any], role: str, kind: str) -> None:
    """Reset `section` to the defaults of `kind`. A scorer keeps the values of the fields that both kinds have."""
    settings_class = (FEATURES if role == "feature" else SCORERS).get_class(kind).settings_class
    defaults = settings_class(kind=kind).model_dump(mode="json")
    retained = {name: value for name, value in section.items() if role == "scorer" and name in defaults}
    section.clear()
    section.update(defaults | retained)


def _to_builtin(value: Any) -> Any:
    """Convert paths, tuples, and numpy scalars and arrays to the types that YAML gives."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_to_builtin, value))
    return value.tolist() if hasattr(value, "tolist") else value
