"""Turns what a trace takes for granted about symbolic sizes into constraints, which each call checks.

To JAX, two sizes that it cannot prove equal are unequal, and a symbolic size is true. A function that asks is then
traced down one branch for all sizes. A set or a dict does not even ask, as the hashes differ, so those are refused.
"""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from types import FrameType
from typing import Any
from unittest import mock

import jax
from jax import export

from dawn_dist.errors import StageError
from dawn_dist.frontends.jax import polymorphism
from dawn_dist.frontends.jax.polymorphism import Polymorphic
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint

_TRACER = ("jax", "jaxlib", "dawn_dist")
"""Primitives, transformations and caches ask whether sizes are the same expression, and take a no for "maybe"."""
_LIBRARY = re.compile(r"jax\.(?!_src\.)|jax\._src\.(numpy|scipy|nn|image|ops|random|third_party)\b")
"""The parts of JAX that are written on top of the primitives, and branch on sizes as a user's code does."""
_SHORTCUTS = re.compile(r"jax\._src\.numpy\.\w+:(_take|_average|vectorize)\b")
"""The functions there whose general case is also right for the sizes that they treat apart."""


@contextmanager
def recorded(polymorphic: Polymorphic) -> Iterator[list[Constraint]]:
    """The list is filled when the block ends."""
    example = next(size for each in polymorphic.inputs for size in each.shape if export.is_symbolic_dim(size))
    is_equal, hash_of = (vars(type(example))[name] for name in ("__eq__", "__hash__"))
    gaps: dict[str, str] = {}
    lookups: list[str] = []

    def answer(size: Any, other: Any) -> bool:
        is_whole = isinstance(other, Real) and other % 1 == 0
        other = int(other) if is_whole else other
        if is_equal(size, other):
            return True
        asker = sys._getframe(2)
        is_size = is_whole or (export.is_symbolic_dim(other) and other.scope is size.scope)
        if is_size and size.scope is example.scope and _branches(asker) and not _differ(size, other):
            gaps.setdefault(str(size - other), f"{_place(asker)} was traced for sizes with {size} != {other}")
        return False

    def hashed(size: Any) -> int:
        asker = sys._getframe(1)
        while asker.f_code.co_name == "__hash__" and asker.f_back:
            asker = asker.f_back
        if size.scope is example.scope and not _is_tracer(asker) and not _calls_a_cache(asker):
            lookups.append(f"{_place(asker)} uses the dynamic size {size} as a key of a set or a dict")
        return int(hash_of(size))

    constraints: list[Constraint] = []
    with mock.patch.multiple(
        type(example),
        create=True,
        __eq__=lambda size, other: answer(size, other),
        __ne__=lambda size, other: not answer(size, other),
        __bool__=lambda size: not answer(size, 0),
        __hash__=hashed,
    ):
        yield constraints
    if lookups:
        advice = "compare it with `==` or look for it in a tuple, or leave it static"
        raise StageError(f"{lookups[0]}, where it would equal no number; {advice}", step="export")
    for gap, message in zip(polymorphism.shape_of(list(gaps)), gaps.values(), strict=True):
        if (holds := shapes.truth("ne", gap, 0)) != 1:
            constraints.append(Constraint(holds, message))


def _differ(size: Any, other: Any) -> bool:
    """Whether JAX's bounds on two sizes prove that they differ."""
    for larger, smaller in ((size, other), (other, size)):
        with suppress(jax.errors.InconclusiveDimensionOperation):
            if larger > smaller:
                return True
    return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_tracer(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in _TRACER


def _branches(frame: FrameType) -> bool:
    """Whether the result may depend on the answer to a comparison that this frame makes."""
    name = f"{_module(frame)}:{frame.f_code.co_qualname}"
    return not _is_tracer(frame) or bool(_LIBRARY.match(name) and not _SHORTCUTS.match(name))


def _place(frame: FrameType) -> str:
    """The line, or for one of JAX's, the function and the line that called into JAX."""
    caller = frame
    while _is_tracer(caller) and caller.f_back and not _module(caller).startswith("dawn_dist"):
        caller = caller.f_back
    line = f"{caller.f_code.co_filename.rpartition('/')[2]}:{caller.f_lineno}"
    function = f"JAX's {frame.f_code.co_qualname.partition('.')[0]}"
    return line if caller is frame else function if _is_tracer(caller) else f"{function} at {line}"


def _calls_a_cache(frame: FrameType) -> bool:
    """Whether it is calling a function under `functools.cache` or `jax.jit`, where a miss is harmless.

    Those wrappers have no frame, so the callee is read from the names that the call's expression starts with.
    """
    *earlier, call = (each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti)
    callee = None
    for each in earlier:
        if each.positions and call.positions and each.positions[::2] == call.positions[::2]:
            if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                callee = inspect.getattr_static(callee, each.argval, None)
            elif each.opname.startswith("LOAD_") and isinstance(each.argval, str):
                callee = frame.f_locals.get(each.argval, frame.f_globals.get(each.argval))
    is_cache = callee is jax.jit or isinstance(callee, jax.stages.Wrapped) or hasattr(callee, "cache_info")
    return is_cache and "CALL" in call.opname
