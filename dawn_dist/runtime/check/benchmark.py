"""Times each of a program's contractions alone, and the vendor's library on the same matmul."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from dawn_dist.plan.launches import Launch
from dawn_dist.plan.model import Digest, DType
from dawn_dist.plan.program import Linked
from dawn_dist.runtime.check import blas, matmuls, seeded
from dawn_dist.runtime.check.matmuls import Matmul
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.runtime.gpu.hardware import Hardware
from dawn_dist.runtime.gpu.launches import Launches
from dawn_dist.runtime.gpu.resources import Resources
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes

# Both sides run from a graph of this many launches, or Python's own time would decide the small matmuls.
REPEATS, ROUNDS = 20, 5
_NOISE = 1 << 20


@dataclass(frozen=True)
class Timed:
    kernel: str
    launches: int
    """In one call of the program."""
    product: Matmul | None
    microseconds: float
    library_microseconds: float | None
    note: str | None
    """Why the library has no time."""


def time_matmuls(linked: Linked, read: Callable[[Digest], bytes], sizes: Sizes, hardware: Hardware) -> list[Timed]:
    """Times each distinct matmul of a program against the vendor's BLAS, and then closes `hardware`."""
    alike: dict[object, list[Launch]] = {}
    for launch in matmuls.contractions(linked.plan):
        if Launches(linked, [launch], sizes):
            alike.setdefault((launch.kernel, *(sizes[dim] for dim in launch.dims)), []).append(launch)
    results = []
    with ExitStack() as stack:
        resources = Resources(hardware)
        stack.callback(resources.close)
        stack.enter_context(resources.held())
        timer = _Timer(resources, hardware)
        library = timer.open(blas.LIBRARIES[linked.target.kind], stack)
        for launch, *others in alike.values():
            function = resources.load(launch.kernel, linked.kernels[launch.kernel], read)
            ours = timer.time_kernel(linked, launch, sizes, function)
            matmul = matmuls.recognise(launch, sizes)
            theirs = timer.time_library(library, matmul) if matmul else "not a plain matmul"
            outcome = (None, theirs) if isinstance(theirs, str) else (theirs, None)
            results.append(Timed(launch.kernel, 1 + len(others), matmul, ours, *outcome))
    return results


class _Timer:
    def __init__(self, resources: Resources, hardware: Hardware) -> None:
        self._resources, self._hardware = resources, hardware

    def open(self, kind: type[blas.Blas], stack: ExitStack) -> blas.Blas | str:
        if isinstance(library := blas.load(kind), str):
            return library
        try:
            handle = kind(library, self._hardware)
            stack.callback(_close, handle)
            handle.configure(self._resources.allocate(blas.WORKSPACE))
        except ProgramError as error:
            return str(error)
        return handle

    def time_kernel(self, linked: Linked, launch: Launch, sizes: Sizes, function: object) -> float:
        launches = Launches(linked, [launch], sizes)
        types = {view.buffer: view.dtype for view in (*launch.writes, *launch.reads)}
        wanted = {buffer: (sizes[linked.plan.buffers[buffer].nbytes], dtype) for buffer, dtype in types.items()}
        wanted |= {buffer: (nbytes, DType.U8) for buffer, nbytes in launches.nbytes.items()}
        with self._filled(list(wanted.values())) as found:
            addresses = dict(zip(wanted, found, strict=True))
            return self._time(partial(launches.issue, self._hardware, {launch.kernel: function}, addresses))

    def time_library(self, library: blas.Blas | str, matmul: Matmul) -> float | str:
        if isinstance(library, str):
            return library
        areas = (matmul.rows * matmul.depth, matmul.depth * matmul.columns, matmul.rows * matmul.columns)
        types = (matmul.dtype, matmul.dtype, matmul.result)
        wanted = [(matmul.batch * area * dtype.itemsize, dtype) for area, dtype in zip(areas, types, strict=True)]
        try:
            with self._filled(wanted) as found:
                return self._time(partial(library.multiply, matmul, *found))
        except ProgramError as error:
            return str(error)

    def _time(self, issue: Callable[[], None]) -> float:
        """Microseconds for one launch: the median of the rounds after one that warms the device up."""

        def record() -> None:
            for _ in range(REPEATS):
                issue()

        issue()  # A library loads its kernel at first use, which it may not do during a capture.
        self._hardware.synchronize()
        graph = self._resources.keep(self._hardware.capture(record))
        rounds = [self._hardware.milliseconds(partial(self._hardware.replay, graph)) for _ in range(1 + ROUNDS)]
        self._resources.discard(graph)
        return statistics.median(rounds[1:]) * 1000 / REPEATS

    @contextmanager
    def _filled(self, wanted: list[tuple[int, DType]]) -> Iterator[list[int]]:
        """Floats are random, since a chip draws less power on zeros and so runs faster. Indices are zero.

        After an error the memory stays with the resources until they close, as work for it may be under way.
        """
        addresses = [self._resources.allocate(nbytes) for nbytes, _ in wanted]
        for address, (nbytes, dtype) in zip(addresses, wanted, strict=True):
            if dtype.is_float:
                noise = _noise(dtype)
                for start in range(0, nbytes, noise.size):
                    self._hardware.upload(address + start, noise[: nbytes - start])
            elif nbytes:
                self._hardware.zero(address, nbytes)
        yield addresses
        for address in addresses:
            self._resources.free(address)


@cache
def _noise(dtype: DType) -> Array:
    return np.frombuffer(seeded.as_bytes(seeded.operand("noise", (_NOISE,)), dtype), np.uint8)


def _close(library: blas.Blas) -> None:
    # Every time has been taken by now, and this must not hide an error that is on its way up.
    with suppress(ProgramError):
        library.close()
