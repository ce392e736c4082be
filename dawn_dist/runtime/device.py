"""What a program asks of the device that runs it.

The program checks inputs, binds dimensions and explains faults. A device owns code, memory and the running of
launches, and releases them when it and its calls are no longer referred to.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

from dawn_dist.errors import UsageError
from dawn_dist.plan.model import Digest, TensorSpec
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import host
from dawn_dist.runtime.conditions import Conditions
from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.gpu import dlpack, vendors
from dawn_dist.runtime.gpu.driver import Driver
from dawn_dist.runtime.gpu.executable import GpuExecutable
from dawn_dist.runtime.inputs import Input
from dawn_dist.runtime.validation import Sizes

Call: TypeAlias = Callable[[Sequence[Input]], Sequence[object]]
"""Runs the `call` launches on checked inputs, or raises `LaunchFailedError`. Several threads may use it at once."""


class Executable(Protocol):
    """A program on its device, with its `load` launches done."""

    def borrow(self, spec: TensorSpec, value: object, place: tuple[int, int]) -> dlpack.DeviceView:
        """Checks an input that is not on the host, or refuses it."""

    def prepare(self, sizes: Sizes) -> Call:
        """Does all the work that depends on the dimensions alone."""

    def time_launches(self, sizes: Sizes, inputs: Sequence[Input]) -> list[float]:
        """Makes a call, and returns the seconds of each of its launches."""

    def close(self) -> None:
        """Releases now whatever should not wait for the last reference to go."""


@runtime_checkable
class Measuring(Protocol):
    """An executable whose sizes may depend on data."""

    def measure(self, sizes: Sizes, inputs: Sequence[Input]) -> Sizes:
        """All the sizes of a call, which is made if some depend on data."""


def load(
    linked: Linked,
    read: Callable[[Digest], bytes],
    conditions: Conditions,
    threads: int,
    driver: Driver | None,
    number: int | None,
    outputs_on_device: bool,
) -> Executable:
    if number is not None and (isinstance(number, bool) or not isinstance(number, int) or number < 0):
        raise UsageError(f"device must be a GPU's number, counted from 0, not {number!r}")
    if linked.target.kind == "cpu":
        if driver is not None or number is not None or outputs_on_device:
            raise UsageError("the program is for a CPU, so it takes no device, driver or outputs_on_device")
        if reason := host.why_not(linked.target):
            raise LoadError(f"the program cannot run here: {reason}")
        # It loads llvmlite, which a machine that runs only GPU programs need not have.
        from dawn_dist.runtime.cpu.executable import CpuExecutable

        return CpuExecutable(linked, read, conditions, threads)
    if driver is None:
        if isinstance(card := vendors.find(linked.target, number), str):
            raise LoadError(f"the program cannot run here: {card}")
        driver = vendors.connect(linked.target, card)
    elif number is not None:
        raise UsageError("a program that is given its driver takes no device")
    return GpuExecutable(linked, read, driver, outputs_on_device=outputs_on_device)
