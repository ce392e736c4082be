"""The PTX instructions that are modelled: for each, the forms of its opcode and the models that it calls."""

import inspect
import re
from collections.abc import Callable

from dawn_dist.simulator import syntax
from dawn_dist.simulator.emitter import STAGE, integer
from dawn_dist.simulator.limits import DESCRIPTOR_RANGE, MAX_RANK, TENSOR_MAP_BYTES
from dawn_dist.simulator.ptx.parser import Statement, listed
from dawn_dist.simulator.ptx.registers import Registers
from dawn_dist.simulator.regions import Space
from dawn_dist.simulator.syntax import Operand, UnmodelledError
from dawn_dist.simulator.tensor_maps import OFFSETS, SWIZZLES

_Form = re.Match[str]
_Handler = Callable[..., None]
"""It takes the registers, the match of its opcode, and the text of each operand."""
_HANDLERS: list[tuple[re.Pattern[str], _Handler]] = []

_ORDER = r"\.(?:weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys)"
_CACHE = r"\.(?:nc|ca|cg|cs|cv|wb|wt|L[12]::evict_\w+|L2::\d+B)"
_SHARED = r"\.shared(?:::cta)?"
_ACCESS = rf"(?:(?P<global>\.global)|(?P<shared>{_SHARED})|{_ORDER}|{_CACHE})*(?:\.v[248])?\.[buf](?P<bits>8|16|32|64)"
_MBARRIER = rf"(?:\.release|\.acquire|\.cta)*{_SHARED}\.b64"
_TENSOR = r"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d"
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 9: 8, 10: 2}
"""By a tensor map's code for the type. The codes left out round or flush what they move."""
_WGMMA_FORMATS = ("k16.f32.f16.f16", "k16.f32.bf16.bf16", "k8.f32.tf32.tf32")
"""In the order of wgmma.ll's codes."""
_MMA_MODELS = {
    "m16n8k16.row.col.f32.f16.f16.f32": "m16n8k16.row.col.f32.f32",
    "m16n8k16.row.col.f32.bf16.bf16.f32": "m16n8k16.row.col.bf16",
    "m16n8k8.row.col.f32.tf32.tf32.f32": "m16n8k8.row.col.tf32",
}
_FLOATS = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}
_FLOATS |= {f"{name}x2": f"<2 x {_FLOATS[name]}>" for name in ("f16", "bf16")}


def emit(registers: Registers, statement: Statement) -> None:
    for pattern, handler in _HANDLERS:
        if form := pattern.fullmatch(statement.opcode):
            try:
                inspect.signature(handler).bind(registers, form, *statement.operands)
            except TypeError:
                raise UnmodelledError(f"{statement.opcode} with {len(statement.operands)} operands") from None
            return handler(registers, form, *statement.operands)
    raise UnmodelledError(f"the PTX instruction {statement.opcode}")


def _instruction(opcode: str) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        _HANDLERS.append((re.compile(opcode), handler))
        return handler

    return register


def _space(form: _Form) -> Space:
    return Space.GLOBAL if form["global"] else Space.SHARED if form["shared"] else Space.GENERIC


@_instruction(r"mov\.[bsuf](?P<bits>16|32|64)")
def _move(registers: Registers, form: _Form, target: str, source: str) -> None:
    """A list on either side packs or unpacks, with its first member in the lowest bits."""
    out, sources, count = registers.out, registers.read_all(source), len(listed(target))
    bits = int(form["bits"])
    for i, value in enumerate(sources):
        out.stage(out.convert(value, f"i{bits // len(sources)}"), i * bits // 8 // len(sources))
    registers.write(target, *(out.load(f"i{bits // count}", STAGE, i * bits // 8 // count) for i in range(count)))


@_instruction(f"ld{_ACCESS}")
def _load(registers: Registers, form: _Form, target: str, address: str) -> None:
    out, size, count = registers.out, int(form["bits"]) // 8, len(listed(target))
    host = out.call("read", registers.address(address), size * count, size * count, _space(form))
    registers.write(target, *(out.load(f"i{form['bits']}", host, i * size) for i in range(count)))


@_instruction(f"st{_ACCESS}")
def _store(registers: Registers, form: _Form, address: str, source: str) -> None:
    out, size, values = registers.out, int(form["bits"]) // 8, registers.read_all(source)
    for i, value in enumerate(values):
        out.stage(out.convert(value, f"i{form['bits']}"), i * size)
    out.call("write", registers.address(address), STAGE, size * len(values), size * len(values), _space(form))


_UPDATE = (
    rf"(?:{_ORDER})*\.global(?:{_ORDER})*\.(?P<update>add|min|max|and|or|xor|exch)(?:\.noftz)?(?:\.v[248])?"
    r"\.(?:(?P<sign>[bsu])(?P<bits>32|64)|(?<=[dz248]\.)(?P<float>f32|f64|b?f16(?:x2)?))"
)


@_instruction(f"atom{_UPDATE}")
def _atomic(registers: Registers, form: _Form, target: str, address: str, source: str) -> None:
    registers.write(target, *_update(registers, form, address, source))


@_instruction(f"red{_UPDATE}")
def _reduction(registers: Registers, form: _Form, address: str, source: str) -> None:
    _update(registers, form, address, source)


@_instruction(rf"atom(?:{_ORDER})*\.global(?:{_ORDER})*\.cas\.b(?P<bits>16|32|64)")
def _compare_and_swap(registers: Registers, form: _Form, target: str, address: str, expected: str, new: str) -> None:
    out, kind = registers.out, f"i{form['bits']}"
    values = ", ".join(str(out.convert(value, kind)) for value in registers.read_all(expected, new))
    swap = f"cmpxchg {STAGE}, {values} monotonic monotonic"
    outcome = out.atomic(f"{{ {kind}, i1 }}", swap, registers.address(address), syntax.stored_bytes(kind))
    registers.write(target, out.fields(outcome)[0])


def _update(registers: Registers, form: _Form, address: str, source: str) -> list[Operand]:
    """The old values. In global memory, an addition in float32 flushes subnormal operands and results."""
    out, update, pointer = registers.out, form["update"], registers.address(address)
    if form["float"] and update != "add":
        raise UnmodelledError(f"the PTX instruction {form[0]}")
    kind = _FLOATS[form["float"]] if form["float"] else f"i{form['bits']}"
    values, size = [out.convert(value, kind) for value in registers.read_all(source)], syntax.stored_bytes(kind)
    total = size * len(values)
    out.call("fetch", pointer, total, total, total)
    olds = [out.load(kind, STAGE, i * size) for i in range(len(values))]
    for i, (old, value) in enumerate(zip(olds, values, strict=True)):
        if kind == "float":
            new = out.call("flush", out.value(kind, f"fadd {out.call('flush', old)}, {out.call('flush', value).value}"))
        elif update in ("min", "max"):
            new = out.value(kind, f"call {kind} @llvm.{form['sign']}{update}.{kind}({old}, {value})")
        elif update == "exch":
            new = value
        else:
            new = out.value(kind, f"{'fadd' if form['float'] else update} {old}, {value.value}")
        out.stage(new, i * size)
    out.call("write", pointer, STAGE, total, total, Space.GLOBAL)
    return olds


@_instruction(rf"cp\.async\.(?P<level>c[ag]){_SHARED}\.global(?:\.L2::\d+B)?")
def _copy(registers: Registers, form: _Form, target: str, source: str, size: str, given: str | None = None) -> None:
    length = registers.read(given or size)
    if length.type == "i1":
        raise UnmodelledError("cp.async with ignore-src")
    model = f"nvvm.cp.async.{form['level']}.shared.global.{registers.read(size).value}.s"
    registers.out.call(model, registers.address(target), registers.address(source), length)


@_instruction(rf"mma\.sync\.aligned\.({'|'.join(_MMA_MODELS)})")
def _mma(registers: Registers, form: _Form, d: str, a: str, b: str, c: str) -> None:
    model = f"nvvm.mma.{_MMA_MODELS[form[1]]}"
    registers.write(d, *registers.out.fields(registers.out.call(model, *registers.read_all(a, b, c))))


@_instruction(rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)(?P<format>{'|'.join(_WGMMA_FORMATS)})")
def _wgmma(registers: Registers, form: _Form, d: str, a: str, b: str, adds: str, *options: str) -> None:
    """The options are the signs of `a` and `b`, and whether each that is in shared memory is transposed."""
    out, in_registers, accumulators = registers.out, a.startswith("{"), registers.read_all(d)
    if "tf32" in form["format"]:  # It is never transposed.
        options += ("0",) * (2 - in_registers)
    if options[:2] != ("1", "1") or len(options) != 4 - in_registers or int(form["columns"]) != 2 * len(accumulators):
        raise UnmodelledError(f"{form[0]} with the options {', '.join(options)} and {len(accumulators)} accumulators")
    if len(registers.shared) != 1:
        raise UnmodelledError("wgmma in a kernel that has not exactly one shared array")
    out.call("wgmma.meet", *(registers.read_all(a) if in_registers else [0] * 4))
    for i, value in enumerate(accumulators):
        out.stage(out.convert(value, "float"), 4 * i)
    left = [integer(0)] * 2 if in_registers else registers.read_all(a, options[2])
    operands: list[Operand | int] = [in_registers, *left, *registers.read_all(b, options[-1]), 2 * len(accumulators)]
    base = registers.shared[0] & -DESCRIPTOR_RANGE
    out.call("wgmma.multiply", base, *operands, _WGMMA_FORMATS.index(form["format"]), registers.read(adds))
    registers.write(d, *(out.load("float", STAGE, 4 * i) for i in range(len(accumulators))))


@_instruction(r"wgmma\.(?:fence|commit_group|wait_group)\.sync\.aligned")
def _wgmma_ordering(registers: Registers, form: _Form, *operands: str) -> None:
    registers.out.call(f"nvvm.{form[0]}", *registers.read_all(*operands))


@_instruction(rf"mbarrier\.(?P<action>init|inval){_SHARED}\.b64")
def _mbarrier_lifetime(registers: Registers, form: _Form, address: str, *count: str) -> None:
    model = f"nvvm.mbarrier.{form['action']}.shared"
    registers.out.call(model, registers.address(address), *registers.read_all(*count))


@_instruction(rf"mbarrier\.arrive(?P<expects>\.expect_tx)?{_MBARRIER}")
def _arrive(registers: Registers, form: _Form, state: str, address: str, number: str = "1") -> None:
    if state != "_":
        raise UnmodelledError("the state that mbarrier.arrive returns")
    count, nbytes = ("1", number) if form["expects"] else (number, "0")
    registers.out.call("mbarrier.arrive", registers.address(address), *registers.read_all(count, nbytes))


@_instruction(rf"mbarrier\.try_wait\.parity{_MBARRIER}")
def _try_wait(registers: Registers, _: _Form, target: str, address: str, parity: str) -> None:
    done = registers.out.call("mbarrier.try_wait.parity", registers.address(address), registers.read(parity))
    registers.write(target, done)


@_instruction(rf"{_TENSOR}\.shared::(?:cta|cluster)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes")
def _tensor_load(registers: Registers, form: _Form, target: str, box: str, mbarrier: str) -> None:
    tensor_map, *corner = _box(registers, form, box)
    registers.out.call("tma.load", registers.address(target), tensor_map, registers.address(mbarrier), *corner)


@_instruction(rf"{_TENSOR}\.global\.shared::cta(?:\.tile)?\.bulk_group")
def _tensor_store(registers: Registers, form: _Form, box: str, source: str) -> None:
    registers.out.call("tma.store", registers.address(source), *_box(registers, form, box))


def _box(registers: Registers, form: _Form, operand: str) -> list[Operand | int]:
    """The tensor map, the rank and the coordinates."""
    tensor_map, *coordinates = listed(operand)
    rank = int(form["rank"])
    return [registers.address(tensor_map), rank, *registers.read_all(*coordinates), *[0] * (MAX_RANK - rank)]


@_instruction(r"cp\.async(?:\.bulk)?\.(?:commit_group|wait_group(?:\.read)?|wait_all)")
def _copy_ordering(registers: Registers, form: _Form, *operands: str) -> None:
    registers.out.call(f"nvvm.{form[0].replace('_', '.')}", *registers.read_all(*operands))


@_instruction(rf"tensormap\.replace\.tile\.(?P<field>\w+)(?:(?P<global>\.global)|(?P<shared>{_SHARED}))\.b1024\.b\d+")
def _replace(registers: Registers, form: _Form, address: str, first: str, second: str | None = None) -> None:
    """With two operands after the address, the first is the dimension."""
    out, value = registers.out, registers.read(second or first)
    axis = int(registers.read(first).value) if second else 0
    code = int(value.value) if value.value.isdecimal() else None
    match form["field"]:
        case "global_address":
            offset, kind = OFFSETS["address"], "i64"
        case "global_stride" if axis < MAX_RANK - 1:
            offset, kind = OFFSETS["strides"] + 8 * (axis + 1), "i64"
        case "global_dim" | "box_dim" if axis < MAX_RANK:
            offset, kind = OFFSETS["box" if form["field"] == "box_dim" else "sizes"] + 4 * axis, "i32"
        case "rank" if code is not None:
            offset, kind, value = OFFSETS["rank"], "i32", integer(code + 1)
        case "elemtype" if code in _ELEMENT_BYTES:
            offset, kind, value = OFFSETS["strides"], "i64", integer(_ELEMENT_BYTES[code])
        case "swizzle_mode" if code is not None and code < len(SWIZZLES):
            offset, kind, value = OFFSETS["swizzle"], "i32", integer(SWIZZLES[code])
        case "element_stride" | "interleave_layout" | "fill_mode":
            out.call("require_operand", value, form["field"] == "element_stride", 3 if second else 2)
            return
        case field:
            raise UnmodelledError(f"this {field} of a tensor map")
    pointer, size = (
        out.value("ptr", f"getelementptr i8, {registers.address(address)}, i64 {offset}"),
        int(kind[1:]) // 8,
    )
    out.stage(out.convert(value, kind))
    out.call("write", pointer, STAGE, size, size, _space(form))


@_instruction(rf"tensormap\.cp_fenceproxy\.global\.shared::cta\.tensormap::generic(?:{_ORDER})+\.sync\.aligned")
def _publish_tensor_map(registers: Registers, _: _Form, target: str, source: str, _size: str) -> None:
    sizes = TENSOR_MAP_BYTES, TENSOR_MAP_BYTES
    host = registers.out.call("read", registers.address(source), *sizes, Space.SHARED)
    registers.out.call("write", registers.address(target), host, *sizes, Space.GLOBAL)


@_instruction(rf"fence\.proxy\.tensormap::generic(?:{_ORDER})+")
def _tensor_map_fence(_registers: Registers, _: _Form, *_operands: str) -> None:
    """It orders global memory, where the simulator sees no races."""
