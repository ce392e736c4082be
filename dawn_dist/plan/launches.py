"""The plan: which kernels run, in what order, on which memory."""

from dataclasses import dataclass, replace
from enum import StrEnum

from dawn_dist.plan.model import Constraint, DType, Signature
from dawn_dist.plan.shapes import Size


class Space(StrEnum):
    """Who owns a buffer, and for how long."""

    WEIGHT = "weight"
    """A weight as stored. One that no `call` launch reads is released after its last `load` launch."""
    CONSTANT = "constant"
    """Written by `load` launches, with a static size. Released like a weight."""
    INPUT = "input"
    OUTPUT = "output"
    TEMPORARY = "temporary"
    """Belongs to one call, and holds several tensors in turn."""


class KernelClass(StrEnum):
    CONTRACTION = "contraction"
    ATTENTION = "attention"
    REDUCTION = "reduction"
    GATHER = "gather"
    ELEMENTWISE = "elementwise"
    GENERAL = "general"
    TRITON = "triton"


@dataclass(frozen=True)
class Buffer:
    space: Space
    nbytes: Size
    slot: int | None = None
    """For a weight, an input or an output, its place in the signature."""


@dataclass(frozen=True)
class Argument:
    """A strided view of `Plan.buffers[buffer]`. The offset and strides count elements."""

    buffer: int
    dtype: DType
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


@dataclass(frozen=True)
class Measurement:
    dimension: str
    op: int | None = None


@dataclass(frozen=True)
class Parameter:
    """A scalar, a pointer to a view, or with a `shape` a TMA tensor map of what lies at that pointer."""

    dtype: DType | None = None
    """Of a scalar, or of a tensor map's elements."""
    bits: int = 0
    view: int | None = None
    """A place among the launch's reads and then its writes."""
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    is_scratch: bool = False
    """It points to the launch's scratch memory."""


@dataclass(frozen=True)
class Configuration:
    """Another way to launch a Triton kernel on the same views, from `@triton.autotune`."""

    name: str
    text: str
    """The id of its TTIR, which is `partition`'s part `configuration/ID`."""
    grid: tuple[int, ...]
    parameters: tuple[Parameter, ...]
    dropped: str | None = None
    """Why it cannot be tried."""


@dataclass(frozen=True)
class Launch:
    """One run of a kernel, which is given a pointer to each view that it reads, then to each that it writes."""

    kernel: str
    reads: tuple[Argument, ...]
    writes: tuple[Argument, ...]
    dims: tuple[Size, ...]
    """The values of the kernel's own symbols `s0`, `s1`, ..., over the program's dimensions."""
    origins: tuple[tuple[int, ...], ...]
    """`origins[p - 1]` are the ids of the ops behind the kernel's location `"kernel":p:0`."""
    when: tuple[Size, ...] = ()
    """It is skipped unless all of these are positive."""
    measures: Measurement | None = None
    """It writes one `i64` at the start of a buffer, which is then the value of this dimension."""
    grid: tuple[int, ...] = ()
    """For a Triton kernel, its blocks along x, y and z. It is then given `parameters` and nothing else, and may also
    read the views that it writes."""
    parameters: tuple[Parameter, ...] = ()
    configurations: tuple[Configuration, ...] = ()
    """What `--tune` may try. A linked program has none."""

    def configured(self, name: str | None) -> "Launch":
        """As the binary of that configuration needs it. Any other name stands for the first."""
        chosen = next((each for each in self.configurations if each.name == name), self)
        return replace(self, grid=chosen.grid, parameters=chosen.parameters, configurations=())


@dataclass(frozen=True)
class Kernel:
    id: str
    """The first 12 digits of the digest of its text."""
    kind: KernelClass


@dataclass(frozen=True)
class Append:
    """An output that starts with an input, as a decoder's cache does. It is row-major but for `axis`, along which it
    is longer than the input, and which is outermost in its memory.
    """

    input: int
    output: int
    """Both are places in the signature."""
    axis: int
    launch: int
    """The place in `Plan.call` of the launch that copies the input, which no other reads. It is left out where the
    output's memory holds the input's elements already."""


@dataclass(frozen=True)
class Plan:
    signature: Signature
    kernels: tuple[Kernel, ...]
    buffers: tuple[Buffer, ...]
    load: tuple[Launch, ...]
    """Run once: they pack weights and compute whatever depends on nothing else."""
    call: tuple[Launch, ...]
    constraints: tuple[Constraint, ...] = ()
    appends: tuple[Append, ...] = ()

    @property
    def phases(self) -> list[tuple[Launch, ...]]:
        """The `call` launches, cut after each that measures a dimension."""
        cuts = [number for number, launch in enumerate(self.call, 1) if launch.measures]
        return [self.call[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]

    @property
    def has_triton_kernels(self) -> bool:
        return any(kernel.kind is KernelClass.TRITON for kernel in self.kernels)

    def kernel(self, name: str) -> Kernel:
        return next(kernel for kernel in self.kernels if kernel.id == name)
