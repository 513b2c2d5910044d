"""Bounded reads of binary file objects."""

import errno
from typing import Any

CHUNK_BYTES = 2**24


def read_stream(file: Any, max_bytes: int) -> bytes:
    """Return the content of a binary file object. Raise OSError if it exceeds `max_bytes`.

    A seekable file is read from its start, and its position is restored. Any other is read from its position.
    """
    position = file.tell() if hasattr(file, "seekable") and file.seekable() else None
    chunks, size = [], 0
    try:
        if position is not None:
            file.seek(0)
        while chunk := file.read(min(CHUNK_BYTES, max_bytes + 1 - size)):  # a raw stream may return fewer bytes
            chunks.append(chunk)
            if (size := size + len(chunk)) > max_bytes:
                raise OSError(errno.EFBIG, f"its size exceeds the limit of {max_bytes:,} bytes")
    finally:
        if position is not None:
            file.seek(position)
    return b"".join(chunks)
