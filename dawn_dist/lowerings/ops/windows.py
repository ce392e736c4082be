"""Poolings and convolutions of any rank. The windows slide along a tensor's last axes, one for each `Slide`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.lowerings.ops import arrays, scalars, sizes, tensors
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, combine, extent, generate, scalar
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic import indexing


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis. A tap is a position within the window."""

    size: Size
    kernel: Size = 1
    stride: int = 1
    dilation: int = 1
    """The distance between the window's taps."""
    low: Size = 0
    high: Size = 0
    rounds_up: bool = False
    spacing: int = 1
    """The distance between the tensor's elements, with padding between them."""
    stated_count: Size | None = None
    """From a source that has its own expression for `count`, or that allows no window at all."""

    @property
    def reach(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def span(self) -> Size:
        return arrays.spread_size(self.size, self.spacing)

    @property
    def steps(self) -> Size:
        """Negative if no window fits."""
        room = self.low + self.span + self.high - self.reach
        return ceildiv(room, self.stride) if self.rounds_up else room // self.stride

    @property
    def count(self) -> Size:
        """A window may hang over the padding's end, but never starts beyond the tensor's."""
        if self.stated_count is not None:
            return self.stated_count
        if not sizes.insist("le", 0, steps := self.steps):
            raise ValueError(f"a window of {self.reach} does not fit an axis of size {self.size}")
        starts = ceildiv(self.low + self.span, self.stride)
        return sizes.maximum(steps, sizes.minimum(steps + 1, starts)) if self.rounds_up else steps + 1

    @property
    def overhang(self) -> Size:
        """The padding at the end that some window covers, or where that varies, the most that one might."""
        covered = (self.count - 1) * self.stride + self.reach - self.low - self.span
        return max(0, covered) if isinstance(covered, int) else self.high + self.rounds_up * (self.stride - 1)

    def place(self, window: Size, tap: Size) -> Size:
        """In the axis without its padding."""
        return window * self.stride + tap * self.dilation - self.low

    def taps_inside(self, window: Size, *, counts_padding: bool) -> Size:
        if not self.rounds_up if counts_padding else not (self.low or self.overhang):
            return self.kernel
        start, end = self.place(window, 0), self.size + self.high * counts_padding
        skipped = 0 if counts_padding else shapes.maximum(ceildiv(-start, self.dilation), 0)
        return shapes.minimum(ceildiv(end - start, self.dilation), self.kernel) - skipped


def _reader(x: Tensor, slides: Sequence[Slide], fill: Value) -> Callable[[Index, Index], Value]:
    """Gives the element that a tap of a window sees. The first index has the leading axes of `x`, then the window."""
    first = x.rank - len(slides)
    every = [*map(Slide, x.shape[:first]), *slides]
    spread = arrays.spread(x, [s.spacing for s in every], fill)
    padded = arrays.pad(spread, [s.low for s in every], [*[0] * first, *(s.overhang for s in slides)], fill)

    def read(i: Index, taps: Index) -> Value:
        places = (s.place(window, tap) + s.low for s, window, tap in zip(slides, i[first:], taps, strict=True))
        return padded.read([*i[:first], *places], is_in_range=True)

    return read


def _places(slides: Sequence[Slide], i: Index, taps: Index) -> list[Size]:
    return list(map(Slide.place, slides, i[len(i) - len(slides) :], taps))


def _is_inside(slides: Sequence[Slide], i: Index, taps: Index) -> Value:
    """Whether a tap sees an element, and not padding."""
    inside = scalar(1, DType.BOOL)
    for slide, place in zip(slides, map(at, _places(slides, i, taps)), strict=True):
        inside &= place.within(extent(slide.span))
        if slide.spacing != 1:
            inside &= (place % slide.spacing).equals(0)
    return inside


def _pooled_shape(x: Tensor, slides: Sequence[Slide]) -> tuple[Size, ...]:
    return *x.shape[: x.rank - len(slides)], *(slide.count for slide in slides)


def fold(
    x: Tensor, slides: Sequence[Slide], start: Value, step: Callable[[Value, Value], Value], *, skips_padding: bool
) -> Tensor:
    """`step(so_far, element)` over each window, in row-major order. Padding that is not skipped holds `start`."""
    read = _reader(x, slides, start)

    def take(i: Index, taps: Index, so_far: Value) -> Value:
        taken = step(so_far, read(i, taps))
        return select(_is_inside(slides, i, taps), taken, so_far) if skips_padding else taken

    return tensors.fold(generate(_pooled_shape(x, slides), x.dtype, lambda _: start), [s.kernel for s in slides], take)


def pool(kind: str, x: Tensor, slides: Sequence[Slide]) -> Tensor:
    """The `add`, `mul`, `max` or `min` of each window."""
    read = _reader(x, slides, scalar(scalars.identity(kind, x.dtype), x.dtype))
    return combine(kind, _pooled_shape(x, slides), [s.kernel for s in slides], x.dtype, read)


def average(x: Tensor, slides: Sequence[Slide], *, counts_padding: bool) -> Tensor:
    """What a window overhangs beyond the padding is never counted."""

    def divisor(i: Index) -> Value:
        counts = (at(s.taps_inside(window, counts_padding=counts_padding)) for s, window in zip(slides, i, strict=True))
        return scalar(math.prod(counts, start=at(1)), x.dtype)

    return pool("add", x, slides) / generate([slide.count for slide in slides], x.dtype, divisor)


def argmax(x: Tensor, slides: Sequence[Slide], highest: Tensor) -> Tensor:
    """The first place in each window that has its `highest`, counted in row-major order through the pooled axes."""
    read, strides = _reader(x, slides, scalar(0, x.dtype)), indexing.row_major([slide.size for slide in slides])

    def candidate(i: Index, taps: Index) -> Value:
        found = scalars.is_extreme(read(i, taps), highest[i], x.dtype) & _is_inside(slides, i, taps)
        place = indexing.dot(_places(slides, i, taps), strides)
        return select(found, scalar(place, DType.I64), scalar(x.count, DType.I64))

    return combine("min", highest.shape, [slide.kernel for slide in slides], DType.I64, candidate)


def convolve(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int, *, by_batch: bool = False) -> Tensor:
    """Of `[batch, channels, ...]` by `[filters, channels of a group, ...]`, in the type that `arrays.contract` gives.

    Each group of filters reads its own channels, or else its own part of the batch.
    """
    batch, (filters, depth) = x.shape[0] // (groups if by_batch else 1), weight.shape[:2]
    read, share, counts = _reader(x, slides, scalar(0, x.dtype)), filters // groups, [s.count for s in slides]

    def factors(i: Index, k: Index) -> tuple[Value, Value]:
        image, group, member, *window = i
        plane = (group * batch + image, k[0]) if by_batch else (image, group * depth + k[0])
        return read((*plane, *window), k[1:]), weight[group * share + member, *k]

    grouped = arrays.contract((batch, groups, share, *counts), weight.shape[1:], x.dtype, factors)
    return arrays.reshape(grouped, (batch, filters, *counts))


def convolve_transposed(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int) -> Tensor:
    """A convolution of the input, spread out with zeros, by the mirrored weight. `slides` run over the result."""
    (channels, share, *kernel), reversed_slides = weight.shape, []
    for size, each in zip(x.shape[2:], slides, strict=True):
        ends = each.reach - 1 - each.low, each.size + each.low - (size - 1) * each.stride - 1
        reversed_slides.append(Slide(size, each.kernel, 1, each.dilation, *ends, False, each.stride, each.size))
    depth = channels // groups

    def mirrored(i: Index) -> list[Size]:
        return [i[0] * depth + i[2], i[1], *(size - 1 - k for size, k in zip(kernel, i[3:], strict=True))]

    turned = arrays.view(weight, (groups, share, depth, *kernel), mirrored)
    return convolve(x, arrays.reshape(turned, (groups * share, depth, *kernel)), reversed_slides, groups)
