"""Compiles a kernel with Triton, and launches its LLVM IR with the arguments that Triton's own launcher would."""

import runpy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from dawn_dist.simulator.kernels import Geometry
from dawn_dist.simulator.launch import launch
from dawn_dist.simulator.tensor_maps import TensorMap

EXAMPLES = Path(__file__).parents[2] / "examples" / "triton_kernels.py"
# numpy has no bfloat16, so its bits travel as uint16.
TYPES = {"float16": "fp16", "uint16": "bf16", "float32": "fp32", "int32": "i32"}


def triton():
    return pytest.importorskip("triton", reason="Triton is not installed; it is the extra [triton]")


@cache
def kernels(path=EXAMPLES):
    triton()
    return runpy.run_path(str(path))


def example(name):
    return kernels()[name]


def probe(name):
    return kernels(Path(__file__).with_name("triton_probes.py"))[name]


@dataclass(frozen=True)
class Descriptor:
    tensor: np.ndarray
    block: tuple[int, ...]


@dataclass
class Launch:
    """`constants` has the kernel's `constexpr`s, and Triton's options."""

    kernel: object
    chip: str
    grid: tuple[int, ...]
    arguments: list
    constants: dict = field(default_factory=dict)

    @property
    def compiled(self):
        # Triton's launcher specialises on multiples of 16 in the same way.
        types = tuple((_type_of(each), not isinstance(each, int) or each % 16 == 0) for each in self.arguments)
        return _compile(self.kernel, self.chip, types, tuple(self.constants.items()))

    @property
    def llvm_ir(self):
        return self.compiled.asm["llir"]

    def run(self, llvm_ir=None):
        facts = self.compiled.metadata
        maps, words = iter(getattr(facts, "tensordesc_meta", None) or ()), []
        for each in self.arguments:
            if isinstance(each, Descriptor):
                words += _expanded(each, next(maps, None))
            else:
                words.append({int: np.int32, float: np.float32}.get(type(each), np.asarray)(each))
        geometry = Geometry((*self.grid, 1, 1)[:3], facts.num_warps * facts.target.warp_size, facts.shared)
        # The last two arguments are scratch memory: for the tensor maps that a kernel makes, and for the profiler.
        scratch = np.zeros(getattr(facts, "global_scratch_size", 0) * geometry.blocks + 1, np.uint8)
        launch(facts.name, llvm_ir or self.llvm_ir, self.chip, geometry, [*words, scratch, None])


def _type_of(argument):
    if isinstance(argument, Descriptor):
        return f"tensordesc<{TYPES[argument.tensor.dtype.name]}{list(argument.block)}>"
    return {int: "i32", float: "fp32"}.get(type(argument)) or f"*{TYPES[argument.dtype.name]}"


def _expanded(descriptor, facts):
    """Without TMA, a descriptor is a pointer and its sizes."""
    tensor = descriptor.tensor
    strides = [np.int64(stride // tensor.itemsize) for stride in tensor.strides]
    ending = [*map(np.int32, tensor.shape), *strides]
    if facts:
        return [TensorMap(tensor, tuple(facts["block_size"]), (0, 32, 64, 128)[facts["swizzle"]]), *ending]
    return [tensor, *map(np.int64, tensor.shape), *strides, np.False_, np.False_, *ending]


@cache
def _compile(kernel, chip, types, constants):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    is_cuda = chip.startswith("sm_")
    target = GPUTarget("cuda", int(chip[3:]), 32) if is_cuda else GPUTarget("hip", chip, 64 if "gfx9" in chip else 32)
    values = {name: value for name, value in constants if name in kernel.arg_names}
    options = {name: value for name, value in constants if name not in values}
    signature = dict(zip(kernel.arg_names, [*(kind for kind, _ in types), *["constexpr"] * len(values)], strict=True))
    hints = {}
    for number, (kind, divisible) in enumerate(types):
        if kind[0] in "*i" and divisible:
            # On AMD, a tensor under 2 GB is reached by buffer instructions.
            hints[number,] = [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (kind[0] == "*" and not is_cuda)]
    return triton().compile(ASTSource(kernel, signature, values, hints), target, options)
