"""Refuses memory that this process could never be given.

Linux grants more than it has, and takes no account of a cgroup's limit. It kills the process that touches the pages.
"""

import math
from contextlib import suppress
from pathlib import Path

from dawn_dist.runtime import host
from dawn_dist.runtime.errors import OutOfMemoryError

_UNQUESTIONED = 64 << 20
"""Less than any process needs to load a program, and not worth the reading of several files."""


def limit(root: Path = Path("/")) -> float:
    """Bytes of memory, within the cgroup's quota, and of swap. Other processes may be using some."""
    machine = {"MemTotal": math.inf, "SwapTotal": 0}
    with suppress(OSError):
        for line in (root / "proc/meminfo").read_text().splitlines():
            if (name := line.partition(":")[0]) in machine:
                machine[name] = int(line.split()[1]) * 1024
    return min(machine["MemTotal"], host.memory_quota(root) or math.inf) + machine["SwapTotal"]


def require(nbytes: int) -> None:
    if nbytes > _UNQUESTIONED and nbytes > (most := limit()):
        raise OutOfMemoryError(f"it needs {nbytes:,} bytes of memory, and this process can have at most {most:,}")
