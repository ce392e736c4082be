"""Rules for the ops that slide a window over a tensor."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.attributes import REDUCER
from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.lowerings.linalg import generics, signs, tensors
from dawn_dist.lowerings.linalg.missing import static_only
from dawn_dist.lowerings.ops import algorithms, arrays, windows
from dawn_dist.lowerings.ops.tensors import Tensor, elementwise, extents
from dawn_dist.lowerings.ops.windows import Slide
from dawn_dist.lowerings.stablehlo import operands, regions
from dawn_dist.lowerings.stablehlo.sizes import is_dynamic
from dawn_dist.plan.shapes import Size

_NEUTRAL = {"add": 0.0, "multiply": 1.0}
_IDEMPOTENT = ("maximum", "minimum", "and", "or")
_WINDOW = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")


def reduce_window(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Or JAX's custom call for one whose window is dynamic."""
    if len(op.results) != 1 and (is_dynamic(op) or not len(op.regions)):
        raise static_only(op)
    if len(op.results) != 1 or not operands.have_known_types(op.result):
        return None
    if not op.result.type.rank:
        return [op.operands[0]]  # XLA leaves the initial value out of a scalar's window.
    given = operands.LiftedOperands(op)
    x, start = given.tensor(op.operands[0]), generics.element(signs.without_sign(op.operands[1]))
    kernel: Sequence[Size]
    if len(op.regions):
        holder, ends = op, operands.padding(op, x.rank)
        kernel, *steps = (operands.numbers(op, name, x.rank) for name in _WINDOW)
    else:
        modules.relocate(holder := ir.Operation.parse(op.attributes[REDUCER].value), op.location)
        kernel, *listed, ends = map(given.listed, op.operands[2:])
        steps = [list(map(given.sizes.static, each)) for each in listed]
    slides, region = operands.slides(x.shape, kernel, steps, ends), holder.regions[0]
    if scanned := _cumulative(x, start, region, [replace(slide, stated_count=None) for slide in slides]):
        return [scanned.value]
    # XLA takes the initial value once, so it may stand for the padding only where repeating it changes nothing.
    name = regions.combiner(region)
    is_neutral = name in _IDEMPOTENT or (name in _NEUTRAL and regions.filling(op.operands[1]) == _NEUTRAL[name])
    return [windows.fold(x, slides, start, partial(regions.call, region), skips_padding=not is_neutral).value]


def _cumulative(x: Tensor, start: Value, region: ir.Region, slides: Sequence[Slide]) -> Tensor | None:
    """JAX writes `cumsum` and its kin as a window as long as the axis, which would take quadratic time."""
    moving = [axis for axis, slide in enumerate(slides) if slide != Slide(slide.size)]
    if len(moving) != 1 or x.count == 0:
        return None
    (axis,) = moving
    width, length = slides[axis].kernel, x.shape[axis]
    if slides[axis] not in (Slide(length, width, low=width - 1), Slide(length, width, high=width - 1)):
        return None
    if not isinstance(width, int):
        spans = builder.compare("sge", *extents([width, length]))
        tensors.require(spans, "a running window of a dynamic length must span its axis")
    elif width != length:
        return None
    combine: algorithms.Combine = partial(regions.call, region)
    terms = x
    if x.dtype.is_half and (name := regions.combiner(region)) in _NEUTRAL:
        # A running total in half precision soon stops growing.
        combine, terms, start = operator.add if name == "add" else operator.mul, arrays.widen(x), start.to_float("f32")
    scanned = replace(terms, made=algorithms.scan(terms.value, axis, combine, reverse=slides[axis].low == 0))
    return arrays.cast(elementwise(partial(combine, start), scanned), x.dtype)


def select_and_scatter(op: ir.Operation) -> Sequence[ir.Value] | None:
    """The gradient of a pooling. Upstream's takes only windows that do not overlap."""
    operand, source, start = map(signs.without_sign, op.operands)
    shape = operand.type.shape
    window, strides = (operands.numbers(op, name, len(shape)) for name in _WINDOW[:2])
    lows = extents(operands.padding(op, len(shape))[::2])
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
