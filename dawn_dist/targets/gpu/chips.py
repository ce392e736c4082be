"""Facts about the GPUs that Dawn compiles for. Tile sizes and occupancy follow from these."""

from dataclasses import dataclass
from enum import Enum, auto

from dawn_dist.plan.binaries import Target


class Feature(Enum):
    ASYNCHRONOUS_COPIES = auto()
    WGMMA = auto()
    """Only code for the chip's own architecture, as in `sm_90a`, has it."""
    DEPENDENT_LAUNCH = auto()
    """A kernel may start while the one before it runs, and wait for that only before it touches memory."""


@dataclass(frozen=True)
class Chip:
    target: Target
    warp: int
    """Threads that run in step: a warp, or a wave."""
    multiprocessors: int
    """On the chip's best-known card. A launch wants at least as many blocks."""
    block_shared: int
    """Bytes of shared memory that a block may have."""
    static_shared: int
    """Bytes of those that a kernel may declare. One array beyond them can be dynamic."""
    shared: int
    """Bytes of it in a multiprocessor, like the next two."""
    registers: int
    warps: int
    features: frozenset[Feature] = frozenset()


_CUDA, _ROCM = "nvptx64-nvidia-cuda", "amdgcn-amd-amdhsa"
_AMPERE = frozenset({Feature.ASYNCHRONOUS_COPIES})
_HOPPER = _AMPERE | frozenset({Feature.WGMMA, Feature.DEPENDENT_LAUNCH})

CHIPS = {
    "cuda:sm_80": Chip(
        Target("cuda", _CUDA, "sm_80", ("ptx80",)), 32, 108, 48 << 10, 48 << 10, 164 << 10, 64 << 10, 64, _AMPERE
    ),
    "cuda:sm_90": Chip(
        Target("cuda", _CUDA, "sm_90", ("ptx80",)), 32, 132, 227 << 10, 48 << 10, 228 << 10, 64 << 10, 64, _HOPPER
    ),
    "rocm:gfx90a": Chip(Target("rocm", _ROCM, "gfx90a"), 64, 104, 64 << 10, 64 << 10, 64 << 10, 128 << 10, 32),
    "rocm:gfx942": Chip(Target("rocm", _ROCM, "gfx942"), 64, 304, 64 << 10, 64 << 10, 64 << 10, 128 << 10, 32),
}
CHIPS["rocm:mi250"] = CHIPS["rocm:gfx90a"]


def of(target: Target) -> Chip:
    return next(chip for chip in CHIPS.values() if chip.target == target)
