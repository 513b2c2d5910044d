"""The registries that map a `kind` in the settings to its feature or scorer class.

Classes are imported on first use. A built-in kind is the name of a module in the registry's package. Any other kind
is registered directly, or is the name of an entry point in the registry's group.
"""

import hashlib
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hfr_core.errors import HfrError

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Component:
    """The default storage of a feature or scorer: each dataclass field after `settings` is an array to be saved."""

    settings: Any

    @classmethod
    def load(cls, settings: Any, arrays: "dict[str, np.ndarray]") -> Self:
        return cls(settings, **arrays)

    def get_arrays(self) -> "dict[str, np.ndarray]":
        names = [field.name for field in fields(self)]
        for name in vars(self).keys() - names:
            if not isinstance(getattr(type(self), name, None), cached_property):
                raise HfrError(
                    f"{type(self).__name__}.{name} would not be saved with the matcher. Make the class a dataclass "
                    "with that field, or make the attribute a functools.cached_property."
                )
        return {name: getattr(self, name) for name in names[1:]}


class Registration(NamedTuple):
    implementation: Any
    is_plugin: bool
    source_hash: str | None  # of a plugin as it was imported; None if it is built in or has no source file

    @property
    def is_cacheable(self) -> bool:
        """Whether cache keys can identify the running code. Not for a notebook's class, or one edited since import."""
        if not self.is_plugin:
            return True
        return self.source_hash is not None and self.source_hash == _compute_source_hash(self.implementation)


class Registry:
    """The classes of one `role`, "feature" or "scorer", by kind."""

    def __init__(self, role: str, package: str, entry_point_group: str) -> None:
        self.role, self.package, self.entry_point_group = role, package, entry_point_group
        self._registrations: dict[str, Registration] = {}

    def register[Class: type](self, kind: str, protocol: type) -> Callable[[Class], Class]:
        """Return a decorator for a class of `protocol`. It replaces a plugin of the same `kind`, but no built-in."""

        def register_class(cls: Class) -> Class:
            members = {name for name in (*vars(protocol), *protocol.__annotations__) if not name.startswith("_")}
            missing = {name for name in members if not hasattr(cls, name)} | getattr(cls, "__abstractmethods__", set())
            if missing:
                raise HfrError(f"The {self.role} {cls.__name__} must define: {', '.join(sorted(missing))}.")
            is_plugin = not cls.__module__.startswith(f"{self.package}.")
            if is_plugin and self._is_builtin(kind):
                raise HfrError(f"{cls.__module__} cannot register the {self.role} kind {kind!r}, which is built in.")
            self._registrations[kind] = Registration(cls, is_plugin, _compute_source_hash(cls) if is_plugin else None)
            return cls

        return register_class

    def get_class(self, kind: str) -> Any:
        return self.get_registration(kind).implementation

    def get_registration(self, kind: str) -> Registration:
        """Return the registration of `kind`. No other plugin is imported, so a broken one has no effect."""
        if not isinstance(kind, str) or not (kind in self._registrations or self._is_builtin(kind)):
            self._load_plugin(kind)
        return self._registrations[kind]

    def list_kinds(self) -> list[str]:
        """Return the built-in, registered and installed kinds. Plugins are not imported."""
        from importlib.metadata import entry_points

        builtin_kinds = set(filter(self._is_builtin, self._is_package_by_module))
        return sorted(builtin_kinds | self._registrations.keys() | entry_points(group=self.entry_point_group).names)

    @cached_property
    def _is_package_by_module(self) -> dict[str, bool]:
        return {module.name: module.ispkg for module in pkgutil.iter_modules(import_module(self.package).__path__)}

    def _is_builtin(self, kind: str) -> bool:
        """Import the module named `kind`, if any. A subpackage has its class in the module named after the role."""
        if kind in self._is_package_by_module:
            import_module(f"{self.package}.{kind}" + (f".{self.role}" if self._is_package_by_module[kind] else ""))
        return kind in self._registrations and not self._registrations[kind].is_plugin

    def _load_plugin(self, kind: str) -> None:
        from importlib.metadata import entry_points

        group = self.entry_point_group
        candidates = {point.value: point for point in entry_points(group=group) if point.name == kind}
        if not candidates:
            raise HfrError(
                f"There is no {self.role} kind {kind!r}. Choose from: {', '.join(self.list_kinds())}. "
                f"If it is a plugin, install the package that provides it in the entry-point group {group}."
            )
        description = f"The {self.role} plugin {kind!r} ({' and '.join(candidates)}, entry-point group {group})"
        if len(candidates) > 1:
            raise HfrError(f"{description} is provided by several packages. Uninstall all but one.")
        try:
            candidates.popitem()[1].load()
        except Exception as error:  # importing third-party code can raise anything
            self._registrations.pop(kind, None)
            raise HfrError(f"{description} cannot be imported: {type(error).__name__}: {error}") from error
        if kind not in self._registrations:
            raise HfrError(f'{description} registers no such kind. Add @register_{self.role}("{kind}") to its class.')


def _compute_source_hash(cls: type) -> str | None:
    """Return a hash of the Python files in the top-level package or module of `cls`, or None if it has none."""
    module = sys.modules.get(cls.__module__.partition(".")[0])
    paths = [path for directory in getattr(module, "__path__", ()) for path in sorted(Path(directory).rglob("*.py"))]
    paths = [path for path in paths or [Path(getattr(module, "__file__", None) or "")] if path.is_file()]
    digests = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(digests).hexdigest()[:24] if paths else None


FEATURES = Registry("feature", "hfr_core.features", "hfr.features")
SCORERS = Registry("scorer", "hfr_core.scorers", "hfr.scorers")
