"""Finds attention that a model spells out: a matmul, scales and masks, a softmax, and another matmul.

It goes by the expression for one element, so the reshapes, transposes and broadcasts in between make no difference.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dawn_dist.ir.graph import elements, expressions, tensors
from dawn_dist.ir.graph.expressions import Apply, Load, Number, Reduce, Scalar, Tensor
from dawn_dist.ir.graph.tensors import COLUMN, ROW, Attention, Computed
from dawn_dist.ir.mlir.calls import Masking, Undefined
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic import indexing

_MAXIMA = ("arith.maximumf", "arith.maxnumf")
_LOWEST = {"f16": -65504.0, "bf16": -3.38e38, "f32": -3.4e38, "f64": -1.79e308}
"""A maximum that starts from this, or less, is that of the scores alone."""
_MOST_STEPS = 6
"""Between the first matmul and the softmax."""


class _MismatchError(Exception):
    """The expression is not an attention."""


@dataclass(frozen=True)
class _Scores:
    query: Scalar
    key: Scalar
    depth: dict[str, Size]
    scale: float = 1.0
    masks: tuple[Scalar, ...] = ()
    fills: tuple[float | None, ...] = ()

    def masked(self, mask: Scalar, fill: float | None) -> "_Scores":
        return replace(self, masks=(*self.masks, mask), fills=(*self.fills, fill))


def match_attention(order: Sequence[Tensor]) -> Sequence[Tensor]:
    """Makes each matmul that ends an attention a view of a new `Attention`. What it read before may then be dead."""
    result: list[Tensor] = []
    for tensor in order:
        if isinstance(tensor, Computed) and tensor.is_contraction:
            tensor.redefine(_with_attention(tensor, result))
        result.append(tensor)
    return result


def _with_attention(tensor: Computed, order: list[Tensor]) -> Scalar:
    match expressions.reductions(tensor.value):
        case [Reduce(factors=(first, second)) as total] if len(total.loops) == 1:
            for weights, values in ((first, second), (second, first)):
                with suppress(_MismatchError):
                    return _with_sum(tensor.value, _Matcher(tensor, total, order).attention(weights, values))
    return tensor.value


def _with_sum(value: Scalar, total: Scalar) -> Scalar:
    return expressions.with_reductions(value, {}, lambda _: total)


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


class _Matcher:
    """All expressions are over the axes of the result and the loop of its sum, which runs over the keys."""

    def __init__(self, result: Computed, total: Reduce, order: list[Tensor]) -> None:
        self.result, self.axes, self.element, self.order = result, tensors.axes(result.shape), total.element, order
        ((self.key, self.keys),) = total.loops.items()
        self.rewriter = expressions.Rewriter(self.axes | total.loops)
        self.origins = dict.fromkeys(result.origins)

    def attention(self, weights: Load, values: Load) -> Load:
        scores, undefined = self.softmax(self.rewriter.rewrite(weights, {}))
        found, value = self.scores(scores, _MOST_STEPS), self.viewed(values)
        _require(len({each.element for each in (found.query, found.key, weights, value)}) == 1)
        scored = frozenset().union(*(operand.symbols for operand in (found.query, found.key, *found.masks)))
        columns = [axis for axis in self.axes if axis in value.symbols - scored]
        _require(len(columns) == 1)
        rows = [axis for axis in self.axes if axis in scored - found.key.symbols - value.symbols]
        row = max(reversed(rows), key=lambda axis: indexing.estimate(self.axes[axis]), default="")
        batch = {axis: size for axis, size in self.axes.items() if axis not in (row, *columns)}
        ((term, depth),) = found.depth.items()

        def operand(node: Scalar, rows: str, columns: str) -> Load:
            names = dict(zip(batch, tensors.identity(list(batch.values())), strict=True))
            load, names = self.stored(node), names | {rows: symbol(ROW), columns: symbol(COLUMN)}
            return load.tensor.at([shapes.substitute(position, names) for position in load.sizes], load.origins)

        operands = (
            *(operand(found.query, row, term), operand(found.key, self.key, term)),
            operand(value, self.key, columns[0]),
        )
        masks = tuple(operand(mask, row, self.key) for mask in found.masks)
        shape, masking = (
            (*batch.values(), self.axes.get(row, 1), self.axes[columns[0]]),
            Masking(found.fills, undefined),
        )
        attention = Attention(shape, self.element, operands, self.keys, depth, found.scale, False, masking, masks)
        attention.origins = tuple(self.origins)
        return self.add(attention).at([*map(symbol, batch), symbol(row) if row else 0, symbol(columns[0])])

    def add(self, tensor: Tensor) -> Tensor:
        tensor.origins = tensor.origins or self.result.origins
        self.order.append(tensor)
        return tensor

    def softmax(self, weights: Scalar) -> tuple[Scalar, Undefined]:
        """The scores that `weights` are the softmax of, and what becomes of a row where that is NaN."""
        match self.opened(weights):
            case Apply(op="arith.select", arguments=(test, zero, kept)):
                _require(self.constant(zero) == 0 and self.is_nan_test(test, kept))
                return self.softmax(kept)[0], Undefined.ZERO_WEIGHTS
            case Apply(op="arith.divf", arguments=(share, total)):
                return self.normalised(share, total), Undefined.NAN
            case Apply(op="arith.mulf", arguments=factors):
                for share, inverse in (factors, factors[::-1]):
                    match self.opened(inverse):
                        case Apply(op="arith.divf", arguments=(one, total)) if self.constant(one) == 1:
                            return self.normalised(share, total), Undefined.NAN
        raise _MismatchError

    def is_nan_test(self, test: Scalar, value: Scalar) -> bool:
        match self.opened(test):
            case Apply(op="math.isnan", arguments=tested) | Apply(predicate="une" | "uno", arguments=tested):
                return all(self.opened(each) is self.opened(value) for each in tested)
        return False

    def normalised(self, share: Scalar, total: Scalar) -> Scalar:
        """The s in `exp(s - max s) / sum exp(s - max s)`."""
        _require(self.reduction(total, share).op == "arith.addf")
        exponential = self.opened(share)
        _require(isinstance(exponential, Apply) and exponential.op == "math.exp")
        gap = self.opened(exponential.operands[0])
        _require(isinstance(gap, Apply) and gap.op == "arith.subf")
        scores, highest = gap.operands
        if isinstance(bounded := self.opened(highest), Apply) and bounded.op in _MAXIMA:
            highest, bound = sorted(bounded.arguments, key=lambda side: self.constant(side) is not None)
            _require(self.constant(bound) == -math.inf)
        maximum = self.reduction(highest, scores)
        start = maximum.start.value
        _require(maximum.op in _MAXIMA and isinstance(start, float) and not start > _LOWEST[maximum.element])
        return scores

    def reduction(self, node: Scalar, term: Scalar) -> Reduce:
        """`node`, which must reduce `term` over all the keys."""
        if not isinstance(node := self.opened(node), Reduce):
            raise _MismatchError
        _require(list(node.loops.values()) == [self.keys] and self.key not in node.symbols)
        own = self.rewriter.rewrite(node.value, dict.fromkeys(node.loops, symbol(self.key)))
        _require(self.opened(own) is self.opened(term))
        return node

    def scores(self, node: Scalar, steps: int) -> _Scores:
        _require(steps >= 0)
        match self.opened(node):
            case Reduce(factors=(first, second)) as matmul if len(matmul.loops) == 1:
                pair = sorted((first, second), key=lambda load: self.key in self.viewed(load).symbols)
                (query, early), (key, late) = map(self.unscaled, pair)
                _require(self.key not in query.symbols)
                return _Scores(query, key, matmul.loops, early * late)
            case Apply(op="arith.select", arguments=(mask, then, otherwise)):
                if (fill := self.constant(otherwise)) is not None:
                    return self.scores(then, steps - 1).masked(self.viewed(mask), fill)
                if (fill := self.constant(then)) is not None:
                    seen = Apply("i1", "arith.xori", (self.viewed(mask), Number("i1", 1)), origins=mask.origins)
                    return self.scores(otherwise, steps - 1).masked(seen, fill)
            case Apply(op="arith.divf" as op, arguments=(scores, divisor)):
                return self.scaled(self.scores(scores, steps - 1), op, divisor)
            case Apply(op="arith.mulf" | "arith.addf" as op, arguments=both):
                for scores, other in (both, both[::-1]):
                    with suppress(_MismatchError):
                        found = self.scores(scores, steps - 1)
                        if op == "arith.mulf":
                            return self.scaled(found, op, other)
                        return found if self.constant(other) == 0 else found.masked(self.viewed(other), None)
        raise _MismatchError

    def scaled(self, found: _Scores, op: str, factor: Scalar) -> _Scores:
        """A factor that is no constant goes into the queries."""
        _require(not found.masks)
        if (number := self.constant(factor)) and math.isfinite(number):
            return replace(found, scale=found.scale * number if op == "arith.mulf" else found.scale / number)
        factor, element = self.viewed(factor), found.query.element
        _require(self.key not in factor.symbols and factor.element == element and element not in elements.HALVES)
        return replace(found, query=Apply(element, op, (found.query, factor), origins=factor.origins))

    def unscaled(self, factor: Scalar) -> tuple[Scalar, float]:
        """A query or a key without its constant scale, which may then be read where it is."""
        match self.definition(factor := self.viewed(factor)):
            case Apply(op="arith.mulf", arguments=both):
                for operand, scale in (both, both[::-1]):
                    if isinstance(operand, Load) and (number := self.constant(scale)) and math.isfinite(number):
                        self.absorb(factor)
                        return self.viewed(operand), number
        return factor, 1.0

    def constant(self, node: Scalar) -> float | None:
        while (inner := self.definition(node)) is not None:
            node = inner
        value = node.value if isinstance(node, Number) else None
        return value if isinstance(value, float) and not math.isnan(value) else None

    def definition(self, node: Scalar) -> Scalar | None:
        """The expression behind a load."""
        if not (isinstance(node, Load) and isinstance(node.tensor, Computed)) or node.operands:
            return None
        return self.rewriter.rewrite(node.tensor.value, tensors.by_axis(node.sizes))

    def behind(self, node: Scalar) -> Scalar | None:
        """A load's definition, or the operand of a conversion between a half and a float32, which attention drops."""
        converts = isinstance(node, Apply) and node.op in ("arith.extf", "arith.truncf")
        if converts and "f64" not in (node.element, node.operands[0].element):
            return node.operands[0]
        return self.definition(node)

    def opened(self, node: Scalar) -> Scalar:
        """The arithmetic behind any loads and conversions. Equal expressions are one object."""
        if (inner := self.behind(node)) is None:
            return node
        self.absorb(node)
        return self.opened(inner)

    def viewed(self, node: Scalar) -> Scalar:
        """Follows a load through views to the tensor that they rearrange."""
        is_view = isinstance(node, Load) and isinstance(node.tensor, Computed) and node.tensor.is_view
        if not (is_view and (inner := self.definition(node))):
            return node
        self.absorb(node)
        return self.viewed(inner)

    def absorb(self, node: Scalar) -> None:
        """Adds the node's ops to those that the attention stands for."""
        self.origins |= dict.fromkeys(node.tensor.origins if isinstance(node, Load) else node.origins)

    def stored(self, node: Scalar) -> Load:
        """As a load, if need be from a new tensor with an axis for each loop that it depends on."""
        if isinstance(node, Load) and not node.operands:
            return node
        loops = {loop: extent for loop, extent in self.rewriter.extents.items() if loop in node.symbols}
        loops = dict(sorted(loops.items(), key=lambda loop: loop[0] not in self.axes))
        shape, value = tuple(loops.values()), tensors.over_axes(node, loops)
        return self.add(Computed(shape, node.element, value, origins=node.origins)).at(list(map(symbol, loops)))
