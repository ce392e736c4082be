"""Convolutions and poolings, of any rank. A tensor's axes are the batch, the channels and then those of space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.onnx.rules.indexing import scatter
from dawn_dist.lowerings.onnx.rules.reductions import is_extreme, norm
from dawn_dist.lowerings.ops import arrays, scalars, sizes
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, combine, extent, full, generate
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic import indexing


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    low: Size = 0
    high: Size = 0
    rounds_up: bool = False

    @property
    def reach(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Size:
        """A window may hang over the padding's end, but never starts beyond the tensor's."""
        room = self.low + self.size + self.high - self.reach
        steps = ceildiv(room, self.stride) if self.rounds_up else room // self.stride
        if not sizes.insist("le", 0, steps):
            raise ValueError(f"a window of {self.reach} does not fit an axis of size {self.size}")
        starts = ceildiv(self.low + self.size, self.stride)
        return sizes.maximum(steps, sizes.minimum(steps + 1, starts)) if self.rounds_up else steps + 1

    @property
    def overhang(self) -> Size:
        """The padding at the end that some window covers, or where that varies, the most that one might."""
        covered = (self.count - 1) * self.stride + self.reach - self.low - self.size
        return max(0, covered) if isinstance(covered, int) else self.high + self.rounds_up * (self.stride - 1)

    def place(self, window: Size, tap: Size) -> Size:
        """In the padded axis."""
        return window * self.stride + tap * self.dilation


def slides_of(node: Node, space: Sequence[Size], kernel: Sequence[Size]) -> list[Slide]:
    rank, mode = len(space), node.get("auto_pad", "NOTSET")
    pads = node.get("pads") or [0] * 2 * rank
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    slides = []
    for size, taps, stride, dilation, *ends in zip(
        space, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        if mode.startswith("SAME"):
            ends = _halves(mode, (ceildiv(size, stride) - 1) * stride + (taps - 1) * dilation + 1 - size)
        slides.append(Slide(size, taps, stride, dilation, ends[0], ends[1], bool(node.get("ceil_mode"))))
    return slides


def _halves(mode: str, total: Size) -> list[Size]:
    total = sizes.maximum(total, 0)
    return [total // 2, total - total // 2][:: 1 if mode == "SAME_UPPER" else -1]


def _padded(x: Tensor, slides: Sequence[Slide], fill: float) -> Tensor:
    return arrays.pad(x, [0, 0, *(each.low for each in slides)], [0, 0, *(each.overhang for each in slides)], fill)


def _places(slides: Sequence[Slide], windows: Index, taps: Index) -> list[Size]:
    return [each.place(window, tap) for each, window, tap in zip(slides, windows, taps, strict=True)]


def _correlate(x: Tensor, weight: Tensor, groups: int, slides: Sequence[Slide]) -> Tensor:
    filters, depth = map(sizes.fixed, weight.shape[:2])
    if filters % groups or not sizes.insist("eq", x.shape[1], depth * groups):
        raise ValueError(
            f"a weight of shape {list(weight.shape)} does not fit {x.shape[1]} channels in {groups} groups"
        )
    padded, share, counts = _padded(x, slides, 0), filters // groups, [each.count for each in slides]

    def factors(i: Index, k: Index) -> tuple[Value, Value]:
        return padded[i[0], i[1] * depth + k[0], *_places(slides, i[3:], k[1:])], weight[i[1] * share + i[2], *k]

    grouped = arrays.contract((x.shape[0], groups, share, *counts), weight.shape[1:], x.dtype, factors)
    return arrays.reshape(grouped, (x.shape[0], filters, *counts))


def biased(result: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    return arrays.cast(result + arrays.on_axis(arrays.widen(bias), 1, result.rank) if bias else result, dtype)


@rule("Conv")
def convolve(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return biased(_correlate(x, weight, node["group"], slides_of(node, x.shape[2:], weight.shape[2:])), bias, x.dtype)


@rule("ConvTranspose")
def _convolve_transposed(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A convolution of the input, spread out with zeros, by the mirrored weight."""
    groups, (channels, share, *kernel) = node["group"], weight.shape
    mode, depth, slides = node["auto_pad"], channels // groups, []
    for axis, each in enumerate(slides_of(node, x.shape[2:], kernel)):
        whole = (each.size - 1) * each.stride + each.reach + (node.get("output_padding") or [0] * x.rank)[axis]
        low, size = each.low, whole - each.low - each.high
        if node.get("output_shape") or mode.startswith("SAME"):
            size = node["output_shape"][axis - len(kernel)] if node.get("output_shape") else each.size * each.stride
            low = _halves(mode, whole - size)[0]
        slides.append(Slide(size + each.reach - 1, each.kernel, 1, each.dilation))
        x = _spread(x, 2 + axis, each.stride, each.reach - 1 - low, slides[-1].size)

    def mirrored(i: Index) -> list[Size]:
        return [i[0] * depth + i[2], i[1], *(size - 1 - k for size, k in zip(kernel, i[3:], strict=True))]

    turned = arrays.reshape(arrays.view(weight, (groups, share, depth, *kernel), mirrored), (-1, depth, *kernel))
    return biased(_correlate(x, turned, groups, slides), bias, x.dtype)


def _spread(x: Tensor, axis: int, stride: int, start: Size, size: Size) -> Tensor:
    """Zeros, with the elements of `x` at every `stride` from `start`."""

    def element(i: Index) -> Value:
        offset = i[axis] - start
        nearest = shapes.minimum(shapes.maximum(offset // stride, 0), x.shape[axis] - 1)
        return select(at(nearest * stride).equals(at(offset)), x[arrays.replaced(i, axis, nearest)], 0)

    return generate(arrays.replaced(x.shape, axis, size), x.dtype, element)


def _pool(kind: str, slides: Sequence[Slide], x: Tensor) -> Tensor:
    padded = _padded(x, slides, scalars.identity(kind, x.dtype))
    shape, kernel = (*x.shape[:2], *(each.count for each in slides)), [each.kernel for each in slides]
    return combine(kind, shape, kernel, x.dtype, lambda i, k: padded[*i[:2], *_places(slides, i[2:], k)])


@rule("MaxPool")
def _max_pool(node: Node, x: Tensor) -> list[Tensor]:
    slides = slides_of(node, x.shape[2:], node["kernel_shape"])
    highest, padded, space = _pool("max", slides, x), _padded(x, slides, 0), x.shape[2:]

    def candidate(i: Index, k: Index) -> Value:
        """Its row-major place in space, so that the first of equal elements wins."""
        places = _places(slides, i[2:], k)
        inner = [place - each.low for place, each in zip(places, slides, strict=True)]
        found = is_extreme(padded[*i[:2], *places], highest[i], x.dtype)
        for place, size in zip(inner, space, strict=True):
            found &= at(place).within(extent(size))
        flat = at(indexing.dot(inner, indexing.row_major(space)))
        return select(found, flat, extent(x.count)).cast("index_cast", "i64")

    def numbered(i: Index) -> Value:
        place = first[i].cast("index_cast", "index")
        if node.get("storage_order"):
            digits = builder.unravel(place, list(map(extent, space)))
            place = at(0) + sum(digit * extent(shapes.product(space[:axis])) for axis, digit in enumerate(digits))
        return (place + at((i[0] * x.shape[1] + i[1]) * shapes.product(space))).cast("index_cast", "i64")

    if node.outputs == 1:
        return [highest]
    first = combine("min", highest.shape, node["kernel_shape"], DType.I64, candidate)
    return [highest, generate(highest.shape, DType.I64, numbered)]


@rule("AveragePool")
def _average_pool(node: Node, x: Tensor) -> Tensor:
    slides = slides_of(node, x.shape[2:], node["kernel_shape"])
    total = _pool("add", slides, arrays.widen(x))
    ends = [(0, s.low + s.size + s.high) if node.get("count_include_pad") else (s.low, s.size) for s in slides]

    def counted(i: Index, k: Index) -> Value:
        inside = builder.constant(-1, "i1")
        for place, (start, size) in zip(_places(slides, i, k), ends, strict=True):
            inside &= at(place - start).within(extent(size))
        return scalars.convert(inside, DType.BOOL, total.dtype)

    if not any(each.low or each.overhang for each in slides):
        return arrays.cast(total / math.prod(node["kernel_shape"]), x.dtype)
    return arrays.cast(total / combine("add", total.shape[2:], node["kernel_shape"], total.dtype, counted), x.dtype)


@rule("LpPool", "GlobalLpPool")
def _norm_pool(node: Node, x: Tensor) -> Tensor:
    slides = slides_of(node, x.shape[2:], node.get("kernel_shape", x.shape[2:]))
    return arrays.cast(norm(node["p"], arrays.widen(x), partial(_pool, "add", slides)), x.dtype)


@rule("GlobalAveragePool")
def _global_average(_: Node, x: Tensor) -> Tensor:
    return arrays.cast(arrays.mean(arrays.widen(x), range(2, x.rank)), x.dtype)


@rule("GlobalMaxPool")
def _global_maximum(_: Node, x: Tensor) -> Tensor:
    return arrays.reduce("max", x, range(2, x.rank))


@rule("MaxUnpool")
def _max_unpool(node: Node, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    slides = slides_of(node, x.shape[2:], node["kernel_shape"])
    natural = [*x.shape[:2], *((s.size - 1) * s.stride + s.kernel - s.low - s.high for s in slides)]
    wanted, indices = shape.sizes() if shape else natural, indices.written()
    flat = scatter(full([shapes.product(wanted)], x.dtype, 0), x, lambda i: [indices[i].cast("index_cast", "index")])
    return arrays.reshape(flat, wanted)


@rule("Col2Im")
def _fold_columns(node: Node, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    space, kernel = image.sizes(), block.numbers()
    slides, rank = slides_of(node, space, kernel), len(space)
    columns = arrays.reshape(x, (x.shape[0], -1, *kernel, *(each.count for each in slides)))
    result = scatter(
        full((*columns.shape[:2], *(s.low + s.size + s.high for s in slides)), x.dtype, 0),
        columns,
        lambda i: [*i[:2], *(at(i[2 + rank + a]) * s.stride + at(i[2 + a]) * s.dilation for a, s in enumerate(slides))],
        "add",
    )
    for axis, each in enumerate(slides, start=2):
        result = arrays.part(result, axis, each.low, each.size)
    return result
