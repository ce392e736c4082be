"""What becomes of a launch when one of its sizes is 0.

One with nothing to write is skipped. So is a matmul with no terms, or an attention with no keys, and another launch
stands in for it. A kernel takes each of its own dimensions to be at least 1, so one that must run with a measured
dimension at 0 is given one more than that dimension.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from dawn_dist.ir.graph import expressions
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing


def at_risk(extents: Iterable[Size]) -> tuple[Size, ...]:
    """Those that may be 0: what is measured, the length of a cache, or `n - 1`."""
    dynamic = (extent for extent in extents if not isinstance(extent, int))
    return tuple(dict.fromkeys(n for n in dynamic if not indexing.at_most(1, n, {})))


def none_left(extents: Sequence[Size]) -> Size:
    """Positive just where one of these is 0."""
    return 1 - reduce(shapes.minimum, extents)


def terms(nest: Nest) -> tuple[Size, ...]:
    """The extents at risk in a contraction's sum. The schedule of any other reduction copes with no terms."""
    contraction = nest.contraction or nest.depthwise
    return at_risk(contraction.k.values()) if contraction else ()


def without_terms(nest: Nest) -> Nest:
    return replace(nest, value=expressions.with_reductions(nest.value, nest.extents, lambda node: node.start))


def excess(dimension: str, when: Sequence[Size]) -> int:
    """What to add to a dimension so that it is at least 1 in a launch that runs `when` these are positive."""
    if not measured.is_measured(dimension):
        return int(not indexing.at_most(1, shapes.symbol(dimension), {}))
    at_zero = (shapes.substitute(size, {dimension: 0}) for size in when)
    return int(not any(isinstance(size, int) and size <= 0 for size in at_zero))
