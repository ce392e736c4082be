"""The steps from the torch dialect to Linalg on tensors."""

import operator
from functools import partial, reduce

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph.elements import FLOAT_PREDICATES
from dawn_dist.ir.linalg.reader import SHAPE_CHECK, read_graph
from dawn_dist.ir.mlir import builder, calls, modules
from dawn_dist.ir.mlir.attributes import SHAPE, SHAPES
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.ir.passes import handwritten
from dawn_dist.ir.passes.steps import Step, function_passes, module_passes
from dawn_dist.lowerings.linalg import generics
from dawn_dist.lowerings.torch import arithmetic, elementwise, primitives
from dawn_dist.lowerings.torch.missing import persisting, refuse, set_aside

_RESHAPE, _FILL, _VALUE = "reshape", "fill", "dawn.value"
_FILLS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0, "fill.Scalar": 1}
"""Each with the operand that is its value."""


def mark_shapes(module: ir.Module) -> None:
    """Hands each dynamic value to a call that holds its shape, so that the two stay together through lowering."""
    declarations = calls.Declarations(module)
    block = modules.main_function(module).regions[0].blocks[0]
    for op in [op for op in block.operations if SHAPES in op.attributes]:
        tensors = [result for result in op.results if str(result.type).startswith("!torch.vtensor")]
        with ir.InsertionPoint.after(op), op.location:
            for tensor, shape in zip(tensors, op.attributes[SHAPES], strict=False):
                # A use would keep alive a result that nothing else wants, such as a pooling's indices.
                if any(tensor.uses):
                    declarations.call(SHAPE_CHECK, [tensor], [], {SHAPE: shape})


def keep_attention(module: ir.Module) -> None:
    declarations = calls.Declarations(module)
    for op in modules.find(module, "torch.aten.scaled_dot_product_attention".__eq__):
        *tensors, dropout, causal, scale, _grouped = op.operands
        if _constant(dropout):
            raise StageError("attention with dropout is random; call eval() on the model", op=modules.line(op.location))
        tensors = [tensor for tensor in tensors if str(tensor.type) != "!torch.none"]
        attributes = calls.attention_attributes(_constant(scale), bool(_constant(causal)))
        with ir.InsertionPoint(op), op.location:
            modules.replace(op, declarations.call(calls.ATTENTION, tensors, [op.result.type], attributes).result)


def _constant(value: ir.Value) -> float | None:
    producer = value.owner.operation
    if not producer.name.startswith("torch.constant."):
        raise StageError("attention's scale and flags must be constants", op=modules.line(producer.location))
    return float(producer.attributes["value"].value) if "value" in producer.attributes else None


def hide_fills(module: ir.Module) -> None:
    """Upstream folds arithmetic on filled tensors, and where types mix it gets that wrong, or crashes."""
    declarations = calls.Declarations(module)
    for op in modules.find(module, lambda name: name.startswith("torch.aten.")):
        name, value = op.name.removeprefix("torch.aten."), None
        if name in _FILLS and op.operands[_FILLS[name]].owner.operation.name.startswith("torch.constant."):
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
            constant = arithmetic.constant(number, str(kind.element_type))
            scalar = constant.raw.owner.attributes["value"]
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
            have = [generics.size_of(source, axis) for axis in range(source.type.rank)]
            given = reduce(operator.mul, sizes, builder.constant(-1))
            left = builder.apply("arith.divsi", reduce(operator.mul, have, builder.constant(1)), given)
            sizes = [builder.select(size.equals(-1), left, size) for size in sizes]
            listed = ir.RankedTensorType.get([len(sizes)], ir.IndexType.get())
            shape = create("tensor.from_elements", [size.raw for size in sizes], [listed]).result
            modules.replace(call, create("tensor.reshape", [source, shape], [call.result.type]).result)


def convert_arguments(module: ir.Module) -> None:
    """Upstream's pass does the rest. It takes time in the square of the arguments, and each weight is one."""
    function = modules.main_function(module)
    arguments = function.regions[0].blocks[0].arguments
    for argument in arguments:
        users = [use.owner.operation for use in argument.uses]
        if users and all(user.name == "torch_c.to_builtin_tensor" for user in users):
            argument.set_type(users[0].result.type)
            for user in users:
                modules.replace(user, argument)
    results = function.attributes["function_type"].value.results
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(list(arguments.types), results))


def sort_nan_last(module: ir.Module) -> None:
    """As PyTorch does. A sort's body says whether two elements are in order, and upstream's is never so for NaN."""
    for sort in modules.find(module, "tm_tensor.sort".__eq__):
        for op in modules.find(sort, "arith.cmpf".__eq__):
            predicate = FLOAT_PREDICATES[op.attributes["predicate"].value]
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
    Step("keep-primitives", primitives.keep),
    Step("hide-fills", hide_fills),
    Step("lower-elementwise", elementwise.lower),
    Step("set-unknown-ops-aside", partial(set_aside, prefixes=("torch.operator",))),
    Step("keep-attention", keep_attention),
    *function_passes("torch-reduce-op-variants", "canonicalize"),
    *function_passes("torch-decompose-complex-ops", "torch-recompose-complex-ops"),
    Step("lower-decomposed-elementwise", elementwise.lower),
    *function_passes("canonicalize", "torch-restructure-non-constant-axes"),
    Step("hide-dynamic-views", hide_dynamic_views),
    *map(persisting, function_passes("convert-torch-to-tmtensor", "convert-torch-to-linalg", "canonicalize")),
    *map(persisting, function_passes("convert-torch-to-scf", "convert-torch-to-arith", "convert-torch-to-tensor")),
    *function_passes("canonicalize", "resolve-shaped-type-result-dims"),
    Step("refuse-torch-ops", partial(refuse, prefixes=("torch.aten.", "torch.prims."))),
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
