"""Decides which tensors are fused into their consumer. Each of the others is stored, by a kernel of its own.

- A view is always fused, so it costs nothing.
- A contraction takes the arithmetic that follows it, as its epilogue. It takes none of what comes before it.
- Arithmetic is fused if one kernel alone uses it.
- Reductions over the same rows share a kernel with the arithmetic around them, which makes a softmax or a
  normalisation one kernel.
- What depends only on weights stays apart from what does not, and is computed once, at load.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Apply, Load, Reduce, Scalar, Tensor
from dawn_dist.ir.graph.tensors import Assembled, Attention, Computed, Memory, Opaque, Padded
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

_MOST_RECOMPUTED = 3
"""A layer norm reads its input three times: for the mean, the variance and the result."""
_MOST_FUSED = 64
"""Bounds a kernel's size, so that compile time grows in step with the model."""


@dataclass(frozen=True)
class Fusion:
    live: frozenset[Tensor]
    fused: frozenset[Tensor]
    constant: frozenset[Tensor]
    """Known at load."""


@dataclass(eq=False)
class _Kernel:
    root: Computed
    extents: dict[str, Size]
    contraction: Computed | None
    rows: frozenset[str] | None = None
    """The loops that its reductions depend on."""
    size: int = 1


@dataclass(frozen=True)
class _Use:
    kernel: _Kernel
    index: tuple[Size, ...]
    inside: frozenset[str] = frozenset()
    """The reduction loops around it."""

    @property
    def loops(self) -> frozenset[str]:
        return frozenset().union(*map(shapes.symbols, self.index)).intersection(self.kernel.extents)


def choose(order: Sequence[Tensor], wanted: Collection[Tensor], weights: Collection[Tensor]) -> Fusion:
    live = _live(order, wanted)
    order = [tensor for tensor in order if tensor in live]
    constant = _constant(order, weights, wanted)
    return Fusion(live, _Chooser(order, constant).fused(), constant)


def _live(order: Sequence[Tensor], wanted: Collection[Tensor]) -> frozenset[Tensor]:
    live = set(wanted)
    for tensor in reversed(order):
        if tensor in live and tensor.count != 0:
            live.update(tensor.reads)
    return frozenset(live)


def _constant(order: Sequence[Tensor], weights: Collection[Tensor], wanted: Collection[Tensor]) -> frozenset[Tensor]:
    constant = set(weights)
    for tensor in order:
        if isinstance(tensor, Memory) or tensor in wanted:
            continue
        if constant.issuperset(tensor.reads) and is_static(tensor):
            constant.add(tensor)
    return frozenset(constant)


def is_static(tensor: Tensor) -> bool:
    """Whether it mentions no dimension, since none has a value at load. What it reads still may."""
    sizes, loops = [tensor.count], tensors.axes(tensor.shape)
    expressions: Sequence[Scalar] = ()
    if isinstance(tensor, Memory):
        sizes += [tensor.offset, *tensor.shape, *tensor.strides]
    elif isinstance(tensor, Padded):
        sizes += tensor.low
    elif isinstance(tensor, Assembled):
        sizes += [size for piece in tensor.pieces for size in piece.offsets + piece.steps]
    elif isinstance(tensor, Computed):
        expressions = [tensor.value]
    elif isinstance(tensor, Opaque):
        expressions = [capture for capture in tensor.captures.values() if isinstance(capture, Scalar)]
    elif isinstance(tensor, Attention):
        sizes += [tensor.keys, tensor.depth]
        expressions, loops = tensor.expressions, tensor.extents(*tensor.scores)
    return all(isinstance(size, int) for size in sizes) and all(each.symbols <= loops.keys() for each in expressions)


def is_costly(value: Scalar) -> bool:
    return any(isinstance(n, Apply) and (n.op.startswith("math.") or "div" in n.op) for n in expressions.walk(value))


class _Chooser:
    """Visits consumers before producers, so that it knows every use of a tensor when it decides about it."""

    def __init__(self, order: Sequence[Tensor], constant: frozenset[Tensor]) -> None:
        self.order = order
        self.constant = constant
        self.place = {tensor: number for number, tensor in enumerate(order)}
        self.consumers: dict[Tensor, set[Tensor]] = defaultdict(set)
        self.statistics: set[Tensor] = set()
        """Row reductions, and what is computed from them at their size."""
        for tensor in order:
            for source in tensor.reads:
                self.consumers[source].add(tensor)
            if isinstance(tensor, Computed) and not tensor.is_contraction:
                follows = any(source in self.statistics and source.count == tensor.count for source in tensor.reads)
                if follows or tensor.value.reduces:
                    self.statistics.add(tensor)
        self.epilogues = {self.end_of_epilogue(t): t for t in order if isinstance(t, Computed) and t.is_contraction}
        self.uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
        self.needed_in_memory: set[Tensor] = set()

    def end_of_epilogue(self, contraction: Computed) -> Computed:
        """The last arithmetic that everything made from `contraction` passes through, element for element."""
        end: Computed = contraction
        pending = [self.place[contraction]]
        seen: set[Tensor] = set()
        while pending:
            tensor = self.order[heapq.heappop(pending)]
            if not isinstance(tensor, Computed) or tensor.stored or tensor.count != contraction.count:
                break
            if tensor is not contraction and tensor.value.reduces:
                break
            if not pending and not tensor.is_view:
                end = tensor
            for consumer in self.consumers[tensor].difference(seen):
                heapq.heappush(pending, self.place[consumer])
                seen.add(consumer)
        return end

    def fused(self) -> frozenset[Tensor]:
        fused = set()
        for tensor in reversed(self.order):
            uses = list(self.uses.pop(tensor, ()))
            if not isinstance(tensor, Computed):
                self.needed_in_memory.update(tensor.reads)
                continue
            if tensor.count != 0 and self.admit(tensor, uses):
                fused.add(tensor)
                if tensor in self.needed_in_memory:
                    self.needed_in_memory.update(tensor.reads)
            else:
                kernel = _Kernel(tensor, tensors.axes(tensor.shape), self.epilogues.get(tensor))
                kernel.rows = frozenset(kernel.extents) if tensor.value.reduces else None
                uses = [_Use(kernel, tensors.identity(tensor.shape))]
            for use in uses:
                self.pass_on(tensor, use)
        return frozenset(fused)

    def admit(self, tensor: Computed, uses: Sequence[_Use]) -> bool:
        """Whether `tensor` is fused into all its `uses`. If so, their kernel is told."""
        if tensor.stored or tensor in self.epilogues:
            return False
        if tensor.is_view:
            return True
        if tensor in self.needed_in_memory or not uses:
            return False
        if not (tensor.reads or tensor.value.reduces or is_costly(tensor.value)):
            return True
        kernel = uses[0].kernel
        if any(use.kernel is not kernel for use in uses) or kernel.size >= _MOST_FUSED:
            return False
        if tensor in self.constant and kernel.root not in self.constant:
            return False
        if tensor.value.reduces:
            if not self.admit_reduction(tensor, uses):
                return False
        else:
            visits = max(indexing.estimate(self.visits(use)) for use in uses)
            repeated = visits > indexing.estimate(tensor.count) and tensor not in self.statistics
            if len({use.index for use in uses}) > _MOST_RECOMPUTED or (repeated and is_costly(tensor.value)):
                return False
        kernel.size += 1
        return True

    def admit_reduction(self, tensor: Computed, uses: Sequence[_Use]) -> bool:
        kernel, rows = uses[0].kernel, uses[0].loops
        parallel = tensors.axes(kernel.root.shape)
        if len({use.index for use in uses}) > 1 or not rows <= parallel.keys():
            return False
        if shapes.product(parallel[loop] for loop in rows) != tensor.count:
            return False
        if kernel.contraction is not None or tensor.is_contraction:
            return kernel.contraction is tensor and rows == parallel.keys()
        if kernel.rows not in (None, rows):
            return False
        kernel.rows = rows
        return True

    @staticmethod
    def visits(use: _Use) -> Size:
        """How often the kernel would evaluate it, if nothing were hoisted."""
        loops = use.loops | use.inside if use.inside else tensors.axes(use.kernel.root.shape)
        return shapes.product(use.kernel.extents[loop] for loop in loops)

    def pass_on(self, tensor: Computed, use: _Use) -> None:
        """Turns a use of `tensor` into uses of what it reads."""
        binding = tensors.by_axis(use.index)
        extents, pending, seen = use.kernel.extents, [(tensor.value, use.inside)], set()
        while pending:
            if (visit := pending.pop()) in seen:
                continue
            seen.add(visit)
            node, inside = visit
            if isinstance(node, Reduce):
                extents.update(node.loops)
                inside = frozenset(node.loops)
                if node.factors:
                    self.needed_in_memory.update(factor.tensor for factor in node.factors)
                    continue
            if isinstance(node, Load) and not node.operands:
                index = tuple(indexing.simplify(shapes.substitute(size, binding), extents) for size in node.sizes)
                self.uses[node.tensor][_Use(use.kernel, index, inside)] = None
            pending += [(operand, inside) for operand in reversed(node.operands)]
