"""Convolutions and poolings, of any rank. A tensor's axes are the batch, the channels and then those of space."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.onnx.rules.indexing import scatter
from dawn_dist.lowerings.onnx.rules.reductions import norm
from dawn_dist.lowerings.ops import arrays, sizes, windows
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, extent, extents, full, generate, scalar
from dawn_dist.lowerings.ops.windows import Slide
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size, ceildiv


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


def _check_weight(x: Tensor, weight: Tensor, groups: int, *, is_transposed: bool) -> None:
    whole, share = map(sizes.fixed, weight.shape[:2])
    if whole % groups or not sizes.insist("eq", x.shape[1], whole if is_transposed else share * groups):
        raise ValueError(
            f"a weight of shape {list(weight.shape)} does not fit {x.shape[1]} channels in {groups} groups"
        )


def biased(result: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    return arrays.cast(result + arrays.on_axis(arrays.widen(bias), 1, result.rank) if bias else result, dtype)


@rule("Conv")
def convolve(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _check_weight(x, weight, node["group"], is_transposed=False)
    slides = slides_of(node, x.shape[2:], weight.shape[2:])
    return biased(windows.convolve(x, weight, slides, node["group"]), bias, x.dtype)


@rule("ConvTranspose")
def _convolve_transposed(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _check_weight(x, weight, node["group"], is_transposed=True)
    mode, kernel, slides = node["auto_pad"], weight.shape[2:], []
    for axis, each in enumerate(slides_of(node, x.shape[2:], kernel)):
        whole = (each.size - 1) * each.stride + each.reach + (node.get("output_padding") or [0] * x.rank)[axis]
        low, size = each.low, whole - each.low - each.high
        if node.get("output_shape") or mode.startswith("SAME"):
            size = node["output_shape"][axis - len(kernel)] if node.get("output_shape") else each.size * each.stride
            low = _halves(mode, whole - size)[0]
        if not sizes.insist("le", 1, size):
            raise ValueError(f"a window of {each.reach} does not fit an axis of size {size + each.reach - 1}")
        slides.append(replace(each, size=size, low=low))
    return biased(windows.convolve_transposed(x, weight, slides, node["group"]), bias, x.dtype)


@rule("MaxPool")
def _max_pool(node: Node, x: Tensor) -> list[Tensor]:
    slides, space = slides_of(node, x.shape[2:], node["kernel_shape"]), x.shape[2:]
    highest = windows.pool("max", x, slides)
    if node.outputs == 1:
        return [highest]
    first = windows.argmax(x, slides, highest)

    def numbered(i: Index) -> Value:
        place = first[i].cast("index_cast", "index")
        if node.get("storage_order"):
            digits = builder.unravel(place, extents(space))
            place = at(0) + sum(digit * extent(shapes.product(space[:axis])) for axis, digit in enumerate(digits))
        return scalar(place + at((i[0] * x.shape[1] + i[1]) * shapes.product(space)), DType.I64)

    return [highest, generate(highest.shape, DType.I64, numbered)]


@rule("AveragePool")
def _average_pool(node: Node, x: Tensor) -> Tensor:
    slides, counts_padding = slides_of(node, x.shape[2:], node["kernel_shape"]), bool(node.get("count_include_pad"))
    return arrays.cast(windows.average(arrays.widen(x), slides, counts_padding=counts_padding), x.dtype)


@rule("LpPool", "GlobalLpPool")
def _norm_pool(node: Node, x: Tensor) -> Tensor:
    slides = slides_of(node, x.shape[2:], node.get("kernel_shape", x.shape[2:]))
    return arrays.cast(norm(node["p"], arrays.widen(x), partial(windows.pool, "add", slides=slides)), x.dtype)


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
    return arrays.sliced(result, [0, 0, *(s.low for s in slides)], (*columns.shape[:2], *space), [1] * result.rank)
