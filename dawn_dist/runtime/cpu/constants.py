"""Reads the weights and runs the `load` launches, holding as little as it can at a time."""

import ctypes
from collections.abc import Callable, Mapping

import numpy as np

from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import loading
from dawn_dist.runtime.cpu.memory import CACHE_LINE, Block, Paged, address_of
from dawn_dist.runtime.cpu.pool import Pool
from dawn_dist.runtime.cpu.tables import Template
from dawn_dist.runtime.layout import lay_out
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes


class Constants:
    """The weights and constants that calls read, in one block, in the order that a call first reads them."""

    def __init__(self, linked: Linked, read: Callable[[Digest], bytes], pool: Pool, kernels: int) -> None:
        buffers, kept, tables = linked.plan.buffers, loading.kept(linked.plan), loading.tables(linked.plan)
        offsets, nbytes = lay_out(((buffer, size) for buffer, size in kept.items() if buffer not in tables), CACHE_LINE)
        self._block = Block(nbytes)
        self.bases = np.zeros(len(buffers), np.uint64)
        """The address of each buffer that is kept here."""
        self._tables: dict[int, Paged] = {}
        for buffer in kept:
            if buffer in tables:
                self._tables[buffer] = Paged(loading.weight(linked, buffer, read))
                self.bases[buffer] = self._tables[buffer].address
                continue
            self.bases[buffer] = address = self._block.address + offsets[buffer]
            if buffers[buffer].space is Space.WEIGHT:
                _copy(loading.weight(linked, buffer, read), address)
        _run_load_launches(linked, read, pool, kernels, self.bases.copy(), self._tables)


def _run_load_launches(
    linked: Linked, read: Callable[[Digest], bytes], pool: Pool, kernels: int, bases: Array, tables: Mapping[int, Paged]
) -> None:
    held: dict[int, Array | Block] = {}
    for launch, born, dead in loading.steps(linked.plan):
        for buffer in born:
            held[buffer], bases[buffer] = _acquire(linked, buffer, read)
        table = Template(linked, [launch]).fill(Sizes({}))
        scratch = Block(table.scratch * pool.threads)
        pool.run(table, kernels, address_of(bases), scratch.address)
        for buffer in dead:
            del held[buffer]
        for buffer in tables.keys() & {view.buffer for view in launch.reads}:
            tables[buffer].let_go()


def _acquire(linked: Linked, buffer: int, read: Callable[[Digest], bytes]) -> tuple[Array | Block, int]:
    if linked.plan.buffers[buffer].space is Space.WEIGHT:
        # Packed straight from the bytes that were read, which Python aligns for any element.
        weight = loading.weight(linked, buffer, read)
        return weight, address_of(weight)
    block = Block(Sizes({})[linked.plan.buffers[buffer].nbytes])
    return block, block.address


def _copy(data: Array, address: int) -> None:
    ctypes.memmove(address, address_of(data), data.nbytes)
