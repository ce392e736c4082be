"""Reads a zoo file's `plugins` and `[[custom]]` tables, and what `--set` gives. It runs none of a plugin's code."""

import ast
import hashlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config import notation, user_files
from dawn_dist.frontends.config.checks import at, expect, under
from dawn_dist.frontends.deps import installed
from dawn_dist.plan.launches import KernelClass
from dawn_dist.plan.overrides import BESIDE, ENDS, OPTIMISER_KEYS, SCRIPT, TILE, Override, UserFile
from dawn_dist.targets import registry

_STAGES = ("linalg", "schedule", "llvm")
"""The stages that are lists of MLIR passes."""
_PLACES = (*ENDS, *(f"{beside}.STEP" for beside in BESIDE))
KEYS = (TILE, SCRIPT, *(f"{stage}.{place}" for stage in _STAGES for place in _PLACES), *OPTIMISER_KEYS)
_TILE = re.compile(r"[1-9][0-9]{0,5}(x[1-9][0-9]{0,5}){2}")
_LLVM_PASSES = re.compile(r"(?:\s*[\w-]+\s*(?:,|$))*", re.ASCII)
_KERNEL_ID = re.compile(r"[0-9a-f]{4,12}")


def plugins(value: object, folder: Path) -> tuple[UserFile, ...]:
    found: dict[str, UserFile] = {}
    for text in [value] if isinstance(value, str) else expect(value, list, 'a list such as ["ops.py"]'):
        file = plugin(expect(text, str, "a file's name in quotes"), folder)
        if found.setdefault(file.name, file) != file:
            raise UsageError(f"two plugins are named {file.name}; rename one")
    return tuple(found.values())


def plugin(text: str, folder: Path) -> UserFile:
    path = user_files.locate(text, folder)
    if path.suffix != ".py" or "." in path.stem or path.stem in sys.stdlib_module_names:
        raise UsageError(f"{text!r} cannot be a module's file; name it like ops.py, and unlike Python's own modules")
    data = user_files.read_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(data)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{user_files.shown(path)} is not valid Python: {error}") from None
    return UserFile(str(path), hashlib.sha256(data).hexdigest(), _packages(tree))


def overrides(value: object, folder: Path, *, of_one_model: bool) -> tuple[Override, ...]:
    found = []
    for number, table in enumerate(expect(value, list, "tables such as [[custom]], in double brackets")):
        with at("", number):
            settings = dict(_flattened(expect(table, dict, "a table")))
            target, kernel = (settings.pop(key, None) for key in ("target", "kernel"))
            with under("target"):
                target = None if target is None else _target(target)
            with under("kernel"):
                kernel = None if kernel is None else _kernel(kernel, of_one_model)
            if not settings:
                raise UsageError("a table changes nothing; give it a tile, a script or passes")
            for key, setting in settings.items():
                with at("", *key.split(".")):
                    found.append(override(key, setting, folder, target, kernel))
    return tuple(found)


def override(key: str, value: object, folder: Path, target: str | None, kernel: str | None) -> Override:
    stage, _, rest = key.partition(".")
    place, _, step = rest.partition(".")
    if key not in (TILE, SCRIPT) and (f"{stage}.{place}.STEP" if step else key) not in KEYS:
        if stage in ("import", "partition", "codegen", "link", "verify"):
            raise UsageError(f"{stage} runs no MLIR passes; those that do are {', '.join(_STAGES)}")
        raise UsageError(unknown("key", key, (*KEYS, "target", "kernel")))
    made = Override("schedule", key, target=target, kernel=kernel)
    with at(key):
        if key == TILE:
            if target is None:
                raise UsageError('CPUs and GPUs have tiles of different kinds; say which, as in target = "cuda"')
            return made if value == "" else replace(made, value=tile(value, on_cpu=registry.kind(target) == "cpu"))
        if key == SCRIPT:
            return made if value == "" else replace(made, file=_script(expect(value, str, "a file's name"), folder))
        if kernel and stage == "linalg":
            raise UsageError("linalg runs for the whole model, so no kernel can be named")
        listed = [value] if isinstance(value, str) else expect(value, list, 'a list of passes such as ["cse"]')
        passes = ",".join(expect(each, str, "a pass in quotes").strip() for each in listed)
        if key in OPTIMISER_KEYS:
            if not _LLVM_PASSES.fullmatch(passes):
                raise UsageError(f"{passes!r} is not a list of LLVM's passes without options, such as 'licm,gvn'")
            return replace(made, stage="llvm", value=passes)
        return replace(made, stage=stage, key=rest, value=passes)


def tile(value: object, *, on_cpu: bool = False) -> str:
    written = "x".join(map(repr, value)) if isinstance(value, list) else value
    text = notation.with_crosses(expect(written, str, 'a string such as "128x128x32"'))
    if on_cpu and not _TILE.fullmatch(text):
        raise UsageError(f"{text!r} is not a tile's rows, columns and depth, such as '6x16x256'")
    if not on_cpu and (not _TILE.fullmatch(text) or any(int(size).bit_count() > 1 for size in text.split("x"))):
        raise UsageError(f"{text!r} is not a tile's rows, columns and depth in powers of two, such as '128x128x32'")
    return text


def _script(text: str, folder: Path) -> UserFile:
    path = user_files.locate(text, folder)
    return UserFile(str(path), hashlib.sha256(user_files.read_file(path)).hexdigest())


def _target(value: object) -> str:
    name: str = expect(value, str, 'a target such as "cuda:sm_90", or a kind such as "cuda"')
    return name.lower() if name.lower() in registry.KINDS else registry.check(name)


def _kernel(value: object, of_one_model: bool) -> str:
    text: str = expect(value, str, 'a class such as "contraction", or a kernel\'s id')
    if text not in tuple(KernelClass) and not _KERNEL_ID.fullmatch(text):
        raise UsageError(f"{unknown('class', text, map(str, KernelClass))} (or give 4 to 12 digits of a kernel's id)")
    if text not in tuple(KernelClass) and not of_one_model:
        raise UsageError("an id belongs to a model; put this table under [[models.NAME.custom]]")
    return text


def _flattened(table: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _packages(tree: ast.AST) -> tuple[str, ...]:
    """The installed distributions that a module imports."""
    modules = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    tops = {module.partition(".")[0] for module in modules} - {"dawn_dist", *sys.stdlib_module_names}
    every = installed.distributions().items() if tops else ()
    return tuple(sorted(name for name, found in every if tops & {Path(root).stem for root in found.roots()}))
