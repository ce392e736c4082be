"""`while`, `case` and `if` become the scf dialect's, or no loop at all."""

import math
from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.lowerings.linalg import generics
from dawn_dist.lowerings.stablehlo import regions

_MOST_TRIPS = 128
_MOST_OPS = 20_000
"""A scan over a model's layers is within both. One over a long sequence would take minutes to partition."""
_FEWEST_ELEMENTS = 4096
"""Arithmetic on fewer elements takes less time than the launches that it would become."""


def unroll(module: ir.Module) -> None:
    """A loop is one kernel on the general path, and the same ops outside a loop take the tuned kernels."""
    block = modules.main_function(module).regions[0].blocks[0]
    # Unrolling a loop brings the loops in it to the top. One inside a loop that stays would gain nothing.
    while [loop for loop in list(block.operations) if _is(loop, "stablehlo.while") and _unrolled(loop.operation)]:
        pass


def _unrolled(loop: ir.Operation) -> bool:
    if (counted := _counter(loop)) is None or not any(map(_is_work, modules.find(loop, bool))):
        return False
    slot, steps = counted
    if len(steps) > _MOST_TRIPS or len(steps) * _size(loop) > _MOST_OPS:
        return False
    with ir.InsertionPoint(loop), loop.location:
        carried = list(loop.operands)
        for step in steps:
            carried = regions.inline(loop.regions[1], carried)
            kind = carried[slot].type
            value = ir.DenseElementsAttr.get_splat(kind, ir.IntegerAttr.get(kind.element_type, step + 1))
            carried[slot] = create("stablehlo.constant", [], [kind], value=value).result
        modules.replace(loop, *carried)
    return True


def _is_work(op: ir.Operation) -> bool:
    if any(generics.is_dynamic(result.type) for result in op.results):
        return True
    sizes = (math.prod(result.type.shape) for result in op.results if isinstance(result.type, ir.ShapedType))
    return op.name in ("stablehlo.dot_general", "stablehlo.convolution") or max(sizes, default=0) >= _FEWEST_ELEMENTS


def _size(op: ir.Operation) -> int:
    """The ops in it, once the loops among those are unrolled."""
    inner = [each.operation for region in op.regions for block in region.blocks for each in block.operations]
    counts = (_counter(each) if each.name == "stablehlo.while" else None for each in inner)
    return 1 + sum(
        _size(each) * (len(counted[1]) if counted else 1) for each, counted in zip(inner, counts, strict=True)
    )


def _counter(loop: ir.Operation) -> tuple[int, range] | None:
    """The carried value that counts up by one from a constant to a constant, and the values that it takes."""
    condition, body = (region.blocks[0] for region in loop.regions)
    test = condition.operations[-1].operands[0].owner
    if not _is(test, "stablehlo.compare") or " LT>" not in str(test.attributes["comparison_direction"]):
        return None
    if test.operands[0] not in (arguments := list(condition.arguments)):
        return None
    slot = arguments.index(test.operands[0])
    update = body.operations[-1].operands[slot].owner
    if not _is(update, "stablehlo.add") or update.operands[0] != body.arguments[slot]:
        return None
    start, stop, step = map(regions.constant, (loop.operands[slot], test.operands[1], update.operands[1]))
    return None if start is None or stop is None or step != 1 else (slot, range(start, stop))


def _is(owner: ir.OpView | ir.Block, name: str) -> bool:
    return not isinstance(owner, ir.Block) and owner.operation.name == name


def lower(module: ir.Module) -> None:
    for op in modules.find(module, {"stablehlo.while", "stablehlo.case", "stablehlo.if"}.__contains__):
        with ir.InsertionPoint(op), op.location:
            if op.name == "stablehlo.while":
                modules.replace(op, *_loop(op))
            else:
                modules.replace(op, *_branches(op, generics.element(op.operands[0]), 0))


def _loop(op: ir.Operation) -> Sequence[ir.Value]:
    kinds = [result.type for result in op.results]
    loop = create("scf.while", list(op.operands), kinds, regions=2)
    before, after = (region.blocks.append(*kinds) for region in loop.regions)
    with ir.InsertionPoint(before):
        (goes_on,) = regions.inline(op.regions[0], list(before.arguments))
        create("scf.condition", [generics.element(goes_on).raw, *before.arguments])
    with ir.InsertionPoint(after):
        create("scf.yield", regions.inline(op.regions[1], list(after.arguments)))
    return list(loop.results)


def _branches(op: ir.Operation, selector: Value, first: int) -> Sequence[ir.Value]:
    """An index that names no branch takes the last."""
    if first == len(op.regions) - 1:
        return regions.inline(op.regions[first], [])
    taken = selector if op.name == "stablehlo.if" else selector.equals(first)
    branch = create("scf.if", [taken.raw], [result.type for result in op.results], regions=2)
    with ir.InsertionPoint(branch.regions[0].blocks.append()):
        create("scf.yield", regions.inline(op.regions[first], []))
    with ir.InsertionPoint(branch.regions[1].blocks.append()):
        create("scf.yield", _branches(op, selector, first + 1))
    return list(branch.results)
