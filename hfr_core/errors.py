"""Errors that the user can correct, and helpers for their messages, which name the cause and the remedy."""

from collections.abc import Sequence
from importlib.util import find_spec


class HfrError(ValueError):
    """Invalid input, settings or state. The command line shows it without a traceback."""


class RequestError(HfrError):
    """The request is invalid; the gallery itself is intact."""


class NotFoundError(RequestError):
    """The requested subject or photo does not exist."""


class ImageError(RequestError):
    """One image yields no usable face. The other images in its batch are unaffected."""


class StoreError(HfrError):
    """The object store is unreachable or rejects a request."""


def format_list(heading: str, problems: Sequence[str], max_lines: int = 200) -> str:
    """Return `heading` followed by one indented line per problem, truncated after `max_lines` lines."""
    overflow = [f"and {len(problems) - max_lines} more"] if len(problems) > max_lines else []
    return "\n  ".join([f"{heading}:", *problems[:max_lines], *overflow])


def replace_surrogates(text: str) -> str:
    """Return `text` with `?` for each lone surrogate, as in a file name that is not valid UTF-8."""
    return text.encode(errors="replace").decode()


def require_package(package: str, extra: str, requester: str = "This model") -> None:
    """Raise `HfrError` unless `package` is installed. `extra` is the optional dependency group that provides it."""
    if not find_spec(package):
        command = f'pip install ".[{extra}]"'
        raise HfrError(
            f"{requester} needs {package}. In hfr's source directory, run: {command} (with uv: uv {command})"
        )
