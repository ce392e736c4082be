"""A real GPU: what CUDA and HIP have in common, and what they offer beyond the `Driver` protocol."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from ctypes import addressof, c_int64, c_void_p, create_string_buffer, sizeof
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import Any

from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import ENTRY, GpuReport
from dawn_dist.runtime.errors import DriverError, LoadError, OutOfMemoryError, ProgramError
from dawn_dist.runtime.gpu.driver import Node, TiledTensor
from dawn_dist.runtime.tensors import Array

GRAPHS_VARIABLE = "DAWN_GPU_GRAPHS"
_TENSOR_MAP_BYTES = 128
_UNTIMED = 2
"""Both vendors' flag for an event that only orders work."""


@dataclass(frozen=True)
class Card:
    number: int
    name: str
    chip: str
    """As a target spells it."""
    driver: str

    def describe(self) -> str:
        return f"{self.name} ({self.chip}), {self.driver}"


class Api(Enum):
    """The calls that take the same arguments in the same order in CUDA and in HIP, by their name in each."""

    CREATE_STREAM = "cuStreamCreate", "hipStreamCreateWithFlags"
    DESTROY_STREAM = "cuStreamDestroy", "hipStreamDestroy"
    SYNCHRONIZE_STREAM = "cuStreamSynchronize", "hipStreamSynchronize"
    SYNCHRONIZE_DEVICE = "cuCtxSynchronize", "hipDeviceSynchronize"
    ALLOCATE = "cuMemAlloc", "hipMalloc"
    FREE = "cuMemFree", "hipFree"
    LOAD_MODULE = "cuModuleLoadData", "hipModuleLoadData"
    UNLOAD_MODULE = "cuModuleUnload", "hipModuleUnload"
    GET_FUNCTION = "cuModuleGetFunction", "hipModuleGetFunction"
    UPLOAD = "cuMemcpyHtoDAsync", "hipMemcpyHtoDAsync"
    DOWNLOAD = "cuMemcpyDtoHAsync", "hipMemcpyDtoHAsync"
    COPY = "cuMemcpyDtoDAsync", "hipMemcpyDtoDAsync"
    ZERO = "cuMemsetD8Async", "hipMemsetAsync"
    LAUNCH = "cuLaunchKernel", "hipModuleLaunchKernel"
    BEGIN_CAPTURE = "cuStreamBeginCapture", "hipStreamBeginCapture"
    END_CAPTURE = "cuStreamEndCapture", "hipStreamEndCapture"
    CREATE_GRAPH = "cuGraphCreate", "hipGraphCreate"
    INSTANTIATE = "cuGraphInstantiate", "hipGraphInstantiateWithFlags"
    DESTROY_GRAPH = "cuGraphDestroy", "hipGraphDestroy"
    LAUNCH_GRAPH = "cuGraphLaunch", "hipGraphLaunch"
    DESTROY_EXECUTABLE = "cuGraphExecDestroy", "hipGraphExecDestroy"
    CREATE_EVENT = "cuEventCreate", "hipEventCreateWithFlags"
    RECORD_EVENT = "cuEventRecord", "hipEventRecord"
    WAIT_EVENT = "cuStreamWaitEvent", "hipStreamWaitEvent"
    DESTROY_EVENT = "cuEventDestroy", "hipEventDestroy"


def invoke(bindings: object, name: str, *arguments: object) -> Any:
    """The call's status, and then its results."""
    try:
        return getattr(bindings, name)(*arguments)
    except (RuntimeError, ValueError) as error:  # The driver lacks the call, or has an error that the bindings lack.
        raise DriverError(f"{name} failed: {error}") from None


def failure(name: str, status: str, text: object) -> ProgramError:
    message = f"{name} failed with {status}" + ("" if text is None else f": {text}")
    is_out_of_memory = status in ("CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory")
    return OutOfMemoryError(message) if is_out_of_memory else DriverError(message, status)


@dataclass(frozen=True)
class Function:
    module: Any
    handle: Any
    binary: bytes
    """HIP may read a module's image as late as its first launch."""
    report: GpuReport


class KernelCall:
    """A launch, with its arguments laid out as both drivers take them."""

    def __init__(self, node: Node, encode: Callable[[int, int, TiledTensor], None]) -> None:
        assert isinstance(node.function, Function)
        self.function, self.threads, self.after = node.function, node.threads, node.after
        self.grid = node.grid.blocks if node.grid else (node.blocks, 1, 1)
        # A driver reads as many bytes as each parameter has, which are the first of a little-endian word.
        self._values = values = (c_int64 * len(node.arguments))(*node.arguments)
        self._places = (c_void_p * len(values))(*range(addressof(values), addressof(values) + sizeof(values), 8))
        self.parameters = addressof(self._places)
        if node.grid and (maps := node.grid.tensor_maps):
            self._maps = create_string_buffer(_TENSOR_MAP_BYTES * (len(maps) + 1))
            first = addressof(self._maps) + -addressof(self._maps) % _TENSOR_MAP_BYTES
            for number, (place, tiled) in enumerate(maps.items()):
                self._places[place] = target = first + number * _TENSOR_MAP_BYTES
                encode(target, node.arguments[place], tiled)


class Hardware(ABC):
    """A `Driver` on one card. Any thread may use it, one at a time, and finds its own current device as it left it."""

    api_column: int
    """Which of the names in `Api` are this vendor's."""
    dlpack_type: int

    def __init__(self, card: Card, non_blocking: int, relaxed: object) -> None:
        """Takes the vendor's flag for a stream that ignores the default stream, and its relaxed mode of capture."""
        self.card = card
        self._relaxed = relaxed
        self._has_graphs = _wants_graphs()
        self._in_transit: list[Array] = []
        self._marker: Any = None
        self._current_in: set[int] = set()
        self._stream = self._call(Api.CREATE_STREAM, non_blocking)
        self.stream = int(self._stream)

    @staticmethod
    @abstractmethod
    def checked(name: str, *arguments: object) -> Any:
        """Calls the driver, and returns its result if it has one. Raises an error that names the call."""

    @abstractmethod
    def _switch(self) -> Callable[[], object]:
        """Makes this card the thread's current one, and gives what switches back."""

    @abstractmethod
    def _add_node(self, graph: Any, call: KernelCall, earlier: Sequence[Any]) -> Any:
        """A kernel node, after at least those of the `earlier` nodes that the call names."""

    @abstractmethod
    def _elapsed(self, start: Any, end: Any) -> float:
        """Milliseconds between two events."""

    def _prepare(self, function: Function) -> None:  # noqa: B027
        """Whatever a function needs before its first launch."""

    def _encode_tensor_map(self, target: int, address: int, tiled: TiledTensor) -> None:
        """Writes at `target`, on the host, the tensor map of what lies at `address`."""
        raise DriverError(f"{self.describe()} has no tensor maps")

    def current(self) -> AbstractContextManager[None]:
        return nullcontext() if threading.get_ident() in self._current_in else self._switched()

    @contextmanager
    def _switched(self) -> Iterator[None]:
        switch_back = self._switch()
        try:
            self._current_in.add(threading.get_ident())
            yield
        except BaseException:
            with suppress(ProgramError):
                switch_back()
            raise
        finally:
            self._current_in.discard(threading.get_ident())
        switch_back()

    def why_not_share(self) -> str | None:
        """Why another library in this process could not use this stream and this memory."""
        return None

    def describe(self) -> str:
        return self.card.describe()

    def allocate(self, nbytes: int) -> int:
        return int(self._call(Api.ALLOCATE, nbytes))

    def free(self, address: int) -> None:
        self._call(Api.FREE, address)

    def load(self, name: str, binary: bytes, report: GpuReport) -> object:
        try:
            with ExitStack() as undo:
                module = self._call(Api.LOAD_MODULE, binary)
                undo.callback(self._quietly, Api.UNLOAD_MODULE, module)
                function = Function(module, self._call(Api.GET_FUNCTION, module, ENTRY.encode()), binary, report)
                self._prepare(function)
                undo.pop_all()
        except DriverError as error:
            raise LoadError(f"the code of kernel {name} cannot be loaded: {error}") from None
        return function

    def unload(self, function: object) -> None:
        assert isinstance(function, Function)
        self._call(Api.UNLOAD_MODULE, function.module)

    def upload(self, address: int, source: Array) -> None:
        self._in_transit.append(source)
        self._call(Api.UPLOAD, address, source.ctypes.data, source.nbytes, self._stream)

    def download(self, target: Array, address: int) -> None:
        self._in_transit.append(target)
        self._call(Api.DOWNLOAD, target.ctypes.data, address, target.nbytes, self._stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._call(Api.COPY, target, source, nbytes, self._stream)

    def zero(self, address: int, nbytes: int) -> None:
        self._call(Api.ZERO, address, 0, nbytes, self._stream)

    def launch(self, function: object, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        self.issue(Node(function, blocks, threads, arguments))

    def issue(self, node: Node) -> None:
        self._issue(KernelCall(node, self._encode_tensor_map))

    def build_graph(self, nodes: Sequence[Node]) -> object:
        """From nodes, since any thread that waits for the whole device would spoil a stream capture."""
        calls = [KernelCall(node, self._encode_tensor_map) for node in nodes]
        if not self._has_graphs:
            return calls
        with self.current():
            return self._instantiated(self._call(Api.CREATE_GRAPH, 0), calls)

    def capture(self, record: Callable[[], None]) -> object:
        """A graph of all that is given to the stream, by other libraries too. No other thread may use the device."""
        self._call(Api.BEGIN_CAPTURE, self._stream, self._relaxed)
        try:
            record()
        except BaseException:
            with suppress(ProgramError):
                self._call(Api.DESTROY_GRAPH, self._call(Api.END_CAPTURE, self._stream))
            raise
        return self._instantiated(self._call(Api.END_CAPTURE, self._stream), ())

    def replay(self, graph: object) -> None:
        if isinstance(graph, list):
            for call in graph:
                self._issue(call)
        else:
            self._call(Api.LAUNCH_GRAPH, graph, self._stream)

    def discard(self, graph: object) -> None:
        if not isinstance(graph, list):
            self._call(Api.DESTROY_EXECUTABLE, graph)

    def synchronize(self) -> None:
        self._call(Api.SYNCHRONIZE_STREAM, self._stream)
        self._in_transit.clear()

    def follow(self, stream: int) -> None:
        """Later work waits for all that another stream has been given so far."""
        if self._marker is None:
            self._marker = self._call(Api.CREATE_EVENT, _UNTIMED)
        self._call(Api.RECORD_EVENT, self._marker, stream)
        self._call(Api.WAIT_EVENT, self._stream, self._marker, 0)

    def synchronize_all(self) -> None:
        """Waits for the streams of other libraries too."""
        self._call(Api.SYNCHRONIZE_DEVICE)

    def milliseconds(self, work: Callable[[], None]) -> float:
        """How long the stream takes over what `work` gives it, by the device's own clock."""
        return self.laps([work])[0]

    def laps(self, works: Sequence[Callable[[], None]], lead: Callable[[], None] = lambda: None) -> list[float]:
        """The milliseconds of each of `works`, with no wait between them. What `lead` gives goes first, untimed."""
        with ExitStack() as stack:
            events = []
            for _ in range(len(works) + 1):
                events.append(self._call(Api.CREATE_EVENT, 0))
                stack.callback(self._quietly, Api.DESTROY_EVENT, events[-1])
            try:
                for work, event in zip((lead, *works), events, strict=True):
                    work()
                    self._call(Api.RECORD_EVENT, event, self._stream)
                self.synchronize()
            except BaseException:
                self._quietly(Api.SYNCHRONIZE_STREAM, self._stream)
                raise
            return [self._elapsed(*pair) for pair in pairwise(events)]

    def close(self) -> None:
        if self._marker is not None:
            self._quietly(Api.DESTROY_EVENT, self._marker)
        self._call(Api.DESTROY_STREAM, self._stream)

    def _issue(self, call: KernelCall) -> None:
        geometry = *call.grid, call.threads, 1, 1, call.function.report.dynamic_shared
        self._call(Api.LAUNCH, call.function.handle, *geometry, self._stream, call.parameters, 0)

    def _instantiated(self, graph: Any, calls: Sequence[KernelCall]) -> object:
        """Adds the calls to the graph, and destroys it once it has an executable."""
        with ExitStack() as undo:
            undo.callback(self._quietly, Api.DESTROY_GRAPH, graph)
            added: list[Any] = []
            for call in calls:
                added.append(self._add_node(graph, call, added))
            executable = self._call(Api.INSTANTIATE, graph, 0)
            undo.pop_all()
            undo.callback(self._quietly, Api.DESTROY_EXECUTABLE, executable)
            self._call(Api.DESTROY_GRAPH, graph)
            undo.pop_all()
        return executable

    def _call(self, call: Api | str, *arguments: object) -> Any:
        name = call if isinstance(call, str) else call.value[self.api_column]
        if threading.get_ident() in self._current_in:
            return self.checked(name, *arguments)
        with self._switched():
            return self.checked(name, *arguments)

    def _quietly(self, call: Api, *arguments: object) -> None:
        """For tidying up, where a second error would hide the first."""
        with suppress(ProgramError):
            self._call(call, *arguments)


def _wants_graphs() -> bool:
    if (setting := os.environ.get(GRAPHS_VARIABLE) or "1") not in ("0", "1"):
        raise UsageError(f"{GRAPHS_VARIABLE} must be 0 or 1, not {setting!r}")
    return setting == "1"
