"""Presets: named settings, one YAML file each in this directory.

A file's `include` lists other files that are merged under it. A file whose name starts with an underscore is only
included, and is not a preset. Importing this module loads neither pydantic nor numpy, so `hfr --help` can use it.
"""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfr_core.config.keys import SEARCH_SPACE_KEY
from hfr_core.errors import HfrError

if TYPE_CHECKING:
    from hfr_core.config.schema import MatcherSettings, Settings

PRESET_DIRECTORY = Path(__file__).parent
DEFAULT_PRESET = "person"
PRESET_NAMES = (
    DEFAULT_PRESET,
    *sorted({path.stem for path in PRESET_DIRECTORY.glob("[!_.]*.yaml")} - {DEFAULT_PRESET}),
)


def load_preset(name: str) -> "Settings":
    """Return the settings of the preset `name`, without overrides."""
    from hfr_core.config.schema import Settings

    return Settings.model_validate(_read_preset(name))


def find_matching_preset(settings: "MatcherSettings") -> str:
    """Return the first preset with the channel names of `settings`, so that the same settings files apply to both."""
    matches = (name for name in PRESET_NAMES if _read_preset(name)["channels"].keys() == settings.channels.keys())
    return next(matches, DEFAULT_PRESET)


def _read_preset(name: str) -> dict[str, Any]:
    if name not in PRESET_NAMES:
        raise HfrError(f"There is no preset {name!r}. Choose from: {', '.join(PRESET_NAMES)}.")
    return _read_with_includes(name)


@cache
def _read_with_includes(name: str) -> dict[str, Any]:
    import yaml

    document = yaml.safe_load((PRESET_DIRECTORY / f"{name}.yaml").read_bytes())
    for included_name in reversed(document.pop("include", [])):
        document = _merge_recursively(_read_with_includes(included_name), document)
    return document


def _merge_recursively(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {
        key: value if key == SEARCH_SPACE_KEY else _merge_recursively(base.get(key), value)
        for key, value in update.items()
    }
