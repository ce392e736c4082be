"""Facts about the machine that this process runs on."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target

if TYPE_CHECKING:
    from dawn_dist.runtime.gpu.hardware import Card

MAX_THREADS = 1024
SIMULATOR = "the simulator"


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def features() -> frozenset[str]:
    """LLVM's names for the instructions that both the CPU and the operating system support."""
    # Loading LLVM is slow, and commands that only read a store import this module.
    import llvmlite.binding as llvm

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def threads(requested: int | None = None) -> int:
    """`requested`, or else `DAWN_THREADS`, or else as many CPUs as affinity and cgroup quotas allow."""
    if requested is not None:
        return _thread_count("threads", requested)
    if setting := os.environ.get("DAWN_THREADS", "").strip():
        return _thread_count("DAWN_THREADS", int(setting) if setting.isdecimal() else setting)
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, cpu_quota() or allowed, MAX_THREADS)


def cpu_quota(root: Path = Path("/")) -> int | None:
    """Whole CPUs in the tightest quota over this process. Rounding up would get every thread throttled."""
    quotas = []
    for folder in _cgroups(root, "cpu"):
        with suppress(OSError, ValueError, ZeroDivisionError):
            version_2 = (folder / "cpu.max").exists()
            files = ["cpu.max"] if version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = " ".join((folder / name).read_text() for name in files).split()
            if quota not in ("max", "-1"):
                quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=None)


def memory_quota(root: Path = Path("/")) -> int | None:
    """Bytes in the tightest limit over this process."""
    quotas = []
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                quotas.append(int((folder / name).read_text()))
    return min(quotas, default=None)


def describe(count: int | None = None, name: str | None = None) -> str:
    """The hardware that a measurement holds for: that many threads of that processor, by default this machine's."""
    count = threads(count)
    return f"{name or processor()}, {count} thread{'' if count == 1 else 's'}"


def describe_for(target: Target | None, count: int | None = None) -> str:
    """What a `verify` of `target` measures here: the CPU, the GPU, or the simulator where there is no such GPU."""
    if target is None or target.kind == "cpu":
        return describe(count)
    card = _card(target)
    return SIMULATOR if isinstance(card, str) else card.describe()


def why_not(target: Target) -> str | None:
    """Why this machine cannot run code for `target`, or None if it can."""
    if target.kind != "cpu":
        return card if isinstance(card := _card(target), str) else None
    if sys.platform != "linux":
        return f"it is built for Linux, and this machine runs {platform.system()}"
    if (wanted := target.triple.partition("-")[0]) != architecture():
        return f"it is built for {wanted}, and this machine is {architecture()}"
    if missing := sorted(set(target.features) - features()):
        return f"it is built for {target.chip}, and this machine's CPU lacks {', '.join(missing)}"
    return None


def _card(target: Target) -> "Card | str":
    # This loads numpy, which a run for a CPU does not need in its driver.
    from dawn_dist.runtime.gpu import vendors

    return vendors.find(target)


def _thread_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_THREADS:
        raise UsageError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {value!r}")
    return value


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors. A container sees only some of them."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                # Version 1 mounts controllers that go together as `cpu,cpuacct`, and may not link `cpu` to that.
                mounts = {controller, controllers, ",".join(reversed(controllers.split(",")))} if controllers else {""}
                group = PurePosixPath(path.lstrip("/"))
                yield from (
                    root / "sys/fs/cgroup" / mount / part for mount in mounts for part in (group, *group.parents)
                )


@cache
def processor() -> str:
    fields: dict[str, str] = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    # AArch64 has no model name, and virtual machines give one name to several generations.
    numbers = (
        f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields
    )
    name = ", ".join(filter(None, (fields.get("model name"), *numbers))) or "unknown CPU"
    return f"{name} ({architecture()})"
