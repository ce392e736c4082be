"""Upstream knows no unsigned type wider than a byte.

So those are held as signed bits, and arithmetic on them is done in a wider signed type.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives

_WIDER = {torch.uint16: torch.int64, torch.uint32: torch.int64}
_BITS = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_ARITHMETIC = {torch.Tag.pointwise, torch.Tag.reduction}
_BLIND_TO_SIGN = ("add", "sub", "mul", "eq", "ne", "where", "clone", "bitwise_and", "bitwise_or", "bitwise_xor")
_CONVERT = torch.ops.prims.convert_element_type.default


def widen(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is _CONVERT:
            _convert_exactly(graph, node)
        elif _dtype(node) is not None and not _ARITHMETIC.isdisjoint(getattr(node.target, "tags", ())):
            _compute_wider(graph, node)


def hold_as_signed(graph: Graph) -> None:
    def signed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(_BITS[value.dtype]) if value.dtype in _BITS else value
        return _BITS.get(value, value) if isinstance(value, torch.dtype) else value

    for node in graph.nodes:
        if any(getattr(leaf, "dtype", None) in _BITS for leaf in pytree.tree_leaves(node.meta.get("val"))):
            node.meta["val"], node.args, node.kwargs = pytree.tree_map(
                signed, (node.meta["val"], node.args, node.kwargs)
            )
            node.meta.pop("tensor_meta", None)


def _compute_wider(graph: Graph, node: Node) -> None:
    wanted = _dtype(node)
    for source in node.all_input_nodes:
        kind = _dtype(source)
        common = _compared_in(node) if kind is torch.uint64 and wanted is torch.bool else wanted
        if kind in _WIDER or (kind is torch.uint64 and common not in (kind, torch.bool)):
            with graph.inserting_before(node):
                node.replace_input_with(source, converted(graph, source, _WIDER.get(kind, common), node))
            if wanted in _WIDER and "dtype" not in node.kwargs and _dtype(node) is wanted:
                _retype(graph, node, _WIDER[wanted])
        elif kind is torch.uint64 and str(node.target).split(".")[1] not in _BLIND_TO_SIGN:
            raise StageError(f"{node.target} is not supported on uint64; convert the tensor to int64")


def _compared_in(node: Node) -> torch.dtype:
    """The float type that a comparison's operands promote to, or else bool."""
    operands: list[Any] = [each.meta["val"] if isinstance(each, Node) else each for each in node.args]
    if len(operands) == 2 and any(
        isinstance(x, float) or (torch.is_tensor(x) and x.is_floating_point()) for x in operands
    ):
        return torch.result_type(*operands)
    return torch.bool


def _retype(graph: Graph, node: Node, dtype: torch.dtype) -> None:
    """Its users still get the type that it had."""
    users, wanted = list(node.users), _dtype(node)
    node.meta["val"] = node.meta["val"].to(dtype)
    node.meta.pop("tensor_meta", None)
    with graph.inserting_after(node):
        narrowed = converted(graph, node, wanted, node)
    for user in users:
        user.replace_input_with(node, narrowed)


def _convert_exactly(graph: Graph, node: Node) -> None:
    """By way of a type that upstream converts rightly."""
    source, wanted = node.all_input_nodes[0], _dtype(node)
    kind = _dtype(source)
    if kind is torch.uint64 and wanted.is_floating_point:
        op, between = "arith.uitofp", torch.promote_types(wanted, torch.float32)
    elif kind in (torch.uint16, torch.uint32):
        op, between = "arith.extui", torch.int64
    elif kind.is_floating_point and wanted in _BITS:
        op, between = "arith.fptoui" if wanted is torch.uint64 else "arith.fptosi", torch.int64
    else:
        return
    with graph.inserting_before(node):
        step = graph.call_function(primitives.apply, ([source], op, primitives.ELEMENTS[between]))
    node.replace_input_with(source, _described(step, source, between, node))


def _dtype(node: Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def converted(graph: Graph, source: Node, dtype: torch.dtype, origin: Node) -> Node:
    """A new node that converts `source`, and that is traced back to where `origin` came from."""
    node = _described(graph.call_function(_CONVERT, (source, dtype)), source, dtype, origin)
    _convert_exactly(graph, node)
    return node


def _described(node: Node, source: Node, dtype: torch.dtype, origin: Node) -> Node:
    node.meta = {**origin.meta, "val": source.meta["val"].to(dtype)}
    node.meta.pop("tensor_meta", None)
    return node
