"""Arguments and options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hfr_core.config.presets import DEFAULT_PRESET, PRESET_NAMES
from hfr_core.storage.locations import Location, parse_location
from hfr_core.storage.workspace import Workspace

if TYPE_CHECKING:
    from hfr_core.config.schema import Settings
    from hfr_core.gallery.database.connection import Database

    LocationArgument = Location
else:
    LocationArgument = Any  # Typer does not support unions


def path(text: str) -> Location:
    """Parse a path or s3://BUCKET/KEY. `--help` shows this function's name as the type."""
    return parse_location(text)


DEMO_SUBJECT_COUNT = 80
DEMO_PRESET = "dense"  # needs no pretrained file
Manifest = Annotated[
    LocationArgument, Argument(parser=path, help="CSV, TSV, XLSX or Parquet with the columns path, subject, modality.")
]
_PRESET_HELP = f"The settings to start from: {', '.join(PRESET_NAMES)}."
Preset = Annotated[str | None, Option(help=_PRESET_HELP, show_default=DEFAULT_PRESET)]
Presets = Annotated[
    list[str] | None,
    Option("--preset", help=f"{_PRESET_HELP} Repeat it to compare several.", show_default=DEFAULT_PRESET),
]
DemoPresets = Annotated[list[str] | None, Option("--preset", help=_PRESET_HELP, show_default=DEMO_PRESET)]
Params = Annotated[list[Path] | None, Option(help="A YAML file of settings, applied over the preset.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting, applied last.")]
Splits = Annotated[LocationArgument | None, Option(parser=path, help="A table with the columns fold, subject, split.")]
Cropped = Annotated[bool, Option("--cropped", help="The images are already tight crops: skip face detection.")]
Case = Annotated[str | None, Option(help="A case reference, for the audit log.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]


def open_database() -> Database:
    """Open the gallery's database without importing the matcher, which would double the start-up time."""
    from hfr_core.gallery.database.connection import Database

    return Database(Workspace.from_environment())


def parse_settings(preset: Preset, params: Params, assignments: Assignments, cropped: bool = False) -> Settings:
    (settings,) = parse_preset_settings([preset] if preset else None, params, assignments, cropped).values()
    return settings


def parse_preset_settings(
    presets: Presets, params: Params, assignments: Assignments, cropped: bool = False
) -> dict[str, Settings]:
    """Return the settings of each preset. If any has `compute.gpus=0`, hide the GPUs from this process."""
    from hfr_core.config.overrides import load_preset_settings

    overrides = {"faces.cropped": True} if cropped else None
    preset_settings = load_preset_settings(presets or [DEFAULT_PRESET], params or (), assignments or (), overrides)
    if any(settings.compute.gpus == 0 for settings in preset_settings.values()):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return preset_settings
