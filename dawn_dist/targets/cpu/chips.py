"""Facts about the CPUs that Dawn compiles for. Tile sizes follow from these."""

from collections.abc import Collection
from dataclasses import dataclass

from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.model import DType
from dawn_dist.targets.common import dots
from dawn_dist.targets.common.dots import VectorDot
from dawn_dist.targets.common.features import Feature

CACHE_LINE = 64


@dataclass(frozen=True)
class Chip:
    """All but its cache follows from its target's features."""

    target: Target
    l2_bytes: int
    """What one core can count on across the chips of this level. It bounds a contraction's working set."""

    def has_any(self, *features: Feature) -> bool:
        return not set(features).isdisjoint(self.target.features)

    def dot(self, *elements: str) -> VectorDot:
        """For the first of these types of operand that it can multiply."""
        return dots.usable(VectorDot, self.target.features, elements)[0]

    @property
    def registers(self) -> int:
        """Vector registers, which bound the accumulators of a contraction's register tile."""
        return 32 if self.has_any(Feature.AVX512, Feature.NEON) else 16

    @property
    def fused_multiply_add(self) -> bool:
        return self.dot("f32").is_fused

    def lanes(self, element: str) -> int:
        """Elements in a vector register."""
        return self.dot("f32").n * DType.F32.itemsize // DType(element).itemsize


_X86 = "x86_64-unknown-linux-gnu"
_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")

CHIPS = {
    "x86-64-v4": Chip(Target("cpu", _X86, "x86-64-v4", _V4), 1 << 20),
    "x86-64-v3": Chip(Target("cpu", _X86, "x86-64-v3", _V3), 256 << 10),
    "x86-64-v2": Chip(Target("cpu", _X86, "x86-64-v2", _V2), 256 << 10),
    "aarch64": Chip(Target("cpu", "aarch64-unknown-linux-gnu", "generic", ("neon",)), 512 << 10),
}
"""The best of each architecture comes first."""


def best(architecture: str, features: Collection[str]) -> Chip:
    for chip in CHIPS.values():
        if chip.target.triple.startswith(f"{architecture}-") and set(chip.target.features) <= set(features):
            return chip
    raise UsageError(f"this {architecture} CPU is none that Dawn compiles for; name one of {', '.join(CHIPS)}")


def of(target: Target) -> Chip:
    return next(chip for chip in CHIPS.values() if chip.target == target)
