"""AMD's HIP, through `rocm-bindings-hip`. Import this only where HIP is installed."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_void_p
from functools import partial
from typing import Any

from rocm.bindings import hip
from rocm.bindings.util import paths

from dawn_dist.runtime.errors import DriverError
from dawn_dist.runtime.gpu import dlpack, hip_library
from dawn_dist.runtime.gpu.hardware import Card, Hardware, KernelCall, failure, invoke

_REDIRECTING = threading.Lock()


def checked(name: str, *arguments: object) -> Any:
    status, *results = invoke(hip, name, *arguments)
    if status != hip.hipError_t.hipSuccess:
        # HIP keeps a thread's last error, and PyTorch would take it for its own after its next launch.
        invoke(hip, "hipGetLastError")
        raise failure(name, status.name, invoke(hip, "hipGetErrorString", status)[1])
    return results[0] if results else None


@contextmanager
def _preferring(library: str | None) -> Iterator[None]:
    """The bindings ask this function for HIP's path at their first call, and have no setting for it."""
    with _REDIRECTING:
        own = paths.get_library_path
        if library:
            paths.get_library_path = lambda _: os.fsencode(library)
        try:
            yield
        finally:
            paths.get_library_path = own


def cards() -> list[Card]:
    try:
        with _preferring(hip_library.shared()):
            # This starts HIP too. `hipInit` would call the lack of a device an invalid device.
            count = checked("hipGetDeviceCount")
    except DriverError as error:
        if error.code == "hipErrorNoDevice":
            return []
        raise
    version = checked("hipRuntimeGetVersion")
    release = f"HIP {version // 10_000_000}.{version // 100_000 % 100}.{version % 100_000}"
    found = []
    for number in range(count):
        properties = checked("hipGetDeviceProperties", number)
        # The chip is followed by its modes, as in gfx90a:sramecc+:xnack-. Some releases leave the name empty.
        found.append(Card(number, properties.name or "AMD GPU", properties.gcnArchName.partition(":")[0], release))
    return found


class Device(Hardware):
    api_column = 1
    dlpack_type = dlpack.ROCM
    checked = staticmethod(checked)

    def __init__(self, card: Card) -> None:
        super().__init__(card, hip.hipStreamNonBlocking, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        self._alone = False

    def _switch(self) -> Callable[[], object]:
        if (before := checked("hipGetDevice")) == self.card.number:
            return lambda: None
        checked("hipSetDevice", self.card.number)
        return partial(checked, "hipSetDevice", before)

    def _add_node(self, graph: Any, call: KernelCall, earlier: Sequence[Any]) -> Any:
        """In a chain, since HIP gives a graph's branches streams of their own, at a cost that nobody has measured."""
        launch: Any = hip.hipKernelNodeParams()  # type: ignore[no-untyped-call]
        launch.func, launch.kernelParams = int(call.function.handle), call.parameters
        launch.gridDim.x, launch.gridDim.y, launch.gridDim.z = call.grid
        launch.blockDim.x, launch.blockDim.y, launch.blockDim.z = call.threads, 1, 1
        launch.sharedMemBytes = call.function.report.dynamic_shared
        before = c_void_p(int(earlier[-1]) if earlier else None)
        return self._call("hipGraphAddKernelNode", graph, addressof(before), len(earlier[-1:]), launch)

    def _elapsed(self, start: Any, end: Any) -> float:
        return float(self._call("hipEventElapsedTime", start, end))

    def why_not_share(self) -> str | None:
        """A wheel may bring a HIP of its own, to which this stream is a stray pointer. Looks until it finds one HIP."""
        if not self._alone:
            copies = hip_library.loaded()
            if len(copies) > 1:
                return (
                    f"this process has more than one copy of HIP ({', '.join(copies)}); "
                    "make both libraries load the same one, or pass arrays on the host"
                )
            self._alone = True
        return None
