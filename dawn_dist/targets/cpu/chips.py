"""Facts about the CPUs that Dawn compiles for. Tile sizes follow from these."""

from collections.abc import Collection
from dataclasses import dataclass

from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.model import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Chip:
    target: Target
    vector_bytes: int
    registers: int
    """Vector registers, which bound the accumulators of a contraction's register tile."""
    fused_multiply_add: bool
    l2_bytes: int
    """What one core can count on across the chips of this level. It bounds a contraction's working set."""

    @property
    def converts_float16(self) -> bool:
        return not {"f16c", "neon"}.isdisjoint(self.target.features)

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a scalar factor is a lane of a register that it keeps, where x86 broadcasts each as it loads it."""
        return "neon" in self.target.features

    def lanes(self, element: str) -> int:
        """Elements in a vector register, for `f32` or `f64`."""
        return self.vector_bytes // DType(element).itemsize


_X86 = "x86_64-unknown-linux-gnu"
_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

CHIPS = {
    "x86-64-v4": Chip(Target("cpu", _X86, "x86-64-v4", _V4), 64, 32, True, 1 << 20),
    "x86-64-v3": Chip(Target("cpu", _X86, "x86-64-v3", _V3), 32, 16, True, 256 << 10),
    "x86-64-v2": Chip(Target("cpu", _X86, "x86-64-v2", _V2), 16, 16, False, 256 << 10),
    "aarch64": Chip(Target("cpu", "aarch64-unknown-linux-gnu", "generic", ("neon",)), 16, 32, True, 512 << 10),
}
"""The best of each architecture comes first."""


def best(architecture: str, features: Collection[str]) -> Chip:
    for chip in CHIPS.values():
        if chip.target.triple.startswith(f"{architecture}-") and set(chip.target.features) <= set(features):
            return chip
    raise UsageError(f"this {architecture} CPU is none that Dawn compiles for; name one of {', '.join(CHIPS)}")


def of(target: Target) -> Chip:
    return next(chip for chip in CHIPS.values() if chip.target == target)
