"""Reading a stored JSON document whose `format` field is a version number."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from zipfile import BadZipFile

from safetensors import SafetensorError

from hfr_core.errors import HfrError
from hfr_core.storage.locations import Location

MALFORMED_DATA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, EOFError, BadZipFile, SafetensorError)


class StoredFormat(NamedTuple):
    """A kind of stored document, named `name` in error messages."""

    name: str
    version: int  # the latest version, which this release writes
    remedy: str  # appended to the error message for a damaged file

    @contextmanager
    def parse(self, path: Location, content: bytes, decode: Callable[[bytes], Any] = json.loads) -> Iterator[Any]:
        """Yield the document in `content`, which was read from `path`. A newer format raises `HfrError`.

        So does malformed data or a missing companion file, here or in the block that interprets the document.
        """
        try:
            document = decode(content)
            if type(version := document["format"]) is not int or version < 1:
                raise ValueError(f"invalid format {version!r}")
            if version > self.version:
                raise HfrError(f"{path} has {self.name} format {version}; upgrade hfr to read it.")
            yield document
        except HfrError:
            raise
        except (*MALFORMED_DATA_ERRORS, FileNotFoundError, RecursionError):
            raise HfrError(f"{path} is damaged. {self.remedy}") from None
