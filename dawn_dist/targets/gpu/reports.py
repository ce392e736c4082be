"""A GPU kernel's report: what its schedule said, and what the vendor's tool measured."""

import re

from dawn_dist.plan.binaries import GpuReport
from dawn_dist.targets.common import facts


def threads(llvm_ir: str) -> int:
    return int(facts.read(llvm_ir, facts.THREADS))


def matrix_instruction(assembly: str, start: str) -> str | None:
    found = re.search(rf"^\s*({start}\S*)", assembly, re.MULTILINE)
    return found[1] if found else None


def stated(llvm_ir: str, *, shared: int, private: int, occupancy: float, matrix: str | None) -> GpuReport:
    return GpuReport(
        threads(llvm_ir),
        shared,
        private,
        occupancy,
        matrix_instruction=matrix,
        tile=facts.find(llvm_ir, facts.TILE),
        smaller_tile=facts.find(llvm_ir, facts.SMALLER_TILE),
        serial=facts.find(llvm_ir, facts.SERIAL) == "true",
    )
