"""What every device does alike to get from stored weights to the constants that calls read."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from dawn_dist.plan.launches import KernelClass, Launch, Plan, Space
from dawn_dist.plan.model import Digest
from dawn_dist.plan.program import Linked
from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes

LARGE = 32 << 20


def kept(plan: Plan) -> dict[int, int]:
    """The size of each weight and constant that calls read, in the order that a call first reads them."""
    sizes = Sizes({})
    used = (view.buffer for launch in plan.call for view in launch.reads)
    spaces = (Space.WEIGHT, Space.CONSTANT)
    return {buffer: sizes[plan.buffers[buffer].nbytes] for buffer in used if plan.buffers[buffer].space in spaces}


def steps(plan: Plan) -> Iterator[tuple[Launch, list[int], list[int]]]:
    """Each `load` launch, with the buffers that need memory just before it, and those that lose it just after.

    The kept buffers are in neither list.
    """
    lasting, launches = kept(plan), _large_first(plan)
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for index, launch in enumerate(launches):
        for buffer in _buffers(launch):
            first.setdefault(buffer, index)
            last[buffer] = index
    for index, launch in enumerate(launches):
        passing = [buffer for buffer in _buffers(launch) if buffer not in lasting]
        yield launch, [b for b in passing if first[b] == index], [b for b in passing if last[b] == index]


def tables(plan: Plan) -> set[int]:
    """The large weights that are packed at load, and of which calls also gather some rows, as of a tied embedding."""
    kinds = {kernel.id: kernel.kind for kernel in plan.kernels}
    packed = {view.buffer for launch in plan.load for view in launch.reads if _is_large_weight(plan, view.buffer)}
    readers = [(view.buffer, kinds.get(launch.kernel)) for launch in plan.call for view in launch.reads]
    read_whole = {buffer for buffer, kind in readers if kind in (KernelClass.CONTRACTION, KernelClass.ATTENTION)}
    return packed.intersection(buffer for buffer, _ in readers) - read_whole


def weight_order(linked: Linked) -> list[Digest]:
    """The weights' blobs, in the order that loading reads them."""
    plan = linked.plan
    buffers = (plan.buffers[buffer] for buffer in (*kept(plan), *(b for _, born, _ in steps(plan) for b in born)))
    return [
        linked.weights[buffer.slot] for buffer in buffers if buffer.space is Space.WEIGHT and buffer.slot is not None
    ]


def weight(linked: Linked, buffer: int, read: Callable[[Digest], bytes]) -> Array:
    slot = linked.plan.buffers[buffer].slot
    assert slot is not None, "validation refuses a weight without a slot"
    spec, data = linked.plan.signature.weights[slot], read(linked.weights[slot])
    if len(data) != spec.nbytes:
        raise LoadError(f"weight {spec.name!r} has {len(data)} bytes, but should have {spec.nbytes}")
    return np.frombuffer(data, np.uint8)


def _large_first(plan: Plan) -> list[Launch]:
    """A weight and its packed copy are both in memory for a moment, which adds nothing to the peak if it is early."""
    writers = Counter(view.buffer for launch in plan.load for view in launch.writes)

    def can_wait(launch: Launch) -> bool:
        is_alone = all(writers[view.buffer] == 1 for view in launch.writes)
        return not (is_alone and launch.reads and all(_is_large_weight(plan, view.buffer) for view in launch.reads))

    return sorted(plan.load, key=can_wait)


def _is_large_weight(plan: Plan, number: int) -> bool:
    buffer = plan.buffers[number]
    return buffer.space is Space.WEIGHT and Sizes({})[buffer.nbytes] >= LARGE


def _buffers(launch: Launch) -> list[int]:
    return list(dict.fromkeys(view.buffer for view in (*launch.reads, *launch.writes)))
