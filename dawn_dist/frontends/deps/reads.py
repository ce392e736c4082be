"""What an import read, and whether all of it is still the same. `recorder` writes these records."""

import hashlib
import hmac
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dawn_dist.frontends.deps import installed
from dawn_dist.frontends.deps.installed import Distribution
from dawn_dist.frontends.deps.tracing import events
from dawn_dist.frontends.deps.tracing.events import Found as Found
from dawn_dist.frontends.deps.tracing.events import folder_names as folder_names
from dawn_dist.plan.model import Digest

IGNORED_VARIABLES = frozenset(
    {"PYTHONHASHSEED", "ORT_DISABLE_TELEMETRY", "TORCHINDUCTOR_CACHE_DIR", "TF_CPP_MIN_LOG_LEVEL", "TPU_SKIP_MDS_QUERY"}
)
"""Dawn and the frameworks set these for themselves, so they tell only what a process has loaded."""
SECRET = re.compile("SECRET|TOKEN(?!I[SZ]ER)|PASSW|CREDENTIAL|_KEY", re.IGNORECASE)
"""In the name of a variable that holds a secret, or the path of one."""
_SHORTEST_SECRET = 8
_MAY_HOLD_PASSWORD = re.compile(r"PASS|_PWD|AUTH|KEY|(\b|_)(PIN|PW|UR[IL]|DSN)(\b|_)|(?<!NO)_PROXY", re.IGNORECASE)
_OF_THE_SHELL = re.compile(r"_|SHLVL|(OLD)?PWD")
"""Variables that differ from one command to the next, and that no program is given on purpose."""


@dataclass(frozen=True)
class PathState:
    """What was at a path."""

    path: str
    found: Found
    stamp: str = ""
    """Of a file, its size, mtime, ctime and inode. Of a folder, the real path."""
    digest: Digest | None = None
    """Of a file's bytes or a folder's names. None if the import only looked at it from outside."""

    @property
    def changed_ns(self) -> int:
        """A file's ctime."""
        return int(self.stamp.split()[2])

    @property
    def size(self) -> int:
        """Only a file has a size."""
        return int(self.stamp.split()[0])

    @property
    def is_empty_file(self) -> bool:
        return self.found is Found.FILE and not self.size


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    manifest: PathState
    """The installer's list of files and hashes, whose digest is the distribution's fingerprint."""
    stamp: str | None = None
    edits: Digest | None = None
    """These two describe its files, as `Distribution` does. They are None if only its version was asked for."""


@dataclass(frozen=True)
class Variable:
    name: str
    digest: Digest | None
    """Salted, and None if it was unset. The value may be a secret, so it is never stored."""
    by_model: bool = True
    """False if only a framework read it, or a program that was given all of them."""


@dataclass(frozen=True)
class Modules:
    """The names that were looked for, whether they were found or not."""

    names: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    """Those that a folder without `__init__.py` would satisfy, since no ordinary module has."""

    def offered(self, folder: str, members: Iterable[str]) -> tuple[str, ...]:
        """Those of a folder's `members` that an import of one of these would find."""
        wanted, found = frozenset(self.names), []
        for member in sorted(each for each in members if installed.module_name(each) in wanted):
            if Path(folder, member, "__init__.py").is_file():
                found.append(f"{member}/__init__.py")
            elif "." in member or member in self.namespaces:
                found.append(member)
        return tuple(found)

    def offering(self, folders: Iterable[str]) -> tuple[str, ...]:
        """An archive counts whatever it holds."""
        return tuple(each for each in folders if Path(each).is_file() or self.offered(each, folder_names(each)))


@dataclass(frozen=True)
class ModuleSearch:
    """A folder of the user's in which modules were looked for."""

    folder: str
    offered: tuple[str, ...]
    """The folder's members that have the name of one of `Reads.modules`."""


@dataclass(frozen=True)
class Reads:
    entries: tuple[PathState, ...] = ()
    packages: tuple[Package, ...] = ()
    variables: tuple[Variable, ...] = ()
    module_folders: tuple[str, ...] = ()
    """Those of `search_path` that offered any of `modules`, in order."""
    hub_commit: str | None = None
    unrepeatable: str | None = None
    """Why this import can never be reused, if it cannot."""
    salt: str = ""
    """The salt of the variables' digests."""
    has_all_variables: bool = False
    """The whole environment was read, so one more variable is a change too."""
    modules: Modules = Modules()
    uninstalled: tuple[str, ...] | None = None
    """The modules that no site folder offered."""
    searches: tuple[ModuleSearch, ...] = ()
    path_hooks: Digest | None = None
    is_remote: bool = False
    """It ran on a cluster, and was given the driver's own search path."""
    shipped: tuple[str, ...] = ()
    """The files that it read from those that the driver had sent."""
    ages: tuple[tuple[str, ...], ...] = ()
    """Of each listed folder, the subfolders and empty files that were looked at, from the oldest to the newest.

    Their times change too often to count as such, but a model may load whichever run is the latest.
    """


@dataclass(frozen=True)
class Setup:
    """What an import would find on one machine at one moment, apart from the user's files. It is never stored."""

    packages: Mapping[str, Distribution]
    variables: Mapping[str, Digest]
    modules: frozenset[str]
    path_hooks: Digest

    @staticmethod
    def here() -> "Setup":
        """A package's files are looked at when they are first asked about."""
        variables = {name: value_digest(name, value) for name, value in os.environ.items()}
        return Setup(installed.distributions(), variables, installed.module_names(), installed.path_hooks())

    @staticmethod
    def for_another_machine() -> "Setup":
        setup = Setup.here()
        for distribution in setup.packages.values():
            _ = distribution.fingerprint, distribution.edits
        return setup

    def differs(self, variable: Variable, salt: str) -> bool:
        return salted(variable.name, self.variables.get(variable.name), salt) != variable.digest


def changed(reads: Reads, setups: Sequence[Setup] = ()) -> str | None:
    """The first thing that differs now, or None if the import is still good. Never touches the network.

    With `setups`, the packages and variables must be those of one of them, and otherwise this machine's.
    """
    if reads.unrepeatable:
        return reads.unrepeatable
    by_machine = (next(_setup_differences(reads, setup), None) for setup in setups or [Setup.here()])
    first = next(by_machine)
    in_setup = first if first and all(by_machine) else None
    return in_setup or next(_file_differences(reads), None) or next(_search_differences(reads), None)


def settled(path: str) -> PathState:
    """Looks at `path`, and returns once every later edit is sure to show."""
    return PathState(path, *events.settled_snapshot(path))


def look(path: str) -> PathState:
    """What is at `path` now, without a digest."""
    return PathState(path, *events.snapshot(path))


def times(path: str) -> tuple[int, int]:
    """The mtime and the ctime."""
    try:
        status = Path(path).stat()
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_ctime_ns


def by_age(paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(paths, key=lambda path: (times(path)[0], path)))


def file_digest(path: str) -> Digest | None:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def names_digest(names: Iterable[str]) -> Digest:
    return hashlib.sha256(os.fsencode("/".join(sorted(names)))).hexdigest()


def masked(text: str, environment: Mapping[str, str]) -> str:
    """A process's output as it may be kept, with `***` for the value of each secret variable."""
    for name, value in environment.items():
        if SECRET.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return text


def value_digest(name: str, value: str) -> Digest:
    return hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()


def salted(name: str, digest: Digest | None, salt: str) -> Digest | None:
    """Whoever can check a value against a record can try guesses too, so a possible password makes each one slow."""
    if not (digest and salt):  # The first release's records have no salt.
        return digest
    if SECRET.search(name) or _MAY_HOLD_PASSWORD.search(name):
        return hashlib.scrypt(digest.encode(), salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=32).hex()
    return hmac.new(salt.encode(), digest.encode(), "sha256").hexdigest()


def passed_on(names: Iterable[str]) -> set[str]:
    """The variables that count when the whole environment does."""
    return {name for name in names if not _OF_THE_SHELL.fullmatch(name)} - IGNORED_VARIABLES


def search_path(*, is_remote: bool) -> list[str]:
    """The folders that an import started from here searches before Python's own."""
    if is_remote:
        folders = map(os.path.abspath, sys.path)
        return [each for each in folders if installed.owner(each) is installed.Owner.USER and Path(each).is_dir()]
    listed = os.environ.get("PYTHONPATH")
    return list(dict.fromkeys(map(os.path.abspath, listed.split(os.pathsep) if listed else ())))


def _setup_differences(reads: Reads, setup: Setup) -> Iterator[str]:
    for package in reads.packages:
        if (now := setup.packages.get(package.name)) is None:
            yield f"the package {package.name} is no longer installed"
        elif difference := _package_difference(package, now):
            yield f"the package {package.name} {difference}"
    if reads.uninstalled is not None:
        for name in sorted((set(reads.modules.names) - setup.modules).symmetric_difference(reads.uninstalled)):
            yield f"the module {name} {'was installed' if name in setup.modules else 'is no longer installed'}"
    if reads.path_hooks not in (None, setup.path_hooks):
        yield "an editable install or a .pth file changed"
    for variable in reads.variables:
        if setup.differs(variable, reads.salt):
            yield f"the environment variable {variable.name} changed"
    if reads.has_all_variables:
        for name in sorted(passed_on(setup.variables) - {variable.name for variable in reads.variables}):
            yield f"the environment variable {name} was set, and the import reads them all or runs a program that may"


def _package_difference(then: Package, now: Distribution) -> str | None:
    if now.version != then.version:
        return f"changed from {then.version} to {now.version}"
    is_same_install = now.manifest_stamp == then.manifest.stamp
    if not is_same_install and now.fingerprint != then.manifest.digest:
        return "was installed again, with other files"
    if then.stamp is None or then.stamp == now.contents.stamp:
        return None
    # Stamps miss no edit, but mean nothing for another copy of the package.
    return "was edited" if is_same_install or now.edits != then.edits else None


def _file_differences(reads: Reads) -> Iterator[str]:
    for entry in reads.entries:
        if difference := _difference(entry, look(entry.path)):
            yield f"{entry.path} {difference}"
    for paths in reads.ages:
        if by_age(paths) != paths:
            yield f"what {Path(paths[0]).parent} holds has another order by time"


def _search_differences(reads: Reads) -> Iterator[str]:
    modules, path = reads.modules, search_path(is_remote=reads.is_remote)
    for search in reads.searches:
        now = modules.offered(search.folder, folder_names(search.folder))
        yield from (f"{search.folder}/{name} was created" for name in now if name not in search.offered)
        yield from (f"{search.folder}/{name} was removed" for name in search.offered if name not in now)
    if modules.names and (folders := modules.offering(path)) != reads.module_folders:
        yield from (f"{each} is now searched for modules" for each in folders if each not in reads.module_folders)
        yield from (f"{each} is no longer searched for modules" for each in reads.module_folders if each not in folders)
        yield "the folders of modules are searched in another order"


def _difference(then: PathState, now: PathState) -> str | None:
    if now.found is not then.found:
        return "was removed" if now.found is Found.NOTHING else "was created"
    if now.found is Found.FOLDER:
        if now.stamp != then.stamp:
            return "leads to another folder"
        return None if then.digest is None or then.digest == names_digest(folder_names(now.path)) else "has other files"
    if now.stamp == then.stamp or (then.digest is not None and then.digest == file_digest(now.path)):
        return None
    return "changed"
