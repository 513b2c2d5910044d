"""Content hashes for cache keys, and checksums that are embedded in files."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from hfr_core.storage.locations import Location

CHECKSUM_PLACEHOLDER = "sha256:" + "0" * 64
_CHECKSUM = re.compile(rb"sha256:([0-9a-f]{64})")
_CANONICAL_JSON = json.JSONEncoder(sort_keys=True)


def compute_sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def compute_content_hash(*parts: Any) -> str:
    """Return a 24-digit hexadecimal hash of the JSON-serializable `parts`."""
    return compute_sha256(_CANONICAL_JSON.encode(parts).encode())[:24]


def fill_checksum(content: bytes) -> bytes:
    """Replace the first CHECKSUM_PLACEHOLDER in `content` with the digest of all of `content`."""
    return content.replace(CHECKSUM_PLACEHOLDER.encode(), f"sha256:{compute_sha256(content)}".encode(), 1)


def verify_checksum(content: bytes) -> bool:
    """Return whether `content` is an unchanged result of `fill_checksum`."""
    if not (match := _CHECKSUM.search(content)):
        return False
    return compute_sha256(content.replace(match[0], CHECKSUM_PLACEHOLDER.encode(), 1)).encode() == match[1]


def read_verified(path: Location) -> bytes | None:
    """Return the content of `path`, or None if it is missing or fails `verify_checksum`."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    return content if verify_checksum(content) else None


@cache
def compute_code_hash(*packages: str) -> str:
    """Return a hash of the source files of `hfr_core` and of the sibling `packages`."""
    directories = (Path(__file__).parents[2] / name for name in ("hfr_core", *packages))
    files = (file for directory in directories for file in sorted(directory.rglob("*.py")))
    return compute_content_hash([compute_sha256(file.read_bytes()) for file in files])
