"""The plan's buffers, and the reuse of those whose tensors are dead."""

from collections.abc import Sequence
from dataclasses import replace

from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.tensors import Memory
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.launches import Argument, Buffer, Launch, Space
from dawn_dist.plan.model import Signature
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing


class Buffers:
    """At first, one buffer for each stored tensor. The function's arguments come first."""

    def __init__(self, signature: Signature) -> None:
        given = ((Space.WEIGHT, signature.weights), (Space.INPUT, signature.inputs))
        self.all = [Buffer(space, spec.nbytes, slot) for space, specs in given for slot, spec in enumerate(specs)]

    def allocate(
        self, shape: Sequence[Size], element: str, constant: bool, order: Sequence[int] | None = None
    ) -> Memory:
        """`order` lists the axes from the outermost in memory to the innermost."""
        order = range(len(shape)) if order is None else order
        strides = dict(zip(order, indexing.row_major([shape[axis] for axis in order]), strict=True))
        nbytes = shapes.product(shape) * elements.itemsize(element)
        self.all.append(Buffer(Space.CONSTANT if constant else Space.TEMPORARY, nbytes))
        return Memory(tuple(shape), element, len(self.all) - 1, tuple(strides[axis] for axis in range(len(shape))))

    def is_constant(self, view: Memory) -> bool:
        return self.all[view.buffer].space in (Space.WEIGHT, Space.CONSTANT)

    def can_be_output(self, view: Memory) -> bool:
        """Whether `view` is all of a temporary buffer, in row-major order."""
        buffer = self.all[view.buffer]
        in_order = zip(view.shape, view.strides, indexing.row_major(view.shape), strict=True)
        return (
            buffer.space is Space.TEMPORARY
            and buffer.nbytes == view.count * elements.itemsize(view.element)
            and all(size == 1 or stride == plain for size, stride, plain in in_order)
        )

    def make_output(self, view: Memory, slot: int) -> None:
        self.all[view.buffer] = replace(self.all[view.buffer], space=Space.OUTPUT, slot=slot)

    def share(
        self, load: Sequence[Launch], call: Sequence[Launch]
    ) -> tuple[tuple[Buffer, ...], list[tuple[Launch, ...]]]:
        """The final buffers, and the two lists of launches with their arguments renumbered."""
        final = [buffer for buffer in self.all if buffer.space is not Space.TEMPORARY]
        kept = (number for number, buffer in enumerate(self.all) if buffer.space is not Space.TEMPORARY)
        renumbered = {old: new for new, old in enumerate(kept)}
        last_use = {a.buffer: step for step, launch in enumerate(call) for a in launch.reads + launch.writes}
        free: list[int] = []
        for step, launch in enumerate(call):
            for argument in launch.writes + launch.reads:
                if argument.buffer not in renumbered:
                    renumbered[argument.buffer] = _take(free, final, self.all[argument.buffer])
            for number in dict.fromkeys(argument.buffer for argument in launch.reads + launch.writes):
                if last_use[number] == step and self.all[number].space is Space.TEMPORARY:
                    free.append(renumbered[number])

        def moved(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
            return tuple(replace(argument, buffer=renumbered[argument.buffer]) for argument in arguments)

        phases = [tuple(replace(x, reads=moved(x.reads), writes=moved(x.writes)) for x in xs) for xs in (load, call)]
        return tuple(final), phases


def _take(free: list[int], final: list[Buffer], wanted: Buffer) -> int:
    """The free buffer nearest in size, grown if need be. Of equals, the last freed, which is still in cache."""
    fitting = [n for n in reversed(free) if indexing.at_most(wanted.nbytes, final[n].nbytes, {})]
    # A buffer that is in use before a dimension is measured cannot grow with it.
    growing = [n for n in reversed(free) if measured.among(wanted.nbytes) <= measured.among(final[n].nbytes)]
    smaller = [n for n in growing if indexing.at_most(final[n].nbytes, wanted.nbytes, {})]
    if not fitting and not smaller:
        final.append(wanted)
        return len(final) - 1
    number = min(fitting or smaller, key=lambda n: abs(indexing.estimate(final[n].nbytes - wanted.nbytes)))
    free.remove(number)
    final[number] = final[number] if fitting else wanted
    return number
