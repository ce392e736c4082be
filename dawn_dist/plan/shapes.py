"""Integer expressions over named symbols: sizes, strides, offsets and loop indices.

An expression is a polynomial in canonical form, so equal polynomials compare equal and print alike. Its atoms
are symbols and calls of `//`, `min` and `max`. `a % b` is kept as `a - b * (a // b)`, which lets the halves of a
split index cancel when they are put together again. A constant is always a plain `int`.

The runtime evaluates these without sympy, and `partition` builds tens of thousands of them for one model.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, overload

from dawn_dist.plan import limits

Monomial: TypeAlias = tuple[str, ...]
"""A sorted product of atoms. An atom is a symbol's name or a `Call`."""
_TOO_MANY_TERMS = f"it has more than {limits.EXPRESSION_TERMS:,} terms"
_TOO_LONG = f"it has more than {limits.EXPRESSION_CHARACTERS:,} characters"
_NUMBER_AND_WORD = re.compile(r"\b[0-9][0-9.]*+[^\W0-9]")
"""Python's parser prints a warning for some, such as `1if`."""


class Call(str):
    """An atom that is no symbol. As a string it is its own printed form, which orders and hashes it."""

    function: str
    left: Size
    right: Size
    atoms: frozenset[str]
    """Those of its operands, at any depth."""

    @staticmethod
    def of(function: str, left: Size, right: Size) -> Expr:
        text = f"({_grouped(left)} // {_grouped(right)})" if function == "//" else f"{function}({left}, {right})"
        call = Call(text)
        call.function, call.left, call.right = function, left, right
        call.atoms = _atoms(left) | _atoms(right)
        return Expr({(call,): 1})


class Expr:
    """A polynomial with at least one atom. Build one from `symbol` and arithmetic."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @cached_property
    def atoms(self) -> frozenset[str]:
        """Its symbols and calls, at any depth."""
        own = frozenset().union(*self.terms)
        return own.union(*(atom.atoms for atom in own if isinstance(atom, Call)))

    @cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset(atom for atom in self.atoms if not isinstance(atom, Call))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        total = dict(self.terms)
        for monomial, factor in terms(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return polynomial(total)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        if isinstance(other, int):
            return Expr({monomial: factor * other for monomial, factor in self.terms.items()}) if other else 0
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right)) if right else left
                total[monomial] = total.get(monomial, 0) + a * b
        return polynomial(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)

    def __repr__(self) -> str:
        text = ""
        for monomial, factor in sorted(self.terms.items(), key=lambda term: (-len(term[0]), term[0])):
            factors = monomial if abs(factor) == 1 and monomial else (str(abs(factor)), *monomial)
            sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
            text += sign + "*".join(factors)
        return text


Size: TypeAlias = int | Expr


@lru_cache(maxsize=4096)
def symbol(name: str) -> Expr:
    return Expr({(name,): 1})


def symbols(size: Size) -> frozenset[str]:
    return frozenset() if isinstance(size, int) else size.symbols


def _atoms(size: Size) -> frozenset[str]:
    return frozenset() if isinstance(size, int) else size.atoms


def terms(size: Size) -> dict[Monomial, int]:
    """Each monomial's factor. The constant term is under `()`."""
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def polynomial(factors: dict[Monomial, int]) -> Size:
    kept = {monomial: factor for monomial, factor in factors.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def sole_atom(size: Size) -> str | None:
    """The atom that `size` consists of, if it is nothing more."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def calls(size: Size) -> list[Call]:
    """Every call in `size`, each before those in its operands."""
    return sorted((atom for atom in _atoms(size) if isinstance(atom, Call)), key=lambda call: (-len(call), call))


@lru_cache(maxsize=1 << 14)
def slope(size: Size, atom: str) -> Size | None:
    """How far `size` moves with each step of `atom`, or None if that differs from step to step."""
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms(size).items():
        others = tuple(other for other in monomial if other != atom)
        if len(others) < len(monomial) - 1 or any(isinstance(other, Call) and atom in other.atoms for other in others):
            return None
        if len(others) < len(monomial):
            factors[others] = factor
    return polynomial(factors)


def linear(size: Size) -> tuple[str, int, int] | None:
    """The symbol, the factor and the offset of a size that is `factor * symbol + offset`."""
    for name in symbols(size):
        if (factors := terms(size)).keys() - {()} == {(name,)}:
            return name, factors[name,], factors.get((), 0)
    return None


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, factor in terms(size).items():
            result[monomial] = result.get(monomial, 0) + factor
    return polynomial(result)


@overload
def ceildiv(size: int, divisor: int) -> int: ...
@overload
def ceildiv(size: Size, divisor: Size) -> Size: ...
def ceildiv(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(left: Size, right: Size) -> Size:
    if isinstance(gap := right - left, int):
        return left if gap >= 0 else right
    return Call.of("min", *sorted((left, right), key=str))


def maximum(left: Size, right: Size) -> Size:
    if isinstance(gap := right - left, int):
        return right if gap >= 0 else left
    return Call.of("max", *sorted((left, right), key=str))


def truth(relation: str, left: Size, right: Size) -> Size:
    """1 where the relation holds, and 0 elsewhere. It is one of `eq`, `ne`, `lt`, `le`, `gt` and `ge`."""
    below, above = minimum(1, maximum(0, right - left)), minimum(1, maximum(0, left - right))
    results = {"lt": below, "gt": above, "ne": below + above, "le": 1 - above, "ge": 1 - below}
    return 1 - below - above if relation == "eq" else results[relation]


def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Long division: a quotient and a remainder with `size == quotient * divisor + remainder`."""

    def order(monomial: Monomial) -> tuple[int, Monomial]:
        return len(monomial), monomial[::-1]

    if divisor == 0:
        raise ZeroDivisionError(f"{size} is divided by zero")
    lead = max(terms(divisor), key=order)
    lead_factor = terms(divisor)[lead]
    quotient: Size = 0
    remainder: dict[Monomial, int] = {}
    while pending := terms(size):
        if len(pending) + len(remainder) + len(terms(quotient)) > limits.EXPRESSION_TERMS:
            raise OverflowError(_TOO_MANY_TERMS)
        monomial = max(pending, key=order)
        factor, rest = pending[monomial], _without(monomial, lead)
        if rest is None or factor % lead_factor:
            remainder[monomial] = factor
            size = size - polynomial({monomial: factor})
        else:
            step = polynomial({rest: factor // lead_factor})
            quotient, size = quotient + step, size - step * divisor
    return quotient, polynomial(remainder)


def exact(size: Size, divisor: Size) -> Size | None:
    """The quotient, if long division leaves no remainder."""
    quotient, rest = divide(size, divisor)
    return quotient if rest == 0 else None


FUNCTIONS: Mapping[str, Callable[[Size, Size], Size]] = {"//": operator.floordiv, "min": minimum, "max": maximum}


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with the symbols and calls in `values` replaced, all at once."""
    if isinstance(size, int) or size.atoms.isdisjoint(values):
        return size

    def replaced(atom: str) -> Size:
        if atom in values:
            return values[atom]
        if isinstance(atom, Call):
            return FUNCTIONS[atom.function](substitute(atom.left, values), substitute(atom.right, values))
        return symbol(atom)

    return map_atoms(size, replaced)


def allows(holds: Size, values: Mapping[str, Size]) -> bool:
    """False if `values` make it 0, or make it divide by 0, as a condition may where an earlier one is broken."""
    try:
        return substitute(holds, values) != 0
    except ZeroDivisionError:
        return False


def map_atoms(size: Size, change: Callable[[str], Size]) -> Size:
    if (atom := sole_atom(size)) is not None:
        return change(atom)
    result: dict[Monomial, int] = {}
    for atoms, factor in terms(size).items():
        for monomial, own in terms(change(atoms[0]) if len(atoms) == 1 else product(map(change, atoms))).items():
            result[monomial] = result.get(monomial, 0) + own * factor
    return polynomial(result)


def upright(size: Size) -> Size:
    """The same with `-(-n // 2)` as `(n + 1) // 2`, which can be seen to be positive."""

    def of_atom(atom: str) -> Size:
        if not isinstance(atom, Call):
            return symbol(atom)
        left, right = upright(atom.left), upright(atom.right)
        falls = all(factor < 0 for monomial, factor in terms(left).items() if monomial)
        if atom.function == "//" and falls and isinstance(right, int) and right > 0:
            return -ceildiv(-left, right)
        return FUNCTIONS[atom.function](left, right)

    return map_atoms(size, of_atom)


def evaluate(size: Size, values: Mapping[str, int], calls: dict[str, int] | None = None) -> int:
    """`calls` remembers each `Call`'s value, for more sizes with the same `values`."""
    if isinstance(size, int):
        return size
    if size.symbols <= values.keys():
        # Plain integers all the way, since each call at a new size waits for this.
        return _value(size, values, {} if calls is None else calls)
    result = substitute(size, values)
    if not isinstance(result, int):
        raise ValueError(f"{size} needs a value for {', '.join(sorted(result.symbols))}")
    return result


_ON_INTEGERS: Mapping[str, Callable[[int, int], int]] = {"//": operator.floordiv, "min": min, "max": max}


def _value(size: Size, values: Mapping[str, int], calls: dict[str, int]) -> int:
    if isinstance(size, int):
        return size
    result = 0
    for monomial, factor in size.terms.items():
        term = factor
        for atom in monomial:
            if isinstance(atom, Call) and atom not in calls:
                left, right = _value(atom.left, values, calls), _value(atom.right, values, calls)
                calls[atom] = _ON_INTEGERS[atom.function](left, right)
            term *= calls[atom] if atom in calls else values[atom]
        result += term
    return result


@lru_cache(maxsize=4096)
def parse(text: str) -> Size:
    """Reads what `str` prints, which is Python's syntax for integer arithmetic. Nothing is executed."""
    try:
        if len(text) > limits.EXPRESSION_CHARACTERS:
            raise OverflowError(_TOO_LONG)
        if _NUMBER_AND_WORD.search(text):
            raise ValueError
        return _from_syntax(ast.parse(text.strip(), mode="eval").body)
    except OverflowError as error:
        raise ValueError(f"{text[:200]!r} is not a shape expression within the limits: {error}") from None
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        raise ValueError(f"{text[:200]!r} is not a shape expression") from None


_OPERATORS: Mapping[type, Callable[[Any, Any], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def _from_syntax(node: ast.expr) -> Size:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return _within_limits(value)
        case ast.Name(id=name):
            return symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_from_syntax(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            first, second = _from_syntax(left), _from_syntax(right)
            if isinstance(op, ast.Mult) and len(terms(first)) * len(terms(second)) > limits.EXPRESSION_TERMS:
                raise OverflowError(_TOO_MANY_TERMS)
            return _within_limits(_OPERATORS[type(op)](first, second))
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right], keywords=[]):
            return _within_limits(FUNCTIONS[name](_from_syntax(left), _from_syntax(right)))
    raise ValueError


def _within_limits(size: Size) -> Size:
    """A short text can stand for a vast polynomial: each `%` doubles its operands, and each `*` its terms."""
    if len(factors := terms(size)) > limits.EXPRESSION_TERMS:
        raise OverflowError(_TOO_MANY_TERMS)
    if sum(len(atom) for monomial in factors for atom in monomial) > limits.EXPRESSION_CHARACTERS:
        raise OverflowError(f"{_TOO_LONG} when it is written out")
    if any(factor.bit_length() > limits.EXPRESSION_BITS for factor in factors.values()):
        raise OverflowError(f"it has a number of more than {limits.EXPRESSION_BITS} bits")
    return size


def _floordiv(size: Size, divisor: Size) -> Size:
    quotient, rest = divide(size, divisor)
    if isinstance(divisor, int):
        if divisor < 0:
            return -size // -divisor
        carried, constant = divmod(terms(rest).get((), 0), divisor)
        quotient, rest = quotient + carried, rest - carried * divisor
        if isinstance(rest, int):
            return quotient
        common = math.gcd(divisor, *(factor for monomial, factor in rest.terms.items() if monomial))
        varying = polynomial({monomial: factor // common for monomial, factor in rest.terms.items() if monomial})
        inner = sole_atom(varying)
        constant, divisor = constant // common, divisor // common
        if isinstance(inner, Call) and inner.function == "//":
            return quotient + (inner.left + constant * inner.right) // (inner.right * divisor)
        rest = varying + constant
    return quotient if rest == 0 else quotient + Call.of("//", rest, divisor)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int) or sole_atom(size) else f"({size})"
