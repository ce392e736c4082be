"""The arithmetic of a depthwise convolution, a strip of adjacent outputs at a time. Every target's schedule uses it.

The outputs of a strip have an accumulator each, so no multiply-add waits for another. They share each weight that is
loaded, and each element of the image that their windows have in common.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.graph.tensors import Padded
from dawn_dist.ir.linalg.nests import Nest
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Pointer, Value
from dawn_dist.ir.mlir.evaluation import Scope, decode
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import symbol

_MOST_TAPS = 9
"""A longer side of a window stays a loop, since its weights would crowd the accumulators out of the registers."""


@dataclass(frozen=True)
class DepthwiseStrips:
    nest: Nest
    convolution: Contraction
    along: str
    """The loop that a strip lies along."""

    @staticmethod
    def of(nest: Nest, convolution: Contraction, lane: str) -> "DepthwiseStrips":
        """Along the innermost loop that the window slides along, unless the vectors have that."""
        others = [loop for loop in nest.loops if loop != lane]
        return DepthwiseStrips(nest, convolution, max(reversed(others), key=convolution.slides.__contains__))

    @property
    def taps(self) -> dict[str, int]:
        """The loop of the window that is unrolled, if there is one."""
        tap = self.convolution.slides.get(self.along)
        extent = self.nest.extents[tap] if tap else None
        return {tap: extent} if tap and isinstance(extent, int) and extent <= _MOST_TAPS else {}

    def write(self, scope: Scope, output: Pointer, first: Value, count: int) -> None:
        """`scope` is inside all the parallel loops except the one along the strip."""
        total, lanes = self.convolution.sum, scope.lanes.count if scope.lanes else None
        places = [first + offset for offset in range(count)]
        scope.hoist(self.nest.value)
        with modules.location_of(total.origins):
            zeros = [builder.constant(0.0, total.element, lanes)] * count
            acc = self._add(scope, [loop for loop in total.loops if loop not in self.taps], places, zeros)
        for place, value in zip(places, acc, strict=True):
            inside = scope.bind({self.along: place})
            inside.known[total] = value
            inside.store(output, self.nest.address, inside.value(self.nest.value))

    def _add(self, scope: Scope, loops: Sequence[str], places: Sequence[Value], acc: Sequence[Value]) -> list[Value]:
        if loops:
            return scope.sweep(loops[0], None, lambda inside, now: self._add(inside, loops[1:], places, now), acc)
        image, weight, acc = self.convolution.left, self.convolution.right, list(acc)
        taps = [{tap: step} for tap, extent in self.taps.items() for step in range(extent)] or [{}]
        scopes = [scope.bind({tap: builder.constant(step) for tap, step in each.items()}) for each in taps]
        users: dict[Hashable, list[tuple[int, Scope]]] = defaultdict(list)
        for offset in range(len(places)):
            for tap, inside in zip(taps, scopes, strict=True):
                inside.hoist(weight.load)
                users[self._element(offset, tap)].append((offset, inside))
        for sharing in users.values():
            pixel = None
            for offset, inside in sharing:
                there = inside.bind({self.along: places[offset]})
                pixel = pixel or decode(image, there.value(image.load))
                acc[offset] = builder.multiply_add(pixel, decode(weight, there.value(weight.load)), acc[offset])
        return acc

    def _element(self, offset: int, tap: dict[str, int]) -> Hashable:
        """Equal where two terms read the same element of the image."""
        image = self.convolution.left
        place = image.load.sizes if isinstance(image.load.tensor, Padded) else (image.address,)
        return tuple(shapes.substitute(size, {self.along: symbol(self.along) + offset, **tap}) for size in place)
