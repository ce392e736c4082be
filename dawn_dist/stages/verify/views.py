"""A kernel's arguments in the host's memory, and how far two right kernels' results may be apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.tensors import Memory
from dawn_dist.plan.model import DType
from dawn_dist.runtime import comparison
from dawn_dist.runtime.tensors import Array
from dawn_dist.stages.verify.host_kernels import HostKernel, evaluate

SPANS = ((-0.3, 0.3), (0.1, 1.0))
"""Of seeded floats. In the first, long sums saturate no activation; in the second, no root or logarithm is NaN."""
_STEPS = {DType.F16: (2.0**-10, 2.0**-24), DType.BF16: (2.0**-7, 2.0**-133)}
"""The widest gap between two numbers, as a share of them, and the narrowest gap."""
_ROUNDINGS = 2
"""Two right sums may round to neighbours, and so may what a kernel's epilogue makes of them."""


@dataclass(frozen=True)
class View:
    """At known sizes."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(memory: Memory, dims: Sequence[int]) -> "View":
        return View(elements.dtype(memory.element), evaluate(memory.shape, dims), evaluate(memory.strides, dims))

    @property
    def nbytes(self) -> int:
        """From its first element to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if min(self.shape, default=1) > 0 else 0

    def noise(self, random: np.random.Generator, span: tuple[float, float]) -> Array:
        """Bytes for it. Integers are 0 or 1, which fit nearly any index."""
        count = self.nbytes // self.dtype.itemsize
        if not self.dtype.is_float:
            return random.integers(0, 2, count).astype(f"u{self.dtype.itemsize}").view(np.uint8)
        values = random.uniform(*span, count).astype(np.float32)
        if self.dtype is DType.BF16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(self.dtype.long_name).view(np.uint8)

    def over(self, data: Array) -> Array:
        """Its elements in these bytes, as unsigned integers."""
        size = self.dtype.itemsize
        return as_strided(data.view(f"u{size}"), self.shape, [stride * size for stride in self.strides])

    def numbers(self, bits: Array) -> Array:
        if self.dtype is DType.BF16:
            return (bits.astype(np.uint32) << 16).view(np.float32)
        values = bits.view(np.uint8 if self.dtype is DType.BOOL else self.dtype.long_name)
        return values.astype(np.float32) if self.dtype is DType.F16 else values


def mismatch(kernel: HostKernel, got: Array, expected: Array, tolerance: float) -> str | None:
    return mismatch_after(kernel.rounding, got, expected, tolerance)


def mismatch_after(dtype: DType | None, got: Array, expected: Array, tolerance: float) -> str | None:
    """`dtype` is the half-precision type that the kernel rounds to, if it does."""
    if not dtype or expected.dtype.kind != "f":
        return comparison.compare(got, expected, tolerance).mismatch
    relative, absolute = _STEPS[dtype]
    largest = float(np.abs(expected).max(where=np.isfinite(expected), initial=0))
    allowed = _ROUNDINGS * max(relative, absolute / largest if largest else 0)
    return comparison.compare_half(got, expected, dtype, max(allowed, tolerance)).mismatch
