"""A program loaded on a GPU, and its calls."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import Digest, TensorSpec
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import capacity, kv_caches, layout
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.runtime.gpu import arrays, constants, dlpack
from dawn_dist.runtime.gpu.arrays import Lender
from dawn_dist.runtime.gpu.driver import Driver
from dawn_dist.runtime.gpu.hardware import Hardware
from dawn_dist.runtime.gpu.launches import STATUS, Launches
from dawn_dist.runtime.gpu.resources import Resources
from dawn_dist.runtime.gpu.workspace import Workspace
from dawn_dist.runtime.inputs import Input, host_only
from dawn_dist.runtime.validation import Sizes

_ISSUE_MS = 0.1
"""A generous allowance for Python to issue one launch and one event."""
_SHORT_MS, _LEAD_LAUNCHES = 1.0, 100
"""A call this short may end before Python has issued the next, so it is repeated in a graph of this many launches."""


@dataclass(frozen=True)
class _Layout:
    """All of a call that its sizes decide."""

    key: tuple[int, ...]
    launches: Launches
    nbytes: dict[int, int]
    outputs: list[layout.Form]


class GpuExecutable:
    """Owns its driver. A graph holds addresses, so inputs are copied into the workspace and outputs out of it."""

    def __init__(
        self, linked: Linked, read: Callable[[Digest], bytes], driver: Driver, *, outputs_on_device: bool = False
    ) -> None:
        self._linked = linked
        self._hardware = hardware = driver if isinstance(driver, Hardware) else None
        self._resources = resources = Resources(driver)
        # Not at exit: a daemon thread may still be in a call, and the driver releases all of an ending process.
        weakref.finalize(self, resources.abandon).atexit = False
        try:
            with resources.held():
                self._functions = {name: resources.load(name, k, read) for name, k in linked.kernels.items()}
                addresses = constants.load(linked, read, resources, self._functions, together=hardware is not None)
        except BaseException:
            resources.abandon()
            raise
        self._workspace = Workspace(resources, addresses)
        self._inputs = layout.slots(linked.plan, Space.INPUT)
        self._outputs = [buffer for _, buffer in layout.slots(linked.plan, Space.OUTPUT)]
        self._lenders = [Lender(resources, hardware) for _ in self._outputs] if outputs_on_device else []
        self._appends = {append.output: append for append in linked.plan.appends}

    def borrow(self, spec: TensorSpec, value: object, place: tuple[int, int]) -> dlpack.DeviceView:
        if self._hardware is None and not arrays.is_output_of(self._resources, value):
            return host_only(spec, value, place)
        # A producer such as PyTorch orders its work on the current device, and refuses to share from another.
        with self._resources.held() as driver, driver.current():
            return arrays.borrow(self._hardware, spec, value, place)

    def prepare(self, sizes: Sizes) -> Callable[[Sequence[Input]], Sequence[object]]:
        if self._appends and self._lenders:
            return partial(self._extend, self._lay_out(sizes))
        return partial(self._call, self._lay_out(sizes), self._resources.driver.replay)

    def time_launches(self, sizes: Sizes, inputs: Sequence[Input]) -> list[float]:
        """By an event between each two launches, outside a graph: HIP cannot be relied on to time events inside one.

        Python takes longer to issue a small kernel than the device to run it, and the events would count the wait.
        So the stream is first given enough whole calls to stay busy until the last launch is in its queue.
        """
        if (hardware := self._hardware) is None:
            raise ProgramError("only a real device's launches can be timed: the simulator measures no time")
        call, seconds = self._lay_out(sizes), [0.0] * len(self._linked.plan.call)

        def one_by_one(graph: object) -> None:
            addresses = self._workspace.addresses
            launches = dict(call.launches.each(hardware, self._functions, addresses))
            if hardware.milliseconds(partial(hardware.replay, graph)) < _SHORT_MS:
                graph = self._graph(call, math.ceil(_LEAD_LAUNCHES / len(launches)))
            replay = partial(hardware.replay, graph)
            (replay_ms,) = hardware.laps([replay], lead=replay)

            def lead() -> None:
                for _ in range(1 + math.ceil(len(launches) * _ISSUE_MS / max(replay_ms, _ISSUE_MS))):
                    replay()
                call.launches.clear(hardware, addresses)

            for number, ms in zip(launches, hardware.laps(list(launches.values()), lead), strict=True):
                seconds[number] = ms / 1000

        self._call(call, hardware.replay, inputs)  # A fault is raised before the call is repeated.
        self._call(call, one_by_one, inputs)
        return seconds

    def close(self) -> None:
        self._resources.close()

    def _lay_out(self, sizes: Sizes) -> _Layout:
        plan = self._linked.plan
        launches = Launches(self._linked, plan.call, sizes)
        nbytes = {
            index: max(sizes[buffer.nbytes], 0)
            for index, buffer in enumerate(plan.buffers)
            if buffer.space in (Space.INPUT, Space.TEMPORARY, Space.OUTPUT)
        }
        key = tuple(sizes.dimensions.values())
        return _Layout(key, launches, nbytes | launches.nbytes, layout.output_forms(plan, sizes))

    def _call(self, call: _Layout, run: Callable[[object], None], inputs: Sequence[Input]) -> Sequence[object]:
        with self._calling() as driver:
            self._copy_in(inputs, call.nbytes)
            workspace, needed = self._workspace, call.launches.nbytes[STATUS]
            clear, workspace.clear_statuses = workspace.clear_statuses, 0
            if call.launches:
                graph = self._graph(call)
                if clear < needed:
                    call.launches.clear(driver, workspace.addresses)
                run(graph)
            outputs = [self._copy_out(slot, form) for slot, form in enumerate(call.outputs)]
            call.launches.finish(driver, workspace.addresses)
            workspace.clear_statuses = max(clear, needed)
            return outputs

    def _extend(self, call: _Layout, inputs: Sequence[Input]) -> Sequence[object]:
        """A call whose caches stay where they are. It has no graph, since the next has other sizes."""
        with self._calling() as driver:
            grown, allocations, kept = {}, {}, []
            for slot, append in self._appends.items():
                given = inputs[append.input]
                if old := arrays.cache_of(given, append.axis):
                    kept.append(append)
                grown[slot], allocations[self._outputs[slot]] = self._lenders[slot].extend(
                    old, call.outputs[slot], append.axis, was_empty=0 in given.shape
                )
            slots = {append.input for append in kept}
            unused = {*allocations, *(buffer for slot, buffer in self._inputs if slot in slots)}
            self._copy_in(inputs, {buffer: size for buffer, size in call.nbytes.items() if buffer not in unused})
            launches, addresses = (
                call.launches.without({a.launch for a in kept}),
                self._workspace.addresses | allocations,
            )
            self._workspace.clear_statuses = 0
            launches.clear(driver, addresses)
            launches.issue(driver, self._functions, addresses)
            outputs = [grown.get(slot) or self._copy_out(slot, form) for slot, form in enumerate(call.outputs)]
            launches.finish(driver, addresses)
            return outputs

    @contextmanager
    def _calling(self) -> Iterator[Driver]:
        with self._resources.held() as driver, driver.current():
            try:
                yield driver
            except BaseException:
                # The caller is about to get its inputs back, and the stream may not have read them yet.
                with suppress(Exception):
                    driver.synchronize()
                raise

    def _copy_in(self, inputs: Sequence[Input], nbytes: Mapping[int, int]) -> None:
        """Makes room for these buffers, and fills those that are inputs."""
        self._workspace.fit(nbytes)
        for slot, buffer in self._inputs:
            if buffer in nbytes:
                arrays.copy_in(self._resources.driver, self._workspace.addresses[buffer], inputs[slot], nbytes[buffer])

    def _copy_out(self, slot: int, form: layout.Form) -> object:
        address = self._workspace.addresses[self._outputs[slot]]
        if self._lenders:
            return self._lenders[slot].copy(address, form)
        capacity.require(form.nbytes)
        output = np.empty(form.shape, form.dtype)
        if form.nbytes:
            self._resources.driver.download(output, address)
        return kv_caches.arranged(output, form.shape, self._appends[slot].axis) if slot in self._appends else output

    def _graph(self, call: _Layout, repeats: int = 1) -> object:
        nodes = partial(call.launches.nodes, self._functions, self._workspace.addresses, repeats)
        return self._workspace.graph((call.key, repeats), nodes)
