"""A launch of a Triton kernel, as it travels from `import` to `partition` in the model's IR."""

from dataclasses import dataclass

from dawn_dist.plan.launches import Parameter

COMPILER, TRITON = "compiler", "triton"
"""The option, and its value, with which a kernel's stages hand it to Triton."""

CONFIGURATION = "partition.configuration"
"""The input of `schedule` with the TTIR of the configuration that its option `tile` names."""


@dataclass(frozen=True)
class Alternative:
    """A configuration of `@triton.autotune` after the first. Its text has the positions of the first one's ops."""

    name: str
    text: str = ""
    grid: tuple[int, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    dropped: str | None = None
    """Why it has no text."""


@dataclass(frozen=True)
class TritonCall:
    """Its operands are dense. Those that it writes come last, and its results are their new values."""

    name: str
    text: str
    """The kernel's TTIR, the same for every target."""
    grid: tuple[int, ...]
    parameters: tuple[Parameter, ...]
    """A tensor descriptor is one, with a `shape`."""
    ops: tuple[int, ...]
    """The id of the op at each position."""
    alternatives: tuple[Alternative, ...] = ()
