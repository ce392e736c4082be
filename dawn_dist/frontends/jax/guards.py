"""Turns what a trace takes for granted about symbolic sizes into constraints, which each call checks.

To JAX, two sizes that it cannot prove equal are unequal, and a symbolic size is true. A function that asks is then
traced down one branch for all sizes.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any
from unittest import mock

from jax import export

from dawn_dist.frontends.jax import polymorphism
from dawn_dist.frontends.jax.polymorphism import Polymorphic
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint

_UNWATCHED = ("jax", "jaxlib", "dawn_dist")
"""JAX compares sizes in every op and every cache, and there it means whether they are the same expression."""


@contextmanager
def recorded(polymorphic: Polymorphic) -> Iterator[list[Constraint]]:
    """The list is filled when the block ends."""
    example = next(size for each in polymorphic.inputs for size in each.shape if export.is_symbolic_dim(size))
    is_equal = type(example).__eq__
    gaps: dict[str, str] = {}

    def answer(size: Any, other: Any) -> bool:
        is_whole = isinstance(other, Real) and other % 1 == 0
        other = int(other) if is_whole else other
        if is_equal(size, other):
            return True
        asker = sys._getframe(2)
        if asker.f_globals.get("__name__", "").partition(".")[0] in _UNWATCHED or size.scope is not example.scope:
            return False
        if is_whole or (export.is_symbolic_dim(other) and other.scope is size.scope):
            place = f"{asker.f_code.co_filename.rpartition('/')[2]}:{asker.f_lineno}"
            gaps.setdefault(str(size - other), f"{place} was traced for sizes with {size} != {other}")
        return False

    constraints: list[Constraint] = []
    with mock.patch.multiple(
        type(example),
        create=True,
        __eq__=lambda size, other: answer(size, other),
        __ne__=lambda size, other: not answer(size, other),
        __bool__=lambda size: not answer(size, 0),
    ):
        yield constraints
    for gap, message in zip(polymorphism.shape_of(list(gaps)), gaps.values(), strict=True):
        if (holds := shapes.truth("ne", gap, 0)) != 1:
            constraints.append(Constraint(holds, message))
