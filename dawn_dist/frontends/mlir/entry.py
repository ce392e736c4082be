"""Makes a module one function, and gives its inputs the sizes that are fixed."""

import dataclasses
import re
from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.frontends.mlir import guards, types
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import REDUCER
from dawn_dist.ir.mlir.builder import create
from dawn_dist.ir.passes import retyping, steps

_NAMES = ("main", "forward")
_PLACEMENTS = ("sdy.mesh", "sdy.sharding_constraint", "sdy.reshard")
_FOREIGN = ("sdy.", "called_computations")
"""Dropping `called_computations` drops the functions that a custom call names. `linalg` refuses the call itself."""
_SIZED_WINDOW = '"stablehlo.dynamic_reduce_window"'


def isolate(module: ir.Module) -> None:
    """Inlines all that the entry calls. What the module says of layouts and devices is dropped."""
    defined = [op for op in module.body if op.operation.name == "func.func" and len(op.regions[0].blocks)]
    function = _choose(defined)
    for other in defined:
        other.attributes["sym_visibility"] = ir.StringAttr.get("public" if other is function else "private")
        _keep_attributes(other, ("sym_name", "sym_visibility", "function_type"))
    _keep_attributes(module.operation, ())
    guards.assert_symbolic_sizes(module, function.regions[0].blocks[0])
    _drop_foreign(module)
    inlining = ("stablehlo-legalize-composite-to-call", "inline{default-pipeline=}", "symbol-dce")
    steps.run((*steps.function_passes(inlining[0]), *steps.module_passes(*inlining[1:])), module)
    if left := modules.find(module, "func.call".__eq__):
        raise StageError(f"{left[0].attributes['callee']} calls itself or is never defined", step="import-graph")
    _keep_reducers(module)
    if len(modules.main_function(module).regions[0].blocks) > 1:
        raise StageError("the function branches between blocks; write its control flow with scf", step="import-graph")
    modules.main_function(module).attributes["sym_name"] = ir.StringAttr.get("main")
    _return_flat(module)


def _choose(defined: Sequence[ir.OpView]) -> ir.OpView:
    public = [op for op in defined if str(op.attributes.get("sym_visibility") or '"public"') == '"public"'] or defined
    named = [op for name in _NAMES for op in public if op.attributes["sym_name"].value == name]
    if not named and len(public) != 1:
        found = ", ".join(op.attributes["sym_name"].value for op in public) or "none"
        raise StageError(
            f"the module must have one public function, or one named main, and it has {found}", step="load"
        )
    return (named or public)[0]


def _drop_foreign(module: ir.Module) -> None:
    """A program runs on one device, so Shardy's ops and attributes mean nothing. No other unknown dialect is taken."""
    for op in reversed(modules.find(module, bool)):
        if op.name in _PLACEMENTS:
            modules.replace(op, *op.operands)
        elif not _is_sized_window(op):
            _keep_attributes(op, [name for name in op.attributes if not name.startswith(_FOREIGN)])
    names = dict.fromkeys(op.name for op in modules.find(module, bool))
    if unknown := [name for name in names if not module.context.is_registered_operation(name)]:
        raise UnsupportedError(dict.fromkeys(unknown))


def _is_sized_window(op: ir.Operation) -> bool:
    return str(op.attributes.get("call_target_name")) == _SIZED_WINDOW and "called_computations" in op.attributes


def _keep_reducers(module: ir.Module) -> None:
    """A custom call has no region, and the module may have no second function."""
    windows = list(filter(_is_sized_window, modules.find(module, "stablehlo.custom_call".__eq__)))
    for op in windows:
        reducer = ir.SymbolTable(module.operation)[op.attributes["called_computations"][0].value]
        op.attributes[REDUCER] = ir.StringAttr.get(reducer.operation.get_asm(use_local_scope=True))
        _keep_attributes(op, ("call_target_name", REDUCER))
    if windows:
        steps.run(steps.module_passes("symbol-dce"), module)


def _keep_attributes(op: ir.OpView | ir.Operation, kept: Sequence[str]) -> None:
    for name in [name for name in op.attributes if name not in kept]:
        del op.attributes[name]


def body(module: ir.Module) -> ir.Block:
    return modules.main_function(module).regions[0].blocks[0]


def results(module: ir.Module) -> list[ir.Value]:
    return list(body(module).operations[-1].operands)


def set_results(module: ir.Module, values: Sequence[ir.Value]) -> None:
    end = body(module).operations[-1]
    with ir.InsertionPoint(end), end.location:
        create("func.return", values)
    end.erase()
    retyping.restate(modules.main_function(module))


def _return_flat(module: ir.Module) -> None:
    """XLA returns several tensors as a tuple."""

    def flat(value: ir.Value) -> list[ir.Value]:
        if isinstance(value.owner, ir.Block) or value.owner.name != "stablehlo.tuple":
            return [value]
        return [leaf for operand in value.owner.operands for leaf in flat(operand)]

    set_results(module, [leaf for value in results(module) for leaf in flat(value)])


def argument_names(module: ir.Module) -> list[str]:
    """Those that the arguments' locations give, as JAX's do, if they tell all apart."""
    places = [argument.location for argument in body(module).arguments]
    names = [as_name(place.name_str) for place in places if isinstance(place, ir.NameLoc)]
    return names if len(set(filter(None, names))) == len(places) else [f"arg{n}" for n in range(len(places))]


def as_name(path: str) -> str:
    """`batch['ids']` becomes `batch_ids`."""
    return re.sub(r"\W+", "_", path).strip("_")


def forget_shapes(module: ir.Module) -> None:
    """Removes the attributes that `ImportedFunction.sized` added."""
    function = modules.main_function(module)
    _keep_attributes(function, [name for name in function.attributes if not name.startswith(("dawn.", "arg_attrs"))])


def specialise(module: ir.Module, dialect: str, shapes: Sequence[tuple[int | None, ...]]) -> None:
    """Gives the inputs these shapes, in which None leaves a size dynamic."""
    block = body(module)
    stated = [types.in_signature("an input", argument.type)[1] for argument in block.arguments]
    if [kind.shape for kind in stated] == list(shapes):
        return
    kinds = [dataclasses.replace(kind, shape=shape).built() for kind, shape in zip(stated, shapes, strict=True)]
    if dialect == "stablehlo" and all(kind.has_static_shape for kind in kinds):
        refine = f"stablehlo-refine-arguments{{types='{','.join(map(str, kinds))}'}}"
        settling = steps.function_passes("stablehlo-canonicalize-dynamism", "stablehlo-check-shape-assertions")
        try:
            steps.run((*steps.module_passes(refine, "stablehlo-refine-shapes"), *settling), module)
        except StageError as error:
            # An assertion that upstream cannot decide is lowered, like any op whose sizes it leaves open.
            if "expects static" not in str(error):
                raise StageError(f"the sizes of the inputs do not fit the model: {error}", step="inputs") from None
        return
    cast = "torch.tensor_static_info_cast" if dialect == "torch" else "tensor.cast"
    for argument, kind in zip(block.arguments, kinds, strict=True):
        # The ops of TOSA and StableHLO take any operand that fits, and their inference stops at a cast.
        if dialect in ("torch", "linalg"):
            with ir.InsertionPoint.at_block_begin(block):
                loosened = create(cast, [argument], [argument.type])
            argument.replace_all_uses_except(loosened.result, loosened)
        argument.set_type(kind)
    retyping.restate(modules.main_function(module))
