"""From each `?` of a function's inputs to dimensions: as few as its ops allow, with sizes to make examples of."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from torch_mlir import ir

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.frontends.examples import unused
from dawn_dist.frontends.mlir import shape_constraints, types
from dawn_dist.frontends.mlir.graph import ImportedFunction, state_shapes
from dawn_dist.frontends.mlir.shape_constraints import Equality, ShapeConstraints
from dawn_dist.frontends.sources import DynamicAxis
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import steps
from dawn_dist.lowerings import dialects
from dawn_dist.lowerings.linalg.missing import HOW_TO_PIN
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Call, Size, symbol
from dawn_dist.symbolic import indexing, solving
from dawn_dist.symbolic.ranges import Condition, Ranges

Shapes = Mapping[str, Sequence[int]]

_WIDEST_SEARCH = 12
"""Examples are looked for among sizes up to two to this power."""
_TRIALS = 100


class _LearntError(Exception):
    """There is one unknown less, so the function must be read again."""


def settle(
    graph: ImportedFunction, kinds: Mapping[str, types.TensorType], named: Sequence[DynamicAxis], given: Shapes
) -> tuple[ImportedFunction, tuple[tuple[Size, ...], ...]]:
    """The graph with its dimensions, and the shapes of its outputs. `given` has the shapes of the user's examples."""
    unknowns = _Unknowns(kinds, named)
    with modules.context():
        module = modules.parse(graph.ir)
        try:
            steps.run(dialects.steps_for(module), module)
            found = unknowns.solved(module, graph)
        except UnsupportedError as error:
            advice = f"some ops have one only at a static size, and {HOW_TO_PIN}"
            raise UnsupportedError(dict.fromkeys(error.missing, error.op), advice) from None
        except StageError as error:
            where = f"{graph.ops[error.op].describe()}: " if error.op else ""
            raise StageError(f"{where}{error}", step=error.step or "dimensions") from None
    inputs, examples = list(unknowns.shapes.values()), [given.get(name) for name in kinds]
    positive = (
        Constraint(shapes.truth("ge", size, 1), f"{name} would have the size {size}")
        for name, shape in unknowns.shapes.items()
        for size in shape
        if shapes.symbols(size) and not indexing.at_most(1, size, {})
    )
    constraints = (*positive, *found.constraints)
    example = _example(unknowns.names, solving.values_of(inputs, examples), constraints, found.sizes)
    return graph.sized(inputs, example, constraints, examples), found.results


class _Unknowns:
    def __init__(self, kinds: Mapping[str, types.TensorType], named: Sequence[DynamicAxis]) -> None:
        stated = {(each.input, each.axis): each.symbol for each in named}
        self.chosen = set(stated.values())
        """The dimensions that the user has named, which must stay dynamic."""
        self.names: list[str] = []
        self.shapes = {
            name: tuple(
                self.add(stated.get((name, axis)) or self.unused(f"{name}_{axis}")) if size is None else size
                for axis, size in enumerate(kind.shape)
            )
            for name, kind in kinds.items()
        }

    def unused(self, name: str) -> str:
        return unused(name if name.isidentifier() else f"_{name}", (*self.chosen, *self.names))

    def add(self, name: str) -> Size:
        self.names += [name] * (name not in self.names)
        return symbol(name)

    def solved(self, module: ir.Module, graph: ImportedFunction) -> ShapeConstraints:
        while True:
            state_shapes(module, [*(spec.shape for spec, _ in graph.weights), *self.shapes.values()])
            with suppress(_LearntError):
                return shape_constraints.read(module, self.learn)

    def learn(self, equality: Equality) -> None:
        """A broadcast never makes two of the user's dimensions one, since either may then be 1."""
        for right in [equality.right] if equality.is_needed else _candidates(equality.right):
            solutions = solving.solutions(equality.left - right, reversed(self.names), Ranges())
            if options := [(n, size) for n, size in solutions if equality.is_needed or n not in self.chosen]:
                name, size = min(options, key=lambda o: (not indexing.at_most(1, o[1], {}), o[0] in self.chosen))
                if isinstance(size, int) and (name in self.chosen or size < 1):
                    advice = "leave it out of `dynamic`, or name the size that it must equal too"
                    raise StageError(f"the model fixes the dimension {name!r} at {size}; {advice}", op=equality.op)
                self.replace(name, size)
        if equality.is_needed:
            self.learn_multiple(equality.left - equality.right)

    def learn_multiple(self, gap: Size) -> None:
        """A size that must divide evenly becomes a product, so that a reshape of it is a plain view."""
        for call in indexing.divisions(gap):
            name, unit = str(call.left), call.right
            if name not in self.names or not isinstance(unit, int):
                continue
            if Ranges().proves(Condition("ne", shapes.exact(gap, call.left % unit) or 0, 0)):
                self.replace(name, self.add(self.unused(f"{name}_over_{unit}")) * unit)

    def replace(self, name: str, size: Size) -> None:
        """Writes an unknown in terms of the others, and raises `_LearntError`."""
        if name in self.chosen:
            self.chosen |= shapes.symbols(size)
        self.names.remove(name)
        for input_name, shape in self.shapes.items():
            self.shapes[input_name] = tuple(shapes.substitute(each, {name: size}) for each in shape)
        raise _LearntError


def _candidates(size: Size) -> list[Size]:
    """A broadcast's size is the largest of its operands'."""
    atom = shapes.sole_atom(size)
    if isinstance(atom, Call) and atom.function == "max":
        return [*_candidates(atom.left), *_candidates(atom.right)]
    return [size]


def _example(
    names: Sequence[str], fixed: Mapping[str, int], constraints: Sequence[Constraint], sizes: frozenset[Size]
) -> dict[str, int]:
    """Small sizes that the model allows. Where it can be, they differ from each other and leave no tensor empty."""
    free = [name for name in names if name not in fixed]
    if not free:
        return {name: fixed[name] for name in names}
    needed = [constraint.holds for constraint in constraints if not shapes.symbols(constraint.holds) <= fixed.keys()]
    wished = [shapes.truth("ge", size, 1) for size in sizes if shapes.symbols(size)]
    for conditions in ([*needed, *wished], needed):
        for choice in _choices(len(free)):
            values = dict(zip(free, choice, strict=True)) | dict(fixed)
            if all(shapes.allows(holds, values) for holds in conditions):
                return {name: values[name] for name in names}
    raise StageError(
        f"found no sizes for {', '.join(free)} that the model allows; give some with `inputs`, and name the axes that "
        "vary in `dynamic`",
        step="inputs",
    )


def _choices(count: int) -> Iterator[Sequence[int]]:
    chance = random.Random(0)
    yield range(3, 3 + count)
    for limit in (1 << power for power in range(3, _WIDEST_SEARCH + 1)):
        yield from ([size] * count for size in range(max(limit // 2, 1), limit))
        yield from ([chance.randrange(2, limit) for _ in range(count)] for _ in range(_TRIALS))
    yield from itertools.islice(itertools.product(range(1, 5), repeat=count), _TRIALS)
