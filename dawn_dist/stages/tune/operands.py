"""The integers that a model gives a Triton kernel. Seeded ones could be indices out of range, or a held lock."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from dawn_dist.plan.binaries import GpuReport
from dawn_dist.plan.launches import Launch
from dawn_dist.plan.model import Digest, Example
from dawn_dist.plan.program import Linked
from dawn_dist.plan.tuning import detached
from dawn_dist.runtime.gpu.driver import Driver, GridDriver, Node
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.tensors import Array
from dawn_dist.stages.verify.views import View


def views_of(launch: Launch) -> list[View]:
    """A Triton launch has no dynamic size."""
    given = ((each.dtype, each.shape, each.strides) for each in (*launch.reads, *launch.writes))
    return [View(dtype, cast(tuple[int, ...], shape), cast(tuple[int, ...], steps)) for dtype, shape, steps in given]


def integers(
    linked: Linked, launches: Sequence[Launch], example: Example, read: Callable[[Digest], bytes], driver: Driver
) -> dict[Launch, dict[int, Array]]:
    """Runs the example, and closes `driver`. `launches` are all of one kernel's, in order.

    Gives the bytes of each integer view, by its place, as the first launch of each form found them.
    """
    recorder = _Recorder(driver, launches)
    with Program(linked, read, driver=cast(Driver, recorder)) as program:
        program(*read_tensors(example.inputs, read))
    return recorder.found


class _Recorder:
    """A driver that issues a graph's launches one at a time, so that it can look at memory between them."""

    def __init__(self, driver: Driver, launches: Sequence[Launch]) -> None:
        self._driver, self._kernel, self._pending = driver, launches[0].kernel, iter(launches)
        self._function: object = None
        self.found: dict[Launch, dict[int, Array]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def load(self, name: str, binary: bytes, report: GpuReport) -> object:
        function = self._driver.load(name, binary, report)
        self._function = function if name == self._kernel else self._function
        return function

    def build_graph(self, nodes: Sequence[Node]) -> object:
        return list(nodes)

    def replay(self, graph: object) -> None:
        for node in cast(list[Node], graph):
            self.issue(node)

    def discard(self, graph: object) -> None:
        """The device holds nothing of a list."""

    def issue(self, node: Node) -> None:
        launch = next(self._pending, None) if node.function is self._function else None
        if launch and detached(launch) not in self.found:
            pointers = {each.view: word for each, word in zip(launch.parameters, node.arguments, strict=True)}
            views = enumerate(views_of(launch))
            copies = {place: np.empty(view.nbytes, np.uint8) for place, view in views if not view.dtype.is_float}
            for place, array in copies.items():
                self._driver.download(array, pointers[place])
            self._driver.synchronize()
            self.found[detached(launch)] = copies
        cast(GridDriver, self._driver).issue(node)
