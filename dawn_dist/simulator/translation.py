"""Rewrites a kernel's device IR as IR for the host, in which memory and the GPU's instructions are the simulator's.

Arithmetic and control flow stay as they are. The result is never optimised, so what runs is what was compiled.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm

from dawn_dist.plan.binaries import ENTRY
from dawn_dist.simulator import accumulators, buffers, literals, regions, syntax
from dawn_dist.simulator.emitter import STAGE, Emitter
from dawn_dist.simulator.faults import SimulatorError, Site, Violation, ViolationError
from dawn_dist.simulator.limits import MAX_VALUE_BYTES, TENSOR_MAP_BYTES
from dawn_dist.simulator.ptx import functions, parser
from dawn_dist.simulator.regions import Space
from dawn_dist.simulator.syntax import NAME, Operand, UnmodelledError

HOST_ENTRY = "sim.entry"
TENSOR_MAP = "a tensor map"
IMPLICIT_ARGUMENTS = "the implicit arguments"

_ARCHITECTURE = re.compile(r"nvptx64|amdgcn|amdgpu[\w.]*")
_KERNEL = re.compile(rf"^define [^@]*\b(?:ptx|amdgpu)_kernel [^@]*@({NAME})\(", re.MULTILINE)
_PARAMETER = re.compile(r"ptr|i(?:1|8|16|32|64)|half|float|double")
_PARTIAL_BARRIER = re.compile(r"mbarrier|bar\.warp\.sync|wave\.barrier|barrier\.cta\..*\.count|barrier\.cta\.sync\.all")
_FIRST_SHARED_ALIGNMENT = 1024
"""Of dynamic shared memory in a kernel that has no other, since it then starts the block's share."""
_LOCATION = re.compile(r"^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)", re.MULTILINE)
_METADATA = re.compile(r",? ![\w.]+ !\d+| #\d+(?=$|[ ,])")
_INSTRUCTION = re.compile(rf"(?P<result>%{NAME} = )?(?:(?:no|must)?tail )?(?P<opcode>\w+) ?(?P<rest>.*)")
_CALLEE = re.compile(rf"@({NAME})\(")
_RESULT_TYPE = re.compile(r"(\{.*\}|<[^<]*>|\w+(?: addrspace\(\d+\))?) $")
_VARIABLE = re.compile(rf"@(?P<name>{NAME}) =(?P<linkage>.*?) (?P<kind>global|constant) (?P<rest>.*)")
_HINTS = (
    *("llvm.assume", "llvm.lifetime.", "llvm.experimental.noalias."),
    *("llvm.amdgcn.sched.", "llvm.amdgcn.iglp.", "llvm.amdgcn.s.setprio", "llvm.nvvm.setmaxnreg."),
)
_REFLECTED = {"__CUDA_FTZ": "nvvm-reflect-ftz", "__CUDA_PREC_SQRT": "nvvm-reflect-prec-sqrt"}
_MASKED = re.compile(r"llvm\.masked\.(load|store|gather|scatter)\.")
_VENDORS = ("llvm.nvvm.", "llvm.amdgcn.")


@dataclass(frozen=True)
class Variable:
    """Memory that the kernel declares: a shared array, a constant table, or an `alloca`."""

    name: str
    space: Space
    address: int
    nbytes: int | None
    """None if the launch decides."""
    symbol: str | None = None
    """Under which the host's module exports a constant's contents."""


@dataclass(frozen=True)
class Translation:
    text: str
    """It defines `void HOST_ENTRY(int64_t *arguments)`."""
    needed: frozenset[str]
    """The simulator's own symbols that it uses."""
    parameters: tuple[str, ...]
    """The type of each, or `TENSOR_MAP`."""
    is_amd: bool
    orders_warps: bool
    """Whether it has a barrier for only part of a block."""
    variables: tuple[Variable, ...]
    sites: tuple[Site, ...]


def translate(name: str, device_ir: str, provided: Mapping[str, str]) -> Translation:
    """`provided` has a declaration for each symbol of the simulator's own code."""
    try:
        triple, printed = _normalised(device_ir)
    except RuntimeError as error:
        raise SimulatorError(f"the LLVM IR of kernel {name} is not valid: {str(error).strip()}") from None
    entries = [ENTRY] if re.search(rf"^define [^@]*@{ENTRY}\(", printed, re.MULTILINE) else _KERNEL.findall(printed)
    # Triton names no triple for NVIDIA, so there the calling convention tells.
    if not (_ARCHITECTURE.fullmatch(triple.partition("-")[0]) if triple else " ptx_kernel " in printed):
        raise SimulatorError(f"kernel {name} is for {triple or 'no triple'}; the simulator runs NVPTX and AMDGCN")
    if len(entries) != 1:
        raise SimulatorError(f"the LLVM IR of kernel {name} does not define @{ENTRY}, or exactly one other kernel")
    translator = _Translator(printed, entries[0], triple.startswith("amd"), provided)
    positions = {number: int(line) for number, line in _LOCATION.findall(printed)}
    sites = []
    # A buffer resource is the one pointer that is wider than the host's.
    for line in printed.replace("ptr addrspace(8)", "i128").splitlines():
        location = re.search(r"!dbg !(\d+)", line)
        sites.append(Site(_METADATA.sub("", line).strip(), positions.get(location[1]) if location else None))
    site = Site(f"@{entries[0]}", None)
    try:
        checks = accumulators.checks([each.text for each in sites])
        for number, site in enumerate(sites):
            translator.add(site, checks.before.get(number, ()), checks.after.get(number, ()))
    except UnmodelledError as what:
        raise ViolationError(Violation.UNMODELLED, f"the simulator does not model {what}", name, site) from None
    return translator.finish()


def _normalised(device_ir: str) -> tuple[str, str]:
    """The triple, and the module as this LLVM prints it."""
    with llvm.create_context() as context:
        try:
            module = llvm.parse_assembly(device_ir, context)
        except RuntimeError:
            newer = literals.downgraded(device_ir)
            module = llvm.parse_assembly(re.sub(r'"uniform-work-group-size"(?!=)', r'\g<0>="true"', newer), context)
        with module:
            module.verify()
            return module.triple, str(module)


class _Translator:
    def __init__(self, printed: str, entry: str, is_amd: bool, provided: Mapping[str, str]) -> None:
        self._printed, self._entry, self._is_amd, self._provided = printed, entry, is_amd, provided
        self._defined = set(re.findall(rf"^define [^@]*@({NAME})\(", printed, re.MULTILINE))
        self._lines: list[str] = []
        self._addresses: dict[str, int] = {}
        self._names = (f"%sim.{number}" for number in itertools.count())
        self._inline: dict[tuple[parser.Assembly, tuple[str, ...]], str] = {}
        self._inline_definitions = self._emitter()
        self._variables: list[Variable] = []
        self._sites: list[Site] = []
        self._parameters: list[Operand] = []
        self._parameter_types: list[str] = []

    def add(self, site: Site, before: Sequence[str], after: Sequence[str]) -> None:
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
            if lines or before:
                self._sites.append(site)
                self._lines.append(f"store i64 {len(self._sites)}, ptr @sim.site")
            self._lines += [*before, *([line] if lines is None else lines), *after]

    def finish(self) -> Translation:
        def place(found: re.Match[str]) -> str:
            address = self._addresses.get(found[1])
            return f"inttoptr (i64 {address} to ptr)" if address else found[0]

        parameters = list(enumerate(self._parameters))
        entry = [
            f"define void @{HOST_ENTRY}(ptr %words) {{",
            *(f"%place{i} = getelementptr i64, ptr %words, i64 {i}" for i, _ in parameters),
            *(f"%word{i} = load {parameter.type}, ptr %place{i}" for i, parameter in parameters),
            f"call void @{self._entry}({', '.join(f'{parameter.type} %word{i}' for i, parameter in parameters)})",
            "ret void }",
        ]
        code = "\n".join([*self._lines, *self._inline_definitions.lines, *entry])
        needed = self._provided.keys() & re.findall(r"@(sim\.[\w.]+)", code)
        declarations = (self._provided[name] for name in sorted(needed))
        return Translation(
            syntax.without_spaces("\n".join([*declarations, re.sub(rf"@({NAME})", place, code)])),
            frozenset(needed),
            tuple(self._parameter_types),
            self._is_amd,
            any(map(_PARTIAL_BARRIER.search, needed)),
            tuple(self._variables),
            tuple(self._sites),
        )

    def _declare_variable(self, line: str) -> None:
        if not (found := _VARIABLE.fullmatch(line)):
            raise UnmodelledError("an alias")
        space, (definition, *rest) = syntax.space_in(found["linkage"]), syntax.split(found["rest"])
        if space is not Space.SHARED and (found["kind"] == "global" or " external" in found["linkage"]):
            raise UnmodelledError("a variable in global memory")
        symbol = None if space is Space.SHARED else f"sim.constant.{len(self._variables)}"
        if symbol:
            self._lines.append(f"@{symbol} = constant {definition}")
        kind = syntax.take_type(definition)[0]
        nbytes, align = syntax.allocated_bytes(kind), _alignment(rest, syntax.natural_alignment(kind))
        name = found["name"]
        if nbytes or " external" not in found["linkage"]:
            self._addresses[name] = self._place(f"@{name}", space, nbytes, align, symbol)
            return
        if any(variable.nbytes is None for variable in self._variables):
            raise UnmodelledError("a second array of dynamic shared memory")
        if len(re.findall(r"^@.* addrspace\(3\) global ", self._printed, re.MULTILINE)) == 1:
            align = max(align, _FIRST_SHARED_ALIGNMENT)
        self._addresses[name] = self._place(f"@{name}", space, None, align)

    def _place(self, name: str, space: Space, nbytes: int | None, align: int, symbol: str | None = None) -> int:
        if (nbytes or 0) > regions.MAX_STATIC_BYTES or len(self._variables) + 1 == regions.STATIC_REGIONS:
            raise UnmodelledError("so many variables, or so large a one")
        address = regions.static_address(len(self._variables), align)
        self._variables.append(Variable(name, space, address, nbytes, symbol))
        return address

    def _begin_function(self, line: str) -> None:
        found = _CALLEE.search(line)
        assert found, "LLVM printed this line"
        if found[1] != self._entry:
            self._lines.append(line)
            return
        for text in syntax.split(line[found.end() :]):
            parameter = syntax.operand(text)
            kind = syntax.without_spaces(parameter.type)
            if f"byval([{TENSOR_MAP_BYTES} x i8])" in text:
                kind = TENSOR_MAP
            elif "byval(" in text or not _PARAMETER.fullmatch(kind):
                raise UnmodelledError(f"the parameter `{text}`")
            self._parameters.append(parameter)
            self._parameter_types.append(kind)
        self._lines.append(f"define internal void @{self._entry}({', '.join(map(str, self._parameters))}) {{")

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
            case "atomicrmw" | "cmpxchg":
                return self._atomic(result, opcode, rest)
            case "va_arg" | "invoke" | "callbr" | "module":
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

    def _atomic(self, result: str, opcode: str, rest: str) -> list[str]:
        before, _, after = re.sub(r' syncscope\("[^"]*"\)', "", rest).partition("ptr ")
        address, *others = syntax.split(f"ptr {after}")
        kind, out = syntax.take_type(others[0])[0], self._emitter()
        instruction = f"{opcode} {before}{STAGE}, {', '.join(others)}"
        result_type = kind if opcode == "atomicrmw" else f"{{ {kind}, i1 }}"
        old = out.atomic(result_type, instruction, syntax.operand(address), syntax.stored_bytes(kind))
        return _ending(out, result, old)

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
            return self._assembly(result, rest)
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
        if callee.startswith("llvm.canonicalize."):  # The host's code generator aborts on some vectors.
            kind = arguments[0].type
            return [
                f"{result}fmul {arguments[0]}, {f'splat ({syntax.elements(kind)[1]} 1.0)' if kind[0] == '<' else 1.0}"
            ]
        if callee == "__nvvm_reflect":
            return [f"{result}add i32 0, {self._reflect(arguments[0])}"]
        if callee.startswith(_VENDORS):
            return self._vendor(result, _RESULT_TYPE.findall(rest[: found.start()])[-1], callee, arguments)
        if masked := _MASKED.match(callee):
            return self._masked(result, masked[1], arguments)
        if callee.startswith(("llvm.memset.", "llvm.memcpy.", "llvm.memmove.")):
            return self._bulk(callee.startswith("llvm.memset."), *arguments[:3])
        if not callee.startswith("llvm.") or any("ptr" in argument.type for argument in arguments):
            raise UnmodelledError(f"@{callee}")
        return None

    def _assembly(self, result: str, rest: str) -> list[str]:
        """Equal pieces share a function, which keeps their branches out of the kernel's blocks."""
        if self._is_amd or not (call := parser.parse(rest)):
            raise UnmodelledError("inline assembly other than PTX")
        assembly, arguments = call
        key = assembly, tuple(argument.type for argument in arguments)
        if key not in self._inline:
            self._inline[key] = f"sim.ptx.{len(self._inline)}"
            shared = [variable.address for variable in self._variables if variable.space is Space.SHARED]
            functions.define(self._inline_definitions, self._inline[key], *key, shared)
        return [f"{result}call {assembly.result} @{self._inline[key]}({', '.join(map(str, arguments))})"]

    def _vendor(self, result: str, kind: str, callee: str, arguments: list[Operand]) -> list[str]:
        out, model = self._emitter(), callee.removeprefix("llvm.")
        if f"sim.{model}" in self._provided:
            return [f"{result}call {kind} @sim.{model}({', '.join(map(str, arguments))})"]
        # Whatever has both forms only moves bits between lanes.
        if f"sim.{(on_words := model.removesuffix('.f32') + '.i32')}" in self._provided:
            return _ending(out, result, out.convert(out.call(on_words, *arguments), kind))
        if form := buffers.INTRINSIC.fullmatch(callee):
            return _ending(out, result, buffers.translate(out, form, kind, arguments))
        if model == "amdgcn.implicitarg.ptr":
            return [f"{result}inttoptr i64 {self._place(IMPLICIT_ARGUMENTS, Space.CONSTANT, 0, 8)} to ptr"]
        raise UnmodelledError(f"@{callee}")

    def _reflect(self, question: Operand) -> int:
        """libdevice's questions, which LLVM's NVPTX back end answers from the module's flags."""
        asked = re.search(rf'^{re.escape(question.value)} = .* c"(\w+)\\00"', self._printed, re.MULTILINE)
        if not asked or asked[1] not in _REFLECTED:
            raise UnmodelledError(f"@__nvvm_reflect of {asked[1] if asked else question.value}")
        flag = re.search(rf'!"{_REFLECTED[asked[1]]}", i32 (\d+)', self._printed)
        return int(flag[1]) if flag else 0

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
        return next(self._names)

    def _emitter(self) -> Emitter:
        return Emitter(self._provided, self._names)


def _ending(out: Emitter, result: str, value: Operand | None) -> list[str]:
    """Its lines, and one that gives `value` the name of the instruction's result."""
    return [*out.lines, f"{result}select i1 true, {value}, {value}"] if result else out.lines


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
