"""AMD's buffer loads, stores and atomics. Past a buffer's end a load gives zeros, and a store does nothing."""

import re
from collections.abc import Sequence

from dawn_dist.simulator import syntax
from dawn_dist.simulator.emitter import STAGE, Emitter
from dawn_dist.simulator.regions import Space
from dawn_dist.simulator.syntax import Operand, UnmodelledError

INTRINSIC = re.compile(
    r"llvm\.amdgcn\.raw\.ptr\.buffer\.(?P<access>load|store|atomic\.(?P<update>swap|f?add|[su]m(?:in|ax)|and|x?or))"
    r"\.(?:v\d+)?b?[if]\d+"
)
_UPDATES = {"swap": "xchg", "smin": "min", "smax": "max"}
_CACHE_POLICY = 0b10111
"""The bits of the last operand that choose only how an access is cached, on every chip."""


def translate(out: Emitter, form: re.Match[str], kind: str, arguments: Sequence[Operand]) -> Operand | None:
    """`kind` is the type of the result."""
    *data, resource, offset, scalar_offset, policy = arguments
    if int(policy.value) & ~_CACHE_POLICY:
        raise UnmodelledError(f"a buffer access with the flags {policy.value}")
    size = syntax.stored_bytes(data[0].type if data else kind)
    pointer = out.call("buffer.pointer", resource, offset, scalar_offset)
    given = out.call("buffer.extent", resource, offset, scalar_offset, size)
    if update := form["update"]:
        instruction = f"atomicrmw {_UPDATES.get(update, update)} {STAGE}, {data[0]} monotonic"
        return out.atomic(kind, instruction, pointer, size, given)
    # ROCm sets these chips to allow unaligned accesses.
    if form["access"] == "load":
        out.call("fetch", pointer, given, size, 1)
        return out.load(kind, STAGE)
    out.stage(data[0])
    out.call("write", pointer, STAGE, given, 1, Space.GLOBAL)
    return None
