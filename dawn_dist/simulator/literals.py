"""Rewrites the float literals of newer LLVMs in the form that llvmlite's LLVM reads."""

import re
import struct

import numpy as np

_TOKEN = re.compile(
    r'"[^"]*"|[%@!#][-\w.$]+|\b(?P<type>half|bfloat|float|double)\b'
    r"|(?<![\w.])(?:f0x(?P<bits>[0-9A-F]+)|(?P<number>[-+]?(?:inf\b|qnan\b|\d+\.\d*(?:[eE][-+]?\d+)?))"
    r"|(?P<sign>[-+]?)(?P<signalling>s?)nan\(0x(?P<payload>\w+)\))"
)
_FORMATS = {"half": (16, 10), "bfloat": (16, 7), "float": (32, 23), "double": (64, 52)}
"""All the bits, and those of the fraction."""


def downgraded(text: str) -> str:
    """A literal has the type that was named last."""
    kind = "double"

    def rewrite(token: re.Match[str]) -> str:
        nonlocal kind
        kind = token["type"] or kind
        return _spelt(kind, _bits(kind, token)) if token["bits"] or token["number"] or token["payload"] else token[0]

    return _TOKEN.sub(rewrite, text)


def _bits(kind: str, token: re.Match[str]) -> int:
    width, fraction = _FORMATS[kind]
    if token["bits"]:
        return int(token["bits"], 16)
    if token["payload"]:
        infinity = (1 << (width - 1)) - (1 << fraction)
        quiet = (not token["signalling"]) << (fraction - 1)
        return (token["sign"] == "-") << (width - 1) | infinity | quiet | int(token["payload"], 16)
    number = float(token["number"].replace("qnan", "nan"))
    if kind == "bfloat":
        # LLVM prints a decimal only if it is nearer to one bfloat than to any other.
        return (int(np.float32(number).view(np.uint32)) + 0x8000) >> 16
    return int(np.array(number, f"f{width // 8}").view(f"u{width // 8}"))


def _spelt(kind: str, bits: int) -> str:
    if kind in ("half", "bfloat"):
        return f"0x{'H' if kind == 'half' else 'R'}{bits:04X}"
    if kind == "double":
        return f"0x{bits:016X}"
    # A float is spelt as the double of equal value. The host's conversion would make a signalling NaN quiet.
    if bits >> 23 & 0xFF == 0xFF:
        return f"0x{bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29:016X}"
    return "0x" + struct.pack(">d", *struct.unpack(">f", bits.to_bytes(4))).hex().upper()
