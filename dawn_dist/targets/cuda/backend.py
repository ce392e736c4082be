"""The shared GPU schedules, with NVIDIA's instructions and assembler."""

from dawn_dist.plan.binaries import Target
from dawn_dist.targets.cuda import codegen
from dawn_dist.targets.cuda.instructions import Nvidia
from dawn_dist.targets.gpu import chips
from dawn_dist.targets.gpu.backend import GpuBackend


def create(target: Target) -> GpuBackend:
    return GpuBackend(chips.of(target), Nvidia(), codegen.generate, codegen.assemble)
