"""Resizing, whose positions and weights all follow from shapes.

They are tables with a row for each position of the result. numpy works out those of a static axis, and a kernel those
of a dynamic one, by the same formulas.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops import arrays, scalars, sizes
from dawn_dist.lowerings.ops.tensors import Index, Tensor, elementwise, generate, scalar, table
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array

_FINEST_SCALE = 64
"""The largest denominator of a scale for a dynamic axis."""


def cubic_near(distance: Any, a: float) -> Any:
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1.0


def cubic_far(distance: Any, a: float) -> Any:
    return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Size
    new: Size
    scale: float | None
    """None if it is the ratio of dynamic sizes."""
    ends: Sequence[float]

    @property
    def is_static(self) -> bool:
        return sizes.are_static(self.old, self.new)


@rule("Resize", "Upsample")
def _resize(node: Node, x: Tensor, *operands: Tensor | None) -> Tensor:
    """One axis at a time."""
    region, factors, wanted = (*[None] * (node.version < 11), *operands, None, None)[:3]
    axes = [x.axis(axis) for axis in node.get("axes", range(x.rank))]
    old = [x.shape[axis] for axis in axes]
    if wanted is not None and wanted.count:
        shape = wanted.sizes()
        scales: list[Any] = list(map(_ratio, shape, old))
        if pick := {"not_larger": min, "not_smaller": max}.get(node.get("keep_aspect_ratio_policy")):
            scale = pick(sizes.fixed(new) / sizes.fixed(size) for new, size in zip(shape, old, strict=True))
            scales, shape = [scale] * len(old), [math.floor(scale * sizes.fixed(size) + 0.5) for size in old]
    else:
        scales = node.listed("scales", factors)
        shape = list(map(_scaled, old, scales))
    if not len(axes) == len(shape) == len(scales) or any(scale is not None and scale < 0 for scale in scales):
        raise ValueError(f"it needs a size or a positive scale for each of {len(axes)} axes")
    crops = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    corners = region.numbers() if crops and region else [0] * len(axes) + [1] * len(axes)
    result, outside = x, []
    for number, size, scale, *ends in zip(axes, shape, scales, corners, corners[len(axes) :], strict=False):
        axis = _Axis(number, x.shape[number], size, scale, ends)
        if (size, scale, ends) != (axis.old, 1, [0, 1]):
            if not sizes.insist("le", 1, axis.old):
                raise ValueError(f"axis {number} has no elements to take")
            result = (_nearest if node["mode"] == "nearest" else _interpolated)(node, result, axis)
            if crops:
                places = _static_places(node, axis)
                outside.append((number, table((places < 0) | (places > sizes.fixed(axis.old) - 1), DType.BOOL)))

    def element(i: Index) -> Value:
        value = scalars.convert(result[i], result.dtype, x.dtype)
        for axis, flags in outside:
            value = select(flags[i[axis],], node["extrapolation_value"], value)
        return value

    return generate(result.shape, x.dtype, element)


def _ratio(new: Size, old: Size) -> float | None:
    if isinstance(new, int) and isinstance(old, int):
        return new / old if old else 1.0
    return times if isinstance(times := new // old, int) and times * old == new else None


def _scaled(size: Size, scale: float) -> Size:
    """The product is a float32's, which an expression can only say where that does not round."""
    top, bottom = scale.as_integer_ratio()
    if not isinstance(size, int) and bottom <= _FINEST_SCALE:
        return size * top // bottom
    return int(np.float32(scale) * np.float32(sizes.fixed(size)))


def _places(node: Node, axis: _Axis, k: Any, real: Callable[[Size], Any]) -> Any:
    """Where the positions `k` of the result lie in the source. `real` makes a size fit to compute with them."""
    old, new, (start, end), last = real(axis.old), real(axis.new), axis.ends, real(axis.old - 1)
    scale, steps = new / old if axis.scale is None else axis.scale, real(sizes.maximum(axis.new - 1, 1))
    is_long = real(sizes.minimum(sizes.maximum(axis.new - 1, 0), 1))
    centred = (k + 0.5) / scale - 0.5
    crop = k * (end - start) * last / steps + start * last
    places = {
        "asymmetric": k / scale,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (old - new / scale) / 2,
        "pytorch_half_pixel": centred * is_long,
        "tf_half_pixel_for_nn": (k + 0.5) / scale,
        "align_corners": k * last / steps,
        "tf_crop_and_resize": crop if axis.new != 1 else k + (start + end) * last / 2,
    }
    return node.pick("coordinate_transformation_mode", places, "asymmetric")


def _precision(node: Node) -> DType:
    """Which of two neighbours is the nearer can turn on the last bit, so that is in float32, as in ONNX Runtime."""
    return DType.F32 if node["mode"] == "nearest" else DType.F64


def _static_places(node: Node, axis: _Axis) -> Array:
    return np.asarray(
        _places(node, axis, np.arange(sizes.fixed(axis.new), dtype=_precision(node).long_name), sizes.fixed)
    )


def _dynamic_place(node: Node, axis: _Axis, k: Size) -> Value:
    def real(size: Size) -> Value:
        return scalar(size, _precision(node))

    place: Value = _places(node, axis, real(k), real)
    return place


def _rounded(node: Node, axis: _Axis, places: Any, floor: Callable[[Any], Any]) -> Any:
    rounded = {
        "round_prefer_floor": -floor(0.5 - places),
        "round_prefer_ceil": floor(places + 0.5),
        "floor": floor(places),
        "ceil": -floor(-places),
    }
    return node.pick("nearest_mode", rounded, "ceil" if axis.scale is not None and axis.scale < 1 else "floor")


def _floor(value: Value) -> Value:
    return apply("math.floor", value)


def _held(position: Value, size: Size) -> Value:
    """A whole float as an integer, which is the nearest that is in range."""
    return builder.minimum(apply("arith.maxsi", position.cast("fptosi", "i64"), 0), scalar(size - 1, DType.I64))


def _static_picks(node: Node, axis: _Axis) -> Array:
    rounded: Array = _rounded(node, axis, _static_places(node, axis), np.floor)
    return rounded.clip(0, sizes.fixed(axis.old) - 1).astype(np.int64)


def _repeats(node: Node, axis: _Axis) -> int | None:
    """How often each element comes, if that is all there is to it."""
    if not axis.is_static:
        is_periodic = node.get("coordinate_transformation_mode") not in ("align_corners", "tf_crop_and_resize")
        if not (is_periodic and axis.scale and axis.scale % 1 == 0):
            return None
        axis = replace(axis, old=3, new=3 * int(axis.scale))
    picks = _static_picks(node, axis)
    repeats = max(len(picks) // sizes.fixed(axis.old), 1)
    return repeats if np.array_equal(picks, np.arange(len(picks)) // repeats) else None


def _nearest(node: Node, x: Tensor, axis: _Axis) -> Tensor:
    def pick(i: Index) -> Value:
        return _held(_rounded(node, axis, _dynamic_place(node, axis, *i), _floor), axis.old)

    if repeats := _repeats(node, axis):
        return arrays.along(x, axis.number, axis.new, lambda k: k // repeats)
    listed = table(_static_picks(node, axis), DType.I64) if axis.is_static else generate([axis.new], DType.I64, pick)
    return arrays.along(x, axis.number, axis.new, lambda k: listed[k,].cast("index_cast", "index"))


def _interpolated(node: Node, x: Tensor, axis: _Axis) -> Tensor:
    if not x.dtype.is_float:
        raise ValueError("integers can only be resized to the nearest element")
    x, squeeze = arrays.widen(x), 1.0
    if node.get("antialias"):
        squeeze = min(axis.scale or sizes.fixed(axis.new) / sizes.fixed(axis.old) or 1, 1)
    radius = math.ceil(node.pick("mode", {"linear": 1, "bilinear": 1, "cubic": 2}) / squeeze)
    listed, shares = (_static_taps if axis.is_static else _dynamic_taps)(node, axis, radius, squeeze, x.dtype)

    def factors(i: Index, k: Index) -> tuple[Value, Value]:
        row = i[axis.number]
        return x[arrays.replaced(i, axis.number, listed[row, *k].cast("index_cast", "index"))], shares[row, *k]

    return arrays.contract(arrays.replaced(x.shape, axis.number, axis.new), [2 * radius], x.dtype, factors)


def _weight(node: Node, distance: Any, where: Callable[..., Any]) -> Any:
    if node["mode"] != "cubic":
        return where(distance < 1.0, 1.0 - distance, 0.0)
    a = node["cubic_coeff_a"]
    return where(distance <= 1.0, cubic_near(distance, a), where(distance < 2.0, cubic_far(distance, a), 0.0))


def _static_taps(node: Node, axis: _Axis, radius: int, squeeze: float, dtype: DType) -> tuple[Tensor, Tensor]:
    """The positions that are read, and their weights."""
    places = _static_places(node, axis)
    taps = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - radius, radius + 1)
    weights = _weight(node, np.abs(taps - places[:, None]) * squeeze, np.where)
    picks = taps.clip(0, sizes.fixed(axis.old) - 1)
    weights = weights * (picks == taps) if node.get("exclude_outside") else weights
    totals = weights.sum(1, keepdims=True)
    return table(picks, DType.I64), table(weights / np.where(totals, totals, 1), dtype)


def _dynamic_taps(node: Node, axis: _Axis, radius: int, squeeze: float, dtype: DType) -> tuple[Tensor, Tensor]:
    def tap(i: Index) -> tuple[Value, Value]:
        place = _dynamic_place(node, axis, i[0])
        return _floor(place) + scalar(i[1] + 1 - radius, DType.F64), place

    def weight(i: Index) -> Value:
        position, place = tap(i)
        value: Value = _weight(node, apply("math.absf", position - place) * squeeze, select)
        is_inside = (position >= 0.0) & (position < scalar(axis.old, DType.F64))
        return select(is_inside, value, 0.0) if node.get("exclude_outside") else value

    shape = (axis.new, 2 * radius)
    weights = generate(shape, DType.F64, weight)
    totals = elementwise(lambda total: select(total.equals(0.0), 1.0, total), arrays.reduce("add", weights, [1]))
    return generate(shape, DType.I64, lambda i: _held(tap(i)[0], axis.old)), arrays.cast(weights / totals, dtype)
