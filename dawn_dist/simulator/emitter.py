"""Writes the host's instructions that stand in for one of the device's."""

import re
from collections.abc import Iterator, Mapping

from dawn_dist.simulator import syntax
from dawn_dist.simulator.limits import MAX_VALUE_BYTES
from dawn_dist.simulator.regions import Space
from dawn_dist.simulator.syntax import Operand, UnmodelledError

STAGE = Operand("ptr", "@sim.value")
"""Where a value waits on its way to or from a model."""

_DECLARATION = re.compile(r"declare (?P<result>[^@]*) @[\w.]+\((?P<parameters>[^)]*)\)")


def integer(value: int) -> Operand:
    return Operand("i64", str(value - (value >> 63 & 1) * (1 << 64) if value > 0 else value))


class Emitter:
    """`models` has a declaration for each symbol of the simulator's own code, and `names` gives unused names."""

    def __init__(self, models: Mapping[str, str], names: Iterator[str]) -> None:
        self._models, self._names = models, names
        self.lines: list[str] = []

    def fresh(self) -> str:
        return next(self._names)

    def value(self, kind: str, instruction: str) -> Operand:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Operand(kind, name)

    def convert(self, value: Operand, kind: str) -> Operand:
        """The same bits as another type, cut short or extended with zeros."""
        given, kind = syntax.without_spaces(value.type), syntax.without_spaces(kind)
        if given == kind:
            return value
        have, want = (f"i{64 if each == 'ptr' else syntax.bits(each)}" for each in (given, kind))
        if given != have:
            value = self.value(have, f"{'ptrtoint' if given == 'ptr' else 'bitcast'} {value} to {have}")
        if have != want:
            value = self.value(want, f"{'zext' if int(have[1:]) < int(want[1:]) else 'trunc'} {value} to {want}")
        if want != kind:
            value = self.value(kind, f"{'inttoptr' if kind == 'ptr' else 'bitcast'} {value} to {kind}")
        return value

    def call(self, model: str, *arguments: Operand | int) -> Operand:
        """Of `@sim.{model}`, with each argument converted to its parameter's type."""
        if not (found := _DECLARATION.fullmatch(self._models.get(f"sim.{model}", ""))):
            raise UnmodelledError(model)
        kinds = [syntax.take_type(text)[0] for text in syntax.split(found["parameters"])]
        if len(kinds) != len(arguments):
            raise UnmodelledError(f"{model} with {len(arguments)} operands")
        given = (
            Operand(kind, f"{each:d}") if isinstance(each, int) else self.convert(each, kind)
            for each, kind in zip(arguments, kinds, strict=True)
        )
        call = f"call {found['result']} @sim.{model}({', '.join(map(str, given))})"
        if found["result"] != "void":
            return self.value(found["result"], call)
        self.lines.append(call)
        return Operand("void", "")

    def fields(self, value: Operand) -> list[Operand]:
        """Those of a struct, or else the value itself."""
        if not value.type.startswith("{"):
            return [] if value.type == "void" else [value]
        return [self.value(kind, f"extractvalue {value}, {i}") for i, kind in enumerate(syntax.fields(value.type))]

    def load(self, kind: str, host: Operand, offset: int = 0) -> Operand:
        return self.value(kind, f"load {kind}, {self._moved(host, offset)}, align 1")

    def stage(self, value: Operand, offset: int = 0) -> None:
        if offset + syntax.stored_bytes(value.type) > MAX_VALUE_BYTES:
            raise UnmodelledError(f"an access of more than {MAX_VALUE_BYTES} bytes")
        self.lines.append(f"store {value}, {self._moved(STAGE, offset)}, align 1")

    def atomic(self, kind: str, instruction: str, pointer: Operand, size: int, given: Operand | None = None) -> Operand:
        """`instruction` is the host's own atomic on `STAGE`. Only `given` of the `size` bytes exist.

        One thread runs at a time, so it is atomic on the device too. Shared memory's stamps know no atomic access.
        """
        if pointer.space not in (Space.GLOBAL, Space.GENERIC):
            raise UnmodelledError("an atomic outside global memory")
        self.call("fetch", pointer, given or size, size, size)
        old = self.value(kind, instruction)
        self.call("write", pointer, STAGE, given or size, size, Space.GLOBAL)
        return old

    def _moved(self, host: Operand, offset: int) -> Operand:
        if offset and host is STAGE:
            return Operand("ptr", f"getelementptr (i8, {host}, i64 {offset})")
        return self.value("ptr", f"getelementptr i8, {host}, i64 {offset}") if offset else host
