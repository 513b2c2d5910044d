"""Conversion of exceptions and library messages to the text that the command line shows."""

import errno
import json
import re
import shlex
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hfr_core.errors import HfrError
from hfr_core.storage.workspace import Workspace

MIN_FREE_BYTES = 16 * 2**20
DISK_FULL_MESSAGE = "The disk of {} is full. Previously stored data is intact; free some space and rerun the command."

# The command-line equivalent of each library parameter that a message may name.
PARAMETER_FLAGS = {
    "against": "--against",
    "audit_export": "--audit",
    "by": "--by",
    "case": "--case",
    "cropped": "--cropped",
    "distractors": "--distractors",
    "embeddings": "--embeddings",
    "faces": "--faces",
    "host": "--host",
    "landmark_error": "--landmark-error",
    "lists": "--list",
    "manifest": "MANIFEST",
    "model": "--model",
    "name": "--name",
    "out": "--out",
    "patterns": "--pattern",
    "photo_probes": "--photo-probes",
    "port": "--port",
    "preset": "--preset",
    "scores": "--scores",
    "settings": "--set",
    "splits": "--splits",
    "sweep": "--sweep",
    "train": "--train",
    "unmated": "--unmated",
    "warp": "--warp",
}
PARAMETER_PATTERN = re.compile(rf"`({'|'.join(PARAMETER_FLAGS)})=([^`\n]*)`")
SINGLE_SETTING_PATTERN = re.compile(r'\{"([^"]+)": *(.+)\}')


def translate_parameters(text: str) -> str:
    """Replace the backticked library parameters in `text` with command-line flags.

    `splits=` becomes --splits, `cropped=True` --cropped, `preset="dvg"` --preset dvg, and
    `settings={"skip_failed": true}` --set skip_failed=true. Names outside `PARAMETER_FLAGS` are left unchanged.
    """
    return PARAMETER_PATTERN.sub(lambda match: _format_flag(*match.groups()), text)


def _format_flag(parameter: str, literal: str) -> str:
    flag = PARAMETER_FLAGS[parameter]
    if literal in ("", "True"):
        return flag
    if parameter == "settings" and (setting := SINGLE_SETTING_PATTERN.fullmatch(literal)):
        return f"{flag} {setting[1]}={_format_value(setting[2])}"
    return f"{flag} {_format_value(literal)}"


def _format_value(literal: str) -> str:
    """Return a JSON or Python literal as one shell word. A placeholder, such as FILE, is returned unchanged."""
    try:
        value = json.loads(literal)
    except ValueError:
        return literal
    return shlex.quote(value if isinstance(value, str) else literal)


def explain_error(error: Exception) -> str | None:
    """Return the message for an error that the user can correct, or None for a bug, which needs its traceback."""
    if isinstance(error, HfrError):
        return translate_parameters(str(error))
    if isinstance(error, MemoryError):
        return f"The machine is out of memory. {error}".strip()
    if isinstance(error, OSError) and error.filename:
        if error.errno in (errno.EEXIST, errno.ENOTDIR):
            return f"{error.filename} cannot be used as a directory: it or one of its parents is a file."
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return DISK_FULL_MESSAGE.format(error.filename) if is_full else f"{error.filename}: {error.strerror}."
    if isinstance(error, shutil.Error):  # `copytree` raises it with a list of (source, destination, reason)
        return str(error.args[0][0][-1]) if isinstance(error.args[0], list) else str(error)
    if message := diagnose_full_disk():
        return message if isinstance(error, OSError) else f"{message} ({type(error).__name__})"
    return str(error) if isinstance(error, OSError) else None


def diagnose_full_disk() -> str | None:
    """Return a message if the disk of the workspace or of the temporary directory is full.

    The free space is checked directly, because MLflow, Prefect and Ray each fail differently on a full disk.
    """
    with suppress(OSError, HfrError):
        for directory in (Path(tempfile.gettempdir()), Workspace.from_environment().root):
            if shutil.disk_usage(directory).free < MIN_FREE_BYTES:
                return DISK_FULL_MESSAGE.format(directory)
    return None
