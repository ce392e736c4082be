"""Changes to the loops of a whole nest, and the choice of a layout for what it writes."""

from collections.abc import Sequence
from dataclasses import replace

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.graph.expressions import Load, Reduce, Scalar
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.stages.partition.loops import Loops, step
from dawn_dist.symbolic import indexing

_FEWEST_COLUMNS = 4
"""With fewer, a matmul is better done as a reduction along each row."""


def split(nest: Nest) -> tuple[Nest, dict[str, Size]]:
    """The nest without the divisions that splitting a loop removes, and each old loop in terms of the new."""
    loops, _ = _loops(nest)
    loops.split()
    return nest if loops.extents == nest.extents else _applied(nest, loops), loops.binding


def merged(nest: Nest, packs_right: bool = False) -> Nest:
    """The nest with its loops in memory order, as few as can be, and canonically named.

    An operand that is about to be packed can take any layout, so it keeps no loops apart.
    """
    loops, owners = _loops(nest)
    loops.sort(0, nest.address)
    for group, reduction in enumerate(expressions.reductions(nest.value), start=1):
        leader = reduction.factors[0] if reduction.factors else _widest(reduction.value, reduction.loops)
        if leader is not None:
            loops.sort(group, tensors.address(leader))
    packed = nest.contraction.right.load if packs_right and nest.contraction else None
    loops.merge(free=[place for place, owner in enumerate(owners) if owner is packed is not None])
    loops.rename()
    return _applied(nest, loops)


def with_operands(nest: Nest, contraction: Contraction, left: Load, right: Load) -> Nest:
    """The nest with `contraction` as its sum, reading its operands from these loads."""
    factors = contraction.left.reading(left).decoded, contraction.right.reading(right).decoded
    return replace(nest, value=expressions.with_reductions(nest.value, nest.extents, lambda n: n.multiplying(factors)))


def is_wide(contraction: Contraction) -> bool:
    """Whether it has enough columns for tiles."""
    return indexing.estimate(contraction.columns) >= _FEWEST_COLUMNS


def layout(nest: Nest, index: Sequence[Size]) -> list[int]:
    """An order in memory for the axes of a result whose element `index` the nest computes.

    A contraction has its columns innermost, which makes a convolution's result channels-last. Anything else
    follows its input, so that a layout carries from kernel to kernel.
    """
    order = list(range(len(index)))
    matmul, convolution = nest.contraction, nest.depthwise
    if matmul and (not convolution or is_wide(matmul)):
        return sorted(order, key=lambda axis: not shapes.symbols(index[axis]).isdisjoint(matmul.n))
    leader = convolution.left.load if convolution else _widest(nest.value, nest.loops)
    if leader is None or not (convolution or leader.symbols >= nest.loops.keys()):
        return order
    address = tensors.address(leader)
    steps = [min((step(address, loop) for loop in shapes.symbols(p) & nest.loops.keys()), default=0) for p in index]
    return sorted(order, key=lambda axis: -steps[axis])


def _widest(value: Scalar, loops: indexing.Extents) -> Load | None:
    """The load that depends on most of `loops`."""
    plain = (load for load in expressions.loads(value) if not load.operands)
    return max(plain, key=lambda load: len(load.symbols & loops.keys()), default=None)


def _loops(nest: Nest) -> tuple[Loops, list[Scalar | None]]:
    """The nest's loops and expressions, and the node that each expression belongs to."""
    owned = [(None, nest.address), *((node, size) for node in expressions.walk(nest.value) for size in node.sizes)]
    groups = [nest.loops, *(reduction.loops for reduction in expressions.reductions(nest.value))]
    return Loops(groups, [size for _, size in owned]), [owner for owner, _ in owned]


def _applied(nest: Nest, loops: Loops) -> Nest:
    groups = {tuple(node.loops): loops.group(n) for n, node in enumerate(expressions.reductions(nest.value), start=1)}

    def change(node: Scalar) -> Scalar:
        return replace(node, loops=groups[tuple(node.loops)]) if isinstance(node, Reduce) else node

    value = expressions.Rewriter(loops.extents, change).rewrite(nest.value, loops.binding)
    return Nest(loops.group(0), value, loops.expressions[0])
