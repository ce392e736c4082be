"""The `link` stage: checks every binary against the target, and gathers plan, code and weights as a program."""

import io
from collections.abc import Collection, Set
from dataclasses import replace

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.binaries import ENTRY, KernelReport, Target
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import Weights
from dawn_dist.plan.program import VERSION, Linked, LinkedKernel
from dawn_dist.runtime import validation
from dawn_dist.runtime.cpu.pool import SYMBOLS
from dawn_dist.runtime.errors import LoadError
from dawn_dist.stages.contract import Blobs, Parts, Request, expect
from dawn_dist.targets.cpu import pool

_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64", "EM_CUDA": "nvptx64", "EM_AMDGPU": "amdgcn"}
_AMD_CHIPS = {0x30: "gfx908", 0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950"}
_FROM_THE_LOADER = {"_GLOBAL_OFFSET_TABLE_", ".nv.reservedSmem.offset0"}
"""The second is where shared memory starts on sm_90, which the CUDA driver fills in."""

# fmt: off
_MATHS = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "cos", "cosh", "erf", "erfc", "exp",
    "exp10", "exp2", "expm1", "floor", "fma", "fmax", "fmin", "fmod", "hypot", "ldexp", "log", "log10", "log1p",
    "log2", "nearbyint", "pow", "remainder", "rint", "round", "roundeven", "sin", "sincos", "sinh", "sqrt", "tan",
    "tanh", "trunc",
)
# fmt: on
KERNEL_IMPORTS = frozenset({"memcpy", "memmove", "memset", *_MATHS, *(f"{name}f" for name in _MATHS)})
"""All that a CPU's kernel may call. None of it allocates, starts a thread or aborts."""


def run(request: Request, blobs: Blobs) -> Parts:
    return {"program": blobs.put(codec.encode(program(request, blobs)))}


def program(request: Request, blobs: Blobs) -> Linked:
    target, inputs = request.resolved_target, request.inputs
    plan = codec.decode(blobs.get(inputs["partition.plan"]), Plan)
    kernels, on_cpu = {}, target.kind == "cpu"
    imports = KERNEL_IMPORTS if on_cpu else frozenset()
    names = sorted(kernel.id for kernel in plan.kernels)
    expect(blobs, (inputs[f"codegen.{part}/{name}"] for name in names for part in ("binary", "report")))
    for name in names:
        binary = inputs[f"codegen.binary/{name}"]
        check_object(f"kernel {name}", blobs.get(binary), target, exports=[ENTRY], imports=imports)
        kernels[name] = LinkedKernel(binary, codec.decode(blobs.get(inputs[f"codegen.report/{name}"]), KernelReport))
    load, call = (
        tuple(launch.configured(kernels[launch.kernel].report.configuration) for launch in launches)
        for launches in (plan.load, plan.call)
    )
    plan = replace(plan, load=load, call=call)
    weights = codec.decode(blobs.get(inputs["import.weights"]), Weights)
    threads = blobs.put(_thread_pool(target)) if on_cpu else None
    linked = Linked(VERSION, target, plan, kernels, threads, weights.blobs, inputs["import.ops"])
    try:
        # The loader checks this too, but a program for another machine is never loaded here.
        validation.check(linked)
    except LoadError as error:
        raise StageError(str(error)) from None
    return linked


def _thread_pool(target: Target) -> bytes:
    binary = pool.compile_pool(target)
    check_object("the thread pool", binary, target, exports=SYMBOLS, imports=pool.IMPORTS)
    return binary


def check_object(name: str, binary: bytes, target: Target, *, exports: Collection[str], imports: Set[str]) -> None:
    """Reads from the binary itself what it was built for, what it defines and what it needs."""
    try:
        elf = ELFFile(io.BytesIO(binary))
        built_for = _built_for(elf)
        tables = [section for section in elf.iter_sections() if isinstance(section, SymbolTableSection)]
        symbols = [s for table in tables for s in table.iter_symbols() if s["st_info"]["bind"] != "STB_LOCAL"]
    except ELFError as error:
        raise StageError(f"{name} is not an ELF object: {error}") from None

    machine = _MACHINES.get(elf["e_machine"], elf["e_machine"])
    if machine != target.triple.partition("-")[0] or elf.elfclass != 64 or not elf.little_endian:
        raise StageError(f"{name} is {elf.elfclass}-bit code for {machine}, but the target is {target.triple}")
    if built_for != (wanted := f"{target.triple} {target.chip}" if target.kind == "cpu" else target.chip):
        raise StageError(f"{name} was built for {built_for}, but the target is {wanted}")
    needed = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
    if unresolved := sorted(needed - imports - _FROM_THE_LOADER):
        raise StageError(f"{name} needs {', '.join(unresolved)}, which the runtime does not provide")
    if missing := sorted(set(exports) - ({symbol.name for symbol in symbols} - needed)):
        raise StageError(f"{name} does not export {', '.join(missing)}")


def _built_for(elf: ELFFile) -> str:
    """A GPU's chip is in the header's flags. A CPU's object has no such field, so `codegen` adds a section."""
    flags = elf["e_flags"]
    if elf["e_machine"] == "EM_CUDA":
        # Version 8 of NVIDIA's format moved the field up a byte.
        return f"sm_{flags >> (8 if elf['e_ident']['EI_ABIVERSION'] >= 8 else 0) & 0xFF}"
    if elf["e_machine"] == "EM_AMDGPU":
        return _AMD_CHIPS.get(flags & 0xFF, f"AMD's chip number {flags & 0xFF:#x}")
    stamp = elf.get_section_by_name(".dawn.target")
    return stamp.data().decode(errors="replace") if stamp else "no stated chip"
