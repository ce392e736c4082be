"""Gives each masked attention a table of the blocks that its masks hide or leave alone.

Ordinary kernels make the table from the masks, once for all the heads and layers that share them.

A hidden score is still a term of the result: a NaN among its key or value reaches the whole row. So each attention
scans its operands, and skips no block of a head that has such a number.
"""

import math
from collections.abc import Iterator, Sequence

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Apply, Load, Number, Reduce, Scalar, Score, Tensor
from dawn_dist.ir.graph.tensors import COLUMN, ROW, Attention, Computed
from dawn_dist.ir.linalg import attention_calls
from dawn_dist.ir.mlir.calls import BLOCK, Block
from dawn_dist.ir.passes import attention as definition
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.stages.partition import fusion
from dawn_dist.symbolic import indexing

_HIDING, _SEEN = -1e30, -1e29
"""Many models hide a score by adding the lowest float. That leaves it no weight only beside a score that is seen."""
_MOST_STORED, _MOST_FUSED = 1 << 18, 24
"""Elements of a mask, and nodes of its expression."""
_FEWEST_QUERIES, _FEWEST_SCORES = 32, 1 << 15
"""With fewer, skipping saves less than the scan of the operands costs, so nothing is skipped."""
_ORDINARY = 1e12
"""While the magnitudes in a head sum to less, its scores are finite and far from `_SEEN`."""
_DOWN, _ACROSS = "%down", "%across"


def with_tables(order: Sequence[Tensor]) -> list[Tensor]:
    tables: dict[object, Load] = {}
    result: list[Tensor] = []
    for tensor in order:
        if isinstance(tensor, Attention) and _may_skip(tensor):
            masks = [_seen_through(mask, tensor) for mask in tensor.masks]
            key = (
                tensor.shape[:-2],
                tensor.scores,
                tensor.causal,
                tensor.masking.fills,
                *map(expressions.structure, masks),
            )
            table = _Table(tensor, masks)
            if key not in tables:
                tables[key] = table.of_masks()
            tensor.blocks = table.for_operands(tables[key])
            result += table.tensors
        result.append(tensor)
    return result


def fuse_masks(order: Sequence[Tensor]) -> Sequence[Tensor]:
    """Masks that are a little arithmetic on positions, such as a causal one, are not stored if they may be large."""
    for tensor in order:
        if isinstance(tensor, Attention):
            _fuse_masks(tensor)
    return order


def _fuse_masks(attention: Attention) -> None:
    count = shapes.product(attention.scores)
    if attention.modifier or (isinstance(count, int) and count <= _MOST_STORED):
        return
    if not any(mask.symbols >= {ROW, COLUMN} for mask in attention.masks):
        return
    masks = tuple(attention_calls.fused(mask, attention) for mask in attention.masks if isinstance(mask, Load))
    nodes = [node for mask in masks for node in expressions.walk(mask)]
    is_small = all(not (node.operands or node.symbols >= {ROW, COLUMN}) for node in nodes if isinstance(node, Load))
    if is_small and len(nodes) <= _MOST_FUSED and not any(map(fusion.is_costly, masks)):
        attention.masks, attention.modifier = masks, Score(attention.computed_in)


def _may_skip(attention: Attention) -> bool:
    if attention.blocks or attention.count == 0 or indexing.at_most(attention.keys, BLOCK, {}):
        return False
    # For one query, making the table costs what it would save in all but the sparsest masks.
    return attention.shape[-2] != 1 and any(COLUMN in mask.symbols for mask in attention.masks)


def _seen_through(mask: Scalar, attention: Attention) -> Scalar:
    """Each layer may have its own views of one mask."""

    def is_view(load: Load) -> bool:
        return isinstance(load.tensor, Computed) and load.tensor.is_view and not (load.tensor.stored or load.operands)

    return tensors.inline(mask, attention.extents(*attention.scores), is_view, lambda load: load)


class _Table:
    def __init__(self, attention: Attention, masks: Sequence[Scalar]) -> None:
        self.attention, self.masks, self.element = attention, masks, attention.computed_in
        self.tensors: list[Tensor] = []
        queries, keys = attention.scores
        is_large = shapes.truth("ge", queries * keys, _FEWEST_SCORES)
        self.skips = shapes.minimum(shapes.truth("ge", queries, _FEWEST_QUERIES), is_large)
        """1 at the sizes where blocks are skipped, and else 0."""

    def of_masks(self) -> Load:
        attention = self.attention
        unchanged = [mask if mask.element == "i1" else self._compare("oeq", mask, 0.0) for mask in self.masks]
        state: Scalar = Number("i8", int(Block.OPEN))
        for holds in unchanged:
            state = Apply("i8", "arith.select", (holds, state, Number("i8", int(Block.MIXED))))
        if self.skips != 0:
            state = Apply("i8", "arith.select", (self._is_hidden(), Number("i8", int(Block.HIDDEN)), state))

        # The last block is moved back to be whole. Scores from its neighbour can only make it mixed.
        inner: dict[str, Size] = {}
        binding: dict[str, Size] = {}
        for loop, within, extent in zip((ROW, COLUMN), (_DOWN, _ACROSS), attention.scores, strict=True):
            if loop in state.symbols:
                inner[within] = shapes.minimum(extent, BLOCK)
                binding[loop] = shapes.minimum(symbol(loop) * BLOCK, extent - inner[within]) + symbol(within)
        loops = attention.extents(*attention.grid)
        state = expressions.Rewriter(loops | inner).rewrite(state, binding)
        return self._stored(Reduce("i8", "arith.ori", inner, Number("i8", 0), state) if inner else state, loops)

    def for_operands(self, table: Load) -> Load:
        """`table`, with the hidden blocks of a head mixed unless its operands are all ordinary numbers."""
        if self.skips == 0:
            return table
        query, key, value = map(self._magnitude, range(3))
        total = Apply(self.element, "arith.addf", (Apply(self.element, "arith.addf", (query, key)), value))
        may_skip = self._compare("olt", total, _ORDINARY / math.sqrt(max(abs(self.attention.scale or 1), 1)))
        if self.skips != 1:
            skips = Apply("i1", "arith.cmpi", (Number("index", self.skips), Number("index", 1)), "eq")
            may_skip = self._both(may_skip, skips)
        unskipped = Apply("i8", "arith.ori", (table, Number("i8", int(Block.OPEN))))
        state = Apply("i8", "arith.select", (may_skip, table, unskipped))
        return self._stored(state, self.attention.extents(*self.attention.grid))

    def _magnitude(self, operand: int) -> Load:
        """The sum over a head. At the sizes where nothing is skipped, as in a step of decoding, it reads one row."""
        attention, down, across = self.attention, f"{_DOWN}{operand}", f"{_ACROSS}{operand}"
        batch, (rows, columns) = tensors.axes(attention.shape[:-2]), attention.matrices[operand]
        inner = {down: shapes.maximum(rows * self.skips, shapes.minimum(rows, 1)), across: columns}
        binding = {ROW: symbol(down), COLUMN: symbol(across)}
        term = expressions.Rewriter(batch | inner).rewrite(attention.operands[operand], binding)
        term = Apply(self.element, "math.absf", (definition.converted(term, self.element),))
        total = Reduce(self.element, "arith.addf", inner, Number(self.element, 0.0), term)
        return self._tensor(total, batch, stored=False)

    def _is_hidden(self) -> Scalar:
        bias = definition.masked(Number(self.element, 0.0), self.masks, self.attention.masking)
        hidden = self._compare("oeq", bias, -math.inf)
        if any(self._may_hide_finitely()):
            return self._either(hidden, self._both(self._compare("ole", bias, _HIDING), self._row_sees(bias)))
        return hidden

    def _may_hide_finitely(self) -> Iterator[bool]:
        for number, mask in enumerate(self.masks):
            fill = self.attention.masking.fill(number)
            yield mask.element != "i1" if fill is None else -math.inf < fill <= _HIDING

    def _row_sees(self, bias: Scalar) -> Scalar:
        if self.attention.causal:
            bias = definition.causal(bias, symbol(ROW), symbol(COLUMN))
        keys, loops = {_ACROSS: self.attention.keys}, self.attention.extents(*self.attention.scores)
        term = expressions.Rewriter(loops | keys).rewrite(bias, {COLUMN: symbol(_ACROSS)})
        highest = Reduce(self.element, "arith.maxnumf", keys, Number(self.element, -math.inf), term)
        return self._stored(self._compare("ogt", highest, _SEEN), loops)

    def _stored(self, value: Scalar, extents: indexing.Extents) -> Load:
        """In a tensor with an axis for each loop that it depends on."""
        return self._tensor(value, {loop: n for loop, n in extents.items() if loop in value.symbols}, stored=True)

    def _tensor(self, value: Scalar, loops: indexing.Extents, *, stored: bool) -> Load:
        shape, origins = tuple(loops.values()), self.attention.origins

        def blamed(node: Scalar) -> Scalar:
            node.origins = node.origins or origins
            return node

        value = tensors.over_axes(value, loops, blamed)
        self.tensors.append(Computed(shape, value.element, value, stored=stored, origins=origins))
        return self.tensors[-1].at([0 if extent == 1 else symbol(loop) for loop, extent in loops.items()])

    @staticmethod
    def _compare(predicate: str, value: Scalar, number: float) -> Scalar:
        return Apply("i1", "arith.cmpf", (value, Number(value.element, number)), predicate)

    @staticmethod
    def _both(left: Scalar, right: Scalar) -> Scalar:
        return Apply("i1", "arith.andi", (left, right))

    @staticmethod
    def _either(left: Scalar, right: Scalar) -> Scalar:
        return Apply("i1", "arith.ori", (left, right))
