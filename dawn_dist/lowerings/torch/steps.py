"""The steps from the torch dialect to Linalg on tensors."""

import operator
from functools import reduce

from torch_mlir import ir

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.linalg.reader import SHAPE_CHECK, read_graph
from dawn_dist.ir.mlir import builder, calls, modules
from dawn_dist.ir.mlir.attributes import SHAPE, SHAPES
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.ir.passes import handwritten, retyping
from dawn_dist.ir.passes.steps import Step, function_passes, module_passes
from dawn_dist.lowerings.linalg import generics, missing, tensors
from dawn_dist.lowerings.linalg.missing import persisting
from dawn_dist.lowerings.ops import scalars
from dawn_dist.lowerings.torch import elementwise, operands, primitives

_RESHAPE, _FILL, _VALUE = "reshape", "fill", "dawn.value"
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0, "fill.Scalar": 1}
"""Each with the operand that is its value."""
_UPSTREAM = ("aten.", "prims.", "onnx.")


def mark_shapes(module: ir.Module) -> None:
    """Hands each dynamic value to a call that holds its shape, so that the two stay together through lowering."""
    declarations = calls.Declarations(module)
    block = modules.main_function(module).regions[0].blocks[0]
    for op in [op for op in block.operations if SHAPES in op.attributes]:
        results = [result for result in op.results if str(result.type).startswith("!torch.vtensor")]
        with ir.InsertionPoint.after(op), op.location:
            for tensor, shape in zip(results, op.attributes[SHAPES], strict=False):
                # A use would keep alive a result that nothing else wants, such as a pooling's indices.
                if any(tensor.uses):
                    declarations.call(SHAPE_CHECK, [tensor], [], {SHAPE: shape})


def keep_attention(module: ir.Module) -> None:
    declarations = calls.Declarations(module)
    for op in modules.find(module, "torch.aten.scaled_dot_product_attention".__eq__):
        *given, dropout, causal, scale, _grouped = op.operands
        if _constant(dropout):
            raise StageError("attention with dropout is random; call eval() on the model", op=modules.line(op.location))
        given = [tensor for tensor in given if str(tensor.type) != "!torch.none"]
        attributes = calls.attention_attributes(_constant(scale), bool(_constant(causal)))
        with ir.InsertionPoint(op), op.location:
            modules.replace(op, declarations.call(calls.ATTENTION, given, [op.result.type], attributes).result)


def keep_triton(module: ir.Module) -> None:
    declarations = calls.Declarations(module)
    for op in modules.find(module, "torch.operator".__eq__):
        if op.attributes["name"].value.startswith("torch.dawn.triton_launch"):
            tensors, call = (operand.owner for operand in op.operands)
            with ir.InsertionPoint(op), op.location:
                stated = {calls.TRITON_CALL: call.attributes["value"]}
                kept = declarations.call(calls.TRITON, list(tensors.operands), list(op.results.types), stated)
            modules.replace(op, *kept.results)


def _constant(value: ir.Value) -> float | None:
    if not operands.is_constant(value):
        raise StageError("attention's scale and flags must be constants", op=modules.line(value.owner.location))
    return None if (number := operands.constant(value)) is None else float(number)


def hide_fills(module: ir.Module) -> None:
    """Upstream folds arithmetic on filled tensors, and where types mix it gets that wrong, or crashes."""
    declarations = calls.Declarations(module)
    for op in modules.find(module, lambda name: name.startswith("torch.aten.")):
        name, value = op.name.removeprefix("torch.aten."), None
        if name in _FILLS and operands.is_constant(op.operands[_FILLS[name]]):
            value = op.operands[_FILLS[name]].owner.attributes["value"]
        elif (plain := name.removeprefix("new_").removesuffix("_like")) in ("zeros", "ones"):
            value = builder.integer_attribute(int(plain == "ones"))
        if value is not None and "?" not in str(op.result.type):
            with ir.InsertionPoint(op), op.location:
                modules.replace(op, declarations.call(_FILL, [], [op.result.type], {_VALUE: value}).result)


def lower_fills(module: ir.Module) -> None:
    for call in calls.find(module, _FILL):
        number, kind = calls.declaration(call, module).attributes[_VALUE].value, call.result.type
        with ir.InsertionPoint(call), call.location:
            scalar = scalars.constant(number, elements.dtype(str(kind.element_type))).raw.owner.attributes["value"]
            filled = create("arith.constant", [], [kind], value=ir.DenseElementsAttr.get_splat(kind, scalar))
            modules.replace(call, filled.result)


def hide_dynamic_views(module: ir.Module) -> None:
    """Upstream lowers a view that merges dynamic dimensions to an unchecked cast, which is wrong."""
    declarations = calls.Declarations(module)
    for op in modules.find(module, "torch.aten.view".__eq__):
        source, sizes = op.operands
        if "?" in f"{source.type}{op.result.type}":
            with ir.InsertionPoint(op), op.location:
                call = declarations.call(_RESHAPE, [source, *sizes.owner.operands], [op.result.type])
                modules.replace(op, call.result)


def lower_dynamic_views(module: ir.Module) -> None:
    for call in calls.find(module, _RESHAPE):
        source, *wanted = call.operands
        with ir.InsertionPoint(call), call.location:
            sizes = [Value.of(size).cast("index_cast", "index") for size in wanted]
            # One size may be -1, which stands for whatever is left. It makes the product negative.
            given = reduce(operator.mul, sizes, builder.constant(-1))
            left = builder.apply("arith.divsi", reduce(operator.mul, generics.sizes_of(source), 1), given)
            sizes = [builder.select(size.equals(-1), left, size) for size in sizes]
            modules.replace(call, tensors.with_shape(source, sizes, call.result.type))


def set_unknown_ops_aside(module: ir.Module) -> None:
    missing.take_out(module, modules.find(module, "torch.operator".__eq__))


def refuse_torch_ops(module: ir.Module) -> None:
    """Names what was set aside, and what is left. Upstream would print its IR, or name whichever constant it uses."""
    missing.take_out(module, modules.find(module, lambda name: name.startswith(("torch.aten.", "torch.prims."))))
    if names := missing.taken_out(module):
        is_custom = not all(name.startswith(_UPSTREAM) for name in names)
        raise UnsupportedError(names, "a plugin can give it one" if is_custom else "")


def convert_arguments(module: ir.Module) -> None:
    """Upstream's pass does the rest. It takes time in the square of the arguments, and each weight is one."""
    function = modules.main_function(module)
    for argument in function.regions[0].blocks[0].arguments:
        users = [use.owner.operation for use in argument.uses]
        if users and all(user.name == "torch_c.to_builtin_tensor" for user in users):
            argument.set_type(users[0].result.type)
            for user in users:
                modules.replace(user, argument)
    retyping.restate(function)


def sort_nan_last(module: ir.Module) -> None:
    """As PyTorch does. A sort's body says whether two elements are in order, and upstream's is never so for NaN."""
    for sort in modules.find(module, "tm_tensor.sort".__eq__):
        for op in modules.find(sort, "arith.cmpf".__eq__):
            predicate = elements.FLOAT_PREDICATES[op.attributes["predicate"].value]
            low, high = map(Value.of, list(op.operands)[:: 1 if predicate.endswith("le") else -1])
            with ir.InsertionPoint(op), op.location:
                modules.replace(op, ((low <= high) | ~high.equals(high)).raw)


def check_shapes(module: ir.Module) -> None:
    """Derives every dynamic shape from the Linalg, which fails where one differs from what `import` stored."""
    if marks := calls.find(module, SHAPE_CHECK):
        read_graph(module)
        for mark in marks:
            mark.erase()


# Upstream's two pipelines, pass by pass, with Dawn's own steps in between.
STEPS = (
    Step("mark-shapes", mark_shapes),
    Step("keep-handwritten", handwritten.keep),
    Step("keep-triton", keep_triton),
    Step("keep-primitives", primitives.keep),
    Step("hide-fills", hide_fills),
    Step("lower-elementwise", elementwise.lower),
    Step("set-unknown-ops-aside", set_unknown_ops_aside),
    Step("keep-attention", keep_attention),
    *function_passes("torch-reduce-op-variants", "canonicalize"),
    *function_passes("torch-decompose-complex-ops", "torch-recompose-complex-ops"),
    Step("lower-decomposed-elementwise", elementwise.lower),
    *function_passes("canonicalize", "torch-restructure-non-constant-axes"),
    Step("hide-dynamic-views", hide_dynamic_views),
    *map(persisting, function_passes("convert-torch-to-tmtensor", "convert-torch-to-linalg", "canonicalize")),
    *map(persisting, function_passes("convert-torch-to-scf", "convert-torch-to-arith", "convert-torch-to-tensor")),
    *function_passes("canonicalize", "resolve-shaped-type-result-dims"),
    Step("refuse-torch-ops", refuse_torch_ops),
    Step("convert-arguments", convert_arguments),
    *module_passes("torch-func-backend-type-conversion"),
    *function_passes("canonicalize", "torch-finalizing-backend-type-conversion"),
    Step("mark-roundings", elementwise.mark_roundings),
    Step("inline-handwritten", handwritten.inline),
    Step("lower-primitives", primitives.lower),
    Step("lower-fills", lower_fills),
    Step("lower-dynamic-views", lower_dynamic_views),
    Step("sort-nan-last", sort_nan_last),
    Step("check-shapes", check_shapes),
    *module_passes("canonicalize", "cse", "symbol-dce"),
)
