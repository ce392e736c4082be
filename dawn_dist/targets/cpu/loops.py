"""The schedule of elementwise kernels, gathers and reductions: pick a loop for the lanes, and tile the outer ones."""

from collections.abc import Sequence

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Load, Reduce, Scalar
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir.builder import Operand
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing
from dawn_dist.symbolic.indexing import estimate
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder

_TILE_ELEMENTS = 8192
"""A few microseconds of work, against the tenth of one that claiming a tile costs."""
_HORIZONTAL = 12
"""What combining a vector's lanes costs, in vector ops."""


def emit(kernel: CpuKernelBuilder, nest: Nest) -> None:
    rows = nest.rows
    lane = min([*reversed(nest.loops), None], key=lambda loop: cost(nest, loop, kernel.lanes))
    width = kernel.vector_width(nest.loops[lane]) if lane else None
    # Rows go outermost, so that each reduction is done once. Only they can be shared among tiles.
    order = sorted(nest.loops, key=lambda loop: loop not in rows)
    shared, block = _tiling(nest, [loop for loop in order if loop in rows], lane, width)

    def descend(scope: Scope, loops: Sequence[str], span: tuple[Operand, Operand] | None = None) -> None:
        if not loops:
            scope.store(kernel.writes[0], nest.address, scope.value(nest.value))
            return
        scope.hoist(nest.value)
        first, *inner = loops
        scope.sweep(first, width if first == lane else None, lambda inside, _: descend(inside, inner), span=span)

    scope = kernel.scope(nest.extents)
    if shared:
        *outer, blocked = shared
        indices, span = kernel.split_in_blocks({loop: nest.loops[loop] for loop in outer}, nest.loops[blocked], block)
        descend(scope.bind(indices), order[len(outer) :], span)
    else:
        descend(scope, order)
    across = lane in rows and nest.value.reduces
    along = "across rows" if across else "along each row" if nest.value.reduces else "along one loop"
    kernel.describe(
        f"{width or kernel.lanes} lanes {along}", vectorized=bool(lane or nest.value.reduces or not nest.loops)
    )


def _tiling(nest: Nest, rows: Sequence[str], lane: str | None, width: int | None) -> tuple[Sequence[str], int]:
    """The outer loops that number the tiles, and how many steps of the last of them a tile takes."""
    rest = shapes.product(extent for loop, extent in nest.loops.items() if loop not in rows)
    summed = [shapes.product(node.loops.values()) for node in expressions.reductions(nest.value)]
    work = max(1, *map(estimate, (rest, *summed)))
    count = len(rows)
    # The loop of the lanes must not be stepped by the tile's number.
    while count > 1 and (lane in rows[: count - 1] or work * estimate(nest.loops[rows[count - 1]]) <= _TILE_ELEMENTS):
        count -= 1
        work *= max(1, estimate(nest.loops[rows[count]]))
    unit = width if width and rows[:count][-1:] == [lane] else 1
    return rows[:count], max(1, _TILE_ELEMENTS // work // unit) * unit


def cost(nest: Nest, lane: str | None, lanes: int) -> float:
    """Roughly the ops that run if `lane` is the loop in the vectors. With None, only reductions have one."""

    def steps(loops: indexing.Extents, vectored: str | None) -> float:
        counts = (shapes.ceildiv(estimate(e), lanes if loop == vectored else 1) for loop, e in loops.items())
        return estimate(shapes.product(counts))

    def access(address: Size, vectored: str | None) -> int:
        return 1 if vectored is None or indexing.stride(address, vectored) in (0, 1) else lanes

    def body(root: Scalar, vectored: str | None) -> int:
        total, pending, seen = 0, [root], {root}
        while pending:
            if not isinstance(node := pending.pop(), Reduce):
                total += 1
                if isinstance(node, Load):
                    gathers = any(vectored in position.symbols for position in node.operands)
                    total += lanes if gathers else access(tensors.address(node), vectored)
                pending += [operand for operand in node.operands if operand not in seen]
                seen.update(node.operands)
        return total

    total = steps(nest.loops, lane) * (body(nest.value, lane) + access(nest.address, lane))
    for node in expressions.reductions(nest.value):
        rows = {loop: extent for loop, extent in nest.loops.items() if loop in node.symbols}
        vectored = lane if lane in rows else list(node.loops)[-1]
        total += steps(rows | node.loops, vectored) * (body(node.value, vectored) + 1)
        total += 0 if lane in rows else steps(rows, None) * _HORIZONTAL
    return total
