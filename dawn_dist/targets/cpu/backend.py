"""The CPU's stages, on one screen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.linalg import nests
from dawn_dist.ir.passes import composites, float32_maths
from dawn_dist.ir.passes.steps import Step
from dawn_dist.plan.binaries import Target
from dawn_dist.targets.backend import MachineCode
from dawn_dist.targets.common import general, lowering
from dawn_dist.targets.common.dots import Packing
from dawn_dist.targets.common.features import Feature
from dawn_dist.targets.common.kernel_builder import KernelFactory
from dawn_dist.targets.cpu import (
    abi,
    attention,
    blocks,
    candidates,
    chips,
    codegen,
    contraction,
    depthwise,
    half_precision,
    libm,
    loops,
    winograd,
    winograd_tiles,
)
from dawn_dist.targets.cpu.kernel_builder import CpuKernelBuilder


@dataclass(frozen=True)
class CpuBackend:
    chip: chips.Chip
    alignment: int = 1

    def packing(self, contraction: Contraction) -> Packing:
        return self.chip.dot(*contraction.elements).packing

    def schedule(self, kernel: ir.Module, options: Mapping[str, str]) -> Sequence[Step]:
        return (
            *self._tiling(None if options.get("path") == "general" else nests.read_kernel(kernel), options.get("tile")),
            Step("expand-composites", composites.expand),
            Step("expand-maths", float32_maths.expand),
            Step("call-library", libm.call_libm),
            *lowering.TIDYING,
        )

    def candidates(self, kernel: ir.Module, sizes: Mapping[str, int]) -> Sequence[str]:
        nest = nests.read_kernel(kernel)
        return candidates.tiles(nest, self.chip, sizes) if isinstance(nest, nests.Nest) else ()

    def to_llvm_dialect(self) -> Sequence[Step]:
        lacking = ("bf16",) if self.chip.has_any(Feature.F16C, Feature.NEON) else ("bf16", "f16")
        return (
            *lowering.in_float32(lacking),
            *([Step("convert-float16", half_precision.convert_float16)] if "f16" in lacking else []),
            *lowering.steps(abi.bind_arguments),
            Step("move-halves-as-integers", partial(half_precision.move_as_integers, halves=lacking)),
        )

    def to_llvm_ir(self, kernel: ir.Module) -> str:
        return lowering.to_llvm_ir(kernel, self.chip.target)

    def generate(self, llvm_ir: str) -> MachineCode:
        return codegen.generate(llvm_ir, self.chip.target)

    def assemble(self, assembly: str, llvm_ir: str) -> MachineCode:
        return codegen.assemble(assembly, llvm_ir, self.chip.target)

    def _tiling(self, nest: nests.Nest | nests.AttentionNest | None, tile: str | None) -> Sequence[Step]:
        factory = KernelFactory(partial(CpuKernelBuilder, chip=self.chip))
        if nest is None:
            return general.steps(factory)
        if isinstance(nest, nests.AttentionNest):
            if tile:
                raise StageError("on a CPU, only a contraction's tile can be set")
            return [factory.step("tile-attention", partial(attention.emit, nest=nest))]
        if blocking := blocks.plan(nest, self.chip, tile):
            if not tile and (cut := winograd_tiles.plan(nest, blocking, self.chip)):
                emit = partial(winograd.emit, nest=nest, blocking=blocking, winograd=cut)
                return [factory.step("tile-contraction", emit)]
            return [factory.step("tile-contraction", partial(contraction.emit, nest=nest, blocking=blocking))]
        if nest.depthwise:
            return [factory.step("tile-depthwise", partial(depthwise.emit, nest=nest, convolution=nest.depthwise))]
        return [factory.step("tile-loops", partial(loops.emit, nest=nest))]


def create(target: Target) -> CpuBackend:
    return CpuBackend(chips.of(target))
