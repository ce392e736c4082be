"""A program loaded on the CPU, and its calls.

A call goes phase by phase, and most plans have one. Where a size depends on data, the last launch of a phase measures
it, and the next phase is laid out with its value. A buffer gets its memory before the first phase that knows its size.
"""

import time
from collections.abc import Callable, Sequence
from ctypes import c_int64, memmove
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from dawn_dist.plan import measured
from dawn_dist.plan.binaries import ENTRY
from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import Linked
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime import kv_caches
from dawn_dist.runtime.conditions import Conditions
from dawn_dist.runtime.cpu.code import Code
from dawn_dist.runtime.cpu.constants import Constants
from dawn_dist.runtime.cpu.memory import CACHE_LINE, HUGE_PAGE, Block, Recycler, address_of, array_of, cache_of
from dawn_dist.runtime.cpu.pool import Pool
from dawn_dist.runtime.cpu.tables import Table, Template
from dawn_dist.runtime.errors import LoadError, OutOfMemoryError
from dawn_dist.runtime.inputs import dense, host_only
from dawn_dist.runtime.layout import Form, lay_out, output_form, round_up, slots
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes

_REMEMBERED_SIZES = 64

_Run = Callable[[Table, int, int, int], None]


@dataclass(frozen=True)
class _Layout:
    """All of a phase that its sizes decide."""

    phase: int
    sizes: Sizes
    table: Table
    temporaries: dict[int, int]
    """Each temporary buffer's offset in the phase's block."""
    scratch: int
    """The offset of the threads' scratch memory, which comes last."""
    nbytes: int
    outputs: dict[int, Form]
    """Each output's form, by its slot."""


class _Phase:
    def __init__(self, linked: Linked, number: int, conditions: Conditions, threads: int) -> None:
        self._number, self._conditions, self._threads = number, conditions, threads
        self._template = Template(linked, linked.plan.phases[number])
        order = [launch.measures.dimension for launch in linked.plan.call if launch.measures]

        def is_new(*sizes: Size) -> bool:
            return max((1 + order.index(name) for name in measured.among(*sizes)), default=0) == number

        buffers, outputs = enumerate(linked.plan.buffers), enumerate(linked.plan.signature.outputs)
        self._temporaries = {n: b.nbytes for n, b in buffers if b.space is Space.TEMPORARY and is_new(b.nbytes)}
        self._outputs = {slot: spec for slot, spec in outputs if is_new(*spec.shape)}

    def lay_out(self, sizes: Sizes) -> _Layout:
        table = self._template.fill(sizes)
        temporaries, end = lay_out(((n, sizes[nbytes]) for n, nbytes in self._temporaries.items()), CACHE_LINE)
        outputs = {slot: output_form(spec, sizes) for slot, spec in self._outputs.items()}
        return _Layout(self._number, sizes, table, temporaries, end, end + table.scratch * self._threads, outputs)

    def check_and_lay_out(self, dimensions: tuple[tuple[str, int], ...]) -> _Layout:
        sizes = Sizes(dict(dimensions))
        self._conditions.check(sizes, self._number)
        return self.lay_out(sizes)


class _Workspace:
    """The buffers' addresses of one call at a time, and for each phase a block of temporaries and scratch memory."""

    def __init__(self, bases: Array, phases: int) -> None:
        self.bases = bases.copy()
        self.bases_address = address_of(self.bases)
        self._blocks = [Block(0)] * phases
        self._layouts: list[_Layout | None] = [None] * phases

    def arrange(self, layout: _Layout) -> int:
        """Gives the address of the scratch memory."""
        phase = layout.phase
        if layout is not self._layouts[phase]:
            # An interrupt here must not leave the bases half changed under the old layout's name.
            self._layouts[phase] = None
            if layout.nbytes > self._blocks[phase].nbytes:
                # Whole huge pages, unless they would be mostly empty: every launch goes over this memory.
                unit = HUGE_PAGE if layout.nbytes > HUGE_PAGE // 8 else 1
                self._blocks[phase] = Block(round_up(layout.nbytes, unit))
            for buffer, offset in layout.temporaries.items():
                self.bases[buffer] = self._blocks[phase].address + offset
            self._layouts[phase] = layout
        return self._blocks[phase].address + layout.scratch


class CpuExecutable:
    """Takes no lock, so a fork at any moment leaves the child with a program that works."""

    borrow = staticmethod(host_only)

    def __init__(self, linked: Linked, read: Callable[[Digest], bytes], conditions: Conditions, threads: int) -> None:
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
        self._conditions = conditions
        phases = [_Phase(linked, n, self._conditions, self._pool.threads) for n in range(len(plan.phases))]
        self._first = phases[0]
        self._later = [lru_cache(_REMEMBERED_SIZES)(phase.check_and_lay_out) for phase in phases[1:]]
        self._inputs = slots(plan, Space.INPUT)
        self._outputs = [(buffer, Recycler()) for _, buffer in slots(plan, Space.OUTPUT)]
        self._appends = {append.output: append for append in plan.appends}
        self._idle: list[_Workspace] = []

    def prepare(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Array]]:
        call = partial(self._call, self._first.lay_out(sizes), self._pool.run)
        return lambda inputs: call(inputs)[0]

    def measure(self, sizes: Sizes, inputs: Sequence[Any]) -> Sizes:
        return self._call(self._first.lay_out(sizes), self._pool.run, inputs)[1] if self._later else sizes

    def time_launches(self, sizes: Sizes, inputs: Sequence[Any]) -> list[float]:
        """Each launch is a call from Python of its own, which adds a few microseconds to it."""
        complete, seconds = self.measure(sizes, inputs), list[float]()
        tables = [template.fill(complete) for template in self._singles]

        def one_by_one(phase: Table, kernels: int, bases: int, scratch: int) -> None:
            for number in range(len(phase.launches)):
                start = time.perf_counter()
                if phase.has_tiles(number):
                    self._pool.run(tables[len(seconds)], kernels, bases, scratch)
                seconds.append(time.perf_counter() - start)

        self._call(self._first.lay_out(sizes), one_by_one, inputs)
        return seconds

    @cached_property
    def _singles(self) -> list[Template]:
        return [Template(self._linked, [launch]) for launch in self._plan.call]

    def _call(self, layout: _Layout, run: _Run, inputs: Sequence[Array]) -> tuple[list[Array], Sizes]:
        """The outputs, and the sizes with those that were measured."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._constants.bases, 1 + len(self._later))
        outputs: list[Any] = [None] * len(self._outputs)
        dimensions = layout.sizes.dimensions
        try:
            kept = self._place_outputs(layout, workspace, inputs, outputs)
            read = {buffer: dense(inputs[slot]) for slot, buffer in self._inputs if slot not in kept}
            for buffer, array in read.items():
                workspace.bases[buffer] = address_of(array)
            table = layout.table.without(kept.values())
            run(table, self._kernels_address, workspace.bases_address, workspace.arrange(layout))
            for layout_for in self._later:
                last = layout.table.launches[-1]
                assert last.measures is not None
                count = c_int64.from_address(int(workspace.bases[last.writes[0].buffer])).value
                dimensions = {**dimensions, last.measures.dimension: count}
                layout = layout_for(tuple(dimensions.items()))
                self._place_outputs(layout, workspace, inputs, outputs)
                run(layout.table, self._kernels_address, workspace.bases_address, workspace.arrange(layout))
            return outputs, layout.sizes
        except (MemoryError, OverflowError) as failure:
            if found := self._conditions.describe(Sizes(dimensions), filter(measured.is_measured, dimensions)):
                raise OutOfMemoryError(f"with {found}, {failure}") from None
            raise
        finally:
            self._idle.append(workspace)

    def _place_outputs(
        self, layout: _Layout, workspace: _Workspace, inputs: Sequence[Array], outputs: list[Any]
    ) -> dict[int, int]:
        """Gives the KV caches that grow in place, by input, each with the launch that need not copy it."""
        kept = {}
        for slot, form in layout.outputs.items():
            buffer, recycler = self._outputs[slot]
            if (append := self._appends.get(slot)) is None:
                outputs[slot], workspace.bases[buffer] = recycler.array(*form)
            else:
                given = inputs[append.input]
                if old := cache_of(given, append.axis):
                    kept[append.input] = append.launch
                new = kv_caches.extended(old, form, append.axis, recycler.lend, memmove, was_empty=not given.size)
                outputs[slot], workspace.bases[buffer] = array_of(new), new.allocation.address
        return kept

    def close(self) -> None:
        """A call in progress holds no lock to wait for, so everything goes with the last reference instead."""
