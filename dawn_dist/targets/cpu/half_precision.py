"""Half types that a chip has no instruction for. LLVM would call a library that only C compilers ship."""

import re
from collections.abc import Collection

from torch_mlir import ir

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import Value, create, respell, select

_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F80_0000, 0x7C00, 0x7E00
_DROPPED = 13
"""The bits of a float32's significand that a float16 lacks."""
_BIAS = 127 - 15


def move_as_integers(module: ir.Module, halves: Collection[str]) -> None:
    """In the LLVM dialect, where they are by now only moved. LLVM converts even one that passes through a branch."""
    pattern = re.compile(rf"(?<!b)(?:{'|'.join(halves)})\b")
    for op in modules.find(module, bool):
        for value in (*op.results, *modules.block_arguments(op)):
            kind = str(value.type)
            if (integers := pattern.sub("i16", kind)) == kind:
                continue
            if op.name == "llvm.mlir.constant":
                with ir.InsertionPoint.after(op), op.location:
                    bits = create("llvm.bitcast", [value], [ir.Type.parse(integers)])
                value.replace_all_uses_except(bits.result, bits)
            else:
                value.set_type(ir.Type.parse(integers))


def convert_float16(module: ir.Module) -> None:
    """Rewrites conversions to and from float16 as integer arithmetic."""

    def spell(_: str, element: str, source: Value) -> Value | None:
        if element == "f16":
            return _narrowed(source.to_float("f32"))
        return _widened(source).to_float(element) if source.element == "f16" else None

    respell(module, ("arith.extf", "arith.truncf"), spell)


def _widened(half: Value) -> Value:
    bits = half.cast("bitcast", "i16").cast("extui", "i32")
    moved = (bits & 0x7FFF) << _DROPPED
    # Multiplying corrects the exponent's bias, and normalises a subnormal number too.
    finite = (moved.cast("bitcast", "f32") * 2.0**_BIAS).cast("bitcast", "i32")
    magnitude = select((bits & _HALF_INFINITY).equals(_HALF_INFINITY), moved | _INFINITY, finite)
    return (magnitude | (bits & 0x8000) << 16).cast("bitcast", "f32")


def _narrowed(single: Value) -> Value:
    """To the nearest, and of two to the even one."""
    bits = single.cast("bitcast", "i32")
    magnitude = bits & 0x7FFF_FFFF
    size = magnitude.cast("bitcast", "f32")
    normal = (magnitude - (_BIAS << 23) + 0xFFF + (magnitude >> _DROPPED & 1)) >> _DROPPED
    # In a sum with a half, the last place is worth as much as a subnormal float16's.
    subnormal = (size + 0.5).cast("bitcast", "i32") - 0x3F00_0000
    beyond = select(magnitude > _INFINITY, magnitude.filled(_HALF_NAN), _HALF_INFINITY)
    narrow = select(size < 2.0**-14, subnormal, select(size < 2.0**16, normal, beyond))
    return (narrow | bits >> 16 & 0x8000).cast("trunci", "i16").cast("bitcast", "f16")
