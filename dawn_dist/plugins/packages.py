"""The targets and front ends that other packages add through entry points."""

import hashlib
import importlib.util
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dawn_dist.errors import UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

TARGETS, FRONT_ENDS = "dawn_dist.targets", "dawn_dist.frontends"


def names(group: str) -> list[str]:
    return sorted(_entry_points(group))


def load(group: str, name: str) -> Any:
    if name not in _entry_points(group):
        raise UsageError(f"{name!r} comes from a package that is not installed here")
    try:
        return _entry_points(group)[name].load()
    except Exception as error:
        raise UsageError(f"the package that adds {name!r} fails to load: {type(error).__name__}: {error}") from error


def requirements(group: str, name: str) -> list[str]:
    """The requirements of the distribution that has the entry point."""
    entry = _entry_points(group).get(name)
    return required_names(entry.dist.requires or ()) if entry and entry.dist else []


def required_names(requirements: Iterable[str]) -> list[str]:
    """As `.dist-info` folders spell them. Those of extras are left out."""
    names = (re.split(r"[^\w.-]", each)[0] for each in requirements if not re.search(r";.*\bextra\b", each))
    return [re.sub(r"[-_.]+", "_", name).lower() for name in names]


def source_digest(group: str, name: str) -> str | None:
    """Of every file of the entry point's top-level package, since an editable install keeps its version."""
    entry = _entry_points(group).get(name)
    return module_digest(entry.module.partition(".")[0]) if entry else None


def module_digest(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    if spec is None:
        return None
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    files = [file for folder in folders for file in sorted(folder.rglob("*"))] or [Path(str(spec.origin))]
    digest = hashlib.sha256()
    for file in files:
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(file.name.encode() + _file_digest(file, file.stat().st_ctime_ns))
    return digest.hexdigest()[:16]


@cache
def _file_digest(file: Path, _changed: int) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


@cache
def _entry_points(group: str) -> dict[str, "EntryPoint"]:
    from importlib import metadata

    return {entry.name: entry for entry in metadata.entry_points(group=group)}
