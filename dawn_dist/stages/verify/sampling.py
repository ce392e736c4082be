"""Checks a program that is too large to simulate whole, on a few blocks of each kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from dawn_dist.plan.binaries import FAULTS, GPU_ALIGNMENT, GpuReport
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.runtime.tensors import Array
from dawn_dist.simulator import kernels
from dawn_dist.simulator.device import Simulator
from dawn_dist.stages.verify import host_kernels, views
from dawn_dist.stages.verify.grids import GridSimulator
from dawn_dist.stages.verify.host_kernels import HostKernel
from dawn_dist.stages.verify.views import View

WINDOWED_TERMS = 1 << 27
"""Past this, scalar loops take longer than compiling the part of the kernel that each sampled block wrote."""


class SampleError(ProgramError):
    def __init__(self, kernel: str, block: int | None, what: str, position: int | None = None) -> None:
        super().__init__(f"kernel {kernel}{'' if block is None else f', block {block}'}: {what}")
        self.kernel, self.what, self.position = kernel, what, position


class Sampler(GridSimulator):
    """A driver on which the CPU does every launch. The first of each kernel and shape is also sampled.

    A Triton kernel has no Linalg for the CPU to run, so it is simulated whole.
    """

    def __init__(
        self, device_ir: Mapping[str, str], chip: str, linalg: Mapping[str, str], tolerance: float, whole: bool = False
    ) -> None:
        """With `whole`, a launch's sample is all its blocks."""
        super().__init__(device_ir, chip)
        self._whole = whole
        self._fresh_device = partial(Simulator, device_ir, chip)
        self._linalg, self._tolerance = linalg, tolerance
        self.sampled: dict[tuple[str, tuple[int, ...]], int] = {}
        """How many blocks ran, for each kernel and its dimensions."""

    def load(self, name: str, binary: bytes = b"", report: GpuReport | None = None) -> object:
        super().load(name, binary)
        return name

    def _kernel(self, function: object) -> kernels.Kernel:
        return super()._kernel(super().load(str(function)))

    def launch(self, function: object, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        self._run(str(function), blocks, threads, tuple(arguments))

    def _run(self, name: str, blocks: int, threads: int, arguments: tuple[int, ...]) -> None:
        kernel = host_kernels.read(self._linalg[name])
        count = len(kernel.views)
        addresses, status, dims = arguments[:count], arguments[count + 1], arguments[count + 2 :]
        shaped = [View.of(memory, dims) for memory in kernel.views]
        buffers = [
            self.contents(address, view.nbytes) if view.nbytes else np.empty(0, np.uint8)
            for address, view in zip(addresses, shaped, strict=True)
        ]
        if fault := host_kernels.run(kernel.text, buffers, dims):
            self.upload(status, np.array([fault], np.int32))
        elif (name, dims) not in self.sampled:
            reads = buffers[: len(kernel.signature.reads)]
            scratch = self.room_from(arguments[count])
            sample = Sample(self._fresh_device(), name, kernel, dims, reads, addresses, scratch, self._tolerance)
            self.sampled[name, dims] = sample.check(blocks, threads, self._whole)


@dataclass(frozen=True)
class _Written:
    """What one block stored in one view."""

    block: int
    box: tuple[slice, ...]
    """The least that holds it all."""
    chosen: Array
    """Over the box."""
    bits: Array

    def index(self, number: int) -> list[int]:
        return [int(i) + span.start for i, span in zip(np.argwhere(self.chosen)[number], self.box, strict=True)]


class Sample:
    """One launch on a simulator of its own, where each view is an allocation that ends with its last element."""

    def __init__(
        self,
        device: Simulator,
        name: str,
        kernel: HostKernel,
        dims: Sequence[int],
        reads: Sequence[Array],
        like: Sequence[int],
        scratch: int,
        tolerance: float,
    ) -> None:
        """Each view is to be aligned `like` an address."""
        self._name, self._kernel, self._dims, self._reads, self._tolerance = name, kernel, dims, reads, tolerance
        self._device, self._function = device, device.load(name)
        self._views = [View.of(memory, dims) for memory in kernel.views]
        self._addresses = []
        for number, (view, address) in enumerate(zip(self._views, like, strict=True)):
            skipped, writable = address % GPU_ALIGNMENT, number >= len(reads)
            self._addresses.append(device.allocate_view(view.nbytes, skipped, f"argument {number}", writable=writable))
        for address, data in zip(self._addresses, reads, strict=False):
            device.upload(address, data)
        self._status = device.allocate_view(4, 0, "the status")
        device.zero(self._status, 4)
        self._arguments = [*self._addresses, device.allocate_view(scratch, 0, "the scratch"), self._status, *dims]
        self._written: dict[int, list[_Written]] = {
            number: [] for number, view in enumerate(self._views) if number >= len(reads) and view.nbytes
        }
        self._unwritten_ends = {(number, end) for number in self._written for end in (0, -1)}

    def check(self, blocks: int, threads: int, whole: bool) -> int:
        """Returns the number of blocks that ran."""
        # Exactly half way through a grid of tiles is usually on its edge.
        ran = set(range(blocks)) if whole else {0, blocks * 3 // 7, blocks - 1}
        for block in sorted(ran):
            if not self._run(block, threads) and self._written:
                raise SampleError(self._name, block, "it writes nothing")
        self._compare()
        # Comparing what was written cannot show a guard that leaves out an edge. But some block must write each end.
        for block in _from_both_ends(blocks):
            if not self._unwritten_ends:
                break
            if block not in ran:
                ran.add(block)
                self._run(block, threads, keep=False)
        for number, end in sorted(self._unwritten_ends):
            index = [size - 1 if end else 0 for size in self._views[number].shape]
            raise SampleError(self._name, None, f"no block writes element {index} of argument {number}")
        return len(ran)

    def _run(self, block: int, threads: int, *, keep: bool = True) -> bool:
        """Whether the block wrote anything."""
        self._device.launch_blocks(self._function, [block], threads, self._arguments)
        if status := int(self._device.contents(self._status, 4).view(np.int32)[0]):
            what = f"a check fails with status {status}, and passes on the CPU"
            raise SampleError(self._name, block, what, status // FAULTS)
        wrote = False
        for number, written in self._written.items():
            view, address = self._views[number], self._addresses[number]
            flags = self._device.written(address, view.nbytes)
            self._unwritten_ends -= {(number, end) for end in (0, -1) if flags[end]}
            if keep and flags.any():
                chosen = view.over(flags) != 0
                if np.count_nonzero(chosen) * view.dtype.itemsize != np.count_nonzero(flags):
                    raise SampleError(self._name, block, f"it writes between the elements of argument {number}")
                box = _box_around(chosen)
                bits = view.over(self._device.contents(address, view.nbytes))[box][chosen[box]]
                written.append(_Written(block, box, np.array(chosen[box]), bits))
                flags.fill(False)
                wrote = True
        return wrote

    def _compare(self) -> None:
        whole = None
        if self._kernel.terms(self._dims) <= WINDOWED_TERMS:
            whole = self._general_path(self._kernel.text, self._views[len(self._reads) :])
        for number, pieces in self._written.items():
            if pieces:
                view = self._views[number]
                boxes = [whole[number - len(self._reads)][p.box] if whole else self._window(view, p) for p in pieces]
                expected = np.concatenate([box[piece.chosen] for box, piece in zip(boxes, pieces, strict=True)])
                self._require_match(number, pieces, view.numbers(expected))

    def _window(self, view: View, piece: _Written) -> Array:
        shape = piece.chosen.shape
        dense = View(view.dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        return self._general_path(self._kernel.window(piece.box), [dense])[0]

    def _general_path(self, text: str, results: Sequence[View]) -> list[Array]:
        buffers = [np.zeros(view.nbytes, np.uint8) for view in results]
        if status := host_kernels.run(text, [*self._reads, *buffers], self._dims, general=True):
            raise SampleError(self._name, None, f"a check fails with status {status} on the CPU's general path alone")
        return [view.over(buffer) for view, buffer in zip(results, buffers, strict=True)]

    def _require_match(self, number: int, pieces: Sequence[_Written], expected: Array) -> None:
        """All blocks share one scale, since a block at the edge may hold a single small number."""
        got = self._views[number].numbers(np.concatenate([piece.bits for piece in pieces]))
        if not (found := views.mismatch(self._kernel, got, expected, self._tolerance)):
            return
        # The comparison saw one flat list, and a reader wants the block and the view's own index.
        head, _, rest = found.partition("] ")
        position = int(head.removeprefix("element ["))
        for piece in pieces:
            if position < piece.bits.size:
                what = f"element {piece.index(position)} of argument {number} {rest}"
                raise SampleError(self._name, piece.block, f"it differs from the CPU's general path: {what}")
            position -= piece.bits.size


def _box_around(chosen: Array) -> tuple[slice, ...]:
    where = np.argwhere(chosen)
    return tuple(slice(int(low), int(high) + 1) for low, high in zip(where.min(0), where.max(0), strict=True))


def _from_both_ends(count: int) -> Iterator[int]:
    return chain.from_iterable((count - 1 - step, step) for step in range((count + 1) // 2))
