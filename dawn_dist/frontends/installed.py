"""Which distributions are installed, and whose code a file is.

`importlib.metadata` needs most of a second for what the names of the `.dist-info` folders tell in a millisecond.
"""

import hashlib
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path

_SITE_NAMES = ("site-packages", "dist-packages")
_OF_THE_INSTALLER = re.compile(rb"\.\./|[^/]*\.dist-info/(?!METADATA)|.*\.pyc,")
"""Lines of a manifest that depend on where and how it was installed: scripts, notes and bytecode."""
_DAWN = str(Path(__file__).parent.parent) + os.sep


class Owner(Enum):
    PYTHON = auto()
    LIBRARY = auto()
    DAWN = auto()
    USER = auto()
    """Editable installs too: their files change while their versions stay."""


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    manifest: str
    """The path of its `RECORD`."""

    def fingerprint(self) -> str:
        """Tells two builds of one version apart, and is the same wherever one build is installed."""
        try:
            return _fingerprint(self.manifest, Path(self.manifest).stat().st_ctime_ns)
        except OSError:
            return ""

    def roots(self) -> frozenset[str]:
        """The paths of the files and folders that it put directly into its site folder."""
        try:
            return _roots(self.manifest, Path(self.manifest).stat().st_ctime_ns)
        except OSError:
            return frozenset()


def distributions() -> dict[str, Distribution]:
    """By name. Of two with one name, the one that Python would import."""
    found: dict[str, Distribution] = {}
    for site in _site_folders():
        with os.scandir(site) as children:
            for child in children:
                if child.name.endswith(".dist-info"):
                    name, _, version = child.name.removesuffix(".dist-info").rpartition("-")
                    found.setdefault(name.lower(), Distribution(name.lower(), version, f"{child.path}{os.sep}RECORD"))
    return found


def stamp() -> tuple[int, ...]:
    """Changes whenever a distribution is installed or removed."""
    return tuple(Path(site).stat().st_mtime_ns for site in _site_folders())


@cache
def _fingerprint(manifest: str, _changed: int) -> str:
    lines = Path(manifest).read_bytes().splitlines()
    return hashlib.sha256(b"\n".join(sorted(line for line in lines if not _OF_THE_INSTALLER.match(line)))).hexdigest()


@cache
def _roots(manifest: str, _changed: int) -> frozenset[str]:
    names = re.findall(r"\n([^/,\n]+)", "\n" + Path(manifest).read_text(encoding="utf-8", errors="replace"))
    return frozenset(str(Path(manifest).parents[1] / name) for name in set(names))


def root(path: str) -> str | None:
    """The file or folder directly inside a site folder that `path` belongs to."""
    for site in _site_folders():
        if path.startswith(site):
            return site + path.removeprefix(site).partition(os.sep)[0]
    return None


@cache
def owner(path: str) -> Owner:
    """`path` is absolute, or a name such as `<string>` that stands for generated code."""
    inside = path + os.sep
    if inside.startswith(_DAWN):
        return Owner.DAWN
    if inside.startswith(_site_folders()):
        return Owner.LIBRARY
    if path.startswith("<") or inside.startswith(_python_folders()):
        return Owner.PYTHON
    return Owner.USER


def _site_folders() -> tuple[str, ...]:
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
