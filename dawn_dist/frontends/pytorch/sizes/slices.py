"""Sizes that are too small for a slice, an index or an extreme. Export reasons as if every dimension were at least 2.

So `x[-2:]` has two rows in the graph, even where `x` has one. A call at such a size is refused.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node

from dawn_dist.errors import StageError
from dawn_dist.frontends import resizing
from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.sizes.symbols import Convert, expression
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint, Op, Signature
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

aten = torch.ops.aten


def arguments(node: Node) -> list[Any]:
    """A slice's tensor, axis, start, stop and step."""
    return list(node.args) + [None, 0, None, None, 1][len(node.args) :]


def length(node: Node, convert: Convert) -> Size:
    source, axis, start, stop, step = arguments(node)
    whole = convert(expression(source.meta["val"].shape[axis]))

    def place(end: Any, default: Size) -> Size:
        if end is None or end == torch.iinfo(torch.int64).max:
            return default
        position = convert(expression(end))
        wrapped = position + whole * indexing.simplify(shapes.truth("lt", position, 0), {})
        return shapes.minimum(shapes.maximum(wrapped, 0), whole)

    return shapes.ceildiv(shapes.maximum(place(stop, whole) - place(start, 0), 0), convert(expression(step)))


def constraints(ops: Mapping[Node, Op], signature: Signature, convert: Convert) -> tuple[Constraint, ...]:
    """Only those that some small size breaks. Export's own conditions cover the larger sizes."""
    found: dict[Size, Constraint] = {}
    for node, op in ops.items() if signature.dimensions else ():
        if node.target in _ASSUMPTIONS:
            # An end that is only a value, such as an `item()`, has no size to convert to.
            with suppress(StageError):
                holds, message = _ASSUMPTIONS[node.target](node, convert)
                found.setdefault(holds, Constraint(holds, message, op.id))
    trials = resizing.other_sizes(signature)
    return tuple(each for each in found.values() if not all(map(each.allows, trials)))


def _has_its_length(node: Node, convert: Convert) -> tuple[Size, str]:
    exported = convert(expression(node.meta["val"].shape[arguments(node)[1]]))
    return shapes.truth("eq", length(node, convert), exported), f"it was exported for a slice of length {exported}"


def _has_its_index(node: Any, convert: Convert) -> tuple[Size, str]:
    source, axis, index = node.args
    size, index = convert(expression(source.meta["val"].shape[axis])), convert(expression(index))
    holds = shapes.minimum(shapes.truth("le", -size, index), shapes.truth("lt", index, size))
    return holds, f"it takes index {index} of an axis of size {size}"


def _has_a_candidate(node: Any, convert: Convert) -> tuple[Size, str]:
    source, axes, _ = node.args
    if getattr(node.meta.get("original_aten"), "overloadpacket", None) not in _EXTREMES:
        return 1, ""
    count = shapes.product([convert(expression(source.meta["val"].shape[axis])) for axis in axes])
    return shapes.truth("gt", count, 0), f"it takes the extreme of {count} elements"


def _has_its_diagonal(node: Any, convert: Convert) -> tuple[Size, str]:
    rows, columns = (convert(expression(size)) for size in node.args[0].meta["val"].shape[1:])
    exported = convert(expression(node.meta["val"][1].shape[-1]))
    return shapes.truth("eq", shapes.minimum(rows, columns), exported), f"it was exported for a diagonal of {exported}"


_EXTREMES = (aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin, aten.max, aten.min)
"""PyTorch refuses these of nothing. Others that reduce by a maximum, such as `any` and `softmax`, have an answer."""

_ASSUMPTIONS: Mapping[object, Callable[[Node, Convert], tuple[Size, str]]] = {
    aten.slice.Tensor: _has_its_length,
    aten.select.int: _has_its_index,
    primitives.lu: _has_its_diagonal,
    primitives.qr: _has_its_diagonal,
    primitives.reduce: _has_a_candidate,
}
