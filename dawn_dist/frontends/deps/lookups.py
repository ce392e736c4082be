"""The variables and modules that Python code asks for. Both are answered from memory, so no system call shows them."""

import importlib.machinery
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, ItemsView, Iterable, Iterator, Sequence, ValuesView
from contextlib import contextmanager
from enum import StrEnum, auto
from functools import cache, partial, wraps
from types import CodeType, FrameType
from typing import Any

from dawn_dist.frontends.deps import clock
from dawn_dist.frontends.deps.installed import Owner, owner
from dawn_dist.frontends.deps.tracing.events import folder_names
from dawn_dist.frontends.deps.tracing.session import note, untraced

_WHOLESALE = (ItemsView.__iter__.__code__, ValuesView.__iter__.__code__, type(os.environ).copy.__code__)


class LookupKind(StrEnum):
    VARIABLE = auto()
    MODEL_VARIABLE = auto()
    """It was read while the user's code was running, by it or by a library that it called."""
    ALL_VARIABLES = auto()
    CLOCK = auto()
    """A line of the user's that asked for the time."""
    MODULE = auto()
    SUBMODULE = auto()
    """The last part of a name that was looked for in a package of the user's."""
    FOLDER = auto()
    """One of the user's, in which modules were looked for."""


class Lookups:
    def __init__(self) -> None:
        self.names: dict[LookupKind, set[str]] = {kind: set() for kind in LookupKind}
        self.listings: dict[str, frozenset[str]] = {}
        """What each folder held when it was first searched."""
        self._pid: int | None = None

    def begin_import(self) -> None:
        self._pid = os.getpid()
        # A framework's own libraries go through the environment as they load, for their settings by prefix.
        self.names[LookupKind.ALL_VARIABLES].clear()
        self.names[LookupKind.FOLDER].clear()
        self.listings.clear()
        self._search(sys.path)
        clock.watch(partial(self.add, LookupKind.CLOCK))

    def add(self, kind: LookupKind, name: str = "") -> None:
        if name in self.names[kind]:
            return
        self.names[kind].add(name)
        if self._pid not in (None, os.getpid()):
            note(json.dumps([kind, name]))  # A fork's memory ends with it.
        elif kind is LookupKind.FOLDER:
            with untraced():
                self.listings[name] = folder_names(name)

    def add_from_forks(self, notes: Iterable[str]) -> None:
        for kind, name in map(json.loads, notes):
            self.add(LookupKind(kind), name)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """As the first finder of `sys.meta_path`, it hears of each import, and finds nothing."""
        if self._search(sys.path if path is None else path) or path is None:
            self.add(LookupKind.MODULE if path is None else LookupKind.SUBMODULE, name.rpartition(".")[2])

    def _search(self, path: Sequence[str]) -> bool:
        """Whether any of these folders is the user's."""
        folders = (os.path.abspath(entry) for entry in path if isinstance(entry, str))  # noqa: PTH100
        own = [folder for folder in folders if owner(folder) is Owner.USER]
        for folder in own:
            self.add(LookupKind.FOLDER, folder)
        return bool(own)


@cache
def watch() -> Lookups:
    """From the first call on, for the rest of the process's life and in its forks."""
    lookups = Lookups()
    sys.meta_path.insert(0, lookups)
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__

    def get_variable(self: object, name: object) -> object:
        # The values of a copy, or of a loop over them all, are covered by `ALL_VARIABLES`.
        if isinstance(name, str | bytes) and sys._getframe(1).f_code not in _WHOLESALE:
            lookups.add(LookupKind.MODEL_VARIABLE if _is_in_model() else LookupKind.VARIABLE, os.fsdecode(name))
        return get(self, name)

    def list_variables(self: object) -> Iterator[object]:
        lookups.add(LookupKind.ALL_VARIABLES)
        names: Iterator[object] = iterate(self)
        return names

    environ.__getitem__, environ.__iter__ = get_variable, list_variables
    # These two list a whole folder to find one name. Only the names that were asked for are inputs.
    _wrap(importlib.machinery.FileFinder, "_fill_cache", _untraced)
    _wrap(vars(importlib.metadata)["FastPath"], "children", _untraced)
    _wrap(importlib.machinery.SourceFileLoader, "get_code", _from_source)
    return lookups


@contextmanager
def ignoring_variables() -> Iterator[None]:
    """For a download, whose proxy and token do not shape the model."""
    lookups = watch()
    before = set(lookups.names[LookupKind.VARIABLE])
    try:
        yield
    finally:
        lookups.names[LookupKind.VARIABLE] = before


def _is_in_model() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame and (whose := owner(frame.f_code.co_filename)) is not Owner.DAWN:
        if whose is Owner.USER:
            return True
        frame = frame.f_back
    return False


def _wrap(holder: type, name: str, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    setattr(holder, name, wraps(getattr(holder, name))(wrapper(getattr(holder, name))))


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: object) -> object:
        with untraced():
            return function(*arguments)

    return call


def _from_source(get_code: Callable[..., CodeType | None]) -> Callable[..., CodeType | None]:
    """Bytecode is trusted while its source has the same size and the same second, which an edit can keep."""

    def compile_users_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        if owner(loader.path) is Owner.USER:
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return get_code(loader, name)

    return compile_users_code
