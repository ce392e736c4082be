"""PyTorch's sizes that depend on data, its unbacked symbols, become measured dimensions.

The rules have left each as an `item()`. One that is only ever a value, as in `x * t.item()`, stays what it is.
"""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.utils._sympy.symbol import SymT, symbol_is_type

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.calls import tensors_in
from dawn_dist.frontends.pytorch.rewrites.widening import converted
from dawn_dist.frontends.pytorch.sizes import guards, slices
from dawn_dist.frontends.pytorch.sizes.symbols import Convert, expression
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

aten = torch.ops.aten


def mark(graph: Graph, found: dict[sympy.Symbol, Size], convert: Convert) -> tuple[Constraint, ...]:
    """Adds to `found`, which `convert` reads, each symbol's size. Gives what the model asserts about those."""
    repeated = _share_selections(graph)
    count = 0
    for node in list(graph.nodes):
        if node in repeated:
            found.setdefault(expression(node), convert(expression(repeated[node])))
        elif node.target is aten._local_scalar_dense.default and _gives_a_size(node):
            _measure(graph, node, measured.name(count), found, convert)
            count += 1
        elif node.target is aten.slice.Tensor:
            _size_slice(node, found, convert)
    return _take_assertions(graph, found, convert) if count else ()


def _unbacked(size: sympy.Basic) -> set[sympy.Symbol]:
    return {free for free in size.free_symbols if symbol_is_type(free, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))}


def _share_selections(graph: Graph) -> dict[Node, Node]:
    """`x[mask]` and `y[mask]` count and search once. Gives each count that is then spare, and the one in its place."""
    first: dict[Node, Node] = {}
    repeated: dict[Any, Any] = {}
    for node in graph.find_nodes(op="call_function", target=primitives.true_places):
        mask: Any = node.args[0]
        while mask.target is aten.view.default:
            mask = mask.args[0]
        if (earlier := first.setdefault(mask, node)) is not node and isinstance(count := node.args[1], Node):
            if count is not earlier.args[1]:
                repeated[count] = earlier.args[1]
                count.replace_all_uses_with(repeated[count])
            node.replace_all_uses_with(earlier)
    return repeated


def _gives_a_size(item: Node) -> bool:
    def consumers(node: Node) -> Iterator[Node]:
        for user in node.users:
            yield from consumers(user) if isinstance(user.meta.get("val"), torch.SymInt) else [user]

    def is_sized_by_it(node: Node) -> bool:
        own = expression(item).free_symbols | set(node.meta.get("unbacked_bindings") or ())
        sizes = (size for tensor in tensors_in(node.meta.get("val")) for size in tensor.shape)
        return node.target is primitives.true_places or any(own & expression(size).free_symbols for size in sizes)

    return isinstance(item.meta.get("val"), torch.SymInt) and any(map(is_sized_by_it, consumers(item)))


def _measure(graph: Graph, item: Node, name: str, found: dict[sympy.Symbol, Size], convert: Convert) -> None:
    """Where the model needs it to equal an earlier size, the two are one in all that follows."""
    own, (source,) = expression(item), item.all_input_nodes
    equals = (other for pair in _equalities(graph) for side, other in (pair, pair[::-1]) if side == own)
    known = next((size for size in (own, *equals) if _unbacked(size) <= found.keys()), None)
    size = shapes.symbol(name) if known is None else convert(known)
    if _unbacked(own) == {own}:
        found[own] = size
    if source.meta["val"].dtype is not torch.int64:
        with graph.inserting_before(item):
            source = converted(graph, source, torch.int64, item)
    item.target, item.args = primitives.measure, (source, name, str(size))


def _assertions(graph: Graph) -> dict[Node, sympy.Basic]:
    nodes = graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    return {node: expression(node.args[0]) for node in nodes if isinstance(node.args[0], Node)}


def _equalities(graph: Graph) -> Iterator[tuple[sympy.Expr, ...]]:
    return (condition.args for condition in _assertions(graph).values() if isinstance(condition, sympy.Eq))


def _size_slice(node: Any, found: dict[sympy.Symbol, Size], convert: Convert) -> None:
    """PyTorch makes up a symbol for the length of a slice whose ends come from data, though it follows from them."""
    source, axis, start, stop, step = slices.arguments(node)
    length = expression(node.meta["val"].shape[axis])
    whole = expression(source.meta["val"].shape[axis])
    given = [whole, *(expression(value) for value in (start, stop, step) if value is not None)]
    if _unbacked(length) - found.keys() != {length} or not all(_unbacked(each) <= found.keys() for each in given):
        return
    found[length] = indexing.simplify(slices.length(node, convert), {})


def _take_assertions(graph: Graph, found: dict[sympy.Symbol, Size], convert: Convert) -> tuple[Constraint, ...]:
    """Those about sizes leave the graph. Those about where a view starts in its storage mean nothing here."""
    offsets = graph.find_nodes(op="call_function", target=aten.sym_storage_offset.default)
    idle = set().union(*(_unbacked(expression(node)) for node in offsets))
    constraints: dict[Size, Constraint] = {}
    for node, condition in _assertions(graph).items():
        if not _unbacked(condition) or not _unbacked(condition) <= found.keys() | idle:
            continue
        if idle.isdisjoint(condition.free_symbols):
            try:
                holds, text = guards.truth(condition, convert)
            except StageError as error:
                raise StageError(f"the model holds only where {condition}, and {error}", step="export") from None
            if (holds := indexing.simplify(holds, {})) != 1:
                constraints.setdefault(holds, Constraint(holds, f"it needs {text}"))
        graph.erase_node(node)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or node.meta.get("val") is None)
    return tuple(constraints.values())
