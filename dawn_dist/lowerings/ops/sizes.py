"""What a rule may ask about sizes, each of which is an integer or an expression over the model's dimensions.

`==` compares two expressions' forms, so a rule that relies on a relation calls `insist`. Unless that can be proved, it
becomes a condition that each call of the program checks.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch_mlir import ir

from dawn_dist.ir.mlir.builder import Value
from dawn_dist.ir.mlir.calls import Declarations
from dawn_dist.lowerings.ops import data_dependent
from dawn_dist.plan import measured, shapes
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import solving
from dawn_dist.symbolic.ranges import Condition, Ranges

_TYPICAL_COUNT = 1 << 20
"""Stands in for the example of a dimension that depends on data."""


class UnmetError(Exception):
    """The example breaks the last of the conditions."""


class NotStaticError(Exception):
    """A rule needs a number, and has an expression over these `dimensions`."""

    def __init__(self, dimensions: frozenset[str]) -> None:
        super().__init__()
        self.dimensions = dimensions


@dataclass
class Knowledge:
    """What is known of the sizes of the model that is being lowered, and what its rules have required of them."""

    declarations: Declarations
    dimensions: tuple[Dimension, ...]
    values: dict[str, Value] = field(default_factory=dict)
    """Each dimension's value in the IR."""
    conditions: dict[Condition, str] = field(default_factory=dict)
    """Each with the `subject` that first needed it."""
    subject: str = ""
    """The op that is being lowered, as an error names it."""
    zeros: set[Size] = field(default_factory=set)
    """The differences of sizes that the conditions make equal."""


_knowledge: ContextVar[Knowledge] = ContextVar("knowledge")


@contextmanager
def knowing(knowledge: Knowledge) -> Iterator[None]:
    token = _knowledge.set(knowledge)
    try:
        yield
    finally:
        _knowledge.reset(token)


def values() -> Mapping[str, Value]:
    return _knowledge.get().values


def measure(dimension: str, count: ir.Value) -> Size:
    """The element of a `tensor<i64>`, as a dimension that depends on data."""
    knowledge = _knowledge.get()
    knowledge.values.setdefault(dimension, data_dependent.measure(knowledge.declarations, count, dimension))
    return shapes.symbol(dimension)


def are_static(*sizes: object) -> bool:
    return not any(isinstance(size, shapes.Expr) for size in sizes)


def fixed(size: Size) -> int:
    """For a rule that needs a number. The front end then pins the dimensions, or refuses the model."""
    if isinstance(size, shapes.Expr):
        raise NotStaticError(size.symbols)
    return size


def at_most(left: Size, right: Size, loops: Mapping[str, Size] | None = None) -> bool:
    """True if it can be proved."""
    return _ranges().proves(Condition("le", left, right), loops)


def are_equal(left: Size, right: Size) -> bool:
    """Whether they are the same expression, or a rule has insisted that they are equal."""
    return left == right or (not are_static(left, right) and left - right in _knowledge.get().zeros)


def minimum(left: Size, right: Size) -> Size:
    return left if at_most(left, right) else right if at_most(right, left) else shapes.minimum(left, right)


def maximum(left: Size, right: Size) -> Size:
    return right if at_most(left, right) else left if at_most(right, left) else shapes.maximum(left, right)


def truth(relation: str, left: Size, right: Size) -> Size:
    """1 where it holds, and 0 elsewhere."""
    condition = Condition(relation, left, right)
    return 1 if _is_proved(condition) else 0 if _is_proved(condition.opposite) else condition.holds


def insist(relation: str, left: Size, right: Size) -> bool:
    """False if it holds at no size. Otherwise the program is held to the sizes at which it does."""
    condition = Condition(relation, left, right)
    if _is_proved(condition.opposite):
        return False
    if not _is_proved(condition):
        for each in _unclamped(left - right) or [condition] if relation == "eq" else [condition]:
            _note(each)
    if relation == "eq" and left != right:
        _knowledge.get().zeros.update((left - right, right - left))
    return True


def choose(relation: str, left: Size, right: Size) -> bool:
    """Whether it holds in the example. The program is held to the sizes that give the same answer."""
    if isinstance(known := truth(relation, left, right), int):
        return bool(known)
    condition = Condition(relation, left, right, is_choice=True)
    _note(condition if (holds := _in_example(condition)) else condition.opposite)
    return holds


def common(left: Size, right: Size) -> Size | None:
    """The simpler of two sizes that must be equal. None if they cannot be."""
    simpler = min(left, right, key=lambda size: (len(shapes.symbols(size)), len(str(size))))
    return simpler if insist("eq", left, right) else None


def common_shape(first: Sequence[Size], *others: Sequence[Size]) -> tuple[Size, ...] | None:
    shape = tuple(first)
    for other in others:
        merged = [size for size in map(common, shape, other) if size is not None]
        if not len(merged) == len(shape) == len(other):
            return None
        shape = tuple(merged)
    return shape


def broadcast(*given: Sequence[Size]) -> tuple[Size, ...]:
    """As numpy's. A dynamic size is stretched only if the example has it stretched, and must then always be 1."""
    result = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in given), fillvalue=1):
        whole: Size = 1
        for size in column:
            if whole == 1 or size == 1:
                whole = size if whole == 1 else whole
            elif (merged := _stretched(whole, size)) is not None:
                whole = merged
            else:
                raise ValueError(f"shape mismatch: {' and '.join(str(list(s)) for s in given)} cannot be broadcast")
        result.append(whole)
    return tuple(result[::-1])


def _stretched(left: Size, right: Size) -> Size | None:
    if not _in_example(Condition("eq", left, right)):
        for one, other in ((left, right), (right, left)):
            if _in_example(Condition("eq", one, 1)) and choose("eq", one, 1) and insist("eq", one, 1):
                return other
    return common(left, right)


def _ranges() -> Ranges:
    """Outside `knowing`, any size may be 0."""
    knowledge = _knowledge.get(None)
    return Ranges(knowledge.dimensions) if knowledge else Ranges(least_unlisted=0)


def _is_proved(condition: Condition) -> bool:
    return _ranges().proves(condition)


def _in_example(condition: Condition) -> bool:
    example = {each.name: each.example for each in _knowledge.get().dimensions}
    return bool(
        shapes.evaluate(condition.holds, example | dict.fromkeys(measured.among(condition.holds), _TYPICAL_COUNT))
    )


def _note(condition: Condition) -> None:
    knowledge = _knowledge.get()
    knowledge.conditions.setdefault(condition, knowledge.subject)
    if not (_in_example(condition) or measured.among(condition.holds)):
        raise UnmetError


def _unclamped(gap: Size) -> list[Condition]:
    """Inequalities that make `gap` 0, if there are any. Those that the example meets are preferred."""
    best = max(solving.unclamped(gap, _ranges()), key=lambda way: all(map(_in_example, way)), default=[])
    return [condition for condition in best if not _is_proved(condition)]
