"""Atomic file writes, to a local directory or an object store."""

import io
import json
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from hfr_core.storage.locations import Location, S3Path

TEMP_FILE_PATTERN = ".*.part"  # matches the temporary files that a killed writer leaves behind
MIN_UNCACHED_BYTES = 8192  # per write; a portrait has 62,208 bytes
FileContent = bytes | str | Callable[[BinaryIO], None]  # the content, or a function that writes it


@contextmanager
def open_atomic(path: Location, bulk: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only if the block completes. `bulk` keeps the data out of the page cache."""
    if isinstance(path, S3Path):
        yield (content := io.BytesIO())
        return path.write_bytes(content.getbuffer())
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with _UncachedWriter(io.FileIO(temp_path, "w"), MIN_UNCACHED_BYTES) if bulk else temp_path.open("wb") as file:
            yield file
            _sync_file(file)
        temp_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temp_path)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temp_path.unlink(missing_ok=True)


class _UncachedWriter(io.BufferedWriter):
    """A writer that starts writeback after each large write and drops the pages that are already on disk.

    fsync then has little to wait for, and reusing the pages is four times as fast as filling the page cache.
    """

    def write(self, content: Any) -> int:
        if (byte_count := super().write(content)) > MIN_UNCACHED_BYTES and sys.platform == "linux":
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return byte_count


def write_files(contents: Mapping[Location, FileContent]) -> None:
    """Write all files to temporary paths, then rename them in the order of `contents`.

    A full disk therefore leaves the previous version of every file intact.
    """
    paths = list(contents)
    with ExitStack() as stack:
        for path, content in reversed(list(contents.items())):
            file = stack.enter_context(open_atomic(path))
            if callable(content):
                content(file)
            else:
                file.write(content.encode() if isinstance(content, str) else content)
            if isinstance(path, Path) and path != paths[0]:  # `open_atomic` syncs the first before any rename
                _sync_file(file)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_file(path: Location, content: FileContent) -> None:
    write_files({path: content})


def write_json(path: Location, document: Any) -> None:
    write_file(path, format_json(document))


def format_json(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
