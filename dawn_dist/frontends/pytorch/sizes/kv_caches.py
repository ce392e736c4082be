"""Finds the dimensions that are the length of a KV cache. They may be 0, which export cannot say."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from dawn_dist.frontends.pytorch.sizes.symbols import expression

aten = torch.ops.aten

_ALIASES = (aten.clone.default, aten.alias.default, aten.detach.default)


def lengths(inputs: Sequence[Node], results: Sequence[Node]) -> set[Any]:
    """The symbols of inputs that are returned with something concatenated behind them, along that symbol's axis."""
    found = set()
    for joined in map(_origin, results):
        if joined.target is aten.cat.default and (first := _origin(_pieces(joined)[0])) in inputs:
            (axis,) = joined.args[1:] or (0,)
            size, whole = (node.meta["val"].shape[axis] for node in (first, joined))
            is_symbol = isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
            if is_symbol and size.node.expr not in (expression(whole) - size.node.expr).free_symbols:
                found.add(size.node.expr)
    return found


def _origin(node: Node) -> Node:
    """What it is a plain copy of."""
    while node.target in _ALIASES or (node.target is aten.cat.default and len(_pieces(node)) == 1):
        node = node.all_input_nodes[0] if node.target in _ALIASES else _pieces(node)[0]
    return node


def _pieces(joined: Node) -> list[Node]:
    """`torch.cat` skips empty vectors, whatever the rank of the rest."""
    given: Any = joined.args[0]
    return [node for node in given if [*map(str, node.meta["val"].shape)] != ["0"]] or given[:1]
