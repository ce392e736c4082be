"""Dawn's own lowerings of StableHLO ops, where upstream has none, a wrong one, or one that `partition` cannot read.

A rule emits at the insertion point and gives the op's results, with or without their signs. None leaves the op alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Value, create, select
from dawn_dist.ir.passes import retyping
from dawn_dist.lowerings.linalg import generics, signs, tensors
from dawn_dist.lowerings.linalg.missing import static_only
from dawn_dist.lowerings.ops import algorithms, lifting, scalars
from dawn_dist.lowerings.stablehlo import contractions, indexing, matrices, movement, regions, windows
from dawn_dist.lowerings.stablehlo.sizes import is_dynamic
from dawn_dist.plan.model import DType

Rule = Callable[[ir.Operation], Sequence[ir.Value] | None]

_ANNOTATIONS = ("Sharding", "LayoutConstraint", "annotate_device_placement", "xla.sdy.FuncResultSharding")
"""Custom calls that say where a tensor lies among several devices, and return it."""
_LAPACK: Mapping[str, Rule] = {
    f"lapack_{precision}{rule.__name__}_ffi": rule
    for precision in "sd"
    for rule in (matrices.getrf, matrices.potrf, matrices.trsm)
}


def apply_to_dynamic_ops(module: ir.Module) -> None:
    """These read the ops that compute their sizes, so they go before any of those is lowered."""
    _rewrite(module, _by_sizes)


def apply(module: ir.Module) -> None:
    _rewrite(module, _by_rule)


def _rewrite(module: ir.Module, rule: Rule) -> None:
    """A rule copies the op's regions, so the ops inside them go first."""
    with lifting.into(module):
        for op in modules.find(module, lambda name: name.startswith("stablehlo.")):
            with ir.InsertionPoint(op), op.location:
                _replace(op, rule(op))


def _by_sizes(op: ir.Operation) -> Sequence[ir.Value] | None:
    name = op.name.removeprefix("stablehlo.")
    name = op.attributes["call_target_name"].value if name == "custom_call" else name
    if name in _STATIC_ONLY and is_dynamic(op):
        raise static_only(op)
    return SIZED_BY_OPERANDS[name](op) if name in SIZED_BY_OPERANDS else None


def _by_rule(op: ir.Operation) -> Sequence[ir.Value] | None:
    name = op.name.removeprefix("stablehlo.")
    rule = DYNAMIC_RULES[name] if name in DYNAMIC_RULES and is_dynamic(op) else RULES.get(name)
    return _empty(op) or (rule(op) if rule else None)


def _replace(op: ir.Operation, results: Sequence[ir.Value] | None) -> None:
    def fitted(new: ir.Value, kind: ir.Type) -> ir.Value:
        return signs.cast(tensors.cast(new, kind.shape) if isinstance(kind, ir.RankedTensorType) else new, kind)

    if results is not None:
        modules.replace(op, *(fitted(new, old.type) for new, old in zip(results, op.results, strict=True)))


def _empty(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream writes loops for some results that have no elements, and those are not valid."""
    kinds = [result.type for result in op.results]
    if not all(isinstance(kind, ir.RankedTensorType) and kind.has_static_shape and 0 in kind.shape for kind in kinds):
        return None
    return [create("tensor.empty", [], [retyping.changed(kind, signs.signless)]).result for kind in kinds]


def _on_bools(logical: str, op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream takes a bool for an integer of one bit, in which true and true make false."""
    if str(op.result.type.element_type) != "i1":
        return None
    return [create(f"stablehlo.{logical}", list(op.operands), [op.result.type]).result]


def _convert(op: ir.Operation) -> Sequence[ir.Value] | None:
    """A float saturates as an integer and NaN becomes 0, as in XLA. Upstream leaves both undefined."""
    source, target = op.operands[0].type.element_type, op.result.type.element_type
    if not (isinstance(source, ir.FloatType) and isinstance(target, ir.IntegerType) and target.width > 1):
        return None
    if not elements.is_known(str(source)):
        return None
    element, bits = f"i{target.width}", target.width - (not target.is_unsigned)
    lowest, highest = (0, -1) if target.is_unsigned else (-(1 << bits), (1 << bits) - 1)

    def saturated(number: Value) -> Value:
        number = number.to_float("f32") if number.element in elements.HALVES else number
        fits = (number > float(lowest)) & (number < float(1 << bits))
        whole = select(fits, number, 0.0).cast("fptoui" if target.is_unsigned else "fptosi", element)
        return select(number >= float(1 << bits), highest, select(number <= float(lowest), lowest, whole))

    return [generics.mapped(retyping.changed(op.result.type, signs.signless), op.operands, saturated)]


def _bitcast(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream has it only between types of one width. The narrower side has an axis more, lowest bits first."""
    source, kind = signs.without_sign(op.operands[0]), retyping.changed(op.result.type, signs.signless)
    old, new = source.type.element_type, kind.element_type
    if source.type.rank == kind.rank or not all(elements.is_known(str(each)) and each.width > 1 for each in (old, new)):
        return None
    if is_dynamic(op):
        raise static_only(op)

    def bits_at(index: Sequence[builder.Operand]) -> Value:
        return generics.element(source, index).cast("bitcast", f"i{old.width}")

    def split(index: list[Value]) -> Value:
        shift: Value = (index[-1] * new.width).cast("index_cast", f"i{old.width}")
        return (bits_at(index[:-1]) >> shift).cast("trunci", f"i{new.width}").cast("bitcast", str(new))

    def joined(index: list[Value]) -> Value:
        parts = [bits_at([*index, part]).cast("extui", f"i{new.width}") for part in range(new.width // old.width)]
        whole: Value = sum((part << number * old.width for number, part in enumerate(parts[1:], 1)), parts[0])
        return whole.cast("bitcast", str(new))

    return [generics.tabulated(kind, split if new.width < old.width else joined)]


def _root(op: ir.Operation) -> Sequence[ir.Value] | None:
    """`partition` takes a power of one half for a square root, which differs from it at -0 and at minus infinity."""
    exponent = regions.filling(op.operands[1])
    if exponent not in (0.5, -0.5):
        return None

    def root(base: Value) -> Value:
        base = select(base.equals(-math.inf), math.inf, base + 0.0)
        return builder.apply("math.sqrt" if exponent == 0.5 else "math.rsqrt", base)

    return [generics.mapped(op.result.type, op.operands[:1], root)]


def _power(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream's loop for integers reads only six bits of the exponent, and keeps the op out of any fused kernel."""
    element = op.result.type.element_type
    if not isinstance(element, ir.IntegerType):
        return _root(op) if elements.is_known(str(element)) else None
    operands, dtype = list(map(signs.without_sign, op.operands)), DType.U64 if element.is_unsigned else DType.I64
    return [generics.mapped(operands[0].type, operands, partial(scalars.integer_power, dtype=dtype))]


def _reduce_precision(op: ir.Operation) -> Sequence[ir.Value]:
    """Upstream aborts on a dynamic size, so it is given one element at a time."""
    bits = {name: op.attributes[name] for name in ("exponent_bits", "mantissa_bits")}

    def rounded(number: Value) -> Value:
        single = generics.boxed(number.raw)
        return generics.element(create(op.name, [single], [single.type], 0, **bits).result)

    return [generics.mapped(op.result.type, op.operands, rounded)]


def _batch_norm(op: ir.Operation) -> Sequence[ir.Value]:
    axis, epsilon = op.attributes["feature_index"].value, op.attributes["epsilon"].value
    source, scale, offset, mean, variance = op.operands
    factor = generics.mapped(scale.type, [scale, variance], lambda s, v: s * builder.apply("math.rsqrt", v + epsilon))

    def normalised(index: list[Value]) -> Value:
        times, plus, less = (generics.element(each, [index[axis]]) for each in (factor, offset, mean))
        return (generics.element(source, index) - less) * times + plus

    return [generics.tabulated(op.result.type, normalised, generics.sizes_of(source))]


def _reduce(op: ir.Operation) -> Sequence[ir.Value] | None:
    """Upstream has no reduction of nothing."""
    if 0 not in op.operands[0].type.shape:
        return None
    if is_dynamic(op):
        raise static_only(op)
    starts, nowhere = op.operands[len(op.results) :], ir.DenseI64ArrayAttr.get([])
    return [
        create("stablehlo.broadcast_in_dim", [start], [result.type], broadcast_dimensions=nowhere).result
        for start, result in zip(starts, op.results, strict=True)
    ]


def _sort(op: ir.Operation) -> Sequence[ir.Value]:
    def less(left: Sequence[Value], right: Sequence[Value]) -> Value:
        return regions.call(op.regions[0], *(value for pair in zip(left, right, strict=True) for value in pair))

    stated, kind = op.attributes.get("dimension"), op.results[0].type
    axis = (-1 if stated is None else stated.value) % kind.rank
    return algorithms.sort(list(map(signs.without_sign, op.operands)), axis, less)


def _custom_call(op: ir.Operation) -> Sequence[ir.Value] | None:
    if (target := op.attributes["call_target_name"].value) in _LAPACK:
        return _LAPACK[target](op)
    return list(op.operands) if target in _ANNOTATIONS else None


def _from_tuple(op: ir.Operation) -> Sequence[ir.Value] | None:
    made = op.operands[0].owner
    is_listed = not isinstance(made, ir.Block) and made.name == "stablehlo.tuple"
    return [made.operands[op.attributes["index"].value]] if is_listed else None


def _random(op: ir.Operation) -> None:
    raise StageError(
        "stablehlo.rng has no seed, so its answer cannot be checked; pass a key or the numbers in",
        op=modules.line(op.location),
    )


RULES: Mapping[str, Rule] = {
    "add": partial(_on_bools, "or"),
    "batch_norm_inference": _batch_norm,
    "bitcast_convert": _bitcast,
    "cholesky": matrices.cholesky,
    "convert": _convert,
    "convolution": contractions.convolution,
    "custom_call": _custom_call,
    "dot_general": contractions.dot_general,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "get_dimension_size": movement.dimension_size,
    "get_tuple_element": _from_tuple,
    "maximum": partial(_on_bools, "or"),
    "minimum": partial(_on_bools, "and"),
    "optimization_barrier": lambda op: list(op.operands),
    "power": _power,
    "reduce": _reduce,
    "reduce_window": windows.reduce_window,
    "rng": _random,
    "scatter": indexing.scatter,
    "select_and_scatter": windows.select_and_scatter,
    "sort": _sort,
    "triangular_solve": matrices.triangular_solve,
}
DYNAMIC_RULES: Mapping[str, Rule] = {
    "broadcast_in_dim": movement.broadcast,
    "concatenate": movement.concatenate,
    "gather": movement.gather,
    "pad": movement.pad,
    "reduce_precision": _reduce_precision,
    "reshape": movement.reshape,
    "reverse": movement.reverse,
    "slice": movement.slice_,
}
"""These go before `RULES` where an op has a dynamic type."""
SIZED_BY_OPERANDS: Mapping[str, Rule] = {
    "dynamic_broadcast_in_dim": movement.broadcast,
    "dynamic_conv": contractions.convolution,
    "dynamic_gather": movement.gather,
    "dynamic_iota": movement.iota,
    "dynamic_pad": movement.pad,
    "dynamic_reshape": movement.reshape,
    "real_dynamic_slice": movement.slice_,
    "shape_assertion": movement.shape_assertion,
    "stablehlo.dynamic_reduce_window": windows.reduce_window,
    "stablehlo.shape_refinement_operand_wrapper": lambda op: [signs.without_sign(op.operands[0])],
}
"""The last three are custom calls."""
_STATIC_ONLY = (
    *("cholesky", "triangular_solve", *_LAPACK, "select_and_scatter", "rng_bit_generator"),
    *("stablehlo.dynamic_top_k", "stablehlo.dynamic_rng_bit_generator"),
)
