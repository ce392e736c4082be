"""A program on the CPU whose sizes depend on data.

A call goes phase by phase. The last launch of each measures a dimension, and the next is laid out with its value.
A buffer gets its memory before the first phase that knows its size, and keeps it to the end of the call.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from dawn_dist.plan import measured
from dawn_dist.plan.launches import Launch, Space
from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import Linked
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.conditions import Conditions
from dawn_dist.runtime.cpu.executable import CpuExecutable
from dawn_dist.runtime.cpu.memory import CACHE_LINE, Block, address_of
from dawn_dist.runtime.cpu.tables import Table, Template
from dawn_dist.runtime.errors import OutOfMemoryError
from dawn_dist.runtime.inputs import dense
from dawn_dist.runtime.layout import Form, lay_out, output_form
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes

_REMEMBERED_SIZES = 64

_Values = tuple[tuple[str, int], ...]
"""The dimensions that are known so far."""
_Run = Callable[[Table, int, int, int], None]


@dataclass(frozen=True)
class _Layout:
    """All of a phase that its sizes decide."""

    sizes: Sizes
    table: Table
    temporaries: dict[int, int]
    scratch: int
    nbytes: int
    outputs: dict[int, Form]
    """By slot."""


class _Phase:
    def __init__(self, linked: Linked, number: int, conditions: Conditions, threads: int) -> None:
        self._plan, self._number, self._conditions, self._threads = linked.plan, number, conditions, threads
        self._template = Template(linked, linked.plan.phases[number])
        order = [launch.measures.dimension for launch in linked.plan.call if launch.measures]

        def is_new(*sizes: Size) -> bool:
            return max((1 + order.index(name) for name in measured.among(*sizes)), default=0) == number

        buffers, outputs = enumerate(linked.plan.buffers), enumerate(linked.plan.signature.outputs)
        self._temporaries = {
            n: each.nbytes for n, each in buffers if each.space is Space.TEMPORARY and is_new(each.nbytes)
        }
        self._outputs = {slot: spec for slot, spec in outputs if is_new(*spec.shape)}

    def lay_out(self, values: _Values) -> _Layout:
        sizes = Sizes(dict(values))
        self._conditions.check(sizes, self._number)
        table = self._template.fill(sizes)
        temporaries, end = lay_out(((n, sizes[nbytes]) for n, nbytes in self._temporaries.items()), CACHE_LINE)
        outputs = {slot: output_form(spec, sizes) for slot, spec in self._outputs.items()}
        return _Layout(sizes, table, temporaries, end, end + table.scratch * self._threads, outputs)


class _Workspace:
    """The buffers' addresses of one call at a time, and a block for each phase."""

    def __init__(self, bases: Array) -> None:
        self.bases = bases.copy()
        self._blocks: dict[int, Block] = {}

    def arrange(self, phase: int, layout: _Layout) -> int:
        """Gives the address of the scratch memory."""
        if phase not in self._blocks or layout.nbytes > self._blocks[phase].nbytes:
            self._blocks[phase] = Block(layout.nbytes)
        start = self._blocks[phase].address
        for buffer, offset in layout.temporaries.items():
            self.bases[buffer] = start + offset
        return start + layout.scratch

    def count(self, launch: Launch) -> int:
        """What a launch has just measured."""
        return ctypes.c_int64.from_address(int(self.bases[launch.writes[0].buffer])).value


class MeasuringExecutable(CpuExecutable):
    def __init__(self, linked: Linked, read: Callable[[Digest], bytes], threads: int) -> None:
        super().__init__(linked, read, threads)
        self._conditions = Conditions(linked, read(linked.ops))
        phases = (_Phase(linked, number, self._conditions, threads) for number in range(len(linked.plan.phases)))
        self._layouts = [lru_cache(_REMEMBERED_SIZES)(phase.lay_out) for phase in phases]
        self._spare: list[_Workspace] = []

    def prepare(self, sizes: Sizes) -> Callable[[Sequence[Any]], list[Array]]:
        return partial(self._outputs_of, sizes)

    def measure(self, sizes: Sizes, inputs: Sequence[Any]) -> Sizes:
        """Makes a call, and returns `sizes` with the dimensions that it measured."""
        return self._go_through(sizes, inputs, self._pool.run)[1]

    def time_launches(self, sizes: Sizes, inputs: Sequence[Any]) -> list[float]:
        complete, seconds = self.measure(sizes, inputs), list[float]()
        tables = [template.fill(complete) for template in self._singles]

        def one_by_one(phase: Table, kernels: int, bases: int, scratch: int) -> None:
            for table in tables[len(seconds) : len(seconds) + len(phase.launches)]:
                start = time.perf_counter()
                self._pool.run(table, kernels, bases, scratch)
                seconds.append(time.perf_counter() - start)

        self._go_through(sizes, inputs, one_by_one)
        return seconds

    def _outputs_of(self, sizes: Sizes, inputs: Sequence[Any]) -> list[Array]:
        return self._go_through(sizes, inputs, self._pool.run)[0]

    def _go_through(self, sizes: Sizes, inputs: Sequence[Array], run: _Run) -> tuple[list[Array], Sizes]:
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = _Workspace(self._constants.bases)
        values, outputs = tuple(sizes.dimensions.items()), {}
        try:
            inputs = [dense(array) for array in inputs]
            for slot, buffer in self._inputs:
                workspace.bases[buffer] = address_of(inputs[slot])
            for phase, layout_for in enumerate(self._layouts):
                layout = layout_for(values)
                scratch = workspace.arrange(phase, layout)
                for slot, form in layout.outputs.items():
                    buffer, recycler = self._outputs[slot]
                    outputs[slot], workspace.bases[buffer] = recycler.array(*form)
                run(layout.table, self._kernels_address, address_of(workspace.bases), scratch)
                for last in layout.table.launches[-1:]:
                    if last.measures:
                        values += ((last.measures.dimension, workspace.count(last)),)
            return [outputs[slot] for slot in sorted(outputs)], layout.sizes
        except (MemoryError, OverflowError) as failure:
            found = self._conditions.describe(Sizes(dict(values)), filter(measured.is_measured, dict(values)))
            raise OutOfMemoryError(f"with {found}, {failure}" if found else str(failure)) from None
        finally:
            self._spare.append(workspace)
