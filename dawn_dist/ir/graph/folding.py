"""Builds scalar ops, working out at once what follows from constants, loops and dimensions."""

import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dawn_dist.errors import StageError
from dawn_dist.ir.graph.expressions import CHECK, Apply, Number, Scalar
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing, ranges

_WIDE = ("index", "i64")
_EXACT = 1 << 40
"""Expressions do not wrap around as integers do, so larger factors are left to the machine."""

_RING: Mapping[str, Callable[[Size, Size], Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
}
_DIVISIONS: Mapping[str, Callable[[Size, Size], Size]] = {
    "arith.floordivsi": operator.floordiv,
    "arith.divsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.ceildivsi": shapes.ceildiv,
    "arith.remsi": operator.mod,
    "arith.remui": operator.mod,
}
_INTEGER_CASTS = ("arith.index_cast", "arith.index_castui", "arith.extui", "arith.extsi", "arith.trunci")
_EXTREMES = {"arith.minsi": shapes.minimum, "arith.maxsi": shapes.maximum}
_NUMPY = {"f16": np.float16, "f32": np.float32, "f64": np.float64}


class ConstantFolder:
    """`extents` are the loops around the ops. `limits` are one more than the largest value of each dimension."""

    def __init__(self, extents: indexing.Extents, limits: indexing.Extents) -> None:
        self.extents = extents
        self._limited = {**limits, **extents}

    def apply(
        self, op: str, arguments: Sequence[Scalar], element: str, origins: tuple[int, ...], predicate: str | None = None
    ) -> Scalar:
        def built(name: str, *operands: Scalar) -> Scalar:
            return Apply(element, name, operands, predicate, origins=origins)

        known = [argument.value if isinstance(argument, Number) else None for argument in arguments]
        if None not in known and (value := self._constant(op, arguments, element, predicate)) is not None:
            return Number(element, value, origins=origins)
        if op == "arith.select" and known[0] is not None:
            return arguments[1 if known[0] else 2]
        if op == CHECK and known[1]:
            return arguments[0]
        if op in ("math.powf", "math.fpowi"):
            # PyTorch treats these exponents in the same way.
            base, one = arguments[0], Number(element, 1.0)
            match known[1]:
                case 2:
                    return built("arith.mulf", base, base)
                case 3:
                    return built("arith.mulf", built("arith.mulf", base, base), base)
                case 0.5:
                    return built("math.sqrt", base)
                case -0.5:
                    return built("math.rsqrt", base)
                case -1:
                    return built("arith.divf", one, base)
                case -2:
                    return built("arith.divf", one, built("arith.mulf", base, base))
        if op == "math.fpowi":
            return built("math.powf", arguments[0], self.apply("arith.sitofp", arguments[1:], element, origins))
        return built(op, *arguments)

    def at_most(self, left: Size, right: Size) -> bool:
        if (is_ordered := ranges.by_constants(left, right)) is not None:
            return is_ordered
        return indexing.at_most(left, right, self.extents) or indexing.at_most(left, right, self._limited)

    def size(self, node: Scalar) -> Size:
        """An integer that depends on dimensions alone. A condition is 1 where it holds and 0 elsewhere."""
        match node:
            case Number(value=int() | shapes.Expr() as value):
                return value
            case Apply(op="arith.select", arguments=(condition, then, otherwise)):
                return self._selected(condition, self.size(then), self.size(otherwise))
            case Apply(op=op, arguments=(argument,)) if op in _INTEGER_CASTS:
                return self.size(argument)
            case Apply(op="arith.cmpi", arguments=(left, right), predicate=str(predicate)):
                return shapes.truth(predicate[-2:], self.size(left), self.size(right))
            case Apply(op="arith.andi" | "arith.ori" | "arith.xori" as op, element="i1", arguments=(left, right)):
                a, b = self.size(left), self.size(right)
                return {"arith.andi": a * b, "arith.ori": a + b - a * b, "arith.xori": a + b - 2 * a * b}[op]
            case Apply(op=op, arguments=(left, right)) if combine := {**_RING, **_DIVISIONS, **_EXTREMES}.get(op):
                return combine(self.size(left), self.size(right))
            case Apply(op="arith.fptosi", arguments=(Apply(op="math.ceil" | "math.floor" as op, arguments=(ratio,)),)):
                top, bottom = self._ratio(ratio)
                return shapes.ceildiv(top, bottom) if op == "math.ceil" else top // bottom
        message = "a size depends on floats, or on data that is not measured as a dimension"
        raise StageError(message, op=next(iter(node.origins), None))

    def _ratio(self, node: Scalar) -> tuple[Size, Size]:
        """A float that is a quotient of sizes, which is how `arange` counts its elements."""
        match node:
            case Number(value=float(value)):
                return value.as_integer_ratio()
            case Apply(op="arith.sitofp", arguments=(argument,)):
                return self.size(argument), 1
            case Apply(op="arith.divf" | "arith.mulf" | "arith.addf" | "arith.subf" as op, arguments=(left, right)):
                (a, b), (c, d) = self._ratio(left), self._ratio(right)
                if op in ("arith.divf", "arith.mulf"):
                    return (a * d, b * c) if op == "arith.divf" else (a * c, b * d)
                return a * d + c * b * (1 if op == "arith.addf" else -1), b * d
        return self.size(node), 1

    def _selected(self, condition: Scalar, then: Size, otherwise: Size) -> Size:
        if isinstance(condition, Apply) and condition.predicate in ("slt", "sle", "sgt", "sge"):
            left, right = map(self.size, condition.arguments)
            low, high = (left, right) if condition.predicate in ("slt", "sle") else (right, left)
            if then - otherwise == low - high:
                return shapes.minimum(then, otherwise)
            if then - otherwise == high - low:
                return shapes.maximum(then, otherwise)
        return otherwise + self.size(condition) * (then - otherwise)

    def _constant(
        self, op: str, arguments: Sequence[Scalar], element: str, predicate: str | None
    ) -> float | Size | None:
        values = [argument.value for argument in arguments if isinstance(argument, Number)]
        if op in ("arith.truncf", "arith.extf", "arith.sitofp") and arguments[0].element != "i1":
            if element not in _NUMPY or isinstance(values[0], shapes.Expr):
                return None
            with np.errstate(over="ignore"):
                return float(np.asarray(values[0]).astype(_NUMPY[element]))
        sizes = [value for value in values if not isinstance(value, float)]
        if len(sizes) != len(values) or any(argument.element not in _WIDE for argument in arguments):
            return None
        if op == "arith.index_cast":
            return sizes[0] if element in _WIDE else None
        if op == "arith.cmpi":
            return self._decide(predicate, *sizes)
        if op in _EXTREMES:
            for ordered in (sizes, sizes[::-1]):
                if self.at_most(*ordered):
                    return ordered[0 if op == "arith.minsi" else 1]
        elif op in _DIVISIONS:
            rounds_down = op in ("arith.floordivsi", "arith.ceildivsi") or self.at_most(0, sizes[0])
            if not (rounds_down and self.at_most(1, sizes[1])):
                return None
        elif op not in _RING:
            return None
        result = indexing.simplify({**_RING, **_DIVISIONS, **_EXTREMES}[op](*sizes), self.extents)
        return result if all(abs(factor) < _EXACT for factor in shapes.terms(result).values()) else None

    def _decide(self, predicate: str | None, left: Size, right: Size) -> int | None:
        below, above = self.at_most(left + 1, right), self.at_most(right + 1, left)
        not_above, not_below = self.at_most(left, right), self.at_most(right, left)
        holds, fails = {
            "eq": (left == right, below or above),
            "ne": (below or above, left == right),
            "slt": (below, not_below),
            "sle": (not_above, above),
            "sgt": (above, not_above),
            "sge": (not_below, below),
        }.get(predicate or "", (False, False))
        return 1 if holds else 0 if fails else None
