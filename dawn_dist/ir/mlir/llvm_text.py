"""LLVM IR from MLIR's translation, in a form that llvmlite's older LLVM reads."""

import re
import struct

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import llvm

_TOKEN = re.compile(
    r'"[^"]*"|[%@!#][-\w.$]+'
    r"|\b(?P<type>half|bfloat|float|double)\b"
    r"|(?<![\w.])(?P<literal>f0x[0-9A-F]+|[-+]?(?:inf|qnan|s?nan\(0x\w+\))(?!\w)|[-+]?\d+\.\d*(?:[eE][-+]?\d+)?)"
)


def translate(module: ir.Operation) -> str:
    return "".join(map(_with_old_literals, llvm.translate_module_to_llvmir(module).splitlines(keepends=True)))


def _with_old_literals(line: str) -> str:
    """A float literal's type is the last one named before it on its line."""
    kind = None

    def rewrite(token: re.Match[str]) -> str:
        nonlocal kind
        kind = token["type"] or kind
        return _hexadecimal(token["literal"], kind) if token["literal"] and kind else token[0]

    return _TOKEN.sub(rewrite, line)


def _hexadecimal(literal: str, kind: str) -> str:
    """The 16-bit types have their own bits. A float is written as the double of equal value. NaN loses its payload."""
    bits = int(literal[3:], 16) if literal.startswith("f0x") else None
    number = float("nan" if "nan" in literal else literal) if bits is None else 0.0
    if kind == "half":
        return f"0xH{int(np.float16(number).view(np.uint16)) if bits is None else bits:04X}"
    if kind == "bfloat":
        # A decimal is printed only if it is nearer to this bfloat than to any other.
        return f"0xR{(int(np.float32(number).view(np.uint32)) + 0x8000) >> 16 if bits is None else bits:04X}"
    if kind == "float":
        number = float(np.float32(number) if bits is None else np.uint32(bits).view(np.float32))
    elif bits is not None:
        return f"0x{bits:016X}"
    return "0x" + struct.pack(">d", number).hex().upper()
