"""Proves that two exports of a model compute the same, at the sizes that the second was traced for.

No input's values are tried, since two graphs can agree on any example by chance. The graphs must match op for op, apart
from reshapes, empty concatenations, the spelling of grouped attention, and masks that follow from sizes and weights
alone. Those masks are computed at small sizes and at the largest that fit in memory, beyond which nothing is claimed.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from dawn_dist.frontends.pytorch.attention import ATTENTION
from dawn_dist.frontends.pytorch.sizes.symbols import Convert, expression
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import Size

aten, higher_order = torch.ops.aten, torch.ops.higher_order

_RESHAPES = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.to),
    *(aten.contiguous, aten.clone, aten.alias, aten.detach, aten.expand, aten.slice, aten.narrow, aten._to_copy),
    aten.detach_,
}
"""Where these keep the type and the number of elements, they keep the elements and their row-major order."""
_MASKINGS: Mapping[object, Sequence[tuple[int, int, int]]] = {
    aten.add.Tensor: [(0, 1, 0), (1, 0, 0)],
    aten.mul.Tensor: [(0, 1, 1), (1, 0, 1)],
    aten.masked_fill.Scalar: [(0, 1, False)],
    aten.masked_fill.Tensor: [(0, 1, False)],
    aten.where.self: [(1, 0, True), (2, 0, False)],
    aten.where.ScalarOther: [(1, 0, True)],
}
"""The place of an operand, that of a mask, and the mask's value for which the op returns that operand."""
_SCOPES = (higher_order.wrap_with_set_grad_enabled, higher_order.wrap_with_autocast)
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_SMALL_SIZES = (0, 1, 2, 3, 4, 5, 67)
_LARGEST_SIZE, _MOST_ELEMENTS = 1 << 20, 1 << 24


class Export:
    """A graph with no writes, whose sizes `convert` gives over the program's dimensions."""

    def __init__(self, program: ExportedProgram, convert: Convert) -> None:
        self.graph, self._convert = program.graph, convert
        signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
        self.outputs = [(spec.kind, spec.target) for spec in signature.output_specs]
        written = {spec.target for spec in signature.output_specs}
        pairs = list(zip(self.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        self.names: dict[Node, object] = {
            node: spec.target or node.name for node, spec in pairs if spec.kind is not InputKind.CONSTANT_TENSOR
        }
        """The names of the arguments. A constant has none, since export numbers those as it meets them."""
        self._stored = {node: stored[spec.target] for node, spec in pairs if spec.target in stored.keys() - written}
        self._aliases: dict[Node, Any] = {}
        self._constants: set[Node] = set()
        self.checks: list[Node] = []
        self._read(self.graph)

    def _read(self, graph: Graph) -> None:
        for node in graph.nodes:
            source: Any = node.args[0] if node.args else None
            if node.target in _SCOPES:
                start = next(place for place, each in enumerate(node.args) if isinstance(each, Node))
                inner = self.body(node.args[start])
                self._aliases |= zip(inner.find_nodes(op="placeholder"), node.args[start + 1 :], strict=True)
                self._read(inner)
                self._aliases[node] = inner.output_node().args[0]
            elif node.target is operator.getitem and source.target in _SCOPES:
                self._aliases[node] = self._aliases[source][node.args[1]]
            elif getattr(node.target, "overloadpacket", None) is aten._assert_async:
                self.checks.append(node)
            elif node in self._stored or _is_size(node) or self._has_constant_operands(node):
                self._constants.add(node)

    def _has_constant_operands(self, node: Node) -> bool:
        return node.op == "call_function" and all(map(self.is_constant, node.all_input_nodes))

    @staticmethod
    def body(attribute: Any) -> Graph:
        graph: Graph = getattr(attribute.graph.owning_module, attribute.target).graph
        return graph

    def resolved(self, value: Any) -> Any:
        while isinstance(value, Node) and value in self._aliases:
            value = self._aliases[value]
        return value

    def is_constant(self, value: Any) -> bool:
        """Whether it follows from sizes and weights alone."""
        return not isinstance(value := self.resolved(value), Node) or value in self._constants

    def size(self, value: Any) -> Size:
        return self._convert(expression(value))

    def shape(self, node: Node) -> tuple[Size, ...]:
        return tuple(map(self.size, node.meta["val"].shape))

    def count(self, node: Node) -> Size:
        return shapes.product(self.shape(node))

    def elements(self, node: Any) -> Any:
        """The earliest node with the same elements in the same order."""
        while True:
            node = self.resolved(node)
            packet = getattr(node.target, "overloadpacket", None)
            pieces = node.args[0] if packet is aten.cat else node.args[:1] if packet in _RESHAPES else ()
            kind = node.meta["val"].dtype if pieces else None
            whole = [each for each in pieces if (self.count(each), each.meta["val"].dtype) == (self.count(node), kind)]
            if not whole:
                return node
            node = whole[0]

    def ancestors(self, roots: Sequence[Any]) -> list[Node]:
        """The nodes that these constants are computed from, operands first."""
        found: dict[Node, None] = {}

        def visit(node: Any) -> None:
            if isinstance(node := self.resolved(node), Node) and node not in found:
                for source in () if _is_size(node) else node.all_input_nodes:
                    visit(source)
                found[node] = None

        for root in roots:
            visit(root)
        return list(found)

    def dimensions(self, node: Node) -> frozenset[str]:
        value = node.meta.get("val")
        if isinstance(value, _SYMBOLIC):
            sizes: Sequence[Size] = [self._convert(symbol) for symbol in value.node.expr.free_symbols]
        else:
            sizes = self.shape(node) if isinstance(value, torch.Tensor) else ()
        return frozenset().union(*map(shapes.symbols, sizes))

    def value(self, root: Any, sizes: Mapping[str, int]) -> Any:
        values: dict[Node, Any] = {}
        for node in self.ancestors([root]):
            if _is_size(node):
                traced = node.meta["val"].node
                known = {each: shapes.evaluate(self._convert(each), sizes) for each in traced.expr.free_symbols}
                values[node] = traced.pytype(traced.expr.xreplace(sympy.sympify(known)))
            elif node in self._stored:
                values[node] = self._stored[node]
            else:
                args, kwargs = map_arg((node.args, node.kwargs), lambda each: values[self.resolved(each)])
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[self.resolved(root)] if isinstance(root, Node) else root


def limits(ours: Export, theirs: Export, dimensions: Sequence[Dimension]) -> dict[str, int] | None:
    """The largest sizes up to which the two are equal, of the dimensions that have one. None if there is no proof.

    `dimensions` are those that are still symbolic in `theirs`, with the sizes that it was traced at as their examples.
    """
    proof = _Proof(ours, theirs, dimensions)
    roots = [(each.graph.output_node().args[0], [check.args[0] for check in each.checks]) for each in (ours, theirs)]
    return proof.limits if ours.outputs == theirs.outputs and proof.holds(*roots) else None


_Pairs = list[tuple[Any, Any]]


class _Proof:
    """Each step takes a claim that two nodes have the same elements to claims about their operands."""

    def __init__(self, ours: Export, theirs: Export, dimensions: Sequence[Dimension]) -> None:
        self._a, self._b, self._dimensions = ours, theirs, dimensions
        self._places: dict[Node, Node] = {}
        """The arguments of a branch's or a loop's body, and their counterparts."""
        self._alike: set[tuple[Node, Node]] = set()
        self.limits: dict[str, int] = {}

    def holds(self, ours: Any, theirs: Any) -> bool:
        pending, seen = self._operands(ours, theirs), set()
        while pending:
            pair = pending.pop()
            pair = self._a.elements(pair[0]), self._b.elements(pair[1])
            if pair not in seen:
                seen.add(pair)
                if (claims := self._step(*pair)) is None:
                    return False
                pending += claims
        return pending is not None

    def _step(self, a: Node, b: Node) -> _Pairs | None:
        if self._a.is_constant(a) and self._b.is_constant(b):
            return [] if self._is_spelt_alike(a, b) or self._are_equal([a], [b], torch.flatten) else None
        if a.target is ATTENTION and b.target is ATTENTION:
            return self._attention(a, b)
        if (claims := self._same_op(a, b)) is not None:
            return claims
        if (operand := self._unmasked(self._a, a)) is not None:
            return [(operand, b)]
        return None if (operand := self._unmasked(self._b, b)) is None else [(a, operand)]

    def _same_op(self, a: Node, b: Node) -> _Pairs | None:
        if a.op == b.op == "placeholder":
            return [] if self._places.get(a) is b or self._a.names.get(a, a) == self._b.names.get(b, b) else None
        if a.op == b.op == "get_attr":
            ours, theirs = self._a.body(a), self._b.body(b)
            self._places |= zip(ours.find_nodes(op="placeholder"), theirs.find_nodes(op="placeholder"), strict=False)
            return self._operands(ours.output_node().args, theirs.output_node().args)
        if a.target != b.target or self._form(self._a, a) != self._form(self._b, b):
            return None
        return self._operands((a.args, dict(a.kwargs)), (b.args, dict(b.kwargs)))

    def _is_spelt_alike(self, a: Node, b: Node) -> bool:
        """Whether two constants match op for op, so that they need not be computed."""
        if (a, b) not in self._alike:
            claims = self._same_op(a, b)
            if claims is None or not all(
                self._is_spelt_alike(self._a.elements(x), self._b.elements(y)) for x, y in claims
            ):
                return False
            self._alike.add((a, b))
        return True

    @staticmethod
    def _form(export: Export, node: Node) -> object:
        value = node.meta.get("val")
        return (value.dtype, export.shape(node)) if isinstance(value, torch.Tensor) else None

    def _operands(self, ours: Any, theirs: Any) -> _Pairs | None:
        """None unless all but the tensors are equal, and those have the same shapes and types."""
        (left, layout), (right, other) = (pytree.tree_flatten(each) for each in (ours, theirs))
        if layout != other:
            return None
        claims = []
        for a, b in zip(map(self._a.resolved, left), map(self._b.resolved, right), strict=True):
            x, y = (each.meta.get("val") if isinstance(each, Node) else each for each in (a, b))
            if isinstance(a, Node) and isinstance(b, Node) and not (_is_size(a) or _is_size(b)):
                is_equal = self._form(self._a, a) == self._form(self._b, b)
                claims.append((a, b))
            elif not (self._a.is_constant(a) and self._b.is_constant(b)):
                is_equal = False
            elif isinstance(x, torch.SymInt | int) and isinstance(y, torch.SymInt | int):
                is_equal = self._a.size(x) == self._b.size(y)
            elif isinstance(x, _SYMBOLIC) or isinstance(y, _SYMBOLIC):
                is_equal = self._are_equal([a], [b], lambda number: torch.tensor(number, dtype=torch.float64))
            else:
                is_equal = repr(x) == repr(y)
            if not is_equal:
                return None
        return claims

    def _unmasked(self, export: Export, node: Node) -> Node | None:
        """The operand that an op returns as it is, because its mask hides nothing."""
        for kept, place, idle in () if node.kwargs else _MASKINGS.get(node.target, ()):
            operand, mask = node.args[kept], node.args[place]
            if not (isinstance(operand, Node) and export.is_constant(mask)):
                continue
            probes = self._probes((export, [mask]))
            if self._form(export, operand) == self._form(export, node) and all(
                torch.as_tensor(export.value(mask, sizes) == idle).all() for sizes in probes
            ):
                return operand
        return None

    def _attention(self, a: Node, b: Node) -> _Pairs | None:
        """Without a mask that tells queries apart, it does not matter how a key's heads and queries are arranged."""
        ours, theirs = _Attention(self._a, a), _Attention(self._b, b)
        claims = self._operands([ours.options, ours.key, ours.value], [theirs.options, theirs.key, theirs.value])
        is_alike = ours.shape == theirs.shape
        if claims is None or not (is_alike or (ours.flat_shape and ours.flat_shape == theirs.flat_shape)):
            return None
        claims.append((ours.query, theirs.query))
        if (masks := self._operands([ours.mask, ours.is_causal], [theirs.mask, theirs.is_causal])) is not None:
            return claims + masks
        if not (is_alike and self._a.is_constant(ours.mask) and self._b.is_constant(theirs.mask)):
            return None
        probes = self._probes((self._a, [ours.mask]), (self._b, [theirs.mask]), scores=ours.scores)
        return claims if all(_equal(*torch.broadcast_tensors(ours.bias(n), theirs.bias(n))) for n in probes) else None  # type: ignore[no-untyped-call]

    def _are_equal(self, ours: Sequence[Any], theirs: Sequence[Any], prepare: Callable[[Any], torch.Tensor]) -> bool:
        return all(
            _equal(prepare(self._a.value(a, sizes)), prepare(self._b.value(b, sizes)))
            for sizes in self._probes((self._a, ours), (self._b, theirs))
            for a, b in zip(ours, theirs, strict=True)
        )

    def _probes(self, *roots: tuple[Export, Sequence[Any]], scores: Sequence[Size] = ()) -> Iterator[dict[str, int]]:
        """The sizes at which these constants are computed. The limits are lowered only if all of them are used."""
        nodes = [(export, node) for export, each in roots for node in export.ancestors(each)]
        names = frozenset().union(*(export.dimensions(node) for export, node in nodes), *map(shapes.symbols, scores))
        counts = [export.count(node) for export, node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
        counts = [count for count in (*counts, shapes.product(scores)) if not isinstance(count, int)]
        example, reached = {each.name: each.example for each in self._dimensions}, {}
        yield example
        for each in (each for each in self._dimensions if each.name in names):
            largest = min(each.maximum or _LARGEST_SIZE, _LARGEST_SIZE)
            while largest > each.example and any(
                shapes.evaluate(count, example | {each.name: largest}) > _MOST_ELEMENTS for count in counts
            ):
                largest //= 2
            reached[each.name] = largest = max(largest, each.example)
            sizes = (size for size in (*_SMALL_SIZES, largest - 1, largest) if each.minimum <= size <= largest)
            yield from (example | {each.name: size} for size in sizes)
        self.limits |= {name: min(size, self.limits.get(name, size)) for name, size in reached.items()}


class _Attention:
    def __init__(self, export: Export, node: Node) -> None:
        self._export = export
        schema = ATTENTION._schema.arguments
        given: dict[str, Any] = {each.name: each.default_value for each in schema}
        given |= dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
        self.query, self.mask, self.is_causal = given["query"], given["attn_mask"], given["is_causal"]
        self.key, self.value = (self._shared(given[name]) for name in ("key", "value"))
        self.options = given["dropout_p"], given["scale"]
        self.shape = export.shape(self.query)
        self.scores = self.shape[-2], export.shape(self.key)[-2]

    def _shared(self, operand: Node) -> Node:
        """What it repeats for each head of a group, as `x[:, :, None].expand(...).reshape(...)` does."""
        export = self._export
        with suppress(ValueError):
            if (repeated := export.elements(operand)).target is aten.expand.default:
                source = export.elements(repeated.args[0])
                (batch, heads, group, *rest), before = export.shape(repeated), export.shape(repeated.args[0])
                shapes_now = before, export.shape(source), export.shape(operand)
                if shapes_now == ((batch, heads, 1, *rest), (batch, heads, *rest), (batch, heads * group, *rest)):
                    return source  # type: ignore[no-any-return]
        return operand

    @property
    def flat_shape(self) -> tuple[Size, ...]:
        """With heads and queries as one axis. Empty unless the queries of a key's heads all see the same."""
        mask = self._export.shape(self.mask)[-3:-1] if self.mask is not None else ()
        if self.is_causal or len(self.shape) < 3 or any(size != 1 for size in mask):
            return ()
        return (*self.shape[:-3], self.shape[-3] * self.shape[-2], self.shape[-1])

    def bias(self, sizes: Mapping[str, int]) -> torch.Tensor:
        """What its mask and its causal flag add to the scores."""
        seen = torch.ones([shapes.evaluate(size, sizes) for size in self.scores], dtype=torch.bool)
        bias = torch.where(seen.tril() if self.is_causal else seen, 0.0, -math.inf)
        if (mask := self._export.value(self.mask, sizes)) is None:
            return bias
        return bias + (torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask)


def _is_size(node: Node) -> bool:
    """Whether it is a number that follows from the inputs' shapes."""
    return isinstance(value := node.meta.get("val"), _SYMBOLIC) and not free_unbacked_symbols(value)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
