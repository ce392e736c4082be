"""Gives each masked attention a table of the blocks that its masks hide or leave alone.

Ordinary kernels make the table from the masks, once for all the heads and layers that share them.
"""

import math
from collections.abc import Iterator, Sequence

from dawn_dist.ir import attention as definition
from dawn_dist.ir import attention_calls, indexing, scalars, tensors
from dawn_dist.ir.calls import BLOCK, Block
from dawn_dist.ir.scalars import Apply, Load, Number, Reduce, Scalar, Score
from dawn_dist.ir.tensors import COLUMN, ROW, Attention, Computed, Tensor
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.stages.partition import fusion

_HIDING, _SEEN = -1e30, -1e29
"""Many models hide a score by adding the lowest float. That leaves it no weight only beside a score that is seen."""
_MOST_STORED, _MOST_FUSED = 1 << 18, 24
"""Elements of a mask, and nodes of its expression."""
_DOWN, _ACROSS = "%down", "%across"


def with_tables(order: Sequence[Tensor]) -> list[Tensor]:
    tables: dict[object, Load] = {}
    result: list[Tensor] = []
    for tensor in order:
        if isinstance(tensor, Attention):
            _fuse_masks(tensor)
        if isinstance(tensor, Attention) and _may_skip(tensor):
            masks = [_seen_through(mask, tensor) for mask in tensor.masks]
            key = tensor.shape[:-2], tensor.scores, tensor.causal, tensor.masking.fills, *map(scalars.structure, masks)
            if key not in tables:
                table = _Table(tensor, masks)
                tables[key] = table.build()
                result += table.tensors
            tensor.blocks = tables[key]
        result.append(tensor)
    return result


def _fuse_masks(attention: Attention) -> None:
    """Masks that are a little arithmetic on positions, such as a causal one, are not stored if they may be large."""
    count = shapes.product(attention.scores)
    if attention.modifier or (isinstance(count, int) and count <= _MOST_STORED):
        return
    if not any(mask.symbols >= {ROW, COLUMN} for mask in attention.masks):
        return
    masks = tuple(attention_calls.fused(mask, attention) for mask in attention.masks if isinstance(mask, Load))
    nodes = [node for mask in masks for node in scalars.walk(mask)]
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

    def build(self) -> Load:
        attention = self.attention
        bias = definition.masked(Number(self.element, 0.0), self.masks, attention.masking)
        hidden = self._compare("oeq", bias, -math.inf)
        if any(self._may_hide_finitely()):
            hidden = self._either(hidden, self._both(self._compare("ole", bias, _HIDING), self._row_sees(bias)))
        unchanged = [mask if mask.element == "i1" else self._compare("oeq", mask, 0.0) for mask in self.masks]
        state: Scalar = Number("i8", int(Block.OPEN))
        for holds in unchanged:
            state = Apply("i8", "arith.select", (holds, state, Number("i8", int(Block.MIXED))))
        state = Apply("i8", "arith.select", (hidden, Number("i8", int(Block.HIDDEN)), state))

        # The last block is moved back to be whole. Scores from its neighbour can only make it mixed.
        inner: dict[str, Size] = {}
        binding: dict[str, Size] = {}
        for loop, within, extent in zip((ROW, COLUMN), (_DOWN, _ACROSS), attention.scores, strict=True):
            if loop in state.symbols:
                inner[within] = shapes.minimum(extent, BLOCK)
                binding[loop] = shapes.minimum(symbol(loop) * BLOCK, extent - inner[within]) + symbol(within)
        loops = attention.extents(*attention.grid)
        state = scalars.Rewriter(loops | inner).rewrite(state, binding)
        return self._stored(Reduce("i8", "arith.ori", inner, Number("i8", 0), state) if inner else state, loops)

    def _may_hide_finitely(self) -> Iterator[bool]:
        for number, mask in enumerate(self.masks):
            fill = self.attention.masking.fill(number)
            yield mask.element != "i1" if fill is None else -math.inf < fill <= _HIDING

    def _row_sees(self, bias: Scalar) -> Scalar:
        if self.attention.causal:
            bias = definition.causal(bias, symbol(ROW), symbol(COLUMN))
        keys, loops = {_ACROSS: self.attention.keys}, self.attention.extents(*self.attention.scores)
        term = scalars.Rewriter(loops | keys).rewrite(bias, {COLUMN: symbol(_ACROSS)})
        highest = Reduce(self.element, "arith.maxnumf", keys, Number(self.element, -math.inf), term)
        return self._stored(self._compare("ogt", highest, _SEEN), loops)

    def _stored(self, value: Scalar, extents: indexing.Extents) -> Load:
        """In a tensor with an axis for each loop that it depends on."""
        loops = {loop: extent for loop, extent in extents.items() if loop in value.symbols}
        shape, origins = tuple(loops.values()), self.attention.origins

        def blamed(node: Scalar) -> Scalar:
            node.origins = node.origins or origins
            return node

        value = tensors.over_axes(value, loops, blamed)
        self.tensors.append(Computed(shape, value.element, value, stored=True, origins=origins))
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
