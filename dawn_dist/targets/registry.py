"""From a target's name to the target, and from the target to the code that compiles for it."""

import importlib
import re
from collections.abc import Collection
from dataclasses import replace
from typing import cast

from dawn_dist.errors import UsageError, unknown
from dawn_dist.plan.binaries import Target
from dawn_dist.plugins import packages
from dawn_dist.targets.backend import Backend
from dawn_dist.targets.cpu import chips
from dawn_dist.targets.gpu.chips import CHIPS as GPUS

_NAMED = {f"cpu:{name}": chip.target for name, chip in chips.CHIPS.items()} | {n: c.target for n, c in GPUS.items()}
NAMES = ("cpu", *_NAMED)
"""The targets that need no other package."""
KINDS = ("cpu", "cuda", "rocm")


def names() -> list[str]:
    """Dawn's own targets, and those that other packages add."""
    return [*NAMES, *packages.names(packages.TARGETS)]


def resolve(name: str, architecture: str, features: Collection[str]) -> Target:
    """The target called `name`. Plain `cpu` is the best chip of `architecture` that needs only `features`."""
    return chips.best(architecture, features).target if name == "cpu" else _NAMED.get(name) or _added(name)


def check(name: str) -> str:
    """Raises if there is no such target, and gives its name as Dawn spells it."""
    if (name := respelt(name)) not in NAMES:
        word = name.strip().lower()
        meant = [each for each in NAMES if word == kind(each) or (word == "gpu" and kind(each) != "cpu")]
        if meant and name not in packages.names(packages.TARGETS):
            raise UsageError(f"{name!r} does not say which chip; write {' or '.join(meant)}")
        _added(name)
    return name


def respelt(name: str) -> str:
    """Dawn's own targets may be written in any case, with any punctuation, and without their kind, as `SM90`."""

    def letters(text: str) -> str:
        return re.sub(r"[-_:\s]", "", text.lower())

    if name in NAMES or name in packages.names(packages.TARGETS):
        return name
    return next((own for own in NAMES if letters(name) in (letters(own), letters(own.rpartition(":")[2]))), name)


def kind(name: str) -> str:
    return name.partition(":")[0] if name in (*NAMES, *KINDS) else _added(name).kind


def _added(name: str) -> Target:
    """An entry point is a module with `TARGET` and `create(target) -> Backend`."""
    if name not in (added := packages.names(packages.TARGETS)):
        raise UsageError(unknown("target", name, (*NAMES, *added), list_all=True))
    module = packages.load(packages.TARGETS, name)
    target = getattr(module, "TARGET", None)
    if not (isinstance(target, Target) and target.kind in KINDS and hasattr(module, "create")):
        raise UsageError(f"the module that adds {name!r} needs `create`, and a `TARGET` of kind {', '.join(KINDS)}")
    return replace(target, entry_point=name)


def backend_package(target: Target) -> str:
    """Dawn's package for that kind of target. All its source enters the keys of the stages that use it."""
    return f"dawn_dist.targets.{target.kind}"


def backend_module(kind: str) -> str:
    return f"dawn_dist.targets.{kind}.backend"


def tools(kind: str) -> tuple[str, ...]:
    """The distributions that only this kind of target's `codegen` uses. Their versions enter its key."""
    return {"cuda": ("nvidia-cuda-nvcc-cu12",), "rocm": ("ziglang", "msgspec", "pyelftools")}.get(kind, ())


def backend(target: Target) -> Backend:
    if target.entry_point:
        return cast(Backend, packages.load(packages.TARGETS, target.entry_point).create(target))
    return cast(Backend, importlib.import_module(backend_module(target.kind)).create(target))
