"""JAX's symbolic shapes: from what the user says is dynamic, and to Dawn's shape expressions."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import export
from torch_mlir import ir

from dawn_dist.errors import StageError, unknown
from dawn_dist.frontends.jax.calls import FunctionCall
from dawn_dist.frontends.mlir import entry
from dawn_dist.frontends.sources import Source
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import create
from dawn_dist.ir.passes import retyping, steps
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array

_RELATIONS = {">=": "ge", "<=": "le", "==": "eq"}
_FORMS = 'a string such as "batch, _", what `jax.export.symbolic_shape` gives, a dict from axes to `Dim`s, or None'


@dataclass(frozen=True)
class Polymorphic:
    """The inputs, as JAX traces them."""

    inputs: tuple[jax.ShapeDtypeStruct, ...]
    shapes: tuple[tuple[Size, ...], ...]
    constraints: tuple[Constraint, ...]


def of_source(source: Source, call: FunctionCall) -> dict[str, dict[int, str]]:
    """A zoo file's `dynamic`, by input."""
    if misfit := source.misfit({name: array.shape for name, array in zip(call.names, call.arrays, strict=True)}):
        raise StageError(misfit, step="inputs")
    return {name: {a.axis: a.symbol for a in source.dynamic if a.input == name} for name in call.names}


def by_input(dynamic_shapes: Any, call: FunctionCall) -> dict[str, Any]:
    """`dynamic_shapes` is nested as the arguments are: a tuple with an entry for each, or a dict by their names."""
    parameters = list(call.arguments)
    if isinstance(dynamic_shapes, Mapping):
        if strange := [name for name in dynamic_shapes if name not in parameters]:
            raise StageError(f"dynamic_shapes: {unknown('argument', str(strange[0]), parameters)}", step="inputs")
        given = dynamic_shapes
    else:
        is_listed = isinstance(dynamic_shapes, tuple | list) and not any(map(export.is_symbolic_dim, dynamic_shapes))
        entries = dynamic_shapes if is_listed else [dynamic_shapes]
        if len(entries) != call.positional:
            raise StageError(
                f"dynamic_shapes has {len(entries)} entries, and the example has {call.positional} arguments",
                step="inputs",
            )
        given = call.signature.bind_partial(*entries).arguments
    return {name: _follow(given, path, name) for name, path in zip(call.names, call.paths, strict=True)}


def _follow(tree: Any, path: Sequence[Any], name: str) -> Any:
    for key in path:
        if tree is None or isinstance(tree, str):
            break
        try:
            if isinstance(tree, Mapping):
                tree = tree.get(key)
            else:
                tree = getattr(tree, key) if isinstance(key, str) else tree[key]
        except (AttributeError, IndexError, TypeError):
            raise StageError(f"dynamic_shapes is not nested as the arguments are on the way to {name}") from None
    return tree


def polymorphic(wanted: Mapping[str, Any], arrays: Sequence[Array]) -> Polymorphic | None:
    """None if no size is dynamic. `wanted` has an entry for each array."""
    bounds: dict[str, None] = {}
    texts = [_text(name, each, array.ndim, bounds) for (name, each), array in zip(wanted.items(), arrays, strict=True)]
    scope = export.SymbolicScope(tuple(bounds))
    inputs = tuple(
        jax.ShapeDtypeStruct(export.symbolic_shape(text, scope=scope, like=array.shape), array.dtype)  # type: ignore[no-untyped-call]
        for text, array in zip(texts, arrays, strict=True)
    )
    if not any(export.is_symbolic_dim(size) for each in inputs for size in each.shape):
        return None
    return Polymorphic(
        inputs, tuple(shape_of(each.shape) for each in inputs), tuple(dict.fromkeys(map(_constraint, bounds)))
    )


def _text(name: str, shape: Any, rank: int, bounds: dict[str, None]) -> str:
    """The shape in JAX's notation. The constraints that its sizes carry are added to `bounds`."""
    if shape is None or isinstance(shape, str):
        return "..." if shape is None else shape
    sizes = getattr(shape, "shape", shape)
    if isinstance(sizes, Mapping) and all(isinstance(axis, int) and -rank <= axis < rank for axis in sizes):
        sizes = [sizes.get(axis, sizes.get(axis - rank)) for axis in range(rank)]
    if not isinstance(sizes, tuple | list) or len(sizes) != rank:
        raise StageError(f"dynamic_shapes: {shape!r} does not describe {name}, whose rank is {rank}; give {_FORMS}")
    bounds |= dict.fromkeys(bound for size in sizes for bound in _bounds(size))
    return ", ".join(_size_text(size, f"{name}_{axis}") for axis, size in enumerate(sizes))


def _size_text(size: Any, anonymous: str) -> str:
    if isinstance(size, int | str) or export.is_symbolic_dim(size):
        return str(size)
    if hasattr(size, "__name__"):
        return str(size.__name__)
    # PyTorch's `Dim.STATIC`, `Dim.AUTO` and `Dim.DYNAMIC` have no name.
    return "_" if size is None or "STATIC" in repr(size) else anonymous


def _bounds(size: Any) -> Iterator[str]:
    if export.is_symbolic_dim(size):
        # JAX has no public way to read a scope's constraints back.
        yield from (constraint.debug_str for constraint in size.scope._explicit_constraints)
    elif hasattr(root := getattr(size, "root", size), "__name__"):
        limits = {">=": getattr(root, "min", None), "<=": getattr(root, "max", None)}
        yield from (f"{root.__name__} {sign} {n}" for sign, n in limits.items() if isinstance(n, int) and n > 0)


def _constraint(text: str) -> Constraint:
    left, sign, right = re.split("(>=|<=|==)", text, maxsplit=1)
    holds = shapes.truth(_RELATIONS[sign], _size_of(left), _size_of(right))
    return Constraint(holds, f"it was traced for sizes with {text}")


def shape_of(shape: Sequence[object]) -> tuple[Size, ...]:
    return tuple(map(_size_of, shape))


def _size_of(size: object) -> Size:
    """The shape expression for one of JAX's symbolic sizes, or for its text."""
    tree = _Respelling().visit(ast.parse(str(size).strip().replace("^", "**"), mode="eval"))
    return shapes.upright(shapes.parse(ast.unparse(tree)))


class _Respelling(ast.NodeTransformer):
    """JAX writes `//` and `%` as calls, and has powers."""

    def generic_visit(self, node: ast.AST) -> ast.AST:
        match node := super().generic_visit(node):
            case ast.Call(func=ast.Name(id="floordiv" | "mod" as name), args=[left, right]):
                return ast.BinOp(left, ast.Mod() if name == "mod" else ast.FloorDiv(), right)
            case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=int(power))):
                return ast.parse("*".join([f"({ast.unparse(base)})"] * power or ["1"]), mode="eval").body
        return node


def adapt(module: ir.Module, inputs: Sequence[Sequence[Size]]) -> None:
    """Makes what JAX lowered for inputs of these shapes a function of tensors alone."""
    _measure_dimensions(module, inputs)
    _keep_broadcasts_plain(module)
    # JAX works each size out anew for every op that takes it.
    steps.run(steps.module_passes("cse"), module)


def _measure_dimensions(module: ir.Module, inputs: Sequence[Sequence[Size]]) -> None:
    """JAX's function takes its dimensions as its first arguments, by name. Each is read from an input instead."""
    block = entry.body(module)
    names = sorted({name for shape in inputs for size in shape for name in shapes.symbols(size)})
    tensors = list(block.arguments)[len(block.arguments) - len(inputs) :]
    axes = [(t, axis, size) for t, shape in zip(tensors, inputs, strict=True) for axis, size in enumerate(shape)]
    places = [(t, axis, form) for t, axis, size in axes if (form := shapes.linear(size))]
    for name in names:
        found = next(((t, axis, *form[1:]) for t, axis, form in places if form[0] == name), None)
        if found is None:
            raise StageError(
                f"no input's size is a multiple of {name!r} plus a number, so no call could tell its value"
            )
        with ir.InsertionPoint.at_block_begin(block):
            block.arguments[0].replace_all_uses_with(_measured(*found, block.arguments[0].type))
        block.erase_argument(0)
    retyping.restate(modules.main_function(module))


def _measured(tensor: ir.Value, axis: int, factor: int, offset: int, kind: ir.Type) -> ir.Value:
    single = ir.RankedTensorType.get([], builder.type_of("i32"))
    size = create("stablehlo.get_dimension_size", [tensor], [single], dimension=builder.integer_attribute(axis)).result
    for name, number, neutral in (("subtract", offset, 0), ("divide", factor, 1)):
        if number != neutral:
            value = ir.DenseElementsAttr.get_splat(single, builder.integer_attribute(number, "i32"))
            constant = create("stablehlo.constant", [], [single], value=value).result
            size = create(f"stablehlo.{name}", [size, constant], [single]).result
    return size if kind == single else create("stablehlo.convert", [size], [kind]).result


def _keep_broadcasts_plain(module: ir.Module) -> None:
    """JAX never stretches a symbolic size, even where it is 1, and does not say so in the op."""
    for op in modules.find(module, "stablehlo.dynamic_broadcast_in_dim".__eq__):
        kind = op.operands[0].type
        axes = [axis for axis in range(kind.rank) if kind.is_dynamic_dim(axis)]
        op.attributes["known_nonexpanding_dimensions"] = ir.DenseI64ArrayAttr.get(axes)
