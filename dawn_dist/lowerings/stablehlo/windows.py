"""Rules for the ops that slide a window over a tensor."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.attributes import REDUCER
from dawn_dist.ir.mlir.builder import Operand, Value, select
from dawn_dist.ir.passes import retyping
from dawn_dist.lowerings.linalg import generics, signs, tensors
from dawn_dist.lowerings.linalg.missing import static_only
from dawn_dist.lowerings.ops import algorithms
from dawn_dist.lowerings.stablehlo import movement, regions
from dawn_dist.lowerings.stablehlo.sizes import Sizes
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size

_NEUTRAL = {"add": 0.0, "multiply": 1.0}
_IDEMPOTENT = ("maximum", "minimum", "and", "or")


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    width: Size = 1
    stride: int = 1
    spacing: int = 1
    """Between the tensor's elements."""
    dilation: int = 1
    """Between the window's."""
    low: Size = 0
    high: Size = 0

    def count(self, size: Size) -> Size:
        """The places that it takes along an axis of this size."""
        if self == Slide():
            return size
        room = self.low + movement.spread_size(size, self.spacing) + self.high - (self.width - 1) * self.dilation
        return shapes.maximum(shapes.upright(shapes.ceildiv(room, self.stride)), 0)


def reduce_window(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream pads with the initial value, and XLA takes that value once. They agree only where it is neutral."""
    if len(op.results) != 1 or 0 in op.operands[0].type.shape:
        return None
    sizes, region = Sizes(op), op.regions[0]
    slides = _slides(op, sizes)
    if slides and (scanned := _cumulative(op, region, slides, sizes)):
        return scanned
    return None if not slides or _pads_neutrally(op, region) else _around_padding(op, region, slides, sizes)


def sized_window(op: ir.Operation) -> Sequence[ir.Value]:
    """A `reduce_window` over dynamic sizes, or JAX's custom call for one whose window is dynamic too."""
    if len(op.results) != 1:
        raise static_only(op)
    holder = op if len(op.regions) else ir.Operation.parse(op.attributes[REDUCER].value)
    if holder is not op:
        modules.relocate(holder, op.location)
    sizes, region = Sizes(op), holder.regions[0]
    slides = _slides(op, sizes)
    rule = _over_padding if _pads_neutrally(op, region) else _around_padding
    return _cumulative(op, region, slides, sizes) or rule(op, region, slides, sizes)


def _slides(op: ir.Operation, sizes: Sizes) -> list[Slide]:
    if len(op.regions):
        rank, names = op.operands[0].type.rank, ("window_dimensions", "window_strides", "base_dilations")
        lists: list[list[Size]] = [[*listed(op, name, rank)] for name in (*names, "window_dilations")]
        padding = padding_of(op, rank)
    else:
        *lists, ends = map(sizes.listed, op.operands[2:])
        padding = pairs(ends)
    return [
        Slide(width, sizes.static(stride), sizes.static(spacing), sizes.static(dilation), *ends)
        for width, stride, spacing, dilation, ends in zip(*lists, padding, strict=True)
    ]


def _pads_neutrally(op: ir.Operation, region: ir.Region) -> bool:
    name = regions.combiner(region)
    return name in _IDEMPOTENT or (name in _NEUTRAL and regions.filling(op.operands[1]) == _NEUTRAL[name])


def _counts(op: ir.Operation, slides: Sequence[Slide], sizes: Sizes) -> list[Operand]:
    return sizes.emit(sizes.result(list(map(Slide.count, slides, sizes.shape(op.operands[0])))))


def _cumulative(
    op: ir.Operation, region: ir.Region, slides: Sequence[Slide], sizes: Sizes
) -> Sequence[ir.Value] | None:
    """JAX writes `cumsum` and its kin as a window as long as the axis, which would take quadratic time."""
    moving = [axis for axis, slide in enumerate(slides) if slide != Slide()]
    if len(moving) != 1:
        return None
    (axis,) = moving
    width, length = slides[axis].width, sizes.shape(op.operands[0])[axis]
    if slides[axis] not in (Slide(width, low=width - 1), Slide(width, high=width - 1)):
        return None
    if not isinstance(width, int):
        spans = builder.compare("sge", *sizes.emit([width, length]))
        tensors.require(spans, "a running window of a dynamic length must span its axis")
    elif width != length:
        return None
    source, start = map(signs.without_sign, op.operands[:2])
    kind, element = source.type, str(source.type.element_type)
    combine: algorithms.Combine = partial(regions.call, region)
    wide = element
    if element in elements.HALVES and (name := regions.combiner(region)) in _NEUTRAL:
        # A running total in half precision soon stops growing.
        combine, wide = operator.add if name == "add" else operator.mul, "f32"
        source = generics.mapped(
            retyping.changed(kind, lambda _: ir.F32Type.get()), [source], lambda x: x.to_float(wide)
        )
    scanned = algorithms.scan(source, axis, combine, reverse=slides[axis].low == 0)
    first = generics.element(start).to_float(wide)
    return [generics.mapped(kind, [scanned], lambda total: combine(first, total).to_float(element))]


def _over_padding(op: ir.Operation, region: ir.Region, slides: Sequence[Slide], sizes: Sizes) -> Sequence[ir.Value]:
    """A reduction over a padded tensor. A tensor that is never read gives the window's loops their extents."""
    source, start = map(signs.without_sign, op.operands[:2])
    first, rank = generics.element(start), len(slides)
    low, high, spacings = zip(*((slide.low, slide.high, slide.spacing) for slide in slides), strict=True)
    wide = [axis for axis, slide in enumerate(slides) if slide.width != 1]
    loops = generics.loops(rank + len(wide))
    taps = dict(zip(wide, loops[rank:], strict=True))
    widths = sizes.emit(slides[axis].width for axis in taps)
    window = generics.empty(generics.type_of(widths, first.raw.type), widths)
    index = [loops[a] * s.stride + (taps[a] * s.dilation if a in taps else 0) for a, s in enumerate(slides)]
    maps = generics.maps_over(len(loops), index, taps.values(), loops[:rank])
    inputs = [movement.spread(sizes, source, low, high, spacings, first), window]
    output = tensors.filled(_counts(op, slides, sizes), first)
    return [generics.generic(inputs, output, maps, lambda element, _, so_far: regions.call(region, so_far, element))]


def _around_padding(op: ir.Operation, region: ir.Region, slides: Sequence[Slide], sizes: Sizes) -> Sequence[ir.Value]:
    source, start = map(signs.without_sign, op.operands[:2])
    window, lows = sizes.emit(slide.width for slide in slides), sizes.emit(slide.low for slide in slides)
    spans = sizes.emit(map(movement.spread_size, sizes.shape(source), (slide.spacing for slide in slides)))
    (taps,), counts = sizes.emit([shapes.product(slide.width for slide in slides)]), _counts(op, slides, sizes)

    def total(index: list[Value]) -> Value:
        def take(tap: Value, so_far: list[Value]) -> list[Value]:
            here, inside = [], builder.constant(1, "i1")
            axes = zip(index, builder.unravel(tap, window), slides, lows, spans, strict=True)
            for position, offset, slide, low, span in axes:
                spread = position * slide.stride + offset * slide.dilation - low
                inside &= spread.within(span) & (spread % slide.spacing).equals(0)
                here.append(spread // slide.spacing)
            return builder.choose(
                inside, lambda: [regions.call(region, so_far[0], generics.element(source, here))], so_far
            )

        return builder.fold(0, taps, 1, [generics.element(start)], take)[0]

    return [generics.tabulated(generics.type_of(counts, source.type.element_type), total, counts)]


def select_and_scatter(op: ir.Operation) -> Sequence[ir.Value] | None:
    """The gradient of a pooling. Upstream's takes only windows that do not overlap."""
    operand, source, start = map(signs.without_sign, op.operands)
    shape = operand.type.shape
    window, strides = (listed(op, name, len(shape)) for name in ("window_dimensions", "window_strides"))
    lows = Sizes(op).emit(low for low, _ in padding_of(op, len(shape)))
    filled = generics.tabulated(operand.type, lambda _: generics.element(start))
    if not math.prod(shape) * math.prod(source.type.shape):
        return [filled]

    def place(index: list[Value]) -> list[Value]:
        def consider(tap: Value, best: list[Value]) -> list[Value]:
            found, value, *_ = best
            steps = zip(index, strides, builder.unravel(tap, window), lows, strict=True)
            here = [position * stride + offset - low for position, stride, offset, low in steps]

            def compared() -> list[Value]:
                candidate = generics.element(operand, here)
                stays = found & regions.call(op.regions[0], value, candidate)
                new = [found.filled(1), candidate, *here]
                return [select(stays, old, other) for old, other in zip(best, new, strict=True)]

            inside = builder.every(*(position.within(size) for position, size in zip(here, shape, strict=True)))
            return builder.choose(inside, compared, best) if inside else compared()

        nothing = [builder.constant(0, "i1"), generics.element(start), *(builder.constant(-1) for _ in shape)]
        return builder.fold(0, math.prod(window), 1, nothing, consider)[2:]

    return [algorithms.scatter(filled, source, place, partial(regions.call, op.regions[1]), skip_outside=True)]


def listed(op: ir.Operation, name: str, count: int, default: int = 1) -> list[int]:
    return list(op.attributes[name]) if name in op.attributes else [default] * count


def padding_of(op: ir.Operation, count: int) -> list[tuple[Size, Size]]:
    if "padding" not in op.attributes or not count:
        return [(0, 0)] * count
    return pairs(np.array(op.attributes["padding"]).reshape(-1).tolist())


def pairs(ends: Sequence[Size]) -> list[tuple[Size, Size]]:
    return list(zip(ends[::2], ends[1::2], strict=True))
