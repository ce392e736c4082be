"""The models in a folder, or that a glob matches."""

import dataclasses
import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from dawn_dist.errors import UsageError
from dawn_dist.frontends import user_files
from dawn_dist.frontends.sources import SUFFIXES, Kind, Source


def is_collection(argument: str, base: Path) -> bool:
    path = user_files.locate(argument, base)
    return path.is_dir() or (glob.has_magic(argument) and not path.exists() and ":" not in argument)


def find(argument: str, base: Path, *, trust: bool) -> dict[str, Source]:
    """By name, which is the path from the folder that holds them all, without a suffix where that is enough."""
    named = user_files.locate(argument, base)
    matches = glob.glob(os.path.expanduser(argument), root_dir=base, recursive=True)  # noqa: PTH111, PTH207
    starts = [named] if named.is_dir() else [base.resolve() / match for match in matches]
    paths = sorted({Path(os.path.normpath(path)) for start in starts for path in _models(start)})
    if not paths:
        raise UsageError(f"{argument!r} has no model: no checkpoint's folder, and no {', '.join(SUFFIXES)} file")
    # Python keeps each byte that it cannot decode as a surrogate, which the store's records cannot hold.
    if misspelt := next((path for path in paths if re.search("[\ud800-\udfff]", str(path))), None):
        raise UsageError(f"{argument!r} holds {user_files.shown(misspelt)!r}, whose name is not UTF-8; rename it")
    if not trust and (archive := next((path for path in paths if path.suffix == ".pt2"), None)):
        cause = "loading a .pt2 file can run any code"
        raise UsageError(f"{argument!r} holds {user_files.shown(archive)}, and {cause}; if you trust it, add --trust")
    top = os.path.commonpath([path.parent for path in paths])
    short = {path: path.relative_to(top).with_suffix("") if path.is_file() else path.relative_to(top) for path in paths}
    uses = Counter(short.values())
    return {str(short[path] if uses[short[path]] == 1 else path.relative_to(top)): _source(path) for path in paths}


def _models(path: Path) -> Iterator[Path]:
    """Hidden folders are left out, and so are links to folders, which may form a loop."""
    if not path.is_dir():
        yield from [path] if path.suffix in SUFFIXES else ()
    elif (path / "config.json").is_file() and any((*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin"))):
        yield path
    else:
        try:
            children = list(path.iterdir())
        except OSError as error:
            raise UsageError(f"cannot read {user_files.shown(path)!r}: {error.strerror}") from None
        for child in children:
            if not child.name.startswith(".") and not (child.is_dir() and child.is_symlink()):
                yield from _models(child)


def _source(path: Path) -> Source:
    return with_examples(Source(Kind.CHECKPOINT if path.is_dir() else SUFFIXES[path.suffix], str(path)))


def with_examples(source: Source) -> Source:
    """A model's file that no zoo file describes takes those in the .npz file of its name."""
    if source.kind in SUFFIXES.values() and (beside := Path(source.location).with_suffix(".npz")).is_file():
        return dataclasses.replace(source, examples=str(beside))
    return source
