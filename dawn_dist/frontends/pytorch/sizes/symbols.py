"""PyTorch's symbolic sizes, which are sympy's, become shape expressions."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, TypeAlias

import sympy
from torch.fx import Node

from dawn_dist.errors import StageError
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size

Convert: TypeAlias = Callable[[sympy.Expr], Size]

_FUNCTIONS: Mapping[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, power: shapes.product([base] * power),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": shapes.minimum,
    "Max": shapes.maximum,
}


def expression(value: Any) -> sympy.Expr:
    """Sympy's expression for a number, a `SymInt`, or a node that gives one."""
    value = value.meta["val"] if isinstance(value, Node) else value
    return sympy.Integer(value) if isinstance(value, int) else value.node.expr


def convert(size: sympy.Expr, known: Mapping[sympy.Symbol, Size]) -> Size:
    if size.is_Integer:
        return int(size)
    if size.is_Symbol:
        if size not in known:
            raise StageError("the size of its result depends on data, in a way that cannot be measured here")
        return known[size]
    combine = _FUNCTIONS.get(type(size).__name__)
    if combine is None:
        raise StageError(f"the size {size} is not built from +, *, //, %, min and max")
    return reduce(combine, (convert(part, known) for part in size.args))
