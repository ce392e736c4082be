"""Brings a kernel's loops into a canonical form, in which nearly every access is a plain strided one."""

from collections.abc import Sequence
from itertools import count

from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic import indexing


class Loops:
    """Groups of loops, and the index expressions over them. Loops never move from one group to another."""

    def __init__(self, groups: Sequence[indexing.Extents], expressions: Sequence[Size]) -> None:
        self.groups = [list(group) for group in groups]
        self.extents = {loop: extent for group in groups for loop, extent in group.items()}
        self.expressions = list(expressions)
        self.binding: dict[str, Size] = {loop: symbol(loop) for loop in self.extents}
        """Each original loop, in terms of the present ones."""
        self._fresh = (name for number in count() if (name := f"%n{number}") not in self.binding)

    def group(self, number: int) -> dict[str, Size]:
        return {loop: self.extents[loop] for loop in self.groups[number]}

    def split(self) -> None:
        """A reshape leaves `i // n` behind. With `i` as two loops, it is just the outer one."""
        while found := self._divided():
            loop, outer_extent, inner_extent = found
            outer, inner = next(self._fresh), next(self._fresh)
            replacement = {outer: outer_extent, inner: inner_extent}
            self._replace([loop], replacement, {loop: symbol(outer) * inner_extent + symbol(inner)})

    def sort(self, group: int, expression: Size) -> None:
        """Puts the loop that moves `expression` least innermost."""
        self.groups[group].sort(key=lambda loop: -step(expression, loop))

    def merge(self, free: Sequence[int] = ()) -> None:
        """Joins neighbours that every expression walks through as one.

        Those numbered in `free` need only depend on both, or on neither.
        """
        for group in self.groups:
            position = 0
            while position + 1 < len(group):
                outer, inner = group[position : position + 2]
                bound = (e for place, e in enumerate(self.expressions) if place not in free)
                alike = all(len(shapes.symbols(self.expressions[place]) & {outer, inner}) != 1 for place in free)
                if alike and all(self._continues(expression, outer, inner) for expression in bound):
                    name, extent = next(self._fresh), self.extents[inner]
                    binding = {outer: symbol(name) // extent, inner: symbol(name) % extent}
                    self._replace([outer, inner], {name: self.extents[outer] * extent}, binding)
                else:
                    position += 1

    def rename(self) -> None:
        """Names the loops by their places, so that equal kernels have equal expressions."""
        names = {loop: f"%d{number}" for number, loop in enumerate(loop for group in self.groups for loop in group)}
        self.groups = [[names[loop] for loop in group] for group in self.groups]
        self.extents = {names[loop]: self.extents[loop] for loop in names}
        self._substitute({old: symbol(new) for old, new in names.items()})

    def _divided(self) -> tuple[str, Size, Size] | None:
        for call in (call for expression in self.expressions for call in indexing.divisions(expression)):
            for loop in self.extents:
                stride = indexing.stride(call.left, loop)
                if not stride or not shapes.symbols(stride * call.right).isdisjoint(self.extents):
                    continue
                inner, left_over = shapes.divide(call.right, stride)
                if left_over == 0 and indexing.estimate(inner) > 1:
                    outer, left_over = shapes.divide(self.extents[loop], inner)
                    if left_over == 0 and outer != 1:
                        return loop, outer, inner
        return None

    def _continues(self, expression: Size, outer: str, inner: str) -> bool:
        strides = indexing.strides(expression, (outer, inner), self.extents)
        return strides is not None and strides[0] == strides[1] * self.extents[inner]

    def _replace(self, old: Sequence[str], new: dict[str, Size], binding: dict[str, Size]) -> None:
        group = next(group for group in self.groups if old[0] in group)
        first = group.index(old[0])
        group[first : first + len(old)] = new
        self.extents = {loop: extent for loop, extent in self.extents.items() if loop not in old} | new
        self._substitute(binding)

    def _substitute(self, binding: dict[str, Size]) -> None:
        def changed(size: Size) -> Size:
            return indexing.simplify(shapes.substitute(size, binding), self.extents)

        self.expressions = list(map(changed, self.expressions))
        self.binding = {loop: changed(size) for loop, size in self.binding.items()}


def step(expression: Size, loop: str) -> int:
    """Roughly how far the first step of `loop` moves `expression`."""
    at_rest = {name: 0 for name in shapes.symbols(expression) if name.startswith("%")}
    moved = shapes.substitute(expression, {**at_rest, loop: 1}) - shapes.substitute(expression, at_rest)
    return abs(indexing.estimate(moved))
