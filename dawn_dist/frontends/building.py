"""Calls the function that a Python source names, or another package's front end."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from types import ModuleType

from dawn_dist.errors import StageError, unknown
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plugins import packages


def build(source: Source) -> object:
    """A Python file's folder stays on `sys.path`, as a script's does, since the model may import from it later."""
    with chdir(str(source.folder)):
        path, name = Path(source.location), str(source.function)
        is_added = source.kind is Kind.ADDED
        function = partial(packages.load(packages.FRONT_ENDS, name), path) if is_added else _find_function(path, name)
        with blamed(f"{source.function}()", "build", given=True):
            return function()


def _import_file(path: Path) -> ModuleType:
    """As a script would be, or as a part of its package if it is in one."""
    sys.path.insert(0, str(path.parent))
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    parts = path.relative_to(root).with_suffix("").parts
    if len(parts) > 1 and all(map(str.isidentifier, parts)) and parts[0] not in sys.modules:
        sys.path.insert(0, str(root))
        return importlib.import_module(".".join(parts))
    # Under its own name, pickles and the files beside it find this module, and do not load it a second time.
    name = f"{path.stem}_source" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None, "a spec is always made when the loader is given"
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _find_function(path: Path, name: str) -> Callable[[], object]:
    with blamed(f"importing {path.name}", "build"):
        module = _import_file(path)
        function: Callable[[], object] | None = getattr(module, name, None)
    if not callable(function):
        known = [other for other, value in vars(module).items() if callable(value)]
        raise StageError(f"{path}: {unknown('function', name, known)}", step="build")
    return function
