"""The models that come in many forms, each form a row of a table and a call into the .ll files."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

_LEAST_NORMAL = {"half": "0x3F10000000000000", "bfloat": "0x3810000000000000", "float": "0.0"}
"""Below this an MI200's matrix cores read an operand as zero. They keep a float32's subnormal numbers."""


@dataclass(frozen=True)
class _MatrixCore:
    """An instruction of AMD's that accumulates in float32. The fields are those of `@matrix_core`."""

    name: str
    element: str
    register: str
    """The type that the intrinsic gives an element."""
    square: int
    depth: int
    count: int
    run: int = 4
    lanes: int = 64
    ignored_bits: int = 0
    """The lowest of each operand, as a float32."""


_MATRIX_CORES = (
    _MatrixCore("mfma.f32.16x16x16f16", "half", "half", 16, 16, 4),
    _MatrixCore("mfma.f32.32x32x8f16", "half", "half", 32, 8, 4),
    _MatrixCore("mfma.f32.16x16x16bf16.1k", "bfloat", "i16", 16, 16, 4),
    _MatrixCore("mfma.f32.32x32x8bf16.1k", "bfloat", "i16", 32, 8, 4),
    _MatrixCore("mfma.f32.16x16x4f32", "float", "float", 16, 4, 1),
    _MatrixCore("mfma.f32.32x32x2f32", "float", "float", 32, 2, 1),
    _MatrixCore("mfma.f32.16x16x8.xf32", "float", "float", 16, 8, 2, ignored_bits=13),
    _MatrixCore("mfma.f32.32x32x4.xf32", "float", "float", 32, 4, 2, ignored_bits=13),
    _MatrixCore("wmma.f32.16x16x16.f16.v8f32.v16f16", "half", "half", 16, 16, 16, run=1, lanes=32),
    _MatrixCore("wmma.f32.16x16x16.bf16.v8f32.v16i16", "bfloat", "i16", 16, 16, 16, run=1, lanes=32),
    _MatrixCore("wmma.f32.16x16x16.f16.v8f32.v8f16", "half", "half", 16, 16, 8, run=8, lanes=32),
    _MatrixCore("wmma.f32.16x16x16.bf16.v8f32.v8i16", "bfloat", "i16", 16, 16, 8, run=8, lanes=32),
)

_EXP2, _ROOT = "%y = call float @llvm.exp2(float %x0)", "%y = call float @llvm.sqrt(float %x0)"
_INVERSE_ROOT = "%root = call float @llvm.sqrt(float %x0) %y = fdiv float 1.0, %root"
_NVIDIA_ARITHMETIC = {
    # For each name, how many float32 operands it has, and its value. With `.ftz`, subnormal numbers are flushed.
    # The hardware's approximations are good to a step or two. These round as the host does.
    "ex2.approx{}.f32": (1, _EXP2),
    "sqrt.approx{}.f": (1, _ROOT),
    "sqrt.rn{}.f": (1, _ROOT),
    "rsqrt.approx{}.f": (1, _INVERSE_ROOT),
    "floor{}.f": (1, "%y = call float @llvm.floor(float %x0)"),
    "ceil{}.f": (1, "%y = call float @llvm.ceil(float %x0)"),
    "fabs{}.f32": (1, "%y = call float @llvm.fabs(float %x0)"),
    "div.full{}": (2, "%y = fdiv float %x0, %x1"),
    "div.rn{}.f": (2, "%y = fdiv float %x0, %x1"),
    "mul.rn{}.f": (2, "%y = fmul float %x0, %x1"),
    "fma.rn{}.f": (3, "%y = call float @llvm.fma(float %x0, float %x1, float %x2)"),
}
_AMD_ARITHMETIC = {"exp2.f32": (1, _EXP2), "sqrt.f32": (1, _ROOT), "rsq.f32": (1, _INVERSE_ROOT)}
"""These always flush."""
_WARP_REDUCTIONS = {"min": "smin", "max": "smax"} | {name: name for name in ("add", "umin", "umax", "and", "or", "xor")}


def definitions() -> Iterator[str]:
    for family in (_block_ids, _arithmetic, _warp_reductions, _copies, _matrix_loads, _matrix_stores, _matrix_cores):
        yield from family()


def _block_ids() -> Iterator[str]:
    names = {"nvvm.read.ptx.sreg.ctaid": "block_id", "nvvm.read.ptx.sreg.nctaid": "blocks_along"}
    for (name, model), axis in product((names | {"amdgcn.workgroup.id": "block_id"}).items(), range(3)):
        yield f"define i32 @sim.{name}.{'xyz'[axis]}() {{ %n = call i32 @{model}(i64 {axis}) ret i32 %n }}"


def _arithmetic() -> Iterator[str]:
    rows = [(f"amdgcn.{name}", True, row) for name, row in _AMD_ARITHMETIC.items()]
    for (name, row), flushes in product(_NVIDIA_ARITHMETIC.items(), (False, True)):
        rows.append((f"nvvm.{name.format('.ftz' * flushes)}", flushes, row))
    for name, flushes, (count, value) in rows:
        read = "call float @sim.flush(float {})" if flushes else "bitcast float {} to float"
        yield f"define float @sim.{name}({', '.join(f'float %given{i}' for i in range(count))}) {{"
        yield from (f"%x{i} = {read.format(f'%given{i}')}" for i in range(count))
        yield f"{value} %result = {read.format('%y')} ret float %result }}"


def _warp_reductions() -> Iterator[str]:
    for name, operation in _WARP_REDUCTIONS.items():
        yield f"define i32 @sim.nvvm.redux.sync.{name}(i32 %word, i32 %members) {{"
        yield "%words = call <32 x i32> @words_of_warp(i32 %word, i32 %members)"
        yield f"%result = call i32 @llvm.vector.reduce.{operation}(<32 x i32> %words) ret i32 %result }}"


def _copies() -> Iterator[str]:
    for cache_level, size in (("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)):
        name = f"@sim.nvvm.cp.async.{cache_level}.shared.global.{size}"
        for head, given in ((f"{name}(ptr %to, ptr %from)", size), (f"{name}.s(ptr %to, ptr %from, i32 %n)", "%n")):
            call = f"call void @copy_async(ptr %to, ptr %from, i64 {size}, i32 {given})"
            yield f"define void {head} {{ {call} ret void }}"


def _matrix_loads() -> Iterator[str]:
    for matrices, transposed, space in product((1, 2, 4), (False, True), (0, 3)):
        kind = "i32" if matrices == 1 else f"{{ {', '.join(['i32'] * matrices)} }}"
        name = f"@sim.nvvm.ldmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * transposed}.b16.p{space}"
        yield f"define {kind} {name}(ptr %row) {{ call void @load_rows(ptr %row, i32 {matrices}, i64 {space})"
        result = "poison"
        for m in range(matrices):
            yield f"%word{m} = call i32 @fragment_of_rows(i32 {m}, i1 {transposed:d})"
            if matrices > 1:
                yield f"%words{m} = insertvalue {kind} {result}, i32 %word{m}, {m}"
            result = f"%words{m}" if matrices > 1 else "%word0"
        yield f"ret {kind} {result} }}"


def _matrix_stores() -> Iterator[str]:
    for matrices, transposed in product((1, 2, 4), (False, True)):
        name = f"@sim.nvvm.stmatrix.sync.aligned.m8n8.x{matrices}{'.trans' * transposed}.b16.p3"
        yield f"define void {name}(ptr %row, {', '.join(f'i32 %word{m}' for m in range(matrices))}) {{"
        words = "zeroinitializer"
        for m in range(matrices):
            yield f"%words{m} = insertelement <4 x i32> {words}, i32 %word{m}, i32 {m}"
            words = f"%words{m}"
        yield f"call void @store_rows(ptr %row, <4 x i32> {words}, i32 {matrices}, i1 {transposed:d}) ret void }}"


def _matrix_cores() -> Iterator[str]:
    for core in _MATRIX_CORES:
        given = core.register if core.count == 1 else f"<{core.count} x {core.register}>"
        narrow, wide, words = (f"<{core.count} x {element}>" for element in (core.element, "float", "i32"))
        result = f"<{core.square**2 // core.lanes} x float>"
        broadcasts = ", i32 %cbsz, i32 %abid, i32 %blgp" if core.name.startswith("mfma") else ""
        yield f"define {result} @sim.amdgcn.{core.name}({given} %a, {given} %b, {result} %c{broadcasts}) {{"
        for x in "ab":
            yield f"%{x}_place = alloca {wide} %{x}_narrow = bitcast {given} %{x} to {narrow}"
            yield f"%{x}_wide = {'bitcast' if narrow == wide else 'fpext'} {narrow} %{x}_narrow to {wide}"
            yield f"%{x}_words = bitcast {wide} %{x}_wide to {words}"
            yield f"%{x}_kept = and {words} %{x}_words, splat (i32 {-1 << core.ignored_bits})"
            yield f"store {words} %{x}_kept, ptr %{x}_place"
        yield f"%c_place = alloca {result} store {result} %c, ptr %c_place"
        if broadcasts:
            yield f"call void @require_no_broadcast({broadcasts[2:]})"
        layout = ", ".join(f"i32 {n}" for n in (core.square, core.depth, core.count, core.run, core.lanes))
        least = _LEAST_NORMAL[core.element]
        yield f"call void @matrix_core(ptr %a_place, ptr %b_place, ptr %c_place, {layout}, float {least})"
        yield f"%d = load {result}, ptr %c_place ret {result} %d }}"
