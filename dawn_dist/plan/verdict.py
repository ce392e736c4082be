"""What `verify` found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Status(StrEnum):
    VERIFIED = "verified"
    """Ran on the real device and matched."""
    SIMULATED = "simulated"
    """Matched in the host simulator."""
    COMPILED = "compiled"
    """Built, but not run or not checked."""
    FAILED = "failed"


class Simulation(StrEnum):
    WHOLE = "whole"
    """Every block of every launch ran in the simulator."""
    SAMPLED = "sampled"
    """The plan ran on the CPU, and a few blocks of each kernel in the simulator."""


@dataclass(frozen=True)
class Latency:
    """The time of one call from Python, over `calls` calls."""

    median_ms: float
    minimum_ms: float
    maximum_ms: float
    calls: int
    threads: int


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str | None = None
    """Why it is not `verified`."""
    error: float | None = None
    """The largest error in any output, as a share of that output's largest magnitude. None where no number says it."""
    latency: Latency | None = None
    hardware: str | None = None
    """The CPU, card or simulator that ran the program."""
    simulation: Simulation | None = None
    """How much of it the simulator was to run. If it was sampled, `error` is that of the plan on the CPU."""
    kernel: str | None = None
    """Of a wrong result, the first kernel that diverges."""
    ops: tuple[int, ...] = ()
    """The ids of the ops behind the launch that diverges."""
    kernel_ms: Mapping[str, float] = field(default_factory=dict)
    """On a real device, the time of each kernel's launches in one call."""
    reference: str | None = None
    """What the outputs are held to, such as `torch 2.13.0` or `the unfused general path`."""
