"""Takes a model's weights out of its IR."""

import re

import numpy as np
from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.frontends.mlir import entry, types
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import retyping
from dawn_dist.plan.model import DType
from dawn_dist.runtime.tensors import Array

HOLDERS = {
    "arith.constant": "value",
    "stablehlo.constant": "value",
    "torch.vtensor.literal": "value",
    "tosa.const": "values",
}
"""The ops that are constants, each with the attribute that has its data."""
_MOST_INLINE = 16
"""So few integers may be sizes or axes, which a lowering has to see."""
_NEEDED_INLINE = ("tosa.rescale",)
_HEX = re.compile(r'"0x([0-9A-F]*)"')


def lift(module: ir.Module) -> dict[ir.Value, Array]:
    """Each weight becomes a new argument, after the others. A tensor that is filled with one number stays."""
    block, lifted = entry.body(module), {}
    for op in modules.find(module, HOLDERS.__contains__):
        if (kind := types.read(op.result.type)) is None or kind.dtype is None:
            continue
        if isinstance(data := op.attributes[HOLDERS[op.name]], ir.DenseElementsAttr) and data.is_splat:
            continue
        array = read(data, kind.dtype)
        is_code = not kind.dtype.is_float and array.size <= _MOST_INLINE
        if not array.size or is_code or any(use.owner.name in _NEEDED_INLINE for use in op.result.uses):
            if _is_resource(data):
                op.attributes[HOLDERS[op.name]] = ir.DenseElementsAttr.get(array, type=data.type)
            continue
        argument = block.add_argument(op.result.type, ir.Location.unknown())
        lifted[argument] = array
        modules.replace(op, argument)
    retyping.restate(modules.main_function(module))
    return lifted


def read(data: ir.Attribute, dtype: DType) -> Array:
    """bfloat16 comes as its bits."""
    kind = np.dtype("uint16" if dtype is DType.BF16 else dtype.long_name)
    if _is_resource(data):
        # The bindings reach a resource only by printing it. Its first four bytes are its alignment.
        holder = ir.Module.create()
        holder.operation.attributes["dawn.data"] = data
        if (printed := _HEX.search(holder.operation.get_asm())) is None:
            raise StageError(f"the data of {data} is not in the file; write it again with its weights", step="weights")
        flat = np.frombuffer(bytes.fromhex(printed[1]), kind, offset=4)
    elif not isinstance(data, ir.DenseElementsAttr):
        raise StageError(f"a constant of the type {data.type} is not dense", step="weights")
    elif dtype is not DType.BF16:
        flat = np.array(data, kind)
    elif printed := _HEX.search(str(data)):
        flat = np.frombuffer(bytes.fromhex(printed[1]), kind)
    else:
        numbers = re.findall(r"0x\w+|[-+.\deE]+", str(data).removeprefix("dense<").partition(">")[0])
        flat = np.array([int(n, 16) if "x" in n else _bfloat_bits(float(n)) for n in numbers], kind)
    if flat.size != np.prod(data.type.shape):
        raise StageError(f"a constant of the type {data.type} holds {flat.size} elements", step="weights")
    return flat.reshape(data.type.shape)


def _is_resource(data: ir.Attribute) -> bool:
    return not isinstance(data, ir.DenseElementsAttr) and str(data).startswith("dense_resource")


def _bfloat_bits(number: float) -> int:
    return (int(np.float32(number).view(np.uint32)) + 0x8000) >> 16
