"""Finds the GPU for a target. The bindings are imported only where the system has the driver's library."""

import ctypes
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

from dawn_dist import extras
from dawn_dist.plan.binaries import Target
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.runtime.gpu import hip_library
from dawn_dist.runtime.gpu.hardware import Card, Hardware


def rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm", "lib")


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _has_hip(library: str) -> bool:
    """Loads one only as the last resort, like the bindings, so that no second copy is loaded."""
    found = hip_library.shared() or importlib.util.find_spec("rocm_sdk") or (rocm_folder() / library).exists()
    return bool(found) or _loads(library)


def _runs_cubin(built: str, card: str) -> bool:
    """A cubin also runs on the later minor versions of its major version."""
    (major, minor), (has_major, has_minor) = (divmod(int(chip.removeprefix("sm_")), 10) for chip in (built, card))
    return major == has_major and minor <= has_minor


@dataclass(frozen=True)
class _Vendor:
    name: str
    library: str
    installed: Callable[[str], bool]
    bindings: str
    extra: str
    runs: Callable[[str, str], bool]


_VENDORS = {
    "cuda": _Vendor("NVIDIA", "libcuda.so.1", _loads, "cuda-bindings", "cuda-run", _runs_cubin),
    "rocm": _Vendor("AMD", hip_library.NAME, _has_hip, "rocm-bindings-hip", "rocm-run", str.__eq__),
}


def find(target: Target, number: int | None = None) -> Card | str:
    """The card with that number, or else the first that can run `target`. A string says why there is none."""
    if (vendor := _VENDORS.get(target.kind)) is None:
        return f"this runtime cannot drive a {target.kind} device"
    if isinstance(cards := _cards(target.kind), str):
        return cards
    if number is not None and number >= len(cards):
        return f"this machine has no {vendor.name} GPU {number}: it has {len(cards)}, counted from 0"
    candidates = cards if number is None else [cards[number]]
    for card in candidates:
        if vendor.runs(target.chip, card.chip):
            return card
    listed = ", ".join(f"GPU {card.number} is {card.name} ({card.chip})" for card in candidates)
    return f"it is built for {target.chip}, and on this machine {listed}"


def connect(target: Target, card: Card) -> Hardware:
    device: Hardware = _module(target.kind).Device(card)
    return device


@cache
def _cards(kind: str) -> list[Card] | str:
    vendor = _VENDORS[kind]
    if not vendor.installed(vendor.library):
        return f"this machine has no {vendor.name} driver ({vendor.library} is not found)"
    try:
        cards: list[Card] = _module(kind).cards()
    except ImportError as error:
        return f"{vendor.bindings} cannot be imported ({error}); {extras.advice(vendor.extra)}"
    except ProgramError as error:
        return f"the {vendor.name} driver of this machine does not start: {error}"
    return cards or f"this machine has the {vendor.name} driver, but no GPU is visible to it"


def _module(kind: str) -> ModuleType:
    # Import statements, which is how a stage's key finds the source that it can reach.
    if kind == "cuda":
        from dawn_dist.runtime.gpu import cuda

        return cuda
    from dawn_dist.runtime.gpu import hip

    return hip
