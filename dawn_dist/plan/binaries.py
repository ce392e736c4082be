"""What machine code is built for, and how to call it.

A CPU kernel is an ELF object that exports

    int32_t kernel(void *const *buffers, const int64_t *dims, int64_t tile);

`buffers` has the launch's reads, then its writes, then the calling thread's scratch memory (aligned to 64 bytes,
contents arbitrary). The other pointers need only their element's alignment. Tiles may run in any order and side
by side. The result is 0, or `position * FAULTS + fault` for the op whose check failed.

A GPU kernel is a cubin or an hsaco that exports

    void kernel(void *read..., void *write..., void *scratch, int32_t *status, int64_t dim...);

It runs as a row of `tiles` blocks, each a row of `gpu.threads` threads with `gpu.dynamic_shared` bytes. A view's
buffer starts at a multiple of `GPU_ALIGNMENT`, and so does `scratch`. A kernel whose check fails stores the result
above in `status`, and otherwise leaves it alone. It stays in bounds either way, whatever its inputs hold.

A Triton kernel exports `kernel` too. Its launch states its grid and its parameters, and it checks nothing.
"""

from dataclasses import dataclass
from enum import IntEnum

from dawn_dist.plan.shapes import Size

ENTRY = "kernel"
FAULTS = 16
GPU_ALIGNMENT = 256


class Fault(IntEnum):
    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
    FAILED_CHECK = 3


@dataclass(frozen=True)
class Target:
    """A resolved target. It holds nothing of how the user spelt it, so equal targets share their kernels."""

    kind: str
    """The backend that compiles for it, `cpu`, `cuda` or `rocm`."""
    triple: str
    chip: str
    """LLVM's name for the processor."""
    features: tuple[str, ...] = ()
    """LLVM's names for all that the code may use. A machine that lacks one cannot run it."""
    entry_point: str | None = None
    """Its name, if another package adds it. `kind` then says only which runtime loads its programs."""


@dataclass(frozen=True)
class TensorMapBox:
    """What one TMA copy moves, and its swizzle in bytes."""

    shape: tuple[int, ...]
    swizzle: int


@dataclass(frozen=True)
class GpuReport:
    """The figures come from `ptxas`, or from the code object's notes."""

    threads: int
    """The number of threads in a block."""
    shared: int
    """Bytes of shared memory for each block."""
    private: int
    """Bytes of scratch memory for each thread: its stack, with what it spills."""
    occupancy: float
    """The share of a multiprocessor's warps that can be resident at once."""
    accumulator_registers: int | None = None
    """Only AMD's chips report this and `scalar_registers`."""
    scalar_registers: int | None = None
    matrix_instruction: str | None = None
    """As the assembly spells it."""
    tile: str | None = None
    """The block tile of a contraction or an attention, as `ROWSxCOLUMNSxDEPTH`."""
    smaller_tile: str | None = None
    """What to give `schedule` as its option `tile` if this attempt spills."""
    serial: bool = False
    """It does real work on a single thread, or on each of fewer than a warp has."""
    dynamic_shared: int = 0
    """Bytes of `shared` that the launch must provide."""
    starts_early: bool = False
    """It may be started before the launches that it follows have ended, for which it waits by itself."""
    tensor_maps: tuple[TensorMapBox, ...] = ()
    """One for each parameter that is a tensor map."""


@dataclass(frozen=True)
class KernelReport:
    """What `codegen` knows about a binary. Sizes are over the kernel's own symbols `s0`, `s1`, ..."""

    tiles: Size
    scratch: Size
    """Bytes for each thread of a CPU, for a whole launch on a GPU, or for each block of a Triton kernel."""
    schedule: str
    """The schedule and its tile sizes, in a few words."""
    vectorized: bool
    registers: int
    """Vector registers that the code names, or on a GPU that each thread has."""
    spills: int
    """On a CPU, instructions that store a vector register to the stack. On a GPU, the registers that are stored."""
    gpu: GpuReport | None = None
    configuration: str | None = None
    """The one of `@triton.autotune` that it was compiled in, which decides its launches' grids."""
