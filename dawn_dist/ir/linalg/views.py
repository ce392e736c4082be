"""The index arithmetic of reshapes, slices and broadcasts. Results are over `tensors.axes` of the new shape."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise, zip_longest

from torch_mlir import ir

from dawn_dist.ir.graph import elements, tensors
from dawn_dist.ir.graph.expressions import Apply, Number, Scalar
from dawn_dist.ir.linalg import bodies
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing, ranges


def reshaped(old: Sequence[Size], new: Sequence[Size]) -> tuple[Size, ...]:
    """The index in a tensor of shape `old` of each element of its row-major reshape to `new`."""
    return _reshaped(tuple(old), tuple(new), ranges.assumed())


@lru_cache(maxsize=1024)
def _reshaped(old: tuple[Size, ...], new: tuple[Size, ...], _assumed: ranges.Ranges) -> tuple[Size, ...]:
    extents, index = tensors.axes(new), tensors.identity(new)
    groups = _groups(old, new)
    return tuple(position for was, now in groups for position in _regrouped(old[was], new[now], index[now], extents))


def _groups(old: tuple[Size, ...], new: tuple[Size, ...]) -> list[tuple[slice, slice]]:
    """Runs of axes that hold as many elements before as after. No division has to see through the others' sizes."""
    before = {shapes.product(new[:axis]): axis for axis in range(len(new))}
    cuts = [(0, 0)]
    for axis in range(1, len(old)):
        if (other := before.get(shapes.product(old[:axis]), 0)) > cuts[-1][1]:
            cuts.append((axis, other))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise([*cuts, (len(old), len(new))])]


def _regrouped(
    old: tuple[Size, ...], new: tuple[Size, ...], index: Sequence[Size], extents: indexing.Extents
) -> tuple[Size, ...]:
    flat = indexing.dot(index, indexing.row_major(new))
    # The number of whole steps that `flat` makes along each axis, and a 0 for the step over the whole tensor.
    steps = [0, *(indexing.simplify(flat // stride, extents) for stride in indexing.row_major(old))]
    return tuple(0 if size == 1 else steps[axis + 1] - steps[axis] * size for axis, size in enumerate(old))


def without_dropped_axes(sizes: Sequence[Size], result: Sequence[int]) -> tuple[Size, ...]:
    """A slice's shape, less the axes of size 1 that its result type leaves out."""
    kept: list[Size] = []
    for axis, size in enumerate(sizes):
        spare = len(sizes) - axis > len(result) - len(kept)
        if not (size == 1 and spare and list(result[len(kept) :])[:1] != [1]):
            kept.append(size)
    return tuple(kept)


def broadcast_shape(given: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    """Along each axis, the first size that is not 1."""
    columns = zip_longest(*(shape[::-1] for shape in given), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def broadcast(old: Sequence[Size], new: Sequence[Size]) -> list[Size]:
    """Like numpy's broadcasting, except that an axis may also be stretched by a whole factor, as grouped keys are."""
    skipped = len(new) - len(old)
    aligned = zip(old, new[skipped:], tensors.identity(new)[skipped:], strict=True)
    return [0 if size == 1 else position // (wanted // size) for size, wanted, position in aligned]


def choice(which: Size, options: Sequence[Scalar], origins: tuple[int, ...]) -> Scalar:
    """`options[which]`."""
    chosen = options[-1]
    for number in reversed(range(len(options) - 1)):
        matches = Apply("i1", "arith.cmpi", (Number("index", which), Number("index", number)), "eq", origins=origins)
        chosen = Apply(chosen.element, "arith.select", (matches, options[number], chosen), origins=origins)
    return chosen


def where_within(position: Size, size: Size, then: Scalar, otherwise: Scalar, origins: tuple[int, ...]) -> Scalar:
    inside = Apply("i1", "arith.cmpi", (Number("index", position), Number("index", size)), "ult", origins=origins)
    return Apply(then.element, "arith.select", (inside, then, otherwise), origins=origins)


def zero(kind: ir.Type) -> Number:
    element = bodies.element_of(kind)
    return Number(element, 0.0 if elements.is_float(element) else 0)
