"""Facts about the GPUs that Dawn compiles for. Tile sizes and occupancy follow from these."""

from dataclasses import dataclass, replace

from dawn_dist.plan.binaries import Target
from dawn_dist.targets.common import dots
from dawn_dist.targets.common.dots import MmaAtom, WarpgroupAtom
from dawn_dist.targets.common.features import Feature

WIDEST = 16
"""Bytes that a thread loads or stores at once."""


@dataclass(frozen=True)
class Chip:
    target: Target
    features: frozenset[Feature]
    multiprocessors: int
    """On the chip's best-known card. A launch wants at least as many blocks."""
    block_shared: int
    """Bytes of shared memory that a block may have."""
    static_shared: int
    """Bytes of those that a kernel may declare. One array beyond them can be dynamic."""
    shared: int
    """Bytes of it in a multiprocessor. The next two count a multiprocessor's as well."""
    registers: int
    warps: int
    shared_granule: int
    """A block's shared memory is a multiple of this."""
    reserved_shared: int = 0
    """What the system adds to each block's."""

    @property
    def warp(self) -> int:
        """Threads that run in step: a warp, or a wave."""
        return 64 if Feature.WAVE64 in self.features else 32

    def atom(self, *elements: str) -> MmaAtom:
        """For the first of these types of operand that one warp can multiply."""
        return dots.usable(MmaAtom, self.features, elements)[0]

    def warpgroup_atom(self, element: str) -> WarpgroupAtom | None:
        return next(iter(dots.usable(WarpgroupAtom, self.features, [element])), None)


_AMPERE = frozenset({Feature.WARP32, Feature.MMA_SYNC, Feature.ASYNCHRONOUS_COPIES})
_HOPPER = _AMPERE | {Feature.WGMMA, Feature.DEPENDENT_LAUNCH}
_CDNA = frozenset({Feature.WAVE64, Feature.MFMA})
_SM_80, _SM_90 = (Target("cuda", "nvptx64-nvidia-cuda", chip, ("ptx80",)) for chip in ("sm_80", "sm_90"))
_GFX90A, _GFX942 = (Target("rocm", "amdgcn-amd-amdhsa", chip) for chip in ("gfx90a", "gfx942"))
_A100 = Chip(_SM_80, _AMPERE, 108, 48 << 10, 48 << 10, 164 << 10, 64 << 10, 64, 128, reserved_shared=1024)
_MI250 = Chip(_GFX90A, _CDNA, 104, 64 << 10, 64 << 10, 64 << 10, 128 << 10, 32, 512)

CHIPS = {
    "cuda:sm_80": _A100,
    "cuda:sm_90": replace(
        _A100, target=_SM_90, features=_HOPPER, multiprocessors=132, block_shared=227 << 10, shared=228 << 10
    ),
    "rocm:gfx90a": _MI250,
    "rocm:gfx942": replace(_MI250, target=_GFX942, multiprocessors=304),
    "rocm:mi250": _MI250,
}


def of(target: Target) -> Chip:
    return next(chip for chip in CHIPS.values() if chip.target == target)
