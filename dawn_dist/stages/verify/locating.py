"""Finds the first kernel of a CPU's program whose result is not that of its own Linalg on the general path.

Both get the same inputs at every launch, so an error is blamed where it is made, and not where it has grown.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dawn_dist.plan.launches import Argument, Launch, Space
from dawn_dist.plan.model import Example, Reference
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import inputs, loading
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes
from dawn_dist.stages.contract import Blobs
from dawn_dist.stages.verify import host_kernels, views
from dawn_dist.stages.verify.host_kernels import Loaded
from dawn_dist.stages.verify.views import View


@dataclass(frozen=True)
class Divergence:
    launch: Launch
    what: str


def first(
    linked: Linked, linalg: Mapping[str, str], reference: Reference, blobs: Blobs, tolerance: float
) -> Divergence | None:
    """The general path is slow, so each kernel's first launch at each size is tried before all the others are."""
    code = {name: Loaded(kernel.report, blobs.get(kernel.binary)) for name, kernel in linked.kernels.items()}
    checked: set[tuple[int, int]] = set()
    for is_thorough in (False, True):
        seen = set()
        for index, example in enumerate(reference.examples):
            memory = _Memory(linked, example, blobs)
            for number, launch in enumerate((*linked.plan.load, *linked.plan.call)):
                if memory.sizes.skips(launch):
                    continue
                dims = tuple(memory.sizes[size] for size in launch.dims)
                buffers = [memory.starting_at(view) for view in (*launch.reads, *launch.writes)]
                if status := code[launch.kernel].run(buffers, dims):
                    return Divergence(launch, f"a check in it fails with status {status}")
                if (index, number) not in checked and (is_thorough or (launch.kernel, dims) not in seen):
                    checked.add((index, number))
                    seen.add((launch.kernel, dims))
                    if what := difference(linalg[launch.kernel], buffers, dims, tolerance):
                        return Divergence(launch, what)
                if launch.measures:
                    count = int(buffers[-1][:8].view(np.int64)[0])
                    memory.sizes = Sizes({**memory.sizes.dimensions, launch.measures.dimension: count})
    return None


def difference(text: str, buffers: list[Array], dims: tuple[int, ...], tolerance: float) -> str | None:
    kernel = host_kernels.read(text)
    count = len(kernel.signature.reads)
    results = [View.of(memory, dims) for memory in kernel.signature.writes]
    expected = [np.zeros(view.nbytes, np.uint8) for view in results]
    if status := host_kernels.run(text, [*buffers[:count], *expected], dims, general=True):
        return f"it passes a check that fails on the general path with status {status}"
    for view, got, wanted in zip(results, buffers[count:], expected, strict=True):
        sides = (view.numbers(np.ascontiguousarray(view.over(data[: view.nbytes]))) for data in (got, wanted))
        if view.nbytes and (found := views.mismatch(kernel, next(sides), next(sides), tolerance)):
            return found
    return None


class _Memory:
    def __init__(self, linked: Linked, example: Example, blobs: Blobs) -> None:
        self._linked, self._blobs = linked, blobs
        self._inputs = read_tensors(example.inputs, blobs.get)
        self.sizes = Sizes(inputs.bind(linked.plan.signature, tuple(array.shape for array in self._inputs)))
        self._buffers: dict[int, Array] = {}

    def starting_at(self, view: Argument) -> Array:
        if view.buffer not in self._buffers:
            buffer = self._linked.plan.buffers[view.buffer]
            if buffer.space is Space.WEIGHT:
                made = loading.weight(self._linked, view.buffer, self._blobs.get)
            elif buffer.space is Space.INPUT:
                made = np.frombuffer(self._inputs[buffer.slot or 0].tobytes(), np.uint8)
            else:
                made = np.zeros(self.sizes[buffer.nbytes], np.uint8)
            self._buffers[view.buffer] = made
        return self._buffers[view.buffer][self.sizes[view.offset] * view.dtype.itemsize :]
