"""The models in a folder, or that a glob matches."""

# A Path raises where it may not look, and os.path does not.
# ruff: noqa: PTH111, PTH112, PTH207

import dataclasses
import glob
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import user_files
from dawn_dist.frontends.sources import SUFFIXES, Kind, Source

Holder = Callable[[str, Collection[str]], str | None]
"""Given a name and some files, the one that has been compiled under that name."""


class Found(NamedTuple):
    name: str
    source: Source
    refusal: str | None


def is_collection(argument: str, base: Path) -> bool:
    path = user_files.locate(argument, base)
    return path.is_dir() or (glob.has_magic(argument) and not path.exists() and ":" not in argument)


def find(argument: str, base: Path, *, trust: bool, holder: Holder | None = None) -> list[Found]:
    """Each is named by its path from the folder, or from the glob's fixed start, so that no other file has a say.

    Files that differ only in their suffixes keep those, but for the one that already has the name without.
    """
    top, starts = _starts(argument, base)
    refusals = {Path(os.path.normpath(path)): refusal for start in starts for path, refusal in _models(start)}
    paths = sorted(refusals)
    if not paths:
        raise UsageError(f"{argument!r} has no model: no checkpoint's folder, and no {', '.join(SUFFIXES)} file")
    if os.path.isdir(top) and (refusal := refusals.get(top)):
        raise UsageError(refusal)
    if not trust and (archive := next((path for path in paths if path.suffix == ".pt2"), None)):
        cause = "loading a .pt2 file can run any code"
        raise UsageError(f"{argument!r} holds {user_files.shown(archive)}, and {cause}; if you trust it, add --trust")
    whole = {path: _spelt(path.name if path == top else os.path.relpath(path, top)) for path in paths}
    rivals = defaultdict(list)
    for path, name in whole.items():
        rivals[name if os.path.isdir(path) else name.removesuffix(path.suffix)].append(path)
    names, taken = dict(whole), {name: path for path, name in whole.items()}
    for short, its_paths in rivals.items():
        claimants = {str(path): path for path in (*its_paths, taken.get(short)) if path}
        if len(claimants) == 1:
            names[its_paths[0]] = short
        elif holder and (first := holder(short, claimants)) and claimants[first] in its_paths:
            # A checkpoint has no suffix to be told apart by.
            names |= {path: f"{short}/" for path in claimants.values() if names[path] == short}
            names[claimants[first]] = short
    return [_found(names[path], path, refusals[path]) for path in paths]


def _starts(argument: str, base: Path) -> tuple[Path, list[Path]]:
    """The folder that names start at, and the places to look in."""
    if (named := user_files.locate(argument, base)).is_dir():
        return named, [named]
    pattern, base = os.path.expanduser(argument), base.resolve()
    fixed = takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts)
    matches = glob.glob(pattern, root_dir=base, recursive=True)
    return Path(os.path.normpath(base.joinpath(*fixed))), [base / match for match in matches]


def _models(path: Path) -> Iterator[tuple[Path, str | None]]:
    """With why each cannot be read. Hidden folders are left out, and so are links to folders, which may form a loop."""
    try:
        if not os.path.isdir(path):
            if path.suffix in SUFFIXES:
                is_file = stat.S_ISREG(path.stat().st_mode)
                yield path, None if is_file else f"{user_files.shown(path)!r} is a device or a pipe, not a file"
        elif (path / "config.json").is_file() and any((*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin"))):
            yield path, None
        else:
            for child in list(path.iterdir()):
                if not child.name.startswith(".") and not (os.path.isdir(child) and child.is_symlink()):
                    yield from _models(child)
    except OSError as error:
        yield path, f"cannot read {user_files.shown(path)!r}: {error.strerror}"


def _found(name: str, path: Path, refusal: str | None) -> Found:
    location = _spelt(str(path))
    if location != str(path):
        refusal = f"the name of {user_files.shown(Path(location))} is not UTF-8; rename it"
    source = Source(Kind.CHECKPOINT if os.path.isdir(path) else SUFFIXES[path.suffix], location)
    return Found(name, source if refusal else with_examples(source), refusal)


def _spelt(path: str) -> str:
    """Python keeps each byte that it cannot decode as a surrogate, which the store's records cannot hold."""
    return os.fsencode(path).decode(errors="backslashreplace")


def with_examples(source: Source) -> Source:
    """A model's file that no zoo file describes takes those in the .npz file of its name."""
    if source.kind in SUFFIXES.values() and (beside := Path(source.location).with_suffix(".npz")).is_file():
        return dataclasses.replace(source, examples=str(beside))
    return source
