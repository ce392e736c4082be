"""The program: a plan, with all the code and data that it names."""

from collections.abc import Mapping
from dataclasses import dataclass

from dawn_dist.plan.binaries import KernelReport, Target
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import Digest

VERSION = 3
"""Covers these records, the calling conventions of kernels and the pool, and the exported file."""


@dataclass(frozen=True)
class LinkedKernel:
    binary: Digest
    report: KernelReport


@dataclass(frozen=True)
class Linked:
    version: int
    target: Target
    plan: Plan
    kernels: Mapping[str, LinkedKernel]
    """By id, one for each kernel of the plan."""
    pool: Digest | None
    """The object that runs launches on a CPU's threads."""
    weights: tuple[Digest, ...]
    """One for each weight of the signature."""
    ops: Digest
    """The model's `OpTable`, through which a fault names its op."""

    def blobs(self) -> tuple[Digest, ...]:
        """Every blob that loading may read, once each."""
        binaries = (kernel.binary for kernel in self.kernels.values())
        return tuple(dict.fromkeys(filter(None, (self.ops, self.pool, *binaries, *self.weights))))
