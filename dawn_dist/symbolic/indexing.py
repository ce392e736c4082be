"""Reasoning about index expressions, given the loops that they run in.

A loop counts from 0 to below its extent. Every other symbol is a dimension, which is at least 1 unless it is
measured.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import TypeAlias

from dawn_dist.plan import measured, shapes
from dawn_dist.plan.shapes import Call, Size, symbol

Extents: TypeAlias = Mapping[str, Size]

_TYPICAL_DIMENSION = 256


def estimate(size: Size) -> int:
    """A number to rank choices by. It never decides what is correct, and does not depend on the example."""
    return size if isinstance(size, int) else shapes.evaluate(size, dict.fromkeys(size.symbols, _TYPICAL_DIMENSION))


def row_major(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(shapes.product(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(index: Iterable[Size], strides: Iterable[Size]) -> Size:
    return shapes.total(position * stride for position, stride in zip(index, strides, strict=True))


@lru_cache(maxsize=1 << 14)
def stride(size: Size, loop: str) -> Size | None:
    """How far `size` moves with each step of `loop`, or None if that differs from step to step."""
    slope: dict[shapes.Monomial, int] = {}
    for monomial, factor in shapes.terms(size).items():
        others = tuple(atom for atom in monomial if atom != loop)
        if len(others) < len(monomial) - 1 or any(loop in _symbols_of(atom) for atom in others):
            return None
        if len(others) < len(monomial):
            slope[others] = factor
    return shapes.polynomial(slope)


def strides(size: Size, loops: Iterable[str], extents: Extents) -> tuple[Size, ...] | None:
    """The stride of each loop, or None unless all of them are the same everywhere in the nest."""
    found = []
    for loop in loops:
        step = stride(size, loop)
        if step is None or not shapes.symbols(step).isdisjoint(extents):
            return None
        found.append(step)
    return tuple(found)


def start(size: Size, extents: Extents) -> Size:
    """The value in the first iteration."""
    return shapes.substitute(size, dict.fromkeys(extents, 0))


def divisions(size: Size) -> list[Call]:
    """Every `//` in `size`, inner ones first."""
    calls = sorted({atom for monomial in shapes.terms(size) for atom in monomial if isinstance(atom, Call)})
    inner = [found for call in calls for side in (call.left, call.right) for found in divisions(side)]
    return inner + [call for call in calls if call.function == "//"]


def at_most(left: Size, right: Size, extents: Extents) -> bool:
    """True if `left <= right` can be proved."""
    gap = right - left
    if isinstance(gap, int):
        return gap >= 0
    lowest = _extreme(gap, extents, highest=False)
    return lowest is not None and _floor(lowest) >= 0


def in_range(position: Size, size: Size, extents: Extents) -> bool:
    return at_most(0, position, extents) and at_most(position + 1, size, extents)


def simplify(size: Size, extents: Extents) -> Size:
    """Removes the divisions, minima and maxima that the loops' ranges decide."""
    if isinstance(size, int) or not any(isinstance(atom, Call) for monomial in size.terms for atom in monomial):
        return size
    return _simplify(size, tuple((name, extents[name]) for name in sorted(size.symbols) if name in extents))


@lru_cache(maxsize=1 << 14)
def _simplify(size: Size, loops: tuple[tuple[str, Size], ...]) -> Size:
    extents = dict(loops)

    def of_atom(atom: str) -> Size:
        if not isinstance(atom, Call):
            return symbol(atom)
        left, right = simplify(atom.left, extents), simplify(atom.right, extents)
        if atom.function == "//":
            return _quotient(left, right, extents)
        for low, high in ((left, right), (right, left)):
            if at_most(low, high, extents):
                return low if atom.function == "min" else high
        return shapes.FUNCTIONS[atom.function](left, right)

    return shapes.map_atoms(size, of_atom)


def _quotient(size: Size, divisor: Size, extents: Extents) -> Size:
    whole, rest = shapes.divide(size, divisor)
    if isinstance(divisor, int):
        carried = shapes.terms(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    if in_range(rest, divisor, extents):
        return whole
    # With 0 <= low < unit, (high * unit + low) // (unit * n) is high // n.
    units = {_common_factor([term, *shapes.terms(divisor).items()]) for term in shapes.terms(rest).items()}
    for unit in sorted(units - {1}, key=lambda unit: (-estimate(unit), str(unit))):
        high, low = shapes.divide(rest, unit)
        if in_range(low, unit, extents):
            return whole + _quotient(high, divisor // unit, extents)
    return whole + rest // divisor


def _common_factor(terms: Sequence[tuple[shapes.Monomial, int]]) -> Size:
    atoms = reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    return shapes.polynomial({tuple(sorted(atoms.elements())): math.gcd(*(factor for _, factor in terms))})


def _symbols_of(atom: str) -> frozenset[str]:
    return shapes.symbols(atom.left) | shapes.symbols(atom.right) if isinstance(atom, Call) else frozenset((atom,))


def _extreme(size: Size, extents: Extents, highest: bool) -> Size | None:
    """A bound on `size` that mentions no loop."""

    def of_atom(atom: str, high: bool) -> Size | None:
        if not isinstance(atom, Call):
            return symbol(atom) if atom not in extents else extents[atom] - 1 if high else 0
        if atom.function == "//" and not (shapes.symbols(atom.right).isdisjoint(extents) and _floor(atom.right) > 0):
            return None
        left, right = _extreme(atom.left, extents, high), _extreme(atom.right, extents, high)
        return None if left is None or right is None else shapes.FUNCTIONS[atom.function](left, right)

    bound: Size = 0
    for monomial, factor in shapes.terms(size).items():
        term: Size = factor
        for atom in monomial:
            extreme, lowest = of_atom(atom, highest == (factor > 0)), of_atom(atom, False)
            # A product grows with each factor only while none of them is negative.
            if extreme is None or lowest is None or (len(monomial) > 1 and _floor(lowest) < 0):
                return None
            term = term * extreme
        bound = bound + term
    return bound


@lru_cache(maxsize=1 << 12)
def _floor(size: Size) -> float:
    """A number that `size` is never below, whatever the dimensions."""
    if isinstance(size, int):
        return size
    least = {atom: _floor_of_atom(atom) for monomial in size.terms for atom in monomial}
    if -math.inf in least.values():
        return -math.inf
    # With each atom written as its least value plus something that is not negative, the signs tell.
    shifted = shapes.terms(shapes.map_atoms(size, lambda atom: shapes.Expr({(atom,): 1}) + int(least[atom])))
    return shifted.get((), 0) if all(factor > 0 for monomial, factor in shifted.items() if monomial) else -math.inf


def _floor_of_atom(atom: str) -> float:
    if not isinstance(atom, Call):
        return 0 if measured.is_measured(atom) else 1
    left, right = _floor(atom.left), _floor(atom.right)
    if atom.function != "//":
        return min(left, right) if atom.function == "min" else max(left, right)
    if left == -math.inf or right < 0:
        return -math.inf
    return left // right if isinstance(atom.right, int) else min(left, 0)
