"""Lowers the ops `dawn.*` that the front end's rules are written in. `frontends/pytorch/primitives.py` defines them."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder, calls, modules
from dawn_dist.ir.mlir.builder import Value, select
from dawn_dist.lowerings.linalg import generics, tensors
from dawn_dist.lowerings.ops import algorithms, arrays, data_dependent, factorisations, lifting, resizing, windows
from dawn_dist.lowerings.ops.sizes import insist
from dawn_dist.lowerings.ops.tensors import Tensor, generate
from dawn_dist.lowerings.ops.windows import Slide
from dawn_dist.lowerings.torch import flex
from dawn_dist.lowerings.torch.operands import constant, is_constant, producer
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

_KIND, _CALL, _PREFIX = "primitive", "dawn.primitive", "torch.dawn."


def keep(module: ir.Module) -> None:
    """Makes each a call, which upstream's passes leave alone. Its constants go into the declaration."""
    declarations = calls.Declarations(module)
    for op in modules.find(module, "torch.operator".__eq__):
        if (name := op.attributes["name"].value).startswith(_PREFIX):
            operands: list[ir.Value] = []
            text = json.dumps([name.removeprefix(_PREFIX), *(_written(value, operands) for value in op.operands)])
            with ir.InsertionPoint(op), op.location:
                call = declarations.call(_KIND, operands, list(op.results.types), {_CALL: ir.StringAttr.get(text)})
            modules.replace(op, *call.results)


def lower(module: ir.Module) -> None:
    symbols, declarations = ir.SymbolTable(module.operation), calls.Declarations(module)
    lowerings: dict[str, Callable[..., Any]] = {
        **{lowering.__name__.lstrip("_"): lowering for lowering in _ON_VALUES},
        **{lowering.__name__.lstrip("_"): partial(_on_tensors, lowering) for lowering in _ON_TENSORS},
        "solve_lower": factorisations.solve_triangular,
        **{name: partial(lowering, declarations) for name, lowering in _CALLS.items()},
    }
    with lifting.into(module):
        for call in calls.find(module, _KIND):
            name, *arguments = json.loads(symbols[call.attributes["callee"].value].attributes[_CALL].value)
            with ir.InsertionPoint(call), call.location:
                made = lowerings[name](*_read(arguments, list(call.operands)))
                results = made if isinstance(made, list) else [made]
                modules.replace(call, *map(builder.tensor_cast, results, call.results.types))


def _on_tensors(lowering: Callable[..., Any], *arguments: Any) -> list[ir.Value]:
    """For a lowering that takes and gives the op library's tensors and sizes."""

    def lifted(given: Any) -> Any:
        if not isinstance(given, ir.Value):
            return list(map(lifted, given)) if isinstance(given, list) else given
        return lifting.tensor(given) if isinstance(given.type, ir.ShapedType) else lifting.size(_index(given))

    made = lowering(*map(lifted, arguments))
    return [each.value for each in (made if isinstance(made, list) else [made])]


def _index(size: ir.Value | int) -> Value:
    return builder.constant(size) if isinstance(size, int) else Value.of(size).cast("index_cast", "index")


def _written(value: ir.Value, operands: list[ir.Value]) -> object:
    if producer(value) == "torch.prim.ListConstruct":
        return [_written(each, operands) for each in value.owner.operands]
    if is_constant(value):
        return constant(value)
    operands.append(value)
    return {"operand": len(operands) - 1}


def _read(written: Any, operands: Sequence[ir.Value]) -> Any:
    if isinstance(written, list):
        return [_read(each, operands) for each in written]
    return operands[written["operand"]] if isinstance(written, dict) else written


def _apply(operands: list[ir.Value], op: str, element: str) -> ir.Value:
    kind = ir.RankedTensorType.get(operands[0].type.shape, builder.type_of(element))
    return generics.mapped(kind, operands, partial(builder.apply, op, element=element))


def _reduce(x: ir.Value, axes: list[int], kind: str) -> ir.Value:
    loops, element = generics.loops(x.type.rank), str(x.type.element_type)
    kept = [axis for axis in range(x.type.rank) if axis not in axes]
    blank = tensors.blank([generics.sizes_of(x)[axis] for axis in kept], element)
    start = builder.constant(elements.identity(elements.combiner(_KINDS[kind], element), element), element)
    filled = generics.generic([], blank, [ir.AffineMap.get_identity(len(kept))], lambda _: start)
    maps = generics.maps_over(len(loops), loops, (loops[axis] for axis in kept))
    return generics.generic([x], filled, maps, _combiner(kind))


def _affine(x: Tensor, shape: list[Size], steps: list[int]) -> Tensor:
    rows = [steps[axis * len(shape) :][: len(shape)] for axis in range(x.rank)]
    for size, row in zip(x.shape, rows, strict=True):
        if sum(row) == 1:
            insist("eq", size, shape[row.index(1)])
    return generate(shape, x.dtype, lambda i: x.read([indexing.dot(i, row) for row in rows], is_in_range=True))


def _take(x: Tensor, axis: int, places: Tensor) -> Tensor:
    return arrays.along(x, axis, places.count, lambda k: places[k,].cast("index_cast", "index"))


def _slides(x: Tensor, counts: list[Size], *options: Any) -> list[Slide]:
    (*columns, ceil_mode), slides = options, []
    for size, count, kernel, stride, dilation, padding in zip(x.shape[-len(counts) :], counts, *columns, strict=True):
        # A loop that is a whole position in an indexing map must have the size of its axis.
        stated = size + 2 * padding if kernel == stride == 1 else count
        slides.append(Slide(size, kernel, stride, dilation, padding, padding, ceil_mode, stated_count=stated))
    return slides


def _max_pool(x: Tensor, *options: Any) -> list[Tensor]:
    highest = windows.pool("max", x, slides := _slides(x, *options))
    return [highest, windows.argmax(x, slides, highest)]


def _sum_pool(x: Tensor, *options: Any) -> Tensor:
    slides, kind = _slides(x, *options[:-1]), options[-1]
    if kind == "sum":
        return windows.pool("add", x, slides)
    return windows.average(x, slides, counts_padding=kind == "padded mean")


def _convolve(x: Tensor, lengths: list[Size], weight: Tensor, *options: Any) -> Tensor:
    (_, *counts), (*columns, groups, transposed) = lengths, options
    if transposed:
        return windows.convolve_transposed(x, weight, list(map(Slide, counts, weight.shape[2:], *columns)), groups)
    return windows.convolve(x, weight, _slides(x, counts, weight.shape[2:], *columns, False), groups)


def _resize_linear(x: Tensor, places: list[Tensor]) -> Tensor:
    return resizing.linear(x, dict(enumerate(places, x.rank - len(places))), keeps_equal_axes=True)


def _resize_filtered(x: Tensor, axis: int, places: Tensor, width: Size, stretch: Tensor, cubic: bool) -> Tensor:
    return resizing.filtered(x, axis, places, width, stretch, -0.5 if cubic else None, is_strict=True)


def _sample(x: Tensor, places: list[Tensor], mode: str) -> Tensor:
    return resizing.sample(x, places[0].shape[1:], lambda i, axis: places[axis][i[0], *i[2:]], mode)


def _scan(x: ir.Value, axis: int, kind: str) -> ir.Value:
    """PyTorch keeps a running float32 total in float64, so that its error does not grow with the length."""
    is_inexact = str(x.type.element_type) == "f32" and kind not in ("amax", "amin")
    return algorithms.scan(x, axis, _combiner(kind), total="f64" if is_inexact else None)


def _require(condition: ir.Value) -> list[ir.Value]:
    value = generics.element(condition, [0] * condition.type.rank)
    tensors.require(~value.equals(0), "a check failed")
    return []


def _argsort(x: ir.Value, axis: int, descending: bool) -> ir.Value:
    return algorithms.order(x, axis, elements.dtype(str(x.type.element_type)), descending=descending)


def _scatter(target: ir.Value, updates: ir.Value, indices: list[ir.Value], axes: list[int], kind: str) -> ir.Value:
    def place(index: list[Value]) -> list[Value]:
        position = list(index)
        for axis, given in zip(axes, indices, strict=True):
            at = [0 if size == 1 else each for size, each in zip(given.type.shape, index, strict=True)]
            position[axis] = generics.element(given, at)
        return position

    return algorithms.scatter(target, updates, place, _combiner(kind))


def _measure(declarations: calls.Declarations, count: ir.Value, dimension: str, size: str) -> ir.Value:
    scalar = generics.boxed(generics.element(count, [0] * count.type.rank).raw)
    return data_dependent.measure(declarations, scalar, dimension, size).cast("index_cast", "i64").raw


_KINDS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _combiner(kind: str) -> Callable[[Value, Value], Value]:
    def combine(old: Value, new: Value) -> Value:
        if kind == "replace":
            return new
        if kind == "logaddexp":
            high, low = builder.apply("arith.maximumf", old, new), builder.apply("arith.minimumf", old, new)
            excess = builder.apply("math.exp", select(high.equals(low), high.filled(0.0), low - high))
            return high + builder.apply("math.log1p", excess)
        return builder.apply(elements.combiner(_KINDS[kind], old.element), old, new)

    return combine


def _true_places(mask: ir.Value, count: ir.Value | int) -> ir.Value:
    return data_dependent.true_places(mask, _index(count))


_ON_VALUES: Sequence[Callable[..., Any]] = (
    *(_apply, _reduce, _scan, _require, _argsort, _scatter, _true_places),
    *(factorisations.lu, factorisations.swap_rows, factorisations.cholesky),
    *(factorisations.qr, factorisations.reflect, factorisations.orthogonalize),
)
_ON_TENSORS = (_affine, _take, _max_pool, _sum_pool, _convolve, _resize_linear, _resize_filtered, _sample)
"""In both lists, a function lowers the primitive of its name."""
_CALLS: Mapping[str, Callable[..., Any]] = {"measure": _measure, "scores": flex.scores, "flex": flex.attend}
"""These become calls that `partition` reads."""
