"""The digest of all the source that a module can reach, found without importing anything."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dawn_dist.plan.model import Digest

PACKAGE = Path(__file__).parents[2]
_ROOT = PACKAGE.name
# Patterns, because parsing the package would take longer than all the rest of a run with nothing to do. They see
# imports at any depth, and what they find in a string only adds to a key.
_FROM = re.compile(rf"from +({_ROOT}[\w.]*) +import +(\([^)]*\)|.*)")
_PLAIN = re.compile(rf"import(?: +|_module\(\s*[\"'])({_ROOT}[\w.]*)")
_COMMENT = re.compile(r"#.*")

_Stamp = dict[str, tuple[int, int]]


class Code:
    """Dawn's files as they were at one moment."""

    def __init__(self, package: Path, stamp: _Stamp) -> None:
        self._package, self.stamp = package, stamp
        self._reached: dict[tuple[str, str | None], set[str]] = {}
        self._contents = {name: (package / name).read_bytes() for name in stamp}
        self._modules = {_module_name(name): name for name in stamp if name.endswith(".py")}
        self._imported: dict[str, tuple[str, ...]] = {}
        self._digests: dict[tuple[str, str | None], Digest] = {}

    def digest(self, module: str, package: str | None = None) -> Digest:
        if (module, package) not in self._digests:
            self._digests[module, package] = hashlib.sha256(self.listing(module, package)).hexdigest()
        return self._digests[module, package]

    def listing(self, module: str, package: str | None = None) -> bytes:
        """A JSON object with the digest of each file."""
        names = sorted(self.reach(module, package))
        return json.dumps({name: hashlib.sha256(self._contents[name]).hexdigest() for name in names}).encode()

    def is_current(self, module: str, package: str | None = None) -> bool:
        """Whether the files that `module` reaches are still as they were. It is ten times as quick as `current`."""
        try:
            now = ((name, os.stat(f"{self._package}/{name}")) for name in self.reach(module, package))  # noqa: PTH116
            return all(_stamp(status) == self.stamp[name] for name, status in now)
        except OSError:
            return False

    def reach(self, module: str, package: str | None = None) -> set[str]:
        """The files of `module`, of all `package` and of whatever they import, with the data files beside them."""
        if (module, package) not in self._reached:
            self._reached[module, package] = self._reach(module, package)
        return self._reached[module, package]

    def _reach(self, module: str, package: str | None) -> set[str]:
        pending = [module, *(name for name in self._modules if package and f"{name}.".startswith(f"{package}."))]
        found: set[str] = set()
        while pending:
            name = pending.pop()
            if name in self._modules and self._modules[name] not in found:
                found.add(self._modules[name])
                pending.append(name.rpartition(".")[0])
                # The root's imports are the public API, which reaches everything and which no stage calls.
                if name != _ROOT:
                    pending.extend(self._imports_of(name))
        folders = {_folder(name) for name in found}
        return found | {name for name in self._contents if not name.endswith(".py") and self._owner(name) in folders}

    def _imports_of(self, module: str) -> tuple[str, ...]:
        if module not in self._imported:
            names = _imports(self._contents[self._modules[module]].decode())
            self._imported[module] = tuple(self._modules.keys() & names)
        return self._imported[module]

    def _owner(self, name: str) -> str:
        """The folder of the nearest package."""
        folder = _folder(name)
        return folder if not folder or f"{folder}/__init__.py" in self._contents else self._owner(folder)


_latest: dict[Path, Code] = {}


def current(package: Path = PACKAGE) -> Code:
    """The same object for as long as no file changes."""
    stamp = dict(_scan(str(package), ""))
    if package not in _latest or _latest[package].stamp != stamp:
        _latest[package] = Code(package, stamp)
    return _latest[package]


def _scan(folder: str, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "#", "__pycache__")) or entry.name.endswith("~"):
                continue
            if entry.is_dir():
                yield from _scan(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_file():
                yield prefix + entry.name, _stamp(entry.stat())


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_ctime_ns, status.st_size


def _imports(source: str) -> Iterable[str]:
    yield from _PLAIN.findall(source)
    for module, names in _FROM.findall(_COMMENT.sub("", source)):
        yield module
        yield from (f"{module}.{name}" for name in re.findall(r"\w+", names))


def _module_name(file: str) -> str:
    return f"{_ROOT}/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _folder(name: str) -> str:
    return name.rpartition("/")[0]
