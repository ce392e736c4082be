"""Where ONNX's resizing reads. The same formulas serve numpy, for a static axis, and a kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops import arrays, resizing, scalars, sizes
from dawn_dist.lowerings.ops.tensors import Index, Tensor, full, generate, scalar, table
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array

_FINEST_SCALE = 64
"""The largest denominator of a scale for a dynamic axis."""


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
    changed, outside = [], []
    for number, size, scale, *ends in zip(axes, shape, scales, corners, corners[len(axes) :], strict=False):
        axis = _Axis(number, x.shape[number], size, scale, ends)
        if (size, scale, ends) != (axis.old, 1, [0, 1]):
            if not sizes.insist("le", 1, axis.old):
                raise ValueError(f"axis {number} has no elements to take")
            changed.append(axis)
            if crops:
                places = _static_places(node, axis)
                outside.append((number, table((places < 0) | (places > sizes.fixed(axis.old) - 1), DType.BOOL)))
    result = (_nearest if node["mode"] == "nearest" else _interpolated)(node, x, changed) if changed else x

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


def _place(node: Node, axis: _Axis, i: Index) -> Value:
    real = partial(scalar, dtype=_precision(node))
    place: Value = _places(node, axis, real(i[0]), real)
    return place


def _rounded(node: Node, axis: _Axis, places: Any, floor: Callable[[Any], Any]) -> Any:
    rounded = {
        "round_prefer_floor": -floor(0.5 - places),
        "round_prefer_ceil": floor(places + 0.5),
        "floor": floor(places),
        "ceil": -floor(-places),
    }
    return node.pick("nearest_mode", rounded, "ceil" if axis.scale is not None and axis.scale < 1 else "floor")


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


def _nearest(node: Node, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    for axis in axes:
        x = arrays.along(x, axis.number, axis.new, _picker(node, axis))
    return x


def _picker(node: Node, axis: _Axis) -> Callable[[Size], Size | Value]:
    def pick(i: Index) -> Value:
        return resizing.clamped(_rounded(node, axis, _place(node, axis, i), partial(apply, "math.floor")), axis.old)

    if repeats := _repeats(node, axis):
        return lambda k: k // repeats
    listed = table(_static_picks(node, axis), DType.I64) if axis.is_static else generate([axis.new], DType.I64, pick)
    return lambda k: listed[k,].cast("index_cast", "index")


def _interpolated(node: Node, x: Tensor, axes: Sequence[_Axis]) -> Tensor:
    if not x.dtype.is_float:
        raise ValueError("integers can only be resized to the nearest element")
    x, radius = arrays.widen(x), node.pick("mode", {"linear": 1, "bilinear": 1, "cubic": 2})
    places = {axis.number: generate([axis.new], DType.F64, partial(_place, node, axis)) for axis in axes}
    if radius == 1 and not node.get("antialias"):
        # Each axis that shrinks leaves the next one fewer elements to gather.
        for number in [axis.number for axis in axes if not sizes.at_most(axis.old, axis.new)]:
            x = resizing.linear(x, {number: places.pop(number)})
        return resizing.linear(x, places)
    cubic, is_strict = node["cubic_coeff_a"] if radius == 2 else None, bool(node.get("exclude_outside"))
    for axis in axes:
        squeeze = 1.0
        if node.get("antialias"):
            squeeze = min(axis.scale or sizes.fixed(axis.new) / sizes.fixed(axis.old) or 1, 1)
        width, stretch = 2 * math.ceil(radius / squeeze), full((), DType.F64, 1 / squeeze)
        x = resizing.filtered(x, axis.number, places[axis.number], width, stretch, cubic, is_strict=is_strict)
    return x
