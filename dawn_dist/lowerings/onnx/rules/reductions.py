"""Ops that combine the elements along an axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from dawn_dist.ir.mlir.builder import Value, apply, select
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops import algorithms, arrays, scalars
from dawn_dist.lowerings.ops.arrays import replaced
from dawn_dist.lowerings.ops.tensors import Index, Tensor, at, combine, elementwise, generate, scalar
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType


def norm(p: int, x: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The Lp norm over whichever elements `total` adds up."""
    if p == 2:
        return arrays.function("sqrt", total(x * x))
    sizes = elementwise(partial(scalars.magnitude, dtype=x.dtype), x)
    if p == 1:
        return total(sizes)
    powers = elementwise(lambda v: apply("math.powf", v, float(p)), sizes)
    return elementwise(lambda v: apply("math.powf", v, 1 / p), total(powers))


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    top = elementwise(lambda v: select(apply("math.absf", v) < math.inf, v, 0.0), arrays.reduce("max", x, axes))
    return arrays.function("log", arrays.reduce("add", arrays.function("exp", x - top), axes)) + top


_REDUCTIONS: Mapping[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": partial(arrays.reduce, "add"),
    "ReduceProd": partial(arrays.reduce, "mul"),
    "ReduceMax": partial(arrays.reduce, "max"),
    "ReduceMin": partial(arrays.reduce, "min"),
    "ReduceMean": arrays.mean,
    "ReduceSumSquare": lambda x, axes: arrays.reduce("add", x * x, axes),
    "ReduceL1": lambda x, axes: norm(1, x, partial(arrays.reduce, "add", axes=axes)),
    "ReduceL2": lambda x, axes: norm(2, x, partial(arrays.reduce, "add", axes=axes)),
    "ReduceLogSum": lambda x, axes: arrays.function("log", arrays.reduce("add", x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
_ON_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _kept(node: Node, result: Tensor, axes: Sequence[int]) -> Tensor:
    shape = [size for axis, size in enumerate(result.shape) if node["keepdims"] or axis not in axes]
    return arrays.reshape(result, shape)


@rule(*_REDUCTIONS)
def _reduce(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = [*map(x.axis, node.listed("axes", axes))] or range(0 if node.get("noop_with_empty_axes") else x.rank)
    wide = arrays.cast(x, DType.F64) if node.op in _ON_FLOATS and not x.dtype.is_float else arrays.widen(x)
    return _kept(node, arrays.cast(_REDUCTIONS[node.op](wide, chosen), x.dtype), chosen)


def _place_of(kind: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    extreme, choice = arrays.reduce(kind, x, [axis]), "max" if last else "min"

    def term(i: Index, k: Index) -> Value:
        found = scalars.is_extreme(x[replaced(i, axis, *k)], extreme[i], x.dtype)
        return select(found, scalar(k[0], DType.I64), scalar(0 if last else x.shape[axis], DType.I64))

    return combine(choice, extreme.shape, [x.shape[axis]], DType.I64, term)


@rule("ArgMax", "ArgMin")
def _arg(node: Node, x: Tensor) -> Tensor:
    axis = x.axis(node["axis"])
    return _kept(node, _place_of(node.op[3:].lower(), x, axis, last=node.get("select_last_index")), [axis])


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node, x: Tensor) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    rows, axis = arrays.widen(x), x.axis(node["axis"])
    if node.version < 13:
        rows = arrays.reshape(rows, (*x.shape[:axis], shapes.product(x.shape[axis:])))
    if node.op == "Hardmax":
        top = _place_of("max", rows, axis)
        result = generate(
            rows.shape, DType.BOOL, lambda i: top.broadcast_at(i).cast("index_cast", "index").equals(at(i[axis]))
        )
    else:
        shifted = rows - arrays.reduce("max", rows, [axis])
        weights = arrays.function("exp", shifted)
        if node.op == "Softmax":
            result = weights / arrays.reduce("add", weights, [axis])
        else:
            # The largest weight is 1, beside which the others would be rounded away.
            ones = arrays.function("floor", weights)
            excess = arrays.reduce("add", weights - ones, [axis]) + (arrays.reduce("add", ones, [axis]) - 1.0)
            result = shifted - arrays.function("log1p", excess)
    return arrays.reshape(arrays.cast(result, x.dtype), x.shape)


@rule("CumSum", "CumProd")
def _running(node: Node, x: Tensor, along: Tensor) -> Tensor:
    if x.count == 0:
        return x
    axis, kind, wide = x.axis(along.number()), "add" if node.op == "CumSum" else "mul", arrays.widen(x)
    if node["exclusive"]:
        ends = [[0] * x.rank, replaced([0] * x.rank, axis, 1)][:: 1 if node["reverse"] else -1]
        padded = arrays.pad(wide, ends[0], ends[1], scalar(scalars.identity(kind, x.dtype), wide.dtype))
        wide = arrays.part(padded, axis, node["reverse"], x.shape[axis])
    step = partial(apply, scalars.combiner(kind, wide.dtype))
    scanned = algorithms.scan(wide.value, axis, step, reverse=bool(node["reverse"]))
    return arrays.cast(Tensor(x.shape, wide.dtype, scanned), x.dtype)
