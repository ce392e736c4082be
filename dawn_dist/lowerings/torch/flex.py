"""Lowers `dawn.flex` to an attention call, with the `BlockMask`'s lists as a table of blocks."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, calls
from dawn_dist.ir.mlir.builder import Operand, Value, select
from dawn_dist.ir.mlir.calls import BLOCK, Block, Declarations, Masking
from dawn_dist.lowerings.linalg import generics, tensors

_MASKING = Masking((float("-inf"),))


def scores(declarations: Declarations, query: ir.Value, key: ir.Value) -> ir.Value:
    element = "f64" if str(query.type.element_type) == "f64" else "f32"
    kind = ir.RankedTensorType.get([*query.type.shape[:-1], key.type.shape[-2]], builder.type_of(element))
    return declarations.call(calls.SCORES, [query, key], [kind]).result


def attend(
    declarations: Declarations, operands: list[ir.Value], lists: list[ir.Value], block: list[int], scale: float
) -> ir.Value:
    query, key, value, mask, modified = operands
    attributes = calls.attention_attributes(scale, False) | _MASKING.attributes() | {calls.MODIFIED: ir.UnitAttr.get()}
    more = []
    if lists:
        *_, queries, keys = generics.sizes_of(modified)
        partial, *full = (_table(*pair, _count(keys, block[1])) for pair in zip(lists[::2], lists[1::2], strict=True))
        if any(side % BLOCK for side in block):
            # One of the kernel's blocks may span several of these. `partition` finds its own table from the mask.
            mask = _masked_by_tables(mask, [partial, *full], block)
        else:
            more = [_blocks(mask, [partial, *full], block, [_count(queries, BLOCK), _count(keys, BLOCK)])]
            attributes[calls.BLOCKS] = ir.UnitAttr.get()
    kind = ir.RankedTensorType.get([*query.type.shape[:-1], value.type.shape[-1]], query.type.element_type)
    return declarations.call(calls.ATTENTION, [query, key, value, mask, modified, *more], [kind], attributes).result


def _count(size: Operand, side: int) -> Operand:
    return (size + (side - 1)) // side


def _table(counts: ir.Value, indices: ir.Value, columns: Operand) -> ir.Value:
    """Whether each block is among the first `counts` of its row of `indices`."""
    *rows, column, place = generics.loops(indices.type.rank + 1)
    blank = tensors.blank([*generics.sizes_of(indices)[:-1], columns], "i1")
    identity = ir.AffineMap.get_identity(blank.type.rank)
    none = generics.generic([], blank, [identity], lambda _: builder.constant(0, "i1"))

    def body(count: Value, index: Value, found: Value) -> Value:
        is_used = generics.position(len(rows) + 1) < count.cast("index_cast", "index")
        return found | (is_used & index.cast("index_cast", "index").equals(generics.position(len(rows))))

    maps = generics.maps_over(len(rows) + 2, rows, [*rows, place], [*rows, column])
    return generics.generic([counts, indices], none, maps, body)


def _blocks(mask: ir.Value, tables: Sequence[ir.Value], block: Sequence[int], grid: Sequence[Operand]) -> ir.Value:
    def body(_: Value) -> Value:
        partial, *full = (_listed(table, [side // BLOCK for side in block]) for table in tables)
        state = select(partial, builder.constant(Block.MIXED, "i8"), Block.HIDDEN)
        return select(full[0], Block.OPEN, state) if full else state

    own = zip(generics.sizes_of(mask), *(table.type.shape[:2] for table in tables), strict=False)
    batch = [1 if set(sizes) == {1} else size for size, *sizes in own]
    return generics.generic([], tensors.blank([*batch, *grid], "i8"), [ir.AffineMap.get_identity(4)], body)


def _masked_by_tables(mask: ir.Value, tables: Sequence[ir.Value], block: Sequence[int]) -> ir.Value:
    def body(seen: Value) -> Value:
        partial, *full = (_listed(table, block) for table in tables)
        return (partial & seen) | full[0] if full else partial & seen

    return generics.mapped(mask.type, [mask], body)


def _listed(table: ir.Value, sides: Sequence[int]) -> Value:
    """The entry for this iteration, where each entry covers `sides` of them. A batch or head of 1 is broadcast."""
    batch = (0 if size == 1 else generics.position(axis) for axis, size in enumerate(table.type.shape[:2]))
    return generics.element(table, [*batch, *(generics.position(axis) // side for axis, side in enumerate(sides, 2))])
