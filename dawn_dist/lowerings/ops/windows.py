"""Poolings and convolutions of any rank. The windows slide along a tensor's last axes, one for each `Slide`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.lowerings.ops import arrays, scalars, sizes, tensors
from dawn_dist.lowerings.ops.tensors import Index, Position, Tensor, at, combine, extent, generate, scalar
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
        """How often the window can move on, which is negative if it does not fit at all."""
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
        """The position that a tap reads, counted from the tensor's first element."""
        return window * self.stride + tap * self.dilation - self.low


def _padded(x: Tensor, slides: Sequence[Slide], fill: Value) -> Tensor:
    amounts = [(0, 0, 1)] * (x.rank - len(slides)) + [(s.low, s.overhang, s.spacing) for s in slides]
    low, high, steps = ([each[column] for each in amounts] for column in range(3))
    return arrays.pad(x, low, high, fill, steps)


def _reader(padded: Tensor, slides: Sequence[Slide]) -> Callable[[Index, Index], Value]:
    """Gives the element that a tap sees. The first index has the tensor's leading axes, and then the window."""

    def read(i: Index, taps: Index) -> Value:
        places = (place + s.low for s, place in zip(slides, _places(slides, i, taps), strict=True))
        return padded.read([*i[: len(i) - len(slides)], *places], is_in_range=True)

    return read


def _places(slides: Sequence[Slide], i: Index, taps: Index) -> list[Size]:
    return list(map(Slide.place, slides, i[len(i) - len(slides) :], taps))


def _is_inside(slides: Sequence[Slide], places: Sequence[Position]) -> Value:
    """Whether there is an element at those places, and not padding."""
    inside = scalar(1, DType.BOOL)
    for slide, place in zip(slides, map(at, places), strict=True):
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
    shape, kernel = _pooled_shape(x, slides), [s.kernel for s in slides]
    if not skips_padding:
        read, starts = _reader(_padded(x, slides, start), slides), generate(shape, x.dtype, lambda _: start)
        return tensors.fold(starts, kernel, lambda i, taps, so_far: step(so_far, read(i, taps)))

    def element(i: Index) -> Value:
        leading, firsts = list(map(at, i[: -len(slides)])), list(map(at, _places(slides, i, (0,) * len(i))))

        def take(number: Value, so_far: list[Value]) -> list[Value]:
            axes = zip(slides, firsts, builder.unravel(number, widths), strict=True)
            places = [first + tap * s.dilation for s, first, tap in axes]
            index = leading + [place // s.spacing for s, place in zip(slides, places, strict=True)]
            return builder.choose(_is_inside(slides, places), lambda: [step(so_far[0], x[index])], so_far)

        return builder.fold(0, math.prod(widths), 1, [start], take)[0]

    widths = tensors.extents(kernel)
    return generate(shape, x.dtype, element)


def pool(kind: str, x: Tensor, slides: Sequence[Slide]) -> Tensor:
    """The `add`, `mul`, `max` or `min` of each window."""
    read = _reader(_padded(x, slides, scalar(scalars.identity(kind, x.dtype), x.dtype)), slides)
    return combine(kind, _pooled_shape(x, slides), [s.kernel for s in slides], x.dtype, read)


def average(x: Tensor, slides: Sequence[Slide], *, counts_padding: bool) -> Tensor:
    """What a window overhangs beyond the padding is never counted."""
    divisors = [_taps_inside(slide, x.dtype, counts_padding) for slide in slides]
    shaped = [arrays.on_axis(each, axis, len(slides)) for axis, each in enumerate(divisors)]
    return pool("add", x, slides) / math.prod(shaped[1:], start=shaped[0])


def _taps_inside(s: Slide, dtype: DType, counts_padding: bool) -> Tensor:
    """How many taps of each window count towards its mean."""
    if not (s.low or s.overhang) or (counts_padding and not s.rounds_up):
        return tensors.full((), dtype, s.kernel)
    axis = replace(s, size=s.low + s.size + s.high, low=0) if counts_padding else s

    def term(i: Index, k: Index) -> Value:
        return scalars.convert(_is_inside([axis], [axis.place(i[0], k[0])]), DType.BOOL, dtype)

    return combine("add", [s.count], [s.kernel], dtype, term)


def argmax(x: Tensor, slides: Sequence[Slide], highest: Tensor) -> Tensor:
    """The first place in each window that has its `highest`, counted in row-major order through the pooled axes."""
    read = _reader(_padded(x, slides, scalar(0, x.dtype)), slides)
    strides = indexing.row_major([slide.size for slide in slides])

    def candidate(i: Index, taps: Index) -> Value:
        places = _places(slides, i, taps)
        found = scalars.is_extreme(read(i, taps), highest[i], x.dtype) & _is_inside(slides, places)
        return select(found, scalar(indexing.dot(places, strides), DType.I64), scalar(x.count, DType.I64))

    return combine("min", highest.shape, [slide.kernel for slide in slides], DType.I64, candidate)


def convolve(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int, *, by_batch: bool = False) -> Tensor:
    """Of `[batch, channels, ...]` by `[filters, channels of a group, ...]`, in the type that `arrays.contract` gives.

    Each group of filters reads its own channels, or else its own part of the batch.
    """
    batch, (filters, depth) = x.shape[0] // (groups if by_batch else 1), weight.shape[:2]
    if all(s.spacing == 1 for s in slides):
        padded = _padded(x, slides, scalar(0, x.dtype))
    else:
        # A spread tensor is stored in the order of its axes, and a convolution is fastest with its channels last.
        every = [*slides, Slide(x.shape[1], stated_count=x.shape[1])]
        padded = arrays.move_axis(_padded(arrays.move_axis(x, 1, -1), every, scalar(0, x.dtype)), -1, 1)
    read, share, counts = _reader(padded, slides), filters // groups, [s.count for s in slides]

    def factors(i: Index, k: Index) -> tuple[Value, Value]:
        image, group, member, *window = i
        plane = (group * batch + image, k[0]) if by_batch else (image, group * depth + k[0])
        return read((*plane, *window), k[1:]), weight[group * share + member, *k]

    grouped = arrays.contract((batch, groups, share, *counts), weight.shape[1:], x.dtype, factors)
    return arrays.reshape(grouped, (batch, filters, *counts))


def convolve_transposed(x: Tensor, weight: Tensor, slides: Sequence[Slide], groups: int) -> Tensor:
    """A convolution of the input, spread out with zeros, by the mirrored weight. `slides` run over the result."""
    (channels, share, *kernel), plain = weight.shape, []
    for size, each in zip(x.shape[2:], slides, strict=True):
        ends = each.reach - 1 - each.low, each.size + each.low - (size - 1) * each.stride - 1
        plain.append(Slide(size, each.kernel, 1, each.dilation, *ends, spacing=each.stride, stated_count=each.size))
    depth = channels // groups

    def mirrored(i: Index) -> list[Size]:
        return [i[0] * depth + i[2], i[1], *(size - 1 - k for size, k in zip(kernel, i[3:], strict=True))]

    turned = arrays.view(weight, (groups, share, depth, *kernel), mirrored)
    return convolve(x, arrays.reshape(turned, (groups * share, depth, *kernel)), plain, groups)
