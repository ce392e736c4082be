"""Which sizes of a model's inputs vary, and what its ops turn out to say about them.

A condition that makes one dimension follow from others, or bounds it, changes the dimensions themselves. The model is
then translated again, with simpler shapes and better messages than a constraint would give.
"""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from onnx import GraphProto

from dawn_dist.errors import StageError
from dawn_dist.frontends import examples, resizing
from dawn_dist.frontends.sources import Source
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic import solving
from dawn_dist.symbolic.ranges import Condition, Ranges

_FARTHEST = 512
"""A default example moves by less than this."""


@dataclass(frozen=True)
class InputShapes:
    shapes: Mapping[str, tuple[Size, ...]]
    dimensions: tuple[Dimension, ...] = ()
    asked: frozenset[str] = frozenset()
    """The dimensions that `dynamic` names, which must stay."""
    made_up: frozenset[str] = frozenset()
    """Those whose example is a default, which may change."""

    @property
    def example(self) -> dict[str, int]:
        return {dimension.name: dimension.example for dimension in self.dimensions}

    @property
    def example_shapes(self) -> dict[str, tuple[int, ...]]:
        example = self.example
        return {name: tuple(shapes.evaluate(size, example) for size in shape) for name, shape in self.shapes.items()}

    def pinned(self, names: Collection[str], why: str) -> InputShapes:
        """With dimensions at the sizes that the user's examples have. Any other is refused, and `why` says why."""
        if any(map(measured.is_measured, names)):
            raise StageError(f"{why} needs a static size, and has one that depends on data")
        if not (stubborn := sorted(set(names) & (self.asked | self.made_up))):
            return self._with({name: self.example[name] for name in names})
        cure = (
            'write "_" in its place in `dynamic`'
            if stubborn[0] in self.asked
            else "give example inputs, or their shapes as `inputs` in a zoo file"
        )
        raise StageError(f"{why} needs a static size for the dimension {stubborn[0]!r}; to pin it, {cure}")

    def revised(self, conditions: Mapping[Condition, str]) -> InputShapes:
        """With all that the conditions say about single dimensions. Each comes with the op that needs it."""
        now, solved = self, dict[str, Size]()
        for condition, subject in conditions.items():
            gap = shapes.substitute(condition.right - condition.left, solved)
            if measured.among(gap):
                continue
            defaults = [each for each in now.dimensions if each.name in shapes.symbols(gap) & now.made_up]
            # A size of 1 is often treated apart, and a default should not choose that.
            if condition.is_choice and (ones := [d for d in defaults if d.example == 1 and d.maximum != 1]):
                return now._replacing(replace(each, example=2) for each in ones)
            if condition.relation == "le":
                now = now._bounded(gap)
            elif condition.relation == "eq" and (found := now._solution(gap, subject)):
                # A dimension that a stated input's size now follows from must keep its example.
                held = () if found.keys() <= now.made_up else shapes.symbols(*found.values())
                now = replace(now._with(found), made_up=now.made_up.difference(held))
                solved = {name: shapes.substitute(size, found) for name, size in solved.items()} | found
        return now

    def meeting(self, conditions: Collection[Condition]) -> InputShapes:
        """With the nearest defaults that meet the conditions, if moving one of them, or all alike, will do."""
        example, tests = self.example, [condition.holds for condition in conditions][::-1]
        free = [each for each in self.dimensions if each.name in shapes.symbols(tests[0]) & self.made_up]
        for distance, sign, moved in itertools.product(range(1, _FARTHEST), (1, -1), [*([d] for d in free), free]):
            changed = [replace(each, example=resizing.allowed(each, each.example + sign * distance)) for each in moved]
            trial = example | {each.name: each.example for each in changed}
            if all(shapes.allows(holds, trial) for holds in tests):
                return self._replacing(changed)
        return self

    def _solution(self, gap: Size, subject: str) -> dict[str, Size]:
        """One dimension in terms of the others, where `gap` is zero."""
        ranges, is_met = Ranges(self.dimensions), shapes.evaluate(gap, self.example) == 0
        latest_first = list(self.example)[::-1]
        names = sorted(latest_first, key=lambda name: (name in self.asked, name not in self.made_up))
        for name, value in solving.solutions(gap, names, ranges):
            if not ((is_met or name in self.made_up) and ranges.proves(Condition("le", 1, value))):
                continue
            if isinstance(value, int) and name in self.asked:
                raise StageError(
                    f"{subject} fixes the dimension {name!r} at {value}; export the model with that axis dynamic, or "
                    'write "_" in its place in `dynamic`'
                )
            return {name: value}
        return {}

    def _bounded(self, gap: Size) -> InputShapes:
        """With the range that keeps `gap` from being negative, if it mentions only one dimension."""
        if len(involved := [each for each in self.dimensions if each.name in shapes.symbols(gap)]) != 1:
            return self
        (old,) = involved
        new = solving.narrowed(old, Condition("le", 0, gap))
        example = resizing.allowed(new, new.example)
        if example != old.example and old.name not in self.made_up:
            return self
        return self._replacing([replace(new, example=example)])

    def _replacing(self, changed: Iterable[Dimension]) -> InputShapes:
        return replace(self, dimensions=tuple({each.name: each for each in (*self.dimensions, *changed)}.values()))

    def _with(self, values: Mapping[str, Size]) -> InputShapes:
        return replace(
            self,
            shapes={n: tuple(shapes.substitute(size, values) for size in shape) for n, shape in self.shapes.items()},
            dimensions=tuple(each for each in self.dimensions if each.name not in values),
        )


def declare(
    graph: GraphProto, source: Source, example: Mapping[str, tuple[int, ...]], stated: Collection[str]
) -> InputShapes:
    """`example` has the shape of each input, and the user has `stated` those of some."""
    if misfit := source.misfit(example):
        raise StageError(misfit, step="inputs")
    declared = {each.name: each.type.tensor_type.shape.dim for each in graph.input}
    # Axes of one name in the file are one dimension, unless the examples say otherwise.
    labels = {
        (name, axis): (given.dim_param if _is_name(given.dim_param) else f"{name}_{axis}", size)
        for name, shape in example.items()
        for axis, (given, size) in enumerate(zip(declared[name], shape, strict=False))
        if not given.HasField("dim_value") or given.dim_value < 0
    }
    asked = {(entry.input, entry.axis): entry.symbol for entry in source.dynamic}
    named = {labels[place]: dimension for place, dimension in asked.items() if place in labels}
    if not (source.dynamic or source.inputs):
        for label in dict.fromkeys(labels.values()):
            named[label] = _unused(label[0], named.values())
    chosen = {place: named[label] for place, label in labels.items() if label in named} | asked
    # A dimension is at least 1, so an axis that is empty in the example stays so.
    places = ((name, axis) for name, shape in example.items() for axis, size in enumerate(shape) if size)
    names = {place: chosen[place] for place in places if place in chosen}
    dimensions = {dimension: Dimension(dimension, example[name][axis]) for (name, axis), dimension in names.items()}
    return InputShapes(
        {
            name: tuple(symbol(names[name, a]) if (name, a) in names else size for a, size in enumerate(shape))
            for name, shape in example.items()
        },
        tuple(dimensions.values()),
        frozenset(asked.values()),
        frozenset(dimensions) - {dimension for (name, _), dimension in names.items() if name in stated},
    )


def _is_name(text: str) -> bool:
    """Some exporters write these for any size that they do not know."""
    return text not in ("", "?", "-1", "None")


def _unused(text: str, taken: Collection[str]) -> str:
    name = re.sub(r"\W+|^(?=\d)", "_", text, flags=re.ASCII)
    return examples.unused(name + "_" * measured.is_measured(name), (*keyword.kwlist, *taken))
