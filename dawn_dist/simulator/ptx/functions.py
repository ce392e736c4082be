"""Turns a piece of inline PTX into a function of the host's, with its predicates and loops."""

import re
from collections.abc import Sequence

from dawn_dist.simulator.emitter import Emitter
from dawn_dist.simulator.ptx import instructions
from dawn_dist.simulator.ptx.parser import Assembly, Statement
from dawn_dist.simulator.ptx.registers import Registers
from dawn_dist.simulator.syntax import Operand, UnmodelledError

_DECLARATION = re.compile(r"\.(?:pred|[bsuf](?P<bits>\d+))\s+(?P<names>[\w%,]+)")


def define(out: Emitter, name: str, assembly: Assembly, kinds: Sequence[str], shared: Sequence[int]) -> None:
    """`kinds` are the types of the arguments, and `shared` has the address of each of the kernel's shared arrays."""
    registers = Registers(out, {f"${n}": kind for n, kind in enumerate(assembly.outputs)}, shared)
    parameters = [Operand(kind, out.fresh()) for kind in kinds]
    out.lines.append(f"define internal {assembly.result} @{name}({', '.join(map(str, parameters))}) {{")
    registers.values = dict(zip(assembly.inputs, parameters, strict=True))
    labels: dict[str, str] = {}
    for statement in assembly.statements:
        if statement.opcode == ".reg":
            _declare(registers, ",".join(statement.operands))
        elif not statement.opcode:
            if assembly.outputs or registers.types.keys() & registers.values.keys():
                raise UnmodelledError("a label in inline PTX that has results, or has written a register")
            labels[statement.operands[0]] = _enter(out, out.fresh())
        elif statement.opcode in ("bra", "bra.uni"):
            _branch(registers, statement, labels)
        elif statement.guard:
            _guarded(registers, statement, statement.guard)
        else:
            instructions.emit(registers, statement)
    results = [out.convert(registers.read(f"${n}"), kind) for n, kind in enumerate(assembly.outputs)]
    if assembly.result.startswith("{"):
        packed = Operand(assembly.result, "poison")
        for n, result in enumerate(results):
            packed = out.value(packed.type, f"insertvalue {packed}, {result}, {n}")
        results = [packed]
    out.lines.append(f"ret {results[0] if results else 'void'} }}")


def _declare(registers: Registers, text: str) -> None:
    if not (found := _DECLARATION.fullmatch(text)):
        raise UnmodelledError(f"the PTX declaration `.reg {text}`")
    registers.types |= dict.fromkeys(found["names"].split(","), f"i{found['bits'] or 1}")


def _enter(out: Emitter, label: str) -> str:
    out.lines += [f"br label {label}", f"{label[1:]}:"]
    return label


def _branch(registers: Registers, statement: Statement, labels: dict[str, str]) -> None:
    """Each turn of the loop starts with no register written."""
    out = registers.out
    if statement.operands[0] not in labels:
        raise UnmodelledError("a forward branch in inline PTX")
    taken, after = out.convert(registers.read(statement.guard or "1"), "i1"), out.fresh()
    out.lines += [f"br {taken}, label {labels[statement.operands[0]]}, label {after}", f"{after[1:]}:"]


def _guarded(registers: Registers, statement: Statement, guard: str) -> None:
    out = registers.out
    holds, before = out.convert(registers.read(guard), "i1"), dict(registers.values)
    run, skip, after = out.fresh(), out.fresh(), out.fresh()
    out.lines += [f"br {holds}, label {run}, label {skip}", f"{run[1:]}:"]
    instructions.emit(registers, statement)
    written = {name: value for name, value in registers.values.items() if value is not before.get(name)}
    out.lines += [f"br label {after}", f"{skip[1:]}:"]
    registers.values = before
    kept = {name: out.convert(registers.read(name), value.type) for name, value in written.items()}
    _enter(out, after)
    for name, new in written.items():
        registers.values[name] = out.value(
            new.type, f"phi {new.type} [{new.value}, {run}], [{kept[name].value}, {skip}]"
        )
