"""A program loaded on the CPU, and its calls."""

import time
from collections.abc import Callable, Sequence
from ctypes import memmove
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from dawn_dist.plan.binaries import ENTRY
from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import caches
from dawn_dist.runtime.cpu.code import Code
from dawn_dist.runtime.cpu.constants import Constants
from dawn_dist.runtime.cpu.memory import CACHE_LINE, HUGE_PAGE, Block, Recycler, address_of, array_of, cache_of
from dawn_dist.runtime.cpu.pool import Pool
from dawn_dist.runtime.cpu.tables import Table, Template
from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.inputs import dense, host_only
from dawn_dist.runtime.layout import Form, lay_out, output_forms, round_up, slots
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes


@dataclass(frozen=True)
class _Layout:
    """All of a call that its sizes decide."""

    table: Table
    temporaries: dict[int, int]
    """Each temporary buffer's offset in the workspace."""
    scratch: int
    """The offset of the threads' scratch memory, which comes last."""
    nbytes: int
    outputs: list[Form]


class _Workspace:
    """The temporaries, the scratch memory and the buffers' addresses of one call at a time."""

    def __init__(self, bases: Array) -> None:
        self.bases = bases.copy()
        self.bases_address = address_of(self.bases)
        self.block = Block(0)
        self._layout: _Layout | None = None

    def arrange(self, layout: _Layout) -> None:
        if layout is self._layout:
            return
        self._layout = None  # An interrupt here must not leave the bases half changed under the old layout's name.
        if layout.nbytes > self.block.nbytes:
            # Whole huge pages, unless they would be mostly empty: every launch goes over this memory.
            self.block = Block(round_up(layout.nbytes, HUGE_PAGE if layout.nbytes > HUGE_PAGE // 8 else 1))
        for buffer, offset in layout.temporaries.items():
            self.bases[buffer] = self.block.address + offset
        self._layout = layout


class CpuExecutable:
    """Takes no lock, so a fork at any moment leaves the child with a program that works."""

    borrow = staticmethod(host_only)

    def __init__(self, linked: Linked, read: Callable[[Digest], bytes], threads: int) -> None:
        self._linked = linked
        self._plan = plan = linked.plan
        code = Code()
        entries = [
            code.load(f"kernel {name}", read(kernel.binary), ENTRY)[0] for name, kernel in linked.kernels.items()
        ]
        self._kernels = np.array(entries, np.uint64)
        self._kernels_address = address_of(self._kernels)
        if linked.pool is None:
            raise LoadError("the program has no thread pool")
        self._pool = Pool(code, read(linked.pool), threads)
        self._constants = Constants(linked, read, self._pool, self._kernels_address)
        self._template = Template(linked, plan.call)
        self._inputs = slots(plan, Space.INPUT)
        self._outputs = [(buffer, Recycler()) for _, buffer in slots(plan, Space.OUTPUT)]
        self._appends = {append.output: append for append in plan.appends}
        self._idle: list[_Workspace] = []

    def prepare(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Array]]:
        return partial(self._call, self._lay_out(sizes), self._pool.run)

    def time_launches(self, sizes: Sizes, inputs: Sequence[Any]) -> list[float]:
        """Each launch is a call from Python of its own, which adds a few microseconds to it."""
        tables, seconds = [template.fill(sizes) for template in self._singles], []

        def one_by_one(whole: Table, kernels: int, bases: int, scratch: int) -> None:
            for number, table in enumerate(tables):
                start = time.perf_counter()
                if whole.has_tiles(number):
                    self._pool.run(table, kernels, bases, scratch)
                seconds.append(time.perf_counter() - start)

        self._call(self._lay_out(sizes), one_by_one, inputs)
        return seconds

    @cached_property
    def _singles(self) -> list[Template]:
        return [Template(self._linked, [launch]) for launch in self._plan.call]

    def _lay_out(self, sizes: Sizes) -> _Layout:
        table = self._template.fill(sizes)
        buffers = enumerate(self._plan.buffers)
        temporaries, end = lay_out(
            ((index, sizes[buffer.nbytes]) for index, buffer in buffers if buffer.space is Space.TEMPORARY), CACHE_LINE
        )
        outputs = output_forms(self._plan, sizes)
        return _Layout(table, temporaries, end, end + table.scratch * self._pool.threads, outputs)

    def _call(
        self, layout: _Layout, run: Callable[[Table, int, int, int], None], inputs: Sequence[Array]
    ) -> list[Array]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._constants.bases)
        try:
            workspace.arrange(layout)
            outputs, kept = [], {}
            for slot, ((buffer, recycler), form) in enumerate(zip(self._outputs, layout.outputs, strict=True)):
                if (append := self._appends.get(slot)) is None:
                    array, workspace.bases[buffer] = recycler.array(*form)
                else:
                    given = inputs[append.input]
                    if old := cache_of(given, append.axis):
                        kept[append.input] = append.launch
                    new = caches.extended(old, form, append.axis, recycler.lend, memmove, was_empty=not given.size)
                    array, workspace.bases[buffer] = array_of(new), new.room.address
                outputs.append(array)
            read = {buffer: dense(inputs[slot]) for slot, buffer in self._inputs if slot not in kept}
            for buffer, array in read.items():
                workspace.bases[buffer] = address_of(array)
            scratch = workspace.block.address + layout.scratch
            run(layout.table.without(kept.values()), self._kernels_address, workspace.bases_address, scratch)
            return outputs
        finally:
            self._idle.append(workspace)

    def close(self) -> None:
        """A call in progress holds no lock to wait for, so everything goes with the last reference instead."""
