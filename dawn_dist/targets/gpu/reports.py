"""A GPU kernel's report: what its schedule said, and what the vendor's tool measured."""

import re

from dawn_dist.plan.binaries import GpuReport
from dawn_dist.plan.shapes import ceildiv
from dawn_dist.targets.common import facts
from dawn_dist.targets.gpu.chips import Chip

_PARTITIONS = 4
"""Of a multiprocessor's registers, as AMD's SIMDs are."""
_MOST_BLOCKS = 32
_MATRIX_INSTRUCTION = re.compile(r"^\s*((?:mma\.sync|wgmma\.mma_async|v_mfma)\S*)", re.MULTILINE)


def stated(llvm_ir: str, assembly: str, chip: Chip, *, registers: int, shared: int, private: int) -> GpuReport:
    threads = int(facts.read(llvm_ir, facts.THREADS))
    return GpuReport(
        threads,
        shared,
        private,
        occupancy(chip, threads, registers, shared),
        matrix_instruction=matrix_instruction(assembly),
        tile=facts.find(llvm_ir, facts.TILE),
        smaller_tile=facts.find(llvm_ir, facts.SMALLER_TILE),
        serial=facts.find(llvm_ir, facts.SERIAL) == "true",
    )


def matrix_instruction(assembly: str) -> str | None:
    return found[1] if (found := _MATRIX_INSTRUCTION.search(assembly)) else None


def occupancy(chip: Chip, threads: int, registers: int, shared: int) -> float:
    """A thread's registers come in eights, and a warp's all from one partition."""
    warps = ceildiv(threads, chip.warp)
    by_registers = chip.registers // _PARTITIONS // (ceildiv(max(registers, 1), 8) * 8 * chip.warp) * _PARTITIONS
    by_shared = (
        chip.shared // chip.shared_granule // ceildiv(max(shared + chip.reserved_shared, 1), chip.shared_granule)
    )
    return min(min(by_registers, chip.warps) // warps, by_shared, _MOST_BLOCKS) * warps / chip.warps
