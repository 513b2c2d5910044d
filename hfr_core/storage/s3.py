"""Paths in an S3-compatible object store, accessed through pyarrow."""

import errno
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from hfr_core.errors import HfrError, StoreError

S3_SCHEME = "s3://"
AWS_VARIABLES = {
    "endpoint_override": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "access_key": ("AWS_ACCESS_KEY_ID",),
    "secret_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
}
MAX_REQUEST_ATTEMPTS = 6  # spread over about 30 seconds
AWS_ERROR_MARKER = "AWS Error "  # occurs in the message of every failed request
MAX_READ_ATTEMPTS = 20  # for an object that is replaced during each read
ConnectionOptions = tuple[tuple[str, str], ...]


@dataclass(frozen=True, order=True, slots=True)
class S3Path:
    """An S3 object or prefix, with the subset of the `Path` interface that hfr uses.

    `access` holds the endpoint and credentials, so that a worker with a different environment cannot send face data to
    another store.
    """

    key: PurePosixPath  # starts with the bucket name
    access: ConnectionOptions = field(repr=False)

    def __str__(self) -> str:
        return f"{S3_SCHEME}{self.key}"

    def __truediv__(self, part: str) -> "S3Path":
        return replace(self, key=PurePosixPath(os.path.normpath(self.key / part)))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "S3Path":
        return replace(self, key=self.key.parent)

    def with_suffix(self, suffix: str) -> "S3Path":
        return replace(self, key=self.key.with_suffix(suffix))

    def absolute(self) -> "S3Path":
        return self

    resolve = absolute

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        """Do nothing: a prefix exists as soon as it contains an object."""

    def is_file(self) -> bool:
        with self._open_file_system() as file_system:
            return bool(file_system.get_file_info(str(self.key)).is_file)

    def glob(self, pattern: str) -> "list[S3Path]":
        """Return the objects that match `pattern`. Prefixes are not returned."""
        from pyarrow.fs import FileSelector

        with self._open_file_system() as file_system:
            entries = file_system.get_file_info(
                FileSelector(str(self.key), allow_not_found=True, recursive="/" in pattern)
            )
        keys, depth = (PurePosixPath(entry.path) for entry in entries if entry.is_file), pattern.count("/")
        return [replace(self, key=key) for key in keys if key.match(pattern) and key.parents[depth] == self.key]

    @contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        """Yield a seekable file for reading. Each read is a separate request."""
        with self._open_file_system() as file_system:
            file = file_system.open_input_file(str(self.key))
        try:
            with file:
                yield file
        except OSError as error:  # also raised for a damaged Parquet file
            raise (self._create_store_error(error) if AWS_ERROR_MARKER in str(error) else error) from None

    def read_with[Result](self, read: Callable[[Any], Result]) -> Result:
        """Return `read(file)` for one version of the object.

        The size comes from a HEAD request and the bytes from later GET requests, so the result, or the exception,
        counts only if a second HEAD request finds the same version.
        """
        for _ in range(MAX_READ_ATTEMPTS):
            with self.open("rb") as file:
                version = file.metadata()
                try:
                    result = read(file)
                except Exception:
                    if self._get_version() == version:
                        raise
                else:
                    if self._get_version() == version:
                        return result
        raise StoreError(f"{self} was replaced during each of {MAX_READ_ATTEMPTS} reads. Run the command again.")

    def _get_version(self) -> dict[str, bytes]:
        """Return the object's headers, which include its ETag, size and modification time."""
        with self.open("rb") as file:
            return file.metadata()

    def read_bytes(self) -> bytes:
        return self.read_with(lambda file: file.read())

    def write_bytes(self, content: bytes | memoryview) -> None:
        """Upload `content` atomically.

        The upload runs in a worker thread: in the main thread, Ctrl-C would close the stream and store a partial
        object.
        """

        def upload_content() -> None:
            with (
                self._open_file_system() as file_system,
                file_system.open_output_stream(str(self.key), compression=None) as stream,
            ):
                stream.write(content)

        with ThreadPoolExecutor(1) as executor:
            executor.submit(upload_content).result()

    def unlink(self, missing_ok: bool) -> None:
        with suppress(FileNotFoundError), self._open_file_system() as file_system:
            file_system.delete_file(str(self.key))

    @contextmanager
    def _open_file_system(self) -> Iterator[Any]:
        """Yield the file system.

        Failures become `StoreError`, so they are never taken for a missing or damaged file.
        """
        try:
            yield _get_file_system(self.access)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except OSError as error:
            raise self._create_store_error(error) from None

    def _create_store_error(self, error: OSError) -> StoreError:
        remedy = "Check the bucket, AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        cause = str(error).rpartition(AWS_ERROR_MARKER)[2].rstrip(".")
        return StoreError(f"{S3_SCHEME}{self.key.parts[0]} cannot be used: {cause}. {remedy}")


def parse_s3_url(url: str) -> S3Path:
    """Parse `s3://BUCKET/KEY`, and read the endpoint and credentials from the `AWS_*` environment variables."""
    if not url.startswith(S3_SCHEME) or not (key := url.removeprefix(S3_SCHEME).strip("/")):
        raise HfrError(f"{url} is neither a path nor s3://BUCKET/KEY.")
    options = {option: next(filter(None, map(os.environ.get, names)), "") for option, names in AWS_VARIABLES.items()}
    if any(options[option] for option in ("access_key", "secret_key", "session_token")):
        missing = [AWS_VARIABLES[option][0] for option in ("access_key", "secret_key") if not options[option]]
        if missing:
            raise StoreError(f"The credentials for {url} are incomplete. Set {' and '.join(missing)}.")
    return S3Path(PurePosixPath(key), tuple((option, value) for option, value in options.items() if value))


@cache
def _get_file_system(access: ConnectionOptions) -> Any:
    os.environ.setdefault(
        "AWS_EC2_METADATA_DISABLED", "true"
    )  # stops the client from querying the EC2 metadata service
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    retry_options = {
        "retry_strategy": AwsStandardS3RetryStrategy(MAX_REQUEST_ATTEMPTS),
        "connect_timeout": 10,
        "request_timeout": 60,
    }
    return S3FileSystem(**dict(access), **retry_options, allow_delayed_open=True)
