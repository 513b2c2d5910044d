"""Operations on a `Location`, which is a local path or an S3 path."""

import errno
import os
import re
import stat
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hfr_core.storage.s3 import S3Path, parse_s3_url

Location = Path | S3Path


def parse_location(name: "str | os.PathLike[str] | S3Path") -> Location:
    """Return an `S3Path` for `s3://BUCKET/KEY` and a `Path` for a path. Any other URL raises `HfrError`."""
    if isinstance(name, S3Path):
        return name
    if not (isinstance(name, str) and re.match(r"(?i)s3:|[a-z0-9]+://", name)):
        return Path(name)
    return parse_s3_url(name)


def read_with[Result](path: Location, read: Callable[[Any], Result]) -> Result:
    """Return `read(file)` for a seekable binary file that a concurrent replacement of `path` does not affect."""
    if isinstance(path, S3Path):
        return path.read_with(read)
    with path.open("rb") as file:
        return read(file)


def read_bounded(path: Location, max_bytes: int) -> bytes:
    """Return the content of `path`. Raise OSError, before any read, unless it is a regular file within `max_bytes`."""

    def read_content(file: Any) -> bytes:
        if (size := file.seek(0, os.SEEK_END)) > max_bytes:
            raise OSError(errno.EFBIG, f"its size of {size:,} bytes exceeds the limit of {max_bytes:,}")
        file.seek(0)
        return file.read()

    if isinstance(path, Path) and not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would block
        raise OSError(errno.EINVAL, "not a regular file")
    return read_with(path, read_content)


def is_file(path: Location) -> bool:
    """Return whether `path` is a regular file. Unlike `Path.is_file`, this raises on any error but absence."""
    if isinstance(path, S3Path):
        return path.is_file()
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def list_files(directory: Location, pattern: str) -> list[Location]:
    """Return the files that match the glob `pattern`. Unlike `Path.glob`, this raises on any error but absence."""
    if isinstance(directory, S3Path):
        return [*directory.glob(pattern)]
    name, _, remainder = pattern.partition("/")
    try:
        with os.scandir(directory) as entries:
            matches = [
                Path(entry) for entry in entries if fnmatchcase(entry.name, name) and entry.is_dir() == bool(remainder)
            ]
    except FileNotFoundError:
        return []
    return [file for match in matches for file in (list_files(match, remainder) if remainder else [match])]
