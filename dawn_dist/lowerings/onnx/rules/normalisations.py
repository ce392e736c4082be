"""Normalisations. A variance takes two passes, where ONNX's own functions subtract two large numbers."""

from collections.abc import Sequence
from functools import partial

from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, dtype_of, rule
from dawn_dist.lowerings.onnx.rules.reductions import norm
from dawn_dist.lowerings.ops import arrays, windows
from dawn_dist.lowerings.ops.arrays import cast, widen
from dawn_dist.lowerings.ops.tensors import Tensor, elementwise


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance."""
    mean = arrays.mean(x, axes)
    deviations = x - mean
    return mean, deviations, arrays.mean(deviations * deviations, axes)


def _scale(node: Node, variance: Tensor) -> Tensor:
    return arrays.function("rsqrt", variance + node["epsilon"])


def _by_channel(x: Tensor, vector: Tensor) -> Tensor:
    return arrays.on_axis(cast(vector, x.dtype), min(1, x.rank - 1), x.rank)


@rule("LayerNormalization")
def _layer(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    mean, deviations, variance = _moments(widen(x), range(x.axis(node["axis"]), x.rank))
    scale = _scale(node, variance)
    result = deviations * scale * widen(weight)
    result = result + widen(bias) if bias else result
    return [cast(result, x.dtype), *(cast(each, dtype_of(node["stash_type"])) for each in (mean, scale))]


@rule("RMSNormalization")
def _root_mean_square(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    wide = widen(x)
    scale = _scale(node, arrays.mean(wide * wide, range(x.axis(node["axis"]), x.rank)))
    return cast(wide * scale * cast(weight, wide.dtype), weight.dtype)


@rule("GroupNormalization", "InstanceNormalization")
def _group(node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Before opset 21, the weight and the bias have an element for each group, and not for each channel."""
    groups = node.get("num_groups", x.shape[1])
    grouped = arrays.reshape(widen(x), (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    _, deviations, variance = _moments(grouped, range(2, grouped.rank))
    weight, bias = (arrays.reshape(widen(each), (groups, -1, *[1] * (x.rank - 2))) for each in (weight, bias))
    return arrays.reshape(cast(deviations * _scale(node, variance) * weight + bias, x.dtype), x.shape)


@rule("BatchNormalization")
def _batch(node: Node, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> list[Tensor]:
    if not node.get("spatial", 1):
        raise ValueError("statistics for each pixel (spatial = 0) are not supported")
    wide, running = widen(x), []
    centre, spread = _by_channel(wide, mean), _by_channel(wide, variance)
    if node.get("training_mode"):
        centre, _, spread = _moments(wide, [0, *range(2, x.rank)])
        for old, new in ((mean, centre), (variance, spread)):
            mixed = cast(old, wide.dtype) * node["momentum"] + arrays.reshape(new, old.shape) * (1 - node["momentum"])
            running.append(cast(mixed, old.dtype))
    factor = _scale(node, spread) * _by_channel(wide, weight)
    return [cast((wide - centre) * factor + _by_channel(wide, bias), x.dtype), *running]


@rule("LpNormalization")
def _unit_length(node: Node, x: Tensor) -> Tensor:
    length = norm(node["p"], widen(x), partial(arrays.reduce, "add", axes=[node["axis"]]))
    return cast(elementwise(lambda v, size: select(size.equals(0.0), 0.0, v / size), widen(x), length), x.dtype)


@rule("LRN")
def _local_response(node: Node, x: Tensor) -> Tensor:
    wide, size = widen(x), node["size"]
    across = windows.Slide(x.shape[1], size, low=(size - 1) // 2, high=size // 2)
    total = windows.pool("add", wide * wide, [across, *(windows.Slide(n, stated_count=n) for n in x.shape[2:])])

    def element(value: Value, near: Value) -> Value:
        return value / apply("math.powf", near * (node["alpha"] / size) + node["bias"], node["beta"])

    return cast(elementwise(element, wide, total), x.dtype)
