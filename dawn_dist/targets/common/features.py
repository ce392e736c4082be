"""A chip is a set of these. Schedules ask for a feature, and never for a chip's name."""

from enum import StrEnum, auto


class Feature(StrEnum):
    # A CPU's are those of its target, so they have LLVM's names.
    SSE4 = "sse4.2"
    FMA = "fma"
    F16C = "f16c"
    AVX512 = "avx512f"
    NEON = "neon"

    WARP32 = auto()
    WAVE64 = auto()
    MMA_SYNC = auto()
    WGMMA = auto()
    """Only code for the chip's own architecture, as in `sm_90a`, has it."""
    MFMA = auto()
    ASYNCHRONOUS_COPIES = auto()
    DEPENDENT_LAUNCH = auto()
    """A kernel may start while the one before it runs, and wait for that only before it touches memory."""
