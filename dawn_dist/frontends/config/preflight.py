"""What can be checked of a source's local files before any work starts, and without running their code."""

import ast
import warnings
from pathlib import Path

from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config.checks import MistakeError, at
from dawn_dist.frontends.config.user_files import missing, read_file, shown
from dawn_dist.frontends.sources import Kind, Source


def check_files(source: Source) -> None:
    """Raises if the local files that `source` names are missing, or plainly lack its function."""
    try:
        with at("", "source"):
            _check_location(source)
        if source.examples and not Path(source.examples).is_file():
            raise MistakeError(f"examples: {missing('file', Path(source.examples))}", "examples")
    except OSError as error:
        raise UsageError(f"cannot read {error.filename!r}: {error.strerror}") from None


def _check_location(source: Source) -> None:
    path = Path(source.location)
    if source.kind is Kind.CHECKPOINT:
        if path.is_file():
            raise UsageError(f"{shown(path)!r} is a file; name the checkpoint's folder, {shown(path.parent)!r}")
        if not path.is_dir():
            raise UsageError(missing("folder", path))
        if not (path / "config.json").is_file():
            raise UsageError(f"{shown(path)!r} has no config.json; name a folder that `save_pretrained` wrote")
    elif source.kind is Kind.PYTHON:
        _check_function(path, str(source.function))
    elif source.kind is not Kind.HUB and not path.exists():
        raise UsageError(missing("file", path))


def _check_function(path: Path, function: str) -> None:
    code = read_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
        names = _mentioned(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # The import fails with the line, and the other models go on.
    # A module with any of these may hold names that its text does not show.
    if function in names or names & {"*", "__getattr__", "globals", "vars", "exec", "setattr"}:
        return
    callables = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    raise UsageError(f"{shown(path)}: {unknown('function', function, callables)}")


def _mentioned(scope: ast.AST) -> set[str]:
    """The names that a module binds or uses, outside the bodies of its classes and functions."""
    names = set()
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
            names.update(name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names)
            names.update({"globals"} & {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)})
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name):
            names.add(node.id)
        else:
            names |= _mentioned(node)
    return names
