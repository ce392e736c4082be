"""The range of each symbol, and the comparisons of sizes that follow from those ranges.

A loop counts from 0 to below its extent. A dimension has the bounds that it is listed with. One that is not listed is
at least 1, or at least 0 if it depends on data. A proof that fails says nothing: the comparison may still hold.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import Call, Size, symbol

Loops: TypeAlias = Mapping[str, Size]
"""The extent of each loop, which mentions no other loop."""

_SIGNS = {"eq": "==", "ne": "!=", "le": "<="}
_BEYOND_ANY_SIZE = 1 << 62
"""A slice that runs to the end says so with a number like this."""
_MOST_CALLS = 10
"""Each `min` or `max` doubles the cases."""


@dataclass(frozen=True)
class Condition:
    relation: str
    """`eq`, `ne` or `le`."""
    left: Size
    right: Size
    is_choice: bool = False
    """Where it does not hold, the model takes another branch instead of failing."""

    @property
    def holds(self) -> Size:
        return shapes.truth(self.relation, self.left, self.right)

    @property
    def opposite(self) -> Condition:
        if self.relation == "le":
            return replace(self, left=self.right + 1, right=self.left)
        return replace(self, relation="ne" if self.relation == "eq" else "eq")

    def __str__(self) -> str:
        return f"{self.left} {_SIGNS[self.relation]} {self.right}"


@dataclass(frozen=True)
class Ranges:
    dimensions: tuple[Dimension, ...] = ()
    least_unlisted: int = 1

    def least(self, name: str) -> int:
        unlisted = 0 if measured.is_measured(name) else self.least_unlisted
        return next((each.minimum for each in self.dimensions if each.name == name), unlisted)

    def at_most(self, left: Size, right: Size, loops: Loops) -> bool:
        """Whether a lower bound on `right - left` shows it. This is cheap enough for every index of a model."""
        if isinstance(gap := right - left, int):
            return gap >= 0
        if _by_bounds(gap, loops, self):
            return True
        # A dimension with a maximum is bounded as a loop is, once it counts from 0.
        ends = {d.name: d.maximum - d.minimum + 1 for d in self.dimensions if d.maximum is not None}
        from_zero = {name: symbol(name) + self.least(name) for name in ends.keys() & gap.symbols}
        return bool(from_zero) and _by_bounds(shapes.substitute(gap, from_zero), {**loops, **ends}, self)

    def proves(self, condition: Condition, loops: Loops | None = None) -> bool:
        """Where a bound does not show it, each `min`, `max` and `//` is split into cases, which takes much longer."""

        def is_ordered(low: Size, high: Size) -> bool:
            known = by_constants(low, high)
            return _by_cases(high - low, tuple((loops or {}).items()), self) if known is None else known

        left, right = condition.left, condition.right
        if condition.relation == "ne":
            return is_ordered(left + 1, right) or is_ordered(right, left - 1)
        return is_ordered(left, right) and (condition.relation == "le" or is_ordered(right, left))


_assumed = ContextVar("ranges", default=Ranges())  # noqa: B039


def assumed() -> Ranges:
    """The ranges that `indexing` reasons with. A cache of what it derives must have them in its key."""
    return _assumed.get()


@contextmanager
def assuming(ranges: Ranges) -> Iterator[None]:
    token = _assumed.set(ranges)
    try:
        yield
    finally:
        _assumed.reset(token)


def loosened(dimensions: Iterable[Dimension]) -> Ranges:
    """Says only which may be 0, so that it also holds for a kernel's own symbols, whatever their names."""
    return Ranges(tuple(replace(each, maximum=None) for each in dimensions if each.minimum == 0))


def by_constants(low: Size, high: Size) -> bool | None:
    """Whether `low <= high`, where they differ by a number or one is beyond any size. Otherwise None."""
    if isinstance(gap := high - low, int):
        return gap >= 0
    constant = high if isinstance(high, int) else -low
    return constant > 0 if isinstance(constant, int) and abs(constant) >= _BEYOND_ANY_SIZE else None


@lru_cache(maxsize=1 << 14)
def _by_cases(size: Size, loops: tuple[tuple[str, Size], ...], ranges: Ranges) -> bool:
    """Proves `size >= 0` by eliminating the loops and then the calls, each at its least favourable value."""
    if isinstance(size, int):
        return size >= 0

    def holds(case: Size) -> bool:
        return _by_cases(case, loops, ranges)

    running = {name: extent for name, extent in loops if name in size.symbols}
    calls = [call for call in shapes.calls(size) if not running or any(name in call for name in running)]
    if running and not calls:
        name, extent = running.popitem()
        factor = shapes.slope(size, name)
        return isinstance(factor, int) and holds(shapes.substitute(size, {name: 0 if factor > 0 else extent - 1}))
    if not running and ranges.at_most(0, size, {}):
        return True
    if not 0 < len(calls) <= _MOST_CALLS:
        return False
    call = calls[0]
    factor = shapes.slope(size, call)
    if call.function != "//":
        either = isinstance(factor, int) and (factor > 0) == (call.function == "max")
        cases = (shapes.substitute(size, {call: side}) for side in (call.left, call.right))
        return (any if either else all)(map(holds, cases))
    if not (isinstance(factor, int) and isinstance(divisor := call.right, int)):
        return False
    # Times its divisor, a quotient is the dividend less a remainder. And an integer above -1 is not negative.
    multiple = call.left - (divisor - 1) * (factor > 0)
    return holds(shapes.substitute(size, {call: 0}) * divisor + multiple * factor + divisor - 1)


def _by_bounds(size: Size, loops: Loops, ranges: Ranges) -> bool:
    """Proves `size >= 0`."""
    lowest = _extreme(size, loops, ranges, highest=False)
    return lowest is not None and _floor(lowest, ranges) >= 0


def _extreme(size: Size, loops: Loops, ranges: Ranges, highest: bool) -> Size | None:
    """A bound on `size`, with each loop at its first or its last iteration."""

    def of_atom(atom: str, high: bool) -> Size | None:
        if not isinstance(atom, Call):
            return symbol(atom) if atom not in loops else loops[atom] - 1 if high else 0
        if atom.function == "//" and (shapes.symbols(atom.right) & loops.keys() or _floor(atom.right, ranges) <= 0):
            return None
        left, right = _extreme(atom.left, loops, ranges, high), _extreme(atom.right, loops, ranges, high)
        return None if left is None or right is None else shapes.FUNCTIONS[atom.function](left, right)

    bound: Size = 0
    for monomial, factor in shapes.terms(size).items():
        term: Size = factor
        for atom in monomial:
            extreme, lowest = of_atom(atom, highest == (factor > 0)), of_atom(atom, False)
            # A product grows with each factor only while none of them is negative.
            if extreme is None or lowest is None or (len(monomial) > 1 and _floor(lowest, ranges) < 0):
                return None
            term = term * extreme
        bound = bound + term
    return bound


@lru_cache(maxsize=1 << 12)
def _floor(size: Size, ranges: Ranges) -> float:
    """A number that `size` is never below, whatever the dimensions."""
    if isinstance(size, int):
        return size
    least = {atom: _floor_of_atom(atom, ranges) for monomial in size.terms for atom in monomial}
    if -math.inf in least.values():
        return -math.inf
    # With each atom written as its least value plus something that is not negative, the signs tell.
    shifted = shapes.terms(shapes.map_atoms(size, lambda atom: shapes.Expr({(atom,): 1}) + int(least[atom])))
    return shifted.get((), 0) if all(factor > 0 for monomial, factor in shifted.items() if monomial) else -math.inf


def _floor_of_atom(atom: str, ranges: Ranges) -> float:
    if not isinstance(atom, Call):
        return ranges.least(atom)
    left, right = _floor(atom.left, ranges), _floor(atom.right, ranges)
    if atom.function != "//":
        return min(left, right) if atom.function == "min" else max(left, right)
    if left == -math.inf or right < 0:
        return -math.inf
    return left // right if isinstance(atom.right, int) else min(left, 0)
