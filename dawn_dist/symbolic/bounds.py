"""Proves that one size is at most another, for every value that the dimensions and loops may take."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TypeAlias

from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import Call, Size, symbol
from dawn_dist.symbolic import indexing

Loops: TypeAlias = tuple[tuple[str, Size], ...]

_MOST_CALLS = 10
"""Each `min` or `max` doubles the cases."""


def calls(size: Size) -> list[Call]:
    """Outer ones first."""

    def found(size: Size) -> Iterator[Call]:
        for atom in (atom for monomial in shapes.terms(size) for atom in monomial if isinstance(atom, Call)):
            yield from (atom, *found(atom.left), *found(atom.right))

    return sorted(set(found(size)), key=lambda call: (-len(call), call))


def replaced(size: Size, call: Call, by: Size) -> Size:
    def change(atom: str) -> Size:
        if atom == call or not isinstance(atom, Call):
            return by if atom == call else symbol(atom)
        return shapes.FUNCTIONS[atom.function](replaced(atom.left, call, by), replaced(atom.right, call, by))

    return shapes.map_atoms(size, change)


def factor_of(atom: str, size: Size) -> int | None:
    """The k for which `size - k * atom` does not mention the atom, if there is one."""
    factor = shapes.terms(size).get((atom,), 0)
    rest = size - shapes.polynomial({(atom,): factor})
    return None if atom in shapes.symbols(rest) or atom in calls(rest) else factor


@lru_cache(maxsize=1 << 14)
def never_negative(size: Size, dimensions: tuple[Dimension, ...], loops: Loops = ()) -> bool:
    """Takes out the loops and then the calls, one at a time, each at its least favourable."""
    if isinstance(size, int):
        return size >= 0

    def holds(case: Size) -> bool:
        return never_negative(case, dimensions, loops)

    running = {name: extent for name, extent in loops if name in size.symbols}
    inner = [call for call in calls(size) if not running or any(name in call for name in running)]
    if running and not inner:
        name, extent = running.popitem()
        factor = factor_of(name, size)
        return factor is not None and holds(shapes.substitute(size, {name: 0 if factor > 0 else extent - 1}))
    if not running and _by_signs(size, dimensions):
        return True
    if not 0 < len(inner) <= _MOST_CALLS:
        return False
    call = inner[0]
    factor = factor_of(call, size)
    if call.function != "//":
        either = factor is not None and (factor > 0) == (call.function == "max")
        return (any if either else all)(holds(replaced(size, call, side)) for side in (call.left, call.right))
    if factor is None or not isinstance(divisor := call.right, int):
        return False
    # Times its divisor, a quotient is the dividend less a remainder. And an integer above -1 is not negative.
    multiple = call.left - (divisor - 1) * (factor > 0)
    return holds(replaced(size, call, 0) * divisor + multiple * factor + divisor - 1)


def _by_signs(size: Size, dimensions: tuple[Dimension, ...]) -> bool:
    """`indexing` takes a symbol to start from 1, or from 0 if it has an end."""
    from_one = {each.name: symbol(each.name) + (each.minimum - 1) for each in dimensions}
    ends = {each.name: each.maximum - each.minimum + 1 for each in dimensions if each.maximum is not None}
    from_zero = {name: start + (name in ends) for name, start in from_one.items()}
    return indexing.at_most(0, shapes.substitute(size, from_one), {}) or (
        bool(ends) and indexing.at_most(0, shapes.substitute(size, from_zero), ends)
    )
