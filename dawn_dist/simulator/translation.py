"""Rewrites a kernel's device IR as IR for the host, in which memory and the GPU's instructions are the simulator's.

Arithmetic and control flow stay as they are. The result is never optimised, so what runs is what was compiled.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import llvmlite.binding as llvm

from dawn_dist.plan.binaries import ENTRY
from dawn_dist.simulator import regions, syntax, wgmma
from dawn_dist.simulator.faults import SimulatorError, Site, Violation, ViolationError
from dawn_dist.simulator.limits import MAX_VALUE_BYTES
from dawn_dist.simulator.regions import Space
from dawn_dist.simulator.syntax import NAME, Operand, UnmodelledError

HOST_ENTRY = "sim.entry"

_WARP_SIZES = {"nvptx64": 32, "amdgcn": 64}
_LOCATION = re.compile(r"^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)", re.MULTILINE)
_METADATA = re.compile(r",? ![\w.]+ !\d+| #\d+(?=$|[ ,])")
_INSTRUCTION = re.compile(rf"(?P<result>%{NAME} = )?(?:(?:no|must)?tail )?(?P<opcode>\w+) ?(?P<rest>.*)")
_CALLEE = re.compile(rf"@({NAME})\(")
_VARIABLE = re.compile(rf"@(?P<name>{NAME}) =(?P<linkage>.*?) (?P<kind>global|constant) (?P<rest>.*)")
_HINTS = ("llvm.assume", "llvm.lifetime.", "llvm.experimental.noalias.", "llvm.amdgcn.sched.", "llvm.amdgcn.iglp.")
_MASKED = re.compile(r"llvm\.masked\.(load|store|gather|scatter)\.")
_VENDORS = ("llvm.nvvm.", "llvm.amdgcn.")


@dataclass(frozen=True)
class Variable:
    """Memory that the kernel declares: a shared array, a constant table, or an `alloca`."""

    name: str
    space: Space
    address: int
    nbytes: int
    symbol: str | None = None
    """Under which the host's module exports a constant's contents."""


@dataclass(frozen=True)
class Translation:
    text: str
    """It defines `void HOST_ENTRY(int64_t *arguments)`."""
    parameters: int
    warp: int
    variables: tuple[Variable, ...]
    sites: tuple[Site, ...]


def translate(name: str, device_ir: str, provided: Mapping[str, str]) -> Translation:
    """`provided` has a declaration for each symbol of the simulator's own code."""
    with llvm.create_context() as context:
        try:
            with llvm.parse_assembly(device_ir, context) as module:
                module.verify()
                triple, printed = module.triple, str(module)
        except RuntimeError as error:
            raise SimulatorError(f"the LLVM IR of kernel {name} is not valid: {str(error).strip()}") from None
    if not (warp := _WARP_SIZES.get(triple.partition("-")[0])):
        raise SimulatorError(f"kernel {name} is for {triple or 'no triple'}; the simulator runs NVPTX and AMDGCN")
    translator = _Translator(printed, provided)
    positions = {number: int(line) for number, line in _LOCATION.findall(printed)}
    for line in printed.splitlines():
        location = re.search(r"!dbg !(\d+)", line)
        site = Site(_METADATA.sub("", line).strip(), positions.get(location[1]) if location else None)
        try:
            translator.add(site)
        except UnmodelledError as what:
            raise ViolationError(Violation.UNMODELLED, f"the simulator does not model {what}", name, site) from None
    if translator.parameters is None:
        raise SimulatorError(f"the LLVM IR of kernel {name} does not define @{ENTRY}")
    text = translator.finish()
    return Translation(text, len(translator.parameters), warp, tuple(translator.variables), tuple(translator.sites))


class _Translator:
    def __init__(self, printed: str, provided: Mapping[str, str]) -> None:
        self._provided = provided
        self._defined = set(re.findall(rf"^define [^@]*@({NAME})\(", printed, re.MULTILINE))
        self._lines: list[str] = []
        self._addresses: dict[str, int] = {}
        self._values = 0
        self.variables: list[Variable] = []
        self.sites: list[Site] = []
        self.parameters: list[Operand] | None = None

    def add(self, site: Site) -> None:
        line = site.text
        if not line or line.startswith((";", "!", "#", "source_filename ", "target ", "attributes ", "@llvm.")):
            return
        if line.startswith("@"):
            self._declare_variable(line)
        elif line.startswith("define "):
            self._begin_function(line)
        elif not line.startswith("declare "):  # The parser declares the intrinsics that are left.
            found = _INSTRUCTION.fullmatch(line)
            lines = self._instruction(found["result"] or "", found["opcode"], found["rest"]) if found else None
            if lines:
                self.sites.append(site)
                self._lines.append(f"store i64 {len(self.sites)}, ptr @sim.site")
            self._lines += [line] if lines is None else lines

    def finish(self) -> str:
        def place(found: re.Match[str]) -> str:
            address = self._addresses.get(found[1])
            return f"inttoptr (i64 {address} to ptr)" if address else found[0]

        parameters = list(enumerate(self.parameters or ()))
        entry = [
            f"define void @{HOST_ENTRY}(ptr %words) {{",
            *(f"%place{i} = getelementptr i64, ptr %words, i64 {i}" for i, _ in parameters),
            *(f"%word{i} = load {parameter.type}, ptr %place{i}" for i, parameter in parameters),
            f"call void @{ENTRY}({', '.join(f'{parameter.type} %word{i}' for i, parameter in parameters)})",
            "ret void }",
        ]
        text = re.sub(rf"@({NAME})", place, "\n".join([*self._provided.values(), *self._lines, *entry]))
        return syntax.without_spaces(text)

    def _declare_variable(self, line: str) -> None:
        if not (found := _VARIABLE.fullmatch(line)):
            raise UnmodelledError("an alias")
        space, (definition, *rest) = syntax.space_in(found["linkage"]), syntax.split(found["rest"])
        if space is not Space.SHARED and (found["kind"] == "global" or " external" in found["linkage"]):
            raise UnmodelledError("a variable in global memory")
        symbol = None if space is Space.SHARED else f"sim.constant.{len(self.variables)}"
        if symbol:
            self._lines.append(f"@{symbol} = constant {definition}")
        kind = syntax.take_type(definition)[0]
        nbytes, align = syntax.allocated_bytes(kind), _alignment(rest, syntax.natural_alignment(kind))
        self._addresses[found["name"]] = self._place(f"@{found['name']}", space, nbytes, align, symbol)

    def _place(self, name: str, space: Space, nbytes: int, align: int, symbol: str | None = None) -> int:
        if nbytes > regions.MAX_STATIC_BYTES or len(self.variables) + 1 == regions.STATIC_REGIONS:
            raise UnmodelledError("so many variables, or so large a one")
        address = regions.static_address(len(self.variables), align)
        self.variables.append(Variable(name, space, address, nbytes, symbol))
        return address

    def _begin_function(self, line: str) -> None:
        found = _CALLEE.search(line)
        assert found, "LLVM printed this line"
        parameters = [syntax.operand(text) for text in syntax.split(line[found.end() :])]
        if found[1] != ENTRY:
            self._lines.append(line)
            return
        if any(syntax.without_spaces(parameter.type) not in ("ptr", "i64") for parameter in parameters):
            raise UnmodelledError("a parameter that is neither a pointer nor an i64")
        self.parameters = parameters
        self._lines.append(f"define internal void @{ENTRY}({', '.join(map(str, parameters))}) {{")

    def _instruction(self, result: str, opcode: str, rest: str) -> list[str] | None:
        """What replaces it, or None if it stays."""
        match opcode:
            case "load" | "store":
                return self._access(result, rest)
            case "alloca":
                return self._alloca(result, syntax.split(rest))
            case "call":
                return self._call(result, rest)
            case "fence":
                return _fence(rest)
            case "udiv" | "sdiv" | "urem" | "srem":
                return self._division(result, opcode, rest)
            case "unreachable":
                return [_require("false", Violation.TRAP), opcode]
            case "atomicrmw" | "cmpxchg" | "va_arg" | "invoke" | "callbr" | "module":
                raise UnmodelledError(f"the instruction {opcode}")
        return None

    def _access(self, result: str, operands: str) -> list[str]:
        first, second, *rest = syntax.split(operands.removeprefix("atomic ").removeprefix("volatile "))
        if operands.startswith("atomic "):
            second = re.sub(r'(?: syncscope\("[^"]*"\))? \w+$', "", second)
        pointer, kind = syntax.operand(second), syntax.take_type(first)[0]
        access = f"i64 {syntax.stored_bytes(kind)}, i64 {_alignment(rest)}, i64 {pointer.space:d}"
        if not result:
            return [_stage(syntax.operand(first)), f"call void @sim.write({pointer}, ptr @sim.value, {access})"]
        host = self._fresh()
        return [f"{host} = call ptr @sim.read({pointer}, {access})", f"{result}load {kind}, ptr {host}, align 1"]

    def _alloca(self, result: str, operands: list[str]) -> list[str]:
        counts = [syntax.operand(text).value for text in operands[1:] if not text.startswith(("align", "addrspace"))]
        if counts and not counts[0].isdecimal():
            raise UnmodelledError("an alloca whose size is not constant")
        nbytes = syntax.allocated_bytes(operands[0]) * (int(counts[0]) if counts else 1)
        address = self._place(f"the alloca {result.removesuffix(' = ')}", Space.PRIVATE, nbytes, _alignment(operands))
        return [f"{result}inttoptr i64 {address} to ptr"]

    def _division(self, result: str, opcode: str, rest: str) -> list[str] | None:
        """The host would end the process where a GPU gives some number."""
        first, divisor = syntax.split(rest.removeprefix("exact "))
        if re.fullmatch(r"[1-9]\d*|splat \(i\d+ [1-9]\d*\)", divisor):
            return None
        dividend = syntax.operand(first)
        kind = dividend.type
        count, element = syntax.elements(kind) if kind[0] == "<" else (1, kind)
        flags = f"<{count} x i1>" if kind[0] == "<" else "i1"

        def constant(value: int) -> str:
            return f"splat ({element} {value})" if kind[0] == "<" else str(value)

        zero, least, negates, overflows, wrong, packed, fine = (self._fresh() for _ in range(7))
        return [
            f"{zero} = icmp eq {kind} {divisor}, {constant(0)}",
            f"{least} = icmp eq {dividend}, {constant(-1 << (syntax.bits(element) - 1))}",
            f"{negates} = icmp eq {kind} {divisor}, {constant(-1)}",
            f"{overflows} = and {flags} {least}, {negates if opcode[0] == 's' else 'zeroinitializer'}",
            f"{wrong} = or {flags} {zero}, {overflows}",
            f"{packed} = bitcast {flags} {wrong} to i{count}",
            f"{fine} = icmp eq i{count} {packed}, 0",
            _require(fine, Violation.UNDEFINED_DIVISION),
            f"{result}{opcode} {rest}",
        ]

    def _call(self, result: str, rest: str) -> list[str] | None:
        if re.search(r'\basm (?:\w+ )*"', rest):
            shared = [variable.address for variable in self.variables if variable.space is Space.SHARED]
            return wgmma.translate(result, rest, shared, self._fresh)
        if not (found := _CALLEE.search(rest)):
            raise UnmodelledError("an indirect call")
        callee = found[1]
        if callee in self._defined:
            return None
        if callee.startswith(_HINTS):
            return []
        if callee == "llvm.trap":
            return [_require("false", Violation.TRAP)]
        arguments = [syntax.operand(text) for text in syntax.split(rest[found.end() :])]
        if callee.startswith(_VENDORS) and (model := f"sim.{callee.removeprefix('llvm.')}") in self._provided:
            return [f"{result}call {rest[: found.start()]}@{model}({', '.join(map(str, arguments))})"]
        if masked := _MASKED.match(callee):
            return self._masked(result, masked[1], arguments)
        if callee.startswith(("llvm.memset.", "llvm.memcpy.", "llvm.memmove.")):
            return self._bulk(callee.startswith("llvm.memset."), *arguments[:3])
        portable = callee.startswith("llvm.") and not callee.startswith(_VENDORS)
        if not portable or any("ptr" in argument.type for argument in arguments):
            raise UnmodelledError(f"@{callee}")
        return None

    def _masked(self, result: str, kind: str, arguments: list[Operand]) -> list[str]:
        stores, adjacent = kind in ("store", "scatter"), kind in ("load", "store")
        value, pointer, mask = arguments if stores else (arguments[2], *arguments[:2])
        count, element = syntax.elements(value.type)
        if syntax.bits(element) % 8:
            raise UnmodelledError(f"the type {value.type} in memory")
        flags, addresses, lines = self._fresh(), pointer.value, []
        if adjacent:
            addresses, steps = self._fresh(), ", ".join(f"i64 {i}" for i in range(count))
            lines.append(f"{addresses} = getelementptr {element}, {pointer}, <{count} x i64> <{steps}>")
        return [
            *lines,
            _stage(value),
            f"{flags} = zext {mask} to <{count} x i8>",
            f"store <{count} x i8> {flags}, ptr @sim.mask, align 1",
            f"store <{count} x ptr> {addresses}, ptr @sim.addresses, align 1",
            f"call void @sim.masked(i1 {stores:d}, i1 {adjacent:d}, i64 {count}, i64 {syntax.stored_bytes(element)},"
            f" i64 {pointer.align}, i64 {pointer.space:d})",
            *([] if stores else [f"{result}load {value.type}, ptr @sim.value, align 1"]),
        ]

    def _bulk(self, fills: bool, target: Operand, source: Operand, length: Operand) -> list[str]:
        size, host = self._fresh(), self._fresh()
        widen = f"{size} = {'bitcast' if length.type == 'i64' else 'zext'} {length} to i64"
        access = f"i64 {size}, i64 {target.align}, i64 {target.space:d}"
        if fills:
            return [widen, f"call void @sim.fill({target}, {source}, {access})"]
        return [
            widen,
            f"{host} = call ptr @sim.read({source}, i64 {size}, i64 {source.align}, i64 {source.space:d})",
            f"call void @sim.write({target}, ptr {host}, {access})",
        ]

    def _fresh(self) -> str:
        self._values += 1
        return f"%sim.{self._values}"


def _alignment(operands: list[str], unstated: int = 1) -> int:
    return next((int(text.removeprefix("align ")) for text in operands if text.startswith("align ")), unstated)


def _stage(value: Operand) -> str:
    if syntax.stored_bytes(value.type) > MAX_VALUE_BYTES:
        raise UnmodelledError(f"an access of more than {MAX_VALUE_BYTES} bytes")
    return f"store {value}, ptr @sim.value, align 1"


def _require(condition: str, violation: Violation) -> str:
    return f"call void @sim.require(i1 {condition}, i64 {violation:d}, i64 0, i64 0, i64 0)"


def _fence(rest: str) -> list[str]:
    """One whose scope is smaller than the block orders nothing between its warps."""
    if re.search(r'"(?:singlethread|wavefront)', rest):
        return []
    ordering = rest.rpartition(" ")[2]
    return [f"call void @sim.{side}()" for side in ("release", "acquire") if ordering in (side, "acq_rel", "seq_cst")]
