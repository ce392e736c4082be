"""Which distributions are installed, whether their files were edited since, and whose code a file is.

`importlib.metadata` needs most of a second for what the names of the `.dist-info` folders tell in a millisecond.
"""

import base64
import csv
import hashlib
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from pathlib import Path

from dawn_dist.frontends.deps.tracing.events import folder_names, snapshot
from dawn_dist.plugins import packages

_SITE_NAMES = ("site-packages", "dist-packages")
_OF_THE_INSTALLER = re.compile(rb"\.\./|[^/]*\.dist-info/(?!METADATA)|.*\.pyc,")
"""Lines of a manifest that depend on where and how it was installed: scripts, notes and bytecode."""
_UNUSED = (".pyc", ".pyi", ".h", ".hpp", ".cuh")
"""Most of a large package's files, and hardly ever read. One that is, is followed as a file of the user's is."""
_HOOK = re.compile(r".*\.pth$|__editable__.*\.py$")
_DAWN = str(Path(__file__).parents[2]) + os.sep


class Owner(Enum):
    PYTHON = auto()
    LIBRARY = auto()
    DAWN = auto()
    USER = auto()
    """Editable installs too: their files change while their versions stay."""


@dataclass(frozen=True)
class Contents:
    """A distribution's files as they lie on the disk."""

    stamp: str
    """A digest of the files' sizes, times and inodes, and of `strangers`."""
    changed_ns: int
    """The latest ctime among them."""
    suspects: tuple[str, ...]
    """The files that are newer than the manifest, or that it gives another size or no hash."""
    strangers: tuple[str, ...]
    """What lies in its folders without being in the manifest."""


@dataclass(frozen=True)
class Distribution:
    """Each property is worked out once, so an instance stands for one moment."""

    name: str
    version: str
    manifest: str
    """The path of its `RECORD`."""

    @cached_property
    def fingerprint(self) -> str:
        """Tells two builds of one version apart, and is the same wherever one build is installed."""
        return _fingerprint(self.manifest, self.manifest_stamp)

    def roots(self) -> frozenset[str]:
        """The paths of the files and folders that it put directly into its site folder."""
        return _roots(self.manifest, self.manifest_stamp)

    def covers(self, path: str, *, exists: bool) -> bool:
        """Whether a change at `path` would show in `contents`."""
        folders = _listed(self.manifest, self.manifest_stamp)
        folder, name = os.path.split(path)
        is_watched = folder in folders and folder != self._site and not name.endswith(_UNUSED)
        return path in folders or name in folders.get(folder, ()) or (is_watched and not exists)

    @cached_property
    def manifest_stamp(self) -> str:
        return snapshot(self.manifest)[1]

    @cached_property
    def contents(self) -> Contents:
        installed_ns = int(self.manifest_stamp.split()[1]) if self.manifest_stamp else 0
        stamps, suspects, strangers = [(0, 0, 0, 0)], [], list[str]()
        for folder, files in (folders := _listed(self.manifest, self.manifest_stamp)).items():
            for name, (digest, size) in files.items():
                try:
                    status = os.stat(f"{folder}/{name}")  # noqa: PTH116 - a Path costs more than the system call
                except OSError:
                    suspects.append(f"{folder}/{name}")
                    continue
                stamps.append((status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino))
                if status.st_mtime_ns > installed_ns or str(status.st_size) != size or not digest:
                    suspects.append(f"{folder}/{name}")
            if folder != self._site:
                others = (f"{folder}/{name}" for name in folder_names(folder).difference(files))
                strangers += (path for path in others if not path.endswith(_UNUSED) and path not in folders)
        return Contents(_digest((stamps, sorted(strangers))), max(stamps)[0], tuple(suspects), tuple(sorted(strangers)))

    @cached_property
    def edits(self) -> str:
        """A digest of how its files differ from the manifest, which is the same wherever they differ alike."""
        folders, edits = _listed(self.manifest, self.manifest_stamp), dict.fromkeys(self.contents.strangers, "")
        for path in self.contents.suspects:
            folder, name = os.path.split(path)
            if (digest := _manifest_hash(path, snapshot(path)[1])) != folders[folder][name][0]:
                edits[path] = digest
        return _digest(sorted((path.removeprefix(self._site), digest) for path, digest in edits.items()))

    def build(self) -> str:
        """Its version with a digest of its files, since a package is often installed again under one version."""
        sources = []
        if re.search(rb'"editable": *true', self._note("direct_url.json")):
            modules = self._note("top_level.txt").decode().split() or [self.name]
            sources = [packages.module_digest(module) for module in modules if module.isidentifier()]
        return f"{self.version} ({_digest((self.fingerprint, self.edits, sources))[:12]})"

    def requirements(self) -> list[str]:
        headers = self._note("METADATA").decode(errors="replace").partition("\n\n")[0]
        return packages.required_names(re.findall(r"^Requires-Dist: *(.+)", headers, re.MULTILINE))

    def _note(self, name: str) -> bytes:
        return _read(str(Path(self.manifest).with_name(name)))

    @property
    def _site(self) -> str:
        return self.manifest.rsplit(os.sep, 2)[0]


def distributions() -> dict[str, Distribution]:
    """By name. Of two with one name, the one that Python would import."""
    found: dict[str, Distribution] = {}
    for site in site_folders():
        with os.scandir(site) as children:
            for child in children:
                if child.name.endswith(".dist-info"):
                    name, _, version = child.name.removesuffix(".dist-info").rpartition("-")
                    found.setdefault(name.lower(), Distribution(name.lower(), version, f"{child.path}{os.sep}RECORD"))
    return found


def stamp() -> tuple[int, ...]:
    """Changes whenever a distribution is installed or removed."""
    return tuple(Path(site).stat().st_mtime_ns for site in site_folders())


def module_names() -> frozenset[str]:
    """The names of the modules in the site folders."""
    return frozenset(module_name(name) for site in site_folders() for name in folder_names(site)) - {""}


def module_name(file: str) -> str:
    """What a folder's member would be imported as, or nothing."""
    name, dot, _ = file.partition(".")
    return name if not dot or file.endswith((".py", ".pyc", ".so")) else ""


def path_hooks() -> str:
    """A digest of the files that add to the search for modules as Python starts, which editable installs use."""
    files = (Path(site, name) for site in site_folders() for name in sorted(folder_names(site)) if _HOOK.match(name))
    return _digest([(path.name, _read(str(path))) for path in files])


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


@cache
def _fingerprint(manifest: str, _stamp: str) -> str:
    lines = _read(manifest).splitlines()
    return hashlib.sha256(b"\n".join(sorted(line for line in lines if not _OF_THE_INSTALLER.match(line)))).hexdigest()


@cache
def _roots(manifest: str, _stamp: str) -> frozenset[str]:
    names = re.findall(r"\n([^/,\n]+)", "\n" + os.fsdecode(_read(manifest)))
    site = manifest.rsplit(os.sep, 2)[0]
    return frozenset(f"{site}/{name}" for name in set(names) - {"__pycache__", ".."})


@cache
def _listed(manifest: str, _stamp: str) -> dict[str, dict[str, tuple[str, str]]]:
    """By folder and name, the hash and the size that the installer wrote down."""
    site, folders = manifest.rsplit(os.sep, 2)[0], dict[str, dict[str, tuple[str, str]]]()
    for row in csv.reader(os.fsdecode(_read(manifest)).splitlines()):
        if len(row) == 3 and not (row[0].endswith(_UNUSED) or row[0].startswith("../") or ".dist-info/" in row[0]):
            folder, _, name = f"{site}/{row[0]}".rpartition("/")
            folders.setdefault(folder, {})[name] = row[1], row[2]
    return folders


@cache
def _manifest_hash(path: str, _stamp: str) -> str:
    """A file's hash, in the spelling of a wheel's RECORD."""
    try:
        with Path(path).open("rb") as file:
            return "sha256=" + base64.urlsafe_b64encode(hashlib.file_digest(file, "sha256").digest()).decode()[:-1]
    except OSError:
        return "missing"


def root(path: str) -> str | None:
    """The file or folder directly inside a site folder that `path` belongs to."""
    for site in site_folders():
        if path.startswith(site):
            return site + path.removeprefix(site).partition(os.sep)[0]
    return None


@cache
def owner(path: str) -> Owner:
    """`path` is absolute, or a name such as `<string>` that stands for generated code."""
    inside = path + os.sep
    if inside.startswith(_DAWN):
        return Owner.DAWN
    if inside.startswith(site_folders()):
        return Owner.LIBRARY
    if path.startswith("<") or (inside.startswith(_python_folders()) and "/site-packages/" not in inside):
        return Owner.PYTHON
    return Owner.USER


def site_folders() -> tuple[str, ...]:
    return _sites_among(tuple(sys.path))


@cache
def _sites_among(entries: tuple[str, ...]) -> tuple[str, ...]:
    folders = [Path(entry).absolute() for entry in entries if Path(entry).name in _SITE_NAMES]
    return tuple(str(folder) + os.sep for folder in folders if folder.is_dir())


@cache
def _python_folders() -> tuple[str, ...]:
    library = Path(sysconfig.get_path("stdlib"))
    archive = library.with_name(f"python{sys.version_info.major}{sys.version_info.minor}.zip")
    return (str(library) + os.sep, str(archive) + os.sep)
