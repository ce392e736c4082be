"""From LLVM IR to PTX, and through `ptxas` to a cubin."""

import re
from dataclasses import replace

from dawn_dist.errors import StageError
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import ENTRY
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.targets.backend import MachineCode
from dawn_dist.targets.common import facts, machine
from dawn_dist.targets.common.features import Feature
from dawn_dist.targets.common.tools import Tool
from dawn_dist.targets.gpu import reports
from dawn_dist.targets.gpu.chips import Chip

PTXAS = Tool("ptxas", "nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas", extra="cuda")

_SHARED_ARRAY = re.compile(r"(?P<name>@\S+) = [\w ]*addrspace\(3\) global \[(?P<bytes>\d+) x i8\] (?:undef|poison)")
_SHORT_WAVES = 4
"""With more blocks for each multiprocessor, a kernel loses more without read-only loads than an early start saves."""
_WAIT = "griddepcontrol.wait"
_BEYOND_REGISTERS = re.compile(
    r"^(?:\$L__BB|\s*(?:[@{]\S|ld(?!\.param)|st\.|cp\.|atom\.|red\.|bra|call|ret|exit|// begin inline))", re.MULTILINE
)


def generate(llvm_ir: str, chip: Chip) -> MachineCode:
    ptx = machine.emit_assembly(_with_dynamic_shared(llvm_ir, chip)[0], replace(chip.target, chip=_architecture(chip)))
    blocks = shapes.parse(facts.read(llvm_ir, facts.TILES))
    is_short = isinstance(blocks, int) and blocks <= _SHORT_WAVES * chip.multiprocessors
    return assemble(
        _starting_early(ptx) if is_short and Feature.DEPENDENT_LAUNCH in chip.features else ptx, llvm_ir, chip
    )


def _architecture(chip: Chip) -> str:
    return chip.target.chip + "a" * (Feature.WGMMA in chip.features)


def _with_dynamic_shared(llvm_ir: str, chip: Chip) -> tuple[str, int]:
    """Where its shared arrays are too large to be static, the launch provides the largest. Also gives that one's bytes.

    Until here it has its size, so the simulator can check its bounds.
    """
    arrays = sorted(_SHARED_ARRAY.finditer(llvm_ir), key=lambda found: int(found["bytes"]))
    if sum(int(found["bytes"]) for found in arrays) <= chip.static_shared:
        return llvm_ir, 0
    largest = arrays[-1]
    external = f"{largest['name']} = external addrspace(3) global [0 x i8]"
    return llvm_ir.replace(largest[0], external), int(largest["bytes"])


def _starting_early(ptx: str) -> str:
    """Programmatic dependent launch: it waits for the kernels before it only when it could first touch memory.

    This is done on the PTX, since LLVM and `ptxas` may both move a load of read-only memory above the wait. No kernel
    releases its dependents before it ends: their blocks would crowd onto the idle multiprocessors, which was slower.
    """
    first = _BEYOND_REGISTERS.search(ptx, ptx.index(f".entry {ENTRY}("))
    assert first, "a kernel ends with ret"
    return f"{ptx[: first.start()]}\t{_WAIT};\n{ptx[first.start() :]}".replace("ld.global.nc.", "ld.global.")


def assemble(ptx: str, llvm_ir: str, chip: Chip) -> MachineCode:
    cubin, log = PTXAS.run([f"--gpu-name={_architecture(chip)}", "--verbose", "input", "-o", "output"], ptx.encode())

    def figure(pattern: str, otherwise: int | None = None) -> int:
        if found := re.search(pattern, log):
            return int(found[1])
        if otherwise is None:
            raise StageError(f"ptxas did not report {pattern!r}: {log}")
        return otherwise

    _, dynamic = _with_dynamic_shared(llvm_ir, chip)
    registers, shared = figure(r"Used (\d+) registers"), figure(r"(\d+) bytes smem", 0) + dynamic
    private, spills = figure(r"(\d+) bytes stack frame"), ceildiv(figure(r"(\d+) bytes spill stores"), 4)
    gpu = reports.stated(llvm_ir, ptx, chip, registers=registers, shared=shared, private=private)
    gpu = replace(gpu, dynamic_shared=dynamic, starts_early=bool(re.search(rf"^\s*{_WAIT}", ptx, re.MULTILINE)))
    return MachineCode(ptx, cubin, facts.report(llvm_ir, registers, spills, gpu))
