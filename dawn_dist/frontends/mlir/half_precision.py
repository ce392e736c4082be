"""Half precision: float32 in the signature in place of bfloat16, and a reference in a wider type."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from torch_mlir import ir

from dawn_dist.frontends.mlir import constants, entry, types
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import create
from dawn_dist.ir.passes import retyping
from dawn_dist.plan.model import DType
from dawn_dist.runtime.tensors import Array

_TORCH_CODES = {"f32": 6, "bf16": 15}


def narrowest(module: ir.Module) -> DType:
    values = [*entry.body(module).arguments, *(result for op in modules.find(module, bool) for result in op.results)]
    used = {tensor.dtype for kind in {value.type for value in values} if (tensor := types.read(kind))}
    return next((dtype for dtype in (DType.BF16, DType.F16) if dtype in used), DType.F32)


def convert_signature(module: ir.Module, dialect: str, inputs: Sequence[ir.Value]) -> None:
    """Makes the function take and return float32 in place of bfloat16, which numpy lacks."""
    block = entry.body(module)
    with ir.InsertionPoint(block.operations[-1]):
        results = [_converted(value, "f32", dialect) if _is_bfloat(value) else value for value in entry.results(module)]
    for argument in filter(_is_bfloat, inputs):
        with ir.InsertionPoint.at_block_begin(block):
            narrowed = _converted(argument, "bf16", dialect)
        argument.replace_all_uses_except(narrowed, narrowed.owner.operation)
        argument.set_type(_with_element(argument, "f32"))
    entry.set_results(module, results)


def _is_bfloat(value: ir.Value) -> bool:
    return (tensor := types.read(value.type)) is not None and tensor.dtype is DType.BF16


def _with_element(value: ir.Value, element: str) -> ir.Type:
    return dataclasses.replace(types.in_signature("a value", value.type)[1], element=element).built()


def _converted(value: ir.Value, element: str, dialect: str) -> ir.Value:
    kind = _with_element(value, element)
    if dialect == "torch":
        number = builder.integer_attribute(_TORCH_CODES[element])
        code = create("torch.constant.int", [], [ir.Type.parse("!torch.int")], value=number).result
        return create("torch.prims.convert_element_type", [value, code], [kind]).result
    name = "stablehlo.convert" if dialect == "stablehlo" else "arith.extf" if element == "f32" else "arith.truncf"
    return create(name, [value], [kind]).result


def widen(module: ir.Module, dtype: DType) -> bool:
    """Makes StableHLO or Linalg that computes in half precision do so in float32, and any other in float64. False if
    it cannot, as where it reads the bits of a float.
    """
    narrow, target = (("f16", "bf16"), ir.F32Type.get()) if dtype.is_half else (("f32",), ir.F64Type.get())
    for op in modules.find(module, ("arith.constant", "stablehlo.constant").__contains__):
        data, kind = op.attributes["value"], op.result.type
        if (element := str(getattr(kind, "element_type", kind))) not in narrow:
            continue
        wide = retyping.changed(kind, lambda _: target)
        if isinstance(data, ir.FloatAttr):
            op.attributes["value"] = ir.FloatAttr.get(target, data.value)
        elif data.is_splat:
            op.attributes["value"] = ir.DenseElementsAttr.get_splat(
                wide, ir.FloatAttr.get(target, data.get_splat_value().value)
            )
        else:
            op.attributes["value"] = ir.DenseElementsAttr.get(
                widened(constants.read(data, DType(element)), DType(element), dtype)
            )
    retyping.retype(module, lambda element: target if str(element) in narrow else element)
    for op in modules.find(module, ("arith.extf", "arith.truncf").__contains__):
        if op.operands[0].type == op.result.type:
            modules.replace(op, op.operands[0])
    try:
        return bool(module.operation.verify())
    except ir.MLIRError:
        return False


def wider(element: DType, dtype: DType) -> DType:
    """What `widen` makes of a type in a model that computes in `dtype`."""
    if dtype.is_half:
        return DType.F32 if element.is_half else element
    return DType.F64 if element is DType.F32 else element


def widened(array: Array, element: DType, dtype: DType) -> Array:
    """bfloat16 may be given as its bits."""
    if element is DType.BF16:
        return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(wider(element, dtype).long_name, copy=False)
