"""Reasoning about index expressions, given the loops that they run in and the ranges that are assumed."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import TypeAlias

from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Call, Size, symbol
from dawn_dist.symbolic import ranges

Extents: TypeAlias = ranges.Loops
stride = shapes.slope

_TYPICAL_DIMENSION = 256


def estimate(size: Size) -> int:
    """A number to rank choices by. It never decides what is correct, and does not depend on the example."""
    return size if isinstance(size, int) else shapes.evaluate(size, dict.fromkeys(size.symbols, _TYPICAL_DIMENSION))


def row_major(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(shapes.product(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(index: Iterable[Size], strides: Iterable[Size]) -> Size:
    return shapes.total(position * stride for position, stride in zip(index, strides, strict=True))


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
    return ranges.assumed().at_most(left, right, extents)


def in_range(position: Size, size: Size, extents: Extents) -> bool:
    return at_most(0, position, extents) and at_most(position + 1, size, extents)


def simplify(size: Size, extents: Extents) -> Size:
    """Removes the divisions, minima and maxima that the ranges decide. A divisor is taken to be positive."""
    if isinstance(size, int) or not any(isinstance(atom, Call) for monomial in size.terms for atom in monomial):
        return size
    loops = tuple((name, extents[name]) for name in sorted(size.symbols) if name in extents)
    return _simplify(size, loops, ranges.assumed())


@lru_cache(maxsize=1 << 14)
def _simplify(size: Size, loops: tuple[tuple[str, Size], ...], _assumed: ranges.Ranges) -> Size:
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
