"""What a schedule says about its kernel. These attributes of the function travel with it as far as `codegen`."""

import re

from dawn_dist.errors import StageError
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import GpuReport, KernelReport

PREFIX = "dawn."
TILES = "dawn.tiles"
SCRATCH = "dawn.scratch"
SCHEDULE = "dawn.schedule"
VECTORIZED = "dawn.vectorized"
SERIAL = "dawn.serial"
# On a GPU:
THREADS = "dawn.threads"
ALIGNMENTS = "dawn.alignments"
TILE = "dawn.tile"
SMALLER_TILE = "dawn.smaller-tile"

FEW_THREADS = 32
"""For `SERIAL`: less than a warp is little better than one."""


def find(llvm_ir: str, fact: str) -> str | None:
    found = re.search(rf'"{re.escape(fact)}"="([^"]*)"', llvm_ir)
    return found[1] if found else None


def read(llvm_ir: str, fact: str) -> str:
    if (value := find(llvm_ir, fact)) is None:
        raise StageError(f"the kernel's function needs the attribute {fact}")
    return value


def report(llvm_ir: str, registers: int, spills: int, gpu: GpuReport | None = None) -> KernelReport:
    tiles, scratch = (shapes.parse(read(llvm_ir, fact)) for fact in (TILES, SCRATCH))
    vectorized = read(llvm_ir, VECTORIZED) == "true"
    return KernelReport(tiles, scratch, read(llvm_ir, SCHEDULE), vectorized, registers, spills, gpu)
