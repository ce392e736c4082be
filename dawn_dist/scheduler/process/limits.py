"""How much time and memory a stage may take, and how much it is taking."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from dawn_dist.artifacts.runs import ModelRequest, RunOptions
from dawn_dist.runtime import host


@dataclass(frozen=True)
class Limits:
    seconds: float = 3600
    """The default has to cover the download of a large checkpoint."""
    memory: int | None = None
    """Resident bytes. The default is four fifths of the machine's."""

    @property
    def memory_here(self) -> int:
        return self.memory or _machine_memory() * 4 // 5


def by_stage(order: RunOptions, model: ModelRequest) -> dict[str, Limits]:
    seconds, memory = model.time_limits | order.time_limits, model.memory_limits | order.memory_limits
    return {stage: Limits(seconds.get(stage, Limits.seconds), memory.get(stage)) for stage in {**seconds, **memory}}


def resident(pid: int) -> int:
    """Of a process and its descendants. RLIMIT_AS cannot do this job: PyTorch reserves far more than it touches."""
    total = 0
    for member in _family(pid):
        with suppress(psutil.Error):
            total += psutil.Process(member).memory_info().rss
    return total


def _family(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError, psutil.Error):
        # psutil reads every process of the machine to find these, so it is only for kernels that do not list them.
        if listings := list(Path(f"/proc/{pid}/task").glob("*/children")):
            for child in " ".join(listing.read_text() for listing in listings).split():
                yield from _family(int(child))
        else:
            yield from (child.pid for child in psutil.Process(pid).children(recursive=True))


@cache
def _machine_memory() -> int:
    total: int = psutil.virtual_memory().total
    return min(total, host.memory_quota() or total)
