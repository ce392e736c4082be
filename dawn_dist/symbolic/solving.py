"""What a condition on sizes says about single dimensions: their values, and their bounds."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic.ranges import Condition, Ranges

_LARGEST = 1 << 48
"""No bound beyond this is looked for."""
_MOST_CLAMPS = 6


def solutions(gap: Size, names: Iterable[str], ranges: Ranges) -> Iterator[tuple[str, Size]]:
    """Each of `names` with the value at which, and at which alone, `gap` is 0, where a polynomial gives that value."""
    for name in names:
        rest = gap
        # A factor that is never 0 can be cancelled, so `n*n == 3*n` says that `n == 3`.
        while ranges.least(name) > 0 and name in shapes.symbols(quotient := shapes.exact(rest, symbol(name)) or 0):
            rest = quotient
        slope = shapes.slope(rest, name) or 0
        if ranges.proves(Condition("ne", slope, 0)) and (offset := shapes.exact(rest, slope)) is not None:
            yield name, symbol(name) - offset


def values_of(stated: Iterable[Sequence[Size]], given: Iterable[Sequence[int] | None]) -> dict[str, int]:
    """The dimensions whose values follow where tensors of the `stated` shapes have the `given` ones."""
    values: dict[str, int] = {}
    for shape, example in zip(stated, given, strict=False):
        for size, found in zip(shape, example or (), strict=False):
            if form := shapes.linear(size):
                name, factor, offset = form
                values.setdefault(name, (found - offset) // factor)
    return values


def narrowed(dimension: Dimension, condition: Condition) -> Dimension:
    """Without the sizes at one end of its range that are proved to break a condition on it alone."""
    sizes, holds = range(dimension.minimum, (dimension.maximum or _LARGEST) + 1), condition.holds

    def meets(size: int) -> bool:
        return shapes.allows(holds, {dimension.name: size})

    if meets(sizes[0]) == (is_lower_bound := meets(sizes[-1])):
        return dimension
    turn = sizes[bisect.bisect(sizes, False, key=lambda size: meets(size) == is_lower_bound)]
    below, above = replace(dimension, maximum=turn - 1), replace(dimension, minimum=turn)
    kept, dropped = (above, below) if is_lower_bound else (below, above)
    return kept if Ranges((dropped,)).proves(condition.opposite) else dimension


def unclamped(gap: Size, ranges: Ranges) -> Iterator[list[Condition]]:
    """Each set of inequalities that makes `gap` 0: `min(seq, 512) == seq` holds where `seq <= 512`."""
    clamps = [call for call in shapes.calls(gap) if call.function != "//"]
    if gap == 0:
        yield []
    elif 0 < len(clamps) <= _MOST_CLAMPS:
        call = clamps[-1]
        for chosen, other in ((call.left, call.right), (call.right, call.left)):
            needed = Condition("le", chosen, other) if call.function == "min" else Condition("le", other, chosen)
            if not ranges.proves(needed.opposite):
                yield from ([needed, *rest] for rest in unclamped(shapes.substitute(gap, {call: chosen}), ranges))
