"""PTX's registers, immediates and addresses, as values of the host's LLVM IR."""

import re
from collections.abc import Mapping, Sequence

from dawn_dist.simulator.emitter import Emitter, integer
from dawn_dist.simulator.ptx.parser import listed
from dawn_dist.simulator.syntax import Operand, UnmodelledError

_ADDRESS = re.compile(r"\[?\s*(?P<base>[\w$%]+)\s*(?:\+\s*(?P<offset>-?\w+))?\s*\]?")
_IMMEDIATE = re.compile(r"(?P<integer>-?(?:0x[0-9a-f]+|0|[1-9]\d*))U?|0[fd](?P<bits>[0-9a-f]{8,16})", re.IGNORECASE)


class Registers:
    """A register is only bits, so each instruction converts what it reads to the type that it needs."""

    def __init__(self, out: Emitter, types: Mapping[str, str], shared: Sequence[int]) -> None:
        self.out = out
        self.types = dict(types)
        """Of the registers that may be written."""
        self.values: dict[str, Operand] = {}
        self.shared = shared
        """The address of each of the kernel's shared arrays."""

    def read(self, operand: str) -> Operand:
        if operand.startswith("!"):
            return self.out.value("i1", f"xor {self.out.convert(self.read(operand[1:]), 'i1')}, true")
        if operand in self.values:
            return self.values[operand]
        if operand in self.types:
            # Like fresh memory, a register that was never written is NaN, or -1.
            return self.out.convert(integer(-1), self.types[operand])
        if found := _IMMEDIATE.fullmatch(operand):
            return integer(int(found["bits"], 16) if found["bits"] else int(found["integer"], 0))
        raise UnmodelledError(f"the PTX operand `{operand}`")

    def read_all(self, *operands: str) -> list[Operand]:
        return [self.read(member) for operand in operands for member in listed(operand)]

    def address(self, operand: str) -> Operand:
        if not (found := _ADDRESS.fullmatch(operand)):
            raise UnmodelledError(f"the PTX address `{operand}`")
        base = self.out.convert(self.read(found["base"]), "ptr")
        if found["offset"] in (None, "0"):
            return base
        return self.out.value("ptr", f"getelementptr i8, {base}, {self.read(found['offset'])}")

    def write(self, operand: str, *values: Operand) -> None:
        """`operand` is a register, a list of them, or the sink `_`."""
        if len(names := listed(operand)) != len(values):
            raise UnmodelledError(f"{len(values)} results in the PTX operand `{operand}`")
        for name, value in zip(names, values, strict=True):
            if name in self.types:
                self.values[name] = self.out.convert(value, self.types[name])
            elif name != "_":
                raise UnmodelledError(f"a write to the PTX operand `{name}`")
