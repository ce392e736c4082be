"""Dimensions that depend on data. A launch measures each in the course of a call, and it may be 0.

They are told from a signature's dimensions by their names, so an expression alone says whether it has any.
"""

from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size

_PREFIX = "measured_"


def name(number: int) -> str:
    return f"{_PREFIX}{number}"


def is_measured(dimension: str) -> bool:
    return dimension.startswith(_PREFIX) and dimension.removeprefix(_PREFIX).isdecimal()


def among(*sizes: Size) -> frozenset[str]:
    return frozenset(dimension for size in sizes for dimension in shapes.symbols(size) if is_measured(dimension))
