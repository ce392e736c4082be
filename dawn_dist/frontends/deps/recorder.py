"""Turns what an import did to files, variables and modules into `Reads`. `tracing` and `lookups` are its sources."""

import dataclasses
import os
import re
import secrets
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from dawn_dist.errors import OutdatedError
from dawn_dist.frontends.deps import installed, lookups, reads
from dawn_dist.frontends.deps.accesses import Accesses
from dawn_dist.frontends.deps.installed import Distribution, Owner
from dawn_dist.frontends.deps.lookups import LookupKind
from dawn_dist.frontends.deps.reads import Found, Modules, ModuleSearch, Package, PathState, Reads, Variable
from dawn_dist.frontends.deps.tracing.events import Access, Event, TraceReport
from dawn_dist.frontends.deps.tracing.session import Session, UntraceableError, untraced

_INCIDENTAL = re.compile(
    r"HOME|USER(NAME)?|LOGNAME|LNAME|PATH|PWD|TMPDIR|TE?MP|XDG_.*|LANG(UAGE)?|LC_.*|TERM|COLUMNS|LINES|.*COLOR.*|CI"
    r"|PYTHONPATH|PYTEST_.*|HF_.*|HUGGINGFACE_.*|.*_VISIBLE_DEVICES|.*_NUM_THREADS|G?OMP_.*"
)
"""Where and for whom a process runs. Frameworks ask, to place their caches and threads and to format their messages, so
these count only when they are read for the user's code."""
_NOT_SEARCHED = {"dawn_dist", "__main__", "__mp_main__"}

_started_ns = time.time_ns()
_loaded: dict[str, Distribution] = {}
_covered: set[str] = set()
_stamps: dict[str, object] = {}
"""The distributions that this process has loaded, their module files, and the stamps that they had then."""


def prepare_recording() -> None:
    """Notes the state of the modules that are loaded, or raises if any has changed since an earlier call."""
    files, modules = _module_files(), _modules(set(), set())
    used, loose = _owners(files, installed.distributions().values())
    stamps: dict[str, object] = {f"the package {each.name}": each.contents.stamp for each in used}
    stamps |= {path: reads.look(path) for path in loose}
    for folder in reads.search_path(is_remote=False):
        stamps[folder] = modules.offered(folder, reads.folder_names(folder))
    for name, stamp in stamps.items():
        if _stamps.setdefault(name, stamp) != stamp:
            raise OutdatedError(f"{name} changed after it was loaded")
    for each in used:
        _ = _loaded.setdefault(each.name, each).edits
    _covered.update(files - loose)


class Recorder:
    """Follows this process from its making on. A process can have only one, after `prepare_recording`."""

    def __init__(self, search_path: Sequence[str] | None = None) -> None:
        """`search_path` is the driver's, on a cluster."""
        self._lookups = lookups.watch()
        # Libraries set variables as they load, which the process that decides on reuse would not have.
        self._environment = _initial_environment()
        self._is_remote = search_path is not None
        self._search_path = reads.search_path(is_remote=False) if search_path is None else list(search_path)
        self._distributions = installed.distributions() | _loaded
        self._site_modules, self._path_hooks = installed.module_names(), installed.path_hooks()
        self._started_ns = time.time_ns()
        self._lookups.begin_import()
        self._session: Session | None = None
        self._unrepeatable: str | None = None

    def trace(self, placeholders: Iterable[str] = ()) -> str | None:
        """Starts to follow system calls. Where that cannot be done, it gives the reason."""
        try:
            self._session = Session(installed.site_folders(), placeholders)
        except UntraceableError as error:
            self._unrepeatable = _untraceable(error)
        return self._unrepeatable

    def finish(self, hub_commit: str | None, also_read: Iterable[PathState] = ()) -> Reads:
        report = self._report()
        with untraced():
            accesses = Accesses(report, also_read)
            self._lookups.add_from_forks(accesses.notes)
            modules = _modules(self._lookups.names[LookupKind.MODULE], self._lookups.names[LookupKind.SUBMODULE])
            packages, entries = self._files(accesses)
            has_all = accesses.has_all_variables or bool(self._lookups.names[LookupKind.ALL_VARIABLES])
            salt = secrets.token_hex(16)
            return Reads(
                entries,
                packages,
                self._variables(accesses.variables, salt, has_all=has_all),
                modules.offering(self._search_path),
                hub_commit,
                self._unrepeatable or accesses.unknown or self._clock(),
                salt,
                has_all,
                modules=modules,
                uninstalled=tuple(sorted(set(modules.names) - self._site_modules)),
                searches=self._searches(modules, accesses),
                path_hooks=self._path_hooks,
                is_remote=self._is_remote,
                ages=accesses.ages(entries),
            )

    def _clock(self) -> str | None:
        lines = self._lookups.names[LookupKind.CLOCK]
        return f"it asks for the date or the time of day, at {min(lines)}" if lines else None

    def _report(self) -> TraceReport:
        try:
            return self._session.report() if self._session else TraceReport([], {})
        except UntraceableError as error:
            return TraceReport([Event(Access.UNKNOWN, _untraceable(error))], {})

    def _files(self, accesses: Accesses) -> tuple[tuple[Package, ...], tuple[PathState, ...]]:
        """A package stands for all its files, which are thousands, and lie elsewhere on another machine."""
        # Looking at a file is slow under the tracer, and `_loaded` already stands for these.
        for path in _module_files() - _covered:
            accesses.add_module(path)
        every = self._distributions.values()
        used, loose = _owners(accesses.paths(), every, accesses.absent())
        packages = {each.name: self._package(each) for each in (*_loaded.values(), *used)}
        for each in every:
            if each.name not in packages and accesses.was_read(str(Path(each.manifest).with_name("METADATA"))):
                packages[each.name] = _version_only(each)
        return tuple(packages[name] for name in sorted(packages)), accesses.entries(loose)

    def _package(self, distribution: Distribution) -> Package:
        since = _started_ns if distribution.name in _loaded else self._started_ns
        if since < distribution.contents.changed_ns <= time.time_ns():
            self._unrepeatable = f"the package {distribution.name} changed while it was in use"
        return dataclasses.replace(
            _version_only(distribution), stamp=distribution.contents.stamp, edits=distribution.edits
        )

    def _variables(self, native: set[str], salt: str, *, has_all: bool) -> tuple[Variable, ...]:
        by_model = self._lookups.names[LookupKind.MODEL_VARIABLE]
        by_frameworks = self._lookups.names[LookupKind.VARIABLE]
        names = {name for name in by_frameworks | native if not _INCIDENTAL.fullmatch(name)}
        names |= set(self._environment if has_all else ())
        names = (by_model - reads.IGNORED_VARIABLES) | reads.passed_on(names)
        digests = {name: reads.value_digest(name, value) for name, value in self._environment.items()}
        return tuple(Variable(n, reads.salted(n, digests.get(n), salt), n in by_model) for n in sorted(names))

    def _searches(self, modules: Modules, accesses: Accesses) -> tuple[ModuleSearch, ...]:
        folders = sorted(self._lookups.listings.items())
        return tuple(
            ModuleSearch(folder, modules.offered(folder, accesses.names_for_next_time(folder, names)))
            for folder, names in folders
            if not accesses.is_temporary(folder)
        )


def _initial_environment() -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, equals, value in pairs if equals}


def _untraceable(error: UntraceableError) -> str:
    return f"what it reads is unknown, because it could not be traced ({error})"


def _version_only(distribution: Distribution) -> Package:
    manifest = PathState(distribution.manifest, Found.FILE, distribution.manifest_stamp, distribution.fingerprint)
    return Package(distribution.name, distribution.version, manifest)


def _modules(top_level: set[str], in_packages: set[str]) -> Modules:
    """The modules that were looked for, and all that are loaded."""
    loaded = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items()) if "." not in name}
    ordinary = {name for name, members in loaded.items() if members.get("__file__")} | set(sys.builtin_module_names)
    names = (loaded.keys() | top_level | in_packages) - _NOT_SEARCHED
    return Modules(tuple(sorted(names)), tuple(sorted((names - ordinary) | in_packages)))


def _module_files() -> set[str]:
    """Of libraries and of the user's. The process's main module is Dawn's."""
    modules = [module for name, module in list(sys.modules.items()) if name not in _NOT_SEARCHED]
    # Not `getattr`: lazy modules import things when asked for an attribute.
    files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
    paths = (file for file in files if isinstance(file, str) and file.startswith(os.sep))
    return {path for path in paths if installed.owner(path) in (Owner.USER, Owner.LIBRARY)}


def _owners(
    paths: set[str], distributions: Iterable[Distribution], absent: Iterable[str] = ()
) -> tuple[list[Distribution], set[str]]:
    """The distributions that cover any of `paths`, and the paths that none covers."""
    by_root: dict[str | None, set[str]] = {}
    for path in paths:
        by_root.setdefault(installed.root(path), set()).add(path)
    used, loose, absent = [], set(paths), set(absent)
    for each in distributions:
        near = (path for root in each.roots() & by_root.keys() for path in by_root[root])
        if covered := {path for path in near if each.covers(path, exists=path not in absent)}:
            used.append(each)
            loose -= covered
    return used, loose
