"""A GPU's stages, on one screen."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch_mlir import ir

from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.linalg import nests
from dawn_dist.ir.passes import composites, float32_maths, float64_maths
from dawn_dist.ir.passes.steps import Step
from dawn_dist.plan import shapes
from dawn_dist.targets.backend import MachineCode
from dawn_dist.targets.common import general, lowering
from dawn_dist.targets.common.dots import Packing
from dawn_dist.targets.common.kernel_builder import KernelFactory
from dawn_dist.targets.gpu import abi, attention, contraction, depthwise, loops, tiles
from dawn_dist.targets.gpu.chips import WIDEST, Chip
from dawn_dist.targets.gpu.kernel_builder import GLOBAL, GpuKernelBuilder
from dawn_dist.targets.gpu.vendor import Vendor


@dataclass(frozen=True)
class GpuBackend:
    chip: Chip
    vendor: Vendor
    generator: Callable[[str, Chip], MachineCode]
    assembler: Callable[[str, str, Chip], MachineCode]
    alignment: int = WIDEST

    def packing(self, contraction: Contraction) -> Packing:
        return self.chip.atom(*contraction.elements).packing

    def schedule(self, kernel: ir.Module, options: Mapping[str, str]) -> Sequence[Step]:
        return (
            *self._tiling(None if options.get("path") == "general" else nests.read_kernel(kernel), options),
            Step("expand-composites", composites.expand),
            Step("expand-maths", float32_maths.expand),
            Step("expand-maths-in-float64", float64_maths.expand),
            *lowering.TIDYING,
        )

    def candidates(self, kernel: ir.Module, sizes: Mapping[str, int]) -> Sequence[str]:
        nest = nests.read_kernel(kernel)
        if not isinstance(nest, nests.Nest) or not (default := contraction.plan(nest, self.chip, {})):
            return ()
        rows, columns = (shapes.evaluate(n, sizes) for n in (default.contraction.rows, default.contraction.columns))
        return [str(tile) for tile in tiles.fitting(rows, columns, default.atom, self.chip) if tile != default.tile]

    def to_llvm_dialect(self) -> Sequence[Step]:
        bind = partial(abi.bind_arguments, vendor=self.vendor)
        return (*lowering.in_float32(["bf16"]), *lowering.steps(bind, self.vendor.steps, self.vendor.lines))

    def to_llvm_ir(self, kernel: ir.Module) -> str:
        return lowering.to_llvm_ir(kernel, self.chip.target)

    def generate(self, llvm_ir: str) -> MachineCode:
        return self.generator(llvm_ir, self.chip)

    def assemble(self, assembly: str, llvm_ir: str) -> MachineCode:
        return self.assembler(assembly, llvm_ir, self.chip)

    def _tiling(self, nest: nests.Nest | nests.AttentionNest | None, options: Mapping[str, str]) -> Sequence[Step]:
        factory = KernelFactory(partial(GpuKernelBuilder, chip=self.chip, vendor=self.vendor), GLOBAL, self.alignment)
        if nest is None:
            return general.steps(factory)
        if isinstance(nest, nests.AttentionNest):
            return [factory.step("tile-attention", partial(attention.emit, nest=nest, options=options))]
        if blocking := contraction.plan(nest, self.chip, options):
            return [factory.step("tile-contraction", partial(contraction.emit, nest=nest, blocking=blocking))]
        if nest.depthwise:
            return [factory.step("tile-depthwise", partial(depthwise.emit, nest=nest, convolution=nest.depthwise))]
        return [factory.step("tile-loops", partial(loops.emit, nest=nest))]
