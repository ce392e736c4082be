"""What the simulator catches, and how it says so."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from dawn_dist.runtime.errors import ProgramError
from dawn_dist.simulator.limits import MAX_BARRIERS, MAX_COPIES, MAX_MBARRIERS
from dawn_dist.simulator.regions import Memory


class Violation(IntEnum):
    OUT_OF_BOUNDS = auto()
    MISALIGNED = auto()
    WRONG_SPACE = auto()
    READ_ONLY = auto()
    NEVER_WRITTEN = auto()
    READ_AFTER_WRITE = auto()
    WRITE_AFTER_READ = auto()
    WRITE_AFTER_WRITE = auto()
    READ_IN_FLIGHT = auto()
    WRITE_IN_FLIGHT = auto()
    NO_RELEASE = auto()
    NO_ACQUIRE = auto()
    NO_PROXY_FENCE = auto()
    SOURCE_TOO_LONG = auto()
    DIVERGENCE = auto()
    PARTIAL_WARP = auto()
    UNDEFINED_DIVISION = auto()
    TRAP = auto()
    UNMODELLED = auto()
    UNMODELLED_OPERAND = auto()
    TOO_MANY_BARRIERS = auto()
    TOO_MANY_COPIES = auto()
    SOURCE_IN_FLIGHT = auto()
    OPERAND_IN_FLIGHT = auto()
    ACCUMULATOR_IN_FLIGHT = auto()
    UNFINISHED_STORE = auto()
    NO_MBARRIER_WAIT = auto()
    NO_WGMMA_FENCE = auto()
    NOT_AN_MBARRIER = auto()
    TOO_MANY_MBARRIERS = auto()
    TOO_MANY_ARRIVALS = auto()
    BARRIER_COUNTS_DIFFER = auto()
    DEADLOCK = auto()
    WRONG_TENSOR_MAP = auto()
    WRONG_WAVE_SIZE = auto()
    UNCERTAIN_RANGE = auto()


_RACE = "a race on shared memory"
_MESSAGES = {
    Violation.OUT_OF_BOUNDS: "an access is out of bounds: {place}",
    Violation.MISALIGNED: "an access is not aligned to the {c} bytes that it claims: {place}",
    Violation.WRONG_SPACE: "a pointer to address space {c} leads into another: {place}",
    Violation.READ_ONLY: "it writes what it may only read: {place}",
    Violation.NEVER_WRITTEN: "shared memory is read that was never written: {place}",
    Violation.READ_AFTER_WRITE: _RACE + ": it reads what {other} wrote, with no barrier between: {place}",
    Violation.WRITE_AFTER_READ: _RACE + ": it overwrites what {other} read, with no barrier between: {place}",
    Violation.WRITE_AFTER_WRITE: _RACE + ": it overwrites what {other} wrote, with no barrier between: {place}",
    Violation.READ_IN_FLIGHT: "it reads the target of thread {c}'s asynchronous copy before the wait: {place}",
    Violation.WRITE_IN_FLIGHT: "it writes the target of thread {c}'s asynchronous copy before the wait: {place}",
    Violation.NO_RELEASE: "it reaches a barrier with no release fence since its last access to shared memory",
    Violation.NO_ACQUIRE: "it touches shared memory with no acquire fence since the last barrier: {place}",
    Violation.NO_PROXY_FENCE: "wgmma or TMA reads what thread {c} wrote, with no proxy fence between: {place}",
    Violation.SOURCE_TOO_LONG: "an asynchronous copy of {b} bytes is given a source of {a}",
    Violation.DIVERGENCE: "not all threads reach a barrier or a warp-wide instruction: thread {a} {elsewhere}",
    Violation.PARTIAL_WARP: "a warp-wide instruction needs {b} threads, and the block leaves this warp only {a}",
    Violation.UNDEFINED_DIVISION: "an integer division is by zero, or overflows",
    Violation.TRAP: "it reaches a trap, or code that is marked unreachable",
    Violation.UNMODELLED_OPERAND: "the simulator does not model this value of operand {a}",
    Violation.TOO_MANY_BARRIERS: f"the block reaches the simulator's limit of {MAX_BARRIERS:,} barriers",
    Violation.TOO_MANY_COPIES: f"it passes the simulator's limit of {MAX_COPIES} copies or operands in flight",
    Violation.SOURCE_IN_FLIGHT: "it writes the source of thread {c}'s TMA store before the wait: {place}",
    Violation.OPERAND_IN_FLIGHT: "an operand of its wgmma was overwritten before the wait: {place}",
    Violation.ACCUMULATOR_IN_FLIGHT: "it uses the accumulators of a wgmma before the wait",
    Violation.UNFINISHED_STORE: "it ends before the wait for its TMA store",
    Violation.NO_MBARRIER_WAIT: "it touches the target of a TMA load before the wait for its mbarrier: {place}",
    Violation.NO_WGMMA_FENCE: "no wgmma.fence comes before its first wgmma",
    Violation.NOT_AN_MBARRIER: "an mbarrier was never initialised, or is no longer valid: {place}",
    Violation.TOO_MANY_MBARRIERS: f"the block passes the simulator's limit of {MAX_MBARRIERS} mbarriers",
    Violation.TOO_MANY_ARRIVALS: "an mbarrier's phase gets more than the {a} arrivals that it expects",
    Violation.BARRIER_COUNTS_DIFFER: "it expects {a} threads at a barrier where others expect {b}",
    Violation.DEADLOCK: "a deadlock: it waits for a barrier that nothing can complete",
    Violation.WRONG_TENSOR_MAP: "a TMA copy is given something other than a tensor map of rank {a}",
    Violation.WRONG_WAVE_SIZE: "the instruction is for waves of {a}, which this chip does not have",
    Violation.UNCERTAIN_RANGE: "chips differ on whether {b} bytes at offset {a} are in a buffer of {c}",
}


@dataclass(frozen=True)
class Site:
    """One line of a kernel's LLVM IR."""

    text: str
    position: int | None
    """In the kernel, from the line table."""

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 160 else self.text[:157] + "..."
        return f"at position {self.position}, `{text}`" if self.position else f"at `{text}`"


class SimulatorError(ProgramError):
    """The simulator was given a kernel that it cannot read, or a call that a driver would refuse."""


class ViolationError(SimulatorError):
    """A kernel did what a GPU leaves undefined, or what the simulator does not model."""

    def __init__(
        self, violation: Violation, what: str, kernel: str, site: Site, block: int | None = None, thread: int = 0
    ) -> None:
        running = "" if block is None else f", block {block}, thread {thread}"
        super().__init__(f"kernel {kernel}{running}: {what}; {site}")
        self.violation, self.kernel, self.position = violation, kernel, site.position
        self.block, self.thread = block, None if block is None else thread


def explain(report: Sequence[int], kernel: str, block: int, sites: Sequence[Site], memory: Memory) -> ViolationError:
    """`report` is a `%Report` of threads.ll. Sites count from 1."""
    code, thread, site, a, b, c = report
    violation = Violation(code)
    what = _MESSAGES[violation].format(
        a=a,
        b=b,
        c=c,
        place=describe_access(memory, a, b),
        other="another thread" if c == thread else f"thread {c}",
        elsewhere=f"waits {sites[b - 1]}" if violation is Violation.DIVERGENCE and b else "has ended",
    )
    return ViolationError(violation, what, kernel, sites[site - 1] if site else Site("ret void", None), block, thread)


def describe_access(memory: Memory, address: int, nbytes: int) -> str:
    if not (region := memory.near(address)):
        return f"{nbytes} bytes at {address:#x}, where nothing is allocated"
    return f"{nbytes} bytes at offset {address - region.start} of {region.name}, which has {region.nbytes}"
