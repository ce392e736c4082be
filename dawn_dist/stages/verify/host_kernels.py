"""A kernel of any target's plan, compiled for this machine's CPU from its Linalg."""

import ctypes
import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.tensors import Memory
from dawn_dist.ir.linalg import nests, writer
from dawn_dist.ir.linalg.nests import AttentionNest, Nest
from dawn_dist.ir.linalg.reader import dimension_name
from dawn_dist.ir.linalg.signatures import read_signature
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import attention, steps
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import ENTRY, KernelReport
from dawn_dist.plan.model import DType
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime import host
from dawn_dist.runtime.cpu.code import Code
from dawn_dist.runtime.cpu.memory import Block
from dawn_dist.runtime.tensors import Array
from dawn_dist.symbolic import indexing
from dawn_dist.targets.cpu import chips
from dawn_dist.targets.cpu.backend import CpuBackend

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class HostKernel:
    def __init__(self, text: str) -> None:
        self.text = text
        with modules.context():
            module = modules.parse(text)
            self.signature = read_signature(module)
            nest = nests.read_kernel(module)
        self.nest = attention.as_nest(nest) if isinstance(nest, AttentionNest) else nest
        self.views = self.signature.reads + self.signature.writes
        rounded = {
            *re.findall(r"arith\.truncf .* to (b?f16)\b", text),
            *(view.element for view in self.signature.writes),
        }
        if isinstance(nest, AttentionNest):
            # A GPU rounds the softmax's weights to the type of the values.
            rounded.add(nest.attention.operands[2].element)
        self.rounding = next((dtype for dtype in (DType.BF16, DType.F16) if dtype in rounded), None)
        """The coarsest half-precision type that it rounds to."""

    def terms(self, dims: Sequence[int]) -> int:
        """Those of all its reductions, such as the multiplications of a matmul."""
        if self.nest is None:
            return 0
        extents = self.nest.extents
        return sum(
            math.prod(evaluate([size for loop, size in extents.items() if loop in {*node.symbols, *node.loops}], dims))
            for node in expressions.reductions(self.nest.value)
        )

    def window(self, box: Sequence[slice]) -> str:
        """A kernel with the same reads, whose result is this part of the whole one's, in row-major order."""
        assert self.nest is not None, "a kernel that fits no class has no terms, so nothing asks for a part of it"
        shape = tuple(span.stop - span.start for span in box)
        loops, index = tensors.by_axis(shape), tensors.identity(shape)
        binding = tensors.by_axis(index[axis] + span.start for axis, span in enumerate(box))
        written = Memory(shape, self.signature.writes[0].element, len(self.signature.reads), indexing.row_major(shape))
        part = Nest(
            loops, expressions.Rewriter(loops).rewrite(self.nest.value, binding), indexing.dot(index, written.strides)
        )
        signature = writer.KernelSignature(
            self.signature.reads, (written,), self.signature.dimensions, self.signature.alignments
        )
        with modules.context():
            return writer.write_nest(part, signature)


@lru_cache(maxsize=256)
def read(text: str) -> HostKernel:
    return HostKernel(text)


def evaluate(sizes: Sequence[Size], dims: Sequence[int]) -> tuple[int, ...]:
    """`sizes` are over a kernel's own symbols."""
    values = {dimension_name(number): value for number, value in enumerate(dims)}
    return tuple(shapes.evaluate(size, values) for size in sizes)


def run(text: str, buffers: Sequence[Array], dims: Sequence[int], *, general: bool = False) -> int:
    """Runs every tile on this thread, and returns the status. Each buffer starts where its view does."""
    return _compiled(text, general).run(buffers, dims)


class Loaded:
    """A CPU kernel's binary in this process."""

    def __init__(self, report: KernelReport, binary: bytes) -> None:
        self._report, self._code = report, Code()
        self._entry = _SIGNATURE(self._code.load("a kernel for the host", binary, ENTRY)[0])

    def run(self, buffers: Sequence[Array], dims: Sequence[int]) -> int:
        tiles, nbytes = evaluate([self._report.tiles, self._report.scratch], dims)
        scratch = Block(nbytes)
        pointers = np.array([*(buffer.ctypes.data for buffer in buffers), scratch.address], np.uint64)
        sizes = np.array(dims, np.int64)
        arguments = pointers.ctypes.data, sizes.ctypes.data
        return next((int(status) for tile in range(tiles) if (status := self._entry(*arguments, tile))), 0)


@lru_cache(maxsize=512)
def _compiled(text: str, general: bool) -> Loaded:
    backend = _backend()
    with modules.context():
        module = modules.parse(text)
        options = {"path": "general"} if general else {}
        steps.run((*backend.schedule(module, options), *backend.to_llvm_dialect()), module)
        generated = backend.generate(backend.to_llvm_ir(module))
    return Loaded(generated.report, generated.binary)


@cache
def _backend() -> CpuBackend:
    # A verdict's key does not name the host's CPU, so all that can simulate take the same code.
    features = {name for name in host.features() if not name.startswith("avx512")}
    return CpuBackend(chips.best(host.architecture(), features))
