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
from dawn_dist.lowerings.ops import algorithms, data_dependent, factorisations
from dawn_dist.lowerings.torch import arithmetic, flex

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
        **_LOWERINGS,
        **{name: partial(lowering, declarations) for name, lowering in _CALLS.items()},
    }
    for call in calls.find(module, _KIND):
        name, *arguments = json.loads(symbols[call.attributes["callee"].value].attributes[_CALL].value)
        with ir.InsertionPoint(call), call.location:
            made = lowerings[name](*_read(arguments, list(call.operands)))
            results = made if isinstance(made, list) else [made]
            modules.replace(call, *map(_fitted, results, call.results.types))


def _fitted(result: ir.Value, kind: ir.Type) -> ir.Value:
    return result if result.type == kind else tensors.cast(result, kind.shape)


def _written(value: ir.Value, operands: list[ir.Value]) -> object:
    producer = "" if isinstance(value.owner, ir.Block) else value.owner.operation.name
    if producer == "torch.prim.ListConstruct":
        return [_written(each, operands) for each in value.owner.operands]
    if producer.startswith("torch.constant."):
        return value.owner.attributes["value"].value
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


def _affine(x: ir.Value, shape: list[Any], steps: list[int]) -> ir.Value:
    sizes = [size if isinstance(size, int) else Value.of(size).cast("index_cast", "index") for size in shape]
    loops, index = generics.loops(len(shape)), []
    for axis in range(x.type.rank):
        terms = (loop * step for loop, step in zip(loops, steps[axis * len(loops) :], strict=False) if step)
        index.append(sum(terms, ir.AffineConstantExpr.get(0)))
    result = tensors.blank(sizes, str(x.type.element_type))
    return generics.generic([x], result, generics.maps_over(len(loops), index, loops), lambda value, _: value)


def _take(x: ir.Value, axis: int, places: ir.Value) -> ir.Value:
    sizes, loops = generics.sizes_of(x), generics.loops(x.type.rank)
    (sizes[axis],) = generics.sizes_of(places)

    def read(place: Value, _: Value) -> Value:
        index = [generics.position(loop) for loop in range(x.type.rank)]
        index[axis] = place.cast("index_cast", "index")
        return generics.element(x, index)

    result = tensors.blank(sizes, str(x.type.element_type))
    return generics.generic([places], result, generics.maps_over(len(loops), [loops[axis]], loops), read)


def _scan(x: ir.Value, axis: int, kind: str) -> ir.Value:
    """PyTorch keeps a running float32 total in float64, so that its error does not grow with the length."""
    is_inexact = str(x.type.element_type) == "f32" and kind not in ("amax", "amin")
    return algorithms.scan(x, axis, _combiner(kind), total="f64" if is_inexact else None)


def _require(condition: ir.Value) -> list[ir.Value]:
    value = generics.element(condition, [0] * condition.type.rank)
    tensors.require(arithmetic.convert(value, value.element, "i1"), "a check failed")
    return []


def _argsort(x: ir.Value, axis: int, descending: bool) -> ir.Value:
    def less(left: list[Value], right: list[Value]) -> Value:
        (low,), (high,) = (right, left) if descending else (left, right)
        return (low < high) | (low.equals(low) & ~high.equals(high))

    return algorithms.argsort([x], axis, less)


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


def _true_places(mask: ir.Value, count: ir.Value | int) -> ir.Value:
    size = builder.constant(count) if isinstance(count, int) else Value.of(count).cast("index_cast", "index")
    return data_dependent.true_places(mask, size)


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


_LOWERINGS: Mapping[str, Callable[..., Any]] = {
    "apply": _apply,
    "reduce": _reduce,
    "affine": _affine,
    "take": _take,
    "scan": _scan,
    "require": _require,
    "argsort": _argsort,
    "scatter": _scatter,
    "true_places": _true_places,
    "lu": factorisations.lu,
    "swap_rows": factorisations.swap_rows,
    "cholesky": factorisations.cholesky,
    "solve_lower": factorisations.solve_triangular,
    "qr": factorisations.qr,
    "reflect": factorisations.reflect,
    "orthogonalize": factorisations.orthogonalize,
}
_CALLS: Mapping[str, Callable[..., Any]] = {"measure": _measure, "scores": flex.scores, "flex": flex.attend}
"""Those that stay calls."""
