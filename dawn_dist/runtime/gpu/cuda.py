"""NVIDIA's driver API, through `cuda-bindings`. Import this only where the driver is installed."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from dawn_dist.runtime.errors import DriverError, ProgramError
from dawn_dist.runtime.gpu import dlpack
from dawn_dist.runtime.gpu.driver import TiledTensor
from dawn_dist.runtime.gpu.hardware import Card, Function, Hardware, KernelCall, failure, invoke

_Attribute, _Result = driver.CUdevice_attribute, driver.CUresult
_EDGE_DATA_SINCE = 12030
_MAP_ELEMENTS = {"bool": 0, "u8": 0, "i8": 0, "u16": 1, "i16": 1, "u32": 2, "i32": 3, "u64": 4, "i64": 5}
_MAP_ELEMENTS |= {"f16": 6, "f32": 7, "f64": 8, "bf16": 9}
"""`CUtensorMapDataType`."""
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2
_WRONG_MAPS_UNTIL, _SMALL_TENSOR = 13010, 128 << 10
_ADD_EDGES = "cuGraphAddDependencies_v2" if hasattr(driver, "cuGraphAddDependencies_v2") else "cuGraphAddDependencies"
"""The one that takes edge data, which lost its suffix in version 13 of the bindings."""


def checked(name: str, *arguments: object) -> Any:
    status, *results = invoke(driver, name, *arguments)
    _check(name, status)
    return results[0] if results else None


def _check(name: str, status: Any) -> None:
    if status != _Result.CUDA_SUCCESS:
        _, text = driver.cuGetErrorString(status)
        raise failure(name, status.name, text.decode(errors="replace") if text else None)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def cards() -> list[Card]:
    try:
        checked("cuInit", 0)
    except DriverError as error:
        if error.code == "CUDA_ERROR_NO_DEVICE":
            return []
        raise
    version = checked("cuDriverGetVersion")
    found = []
    for number in range(checked("cuDeviceGetCount")):
        device = checked("cuDeviceGet", number)
        name = checked("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
        major = checked("cuDeviceGetAttribute", _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = checked("cuDeviceGetAttribute", _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        found.append(Card(number, name, f"sm_{major}{minor}", f"CUDA {version // 1000}.{version % 1000 // 10}"))
    return found


class Device(Hardware):
    """Works in the card's primary context, which PyTorch and CuPy use too, so that their addresses are good here."""

    api_column = 0
    dlpack_type = dlpack.CUDA
    checked = staticmethod(checked)

    def __init__(self, card: Card) -> None:
        self._device = checked("cuDeviceGet", card.number)
        self._version = checked("cuDriverGetVersion")
        self._has_edge_data = self._version >= _EDGE_DATA_SINCE
        self._context = checked("cuDevicePrimaryCtxRetain", self._device)
        try:
            super().__init__(
                card,
                int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING),
                driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
            )
        except BaseException:
            with suppress(ProgramError):
                checked("cuDevicePrimaryCtxRelease", self._device)
            raise

    def _switch(self) -> Callable[[], object]:
        checked("cuCtxPushCurrent", self._context)
        return partial(checked, "cuCtxPopCurrent")

    def _prepare(self, function: Function) -> None:
        if nbytes := function.report.dynamic_shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function.handle, limit, nbytes)

    def _add_node(self, graph: Any, call: KernelCall, earlier: Sequence[Any]) -> Any:
        launch = driver.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.kernelParams = call.function.handle, call.parameters
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = call.grid
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = call.threads, 1, 1
        launch.sharedMemBytes = call.function.report.dynamic_shared
        before = [earlier[place] for place in call.after]
        if not (before and call.function.report.starts_early and self._has_edge_data):
            return self._call("cuGraphAddKernelNode", graph, before, len(before), launch)
        node, edge = self._call("cuGraphAddKernelNode", graph, [], 0, launch), driver.CUgraphEdgeData()
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        self._call(_ADD_EDGES, graph, before, [node] * len(before), [edge] * len(before), len(before))
        return node

    def _encode_tensor_map(self, target: int, address: int, tiled: TiledTensor) -> None:
        """The driver lists axes from the innermost, whose stride it leaves out. The bindings cannot write in place."""
        rank, strides = len(tiled.shape), [stride * tiled.dtype.itemsize for stride in tiled.strides[:-1]]
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        tensor = (
            _MAP_ELEMENTS[tiled.dtype],
            rank,
            ctypes.c_void_p(address),
            wide(*tiled.shape[::-1]),
            wide(*strides[::-1]),
        )
        box = narrow(*tiled.box.shape[::-1]), narrow(*[1] * rank)
        modes = 0, _MAP_SWIZZLES[tiled.box.swizzle], _L2_PROMOTION_128B, 0
        with self.current():
            status = _library().cuTensorMapEncodeTiled(ctypes.c_void_p(target), *tensor, *box, *modes)
        _check("cuTensorMapEncodeTiled", _Result(status))
        last = sum((size - 1) * stride for size, stride in zip(tiled.shape, tiled.strides, strict=True))
        # These drivers set a bit that is wrong for a small tensor. Triton's own launcher clears it too.
        if self._version <= _WRONG_MAPS_UNTIL and last * tiled.dtype.itemsize + 1 < _SMALL_TENSOR:
            ctypes.c_uint64.from_address(target + 8).value &= ~(1 << 21)

    def _elapsed(self, start: Any, end: Any) -> float:
        """Version 13 of the bindings asks for a form of this call that drivers before 12.8 lack."""
        events, ms = (ctypes.c_void_p(int(event)) for event in (start, end)), ctypes.c_float()
        with self.current():
            status = _library().cuEventElapsedTime(ctypes.byref(ms), *events)
        _check("cuEventElapsedTime", _Result(status))
        return ms.value

    def close(self) -> None:
        try:
            super().close()
        finally:
            checked("cuDevicePrimaryCtxRelease", self._device)
