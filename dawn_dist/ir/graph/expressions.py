"""One element of a tensor as an expression: a Linalg body, with its operands' indexing maps applied.

Fusing two ops is then substitution, and a kernel is one expression in a nest of loops.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing

CHECK = "cf.assert"
"""As the op of an `Apply`: the first operand, provided that the second holds."""


@dataclass(eq=False)
class Scalar:
    element: str
    origins: tuple[int, ...] = field(default=(), kw_only=True)
    """The lines of the locations that it came from. They never affect what is generated."""

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The index expressions in this node itself."""
        return ()

    @property
    def label(self) -> Hashable:
        """With the operands, all that tells this node from another."""
        return self.element

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The loops around it, and the dimensions, that its value depends on."""
        return frozenset().union(*map(shapes.symbols, self.sizes), *(operand.symbols for operand in self.operands))

    @cached_property
    def reduces(self) -> bool:
        return isinstance(self, Reduce) or any(operand.reduces for operand in self.operands)

    def map(self, scalar: Callable[[Scalar], Scalar], size: Callable[[Size], Size]) -> Scalar:
        """A copy with its operands and index expressions changed."""
        return Scalar(self.element, origins=self.origins)


@dataclass(eq=False)
class Number(Scalar):
    """A constant, or an integer that follows from loops and dimensions."""

    value: float | Size

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.value,) if isinstance(self.value, shapes.Expr) else ()

    @property
    def label(self) -> Hashable:
        return self.element, repr(self.value)

    def map(self, scalar: Callable[[Scalar], Scalar], size: Callable[[Size], Size]) -> Scalar:
        return Number(self.element, size(self.sizes[0]) if self.sizes else self.value, origins=self.origins)


@dataclass(eq=False)
class Score(Scalar):
    """In an attention's modifier, the scaled score that it is applied to."""

    def map(self, scalar: Callable[[Scalar], Scalar], size: Callable[[Size], Size]) -> Scalar:
        return Score(self.element, origins=self.origins)


@dataclass(eq=False)
class Apply(Scalar):
    """An op of the arith or math dialect."""

    op: str
    arguments: tuple[Scalar, ...]
    predicate: str | None = None

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments

    @property
    def label(self) -> Hashable:
        return self.element, self.op, self.predicate

    def map(self, scalar: Callable[[Scalar], Scalar], size: Callable[[Size], Size]) -> Scalar:
        arguments = tuple([scalar(argument) for argument in self.arguments])
        return Apply(self.element, self.op, arguments, self.predicate, origins=self.origins)


@dataclass(eq=False)
class Tensor:
    """What a `Load` reads. Each kind in `tensors` says how its elements come about."""

    shape: tuple[Size, ...]
    element: str
    origins: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def reads(self) -> Sequence[Tensor]:
        return ()

    @cached_property
    def count(self) -> Size:
        return shapes.product(self.shape)

    def at(self, index: Sequence[Size | Scalar], origins: tuple[int, ...] = ()) -> Load:
        return Load(self.element, self, tuple(index), origins=origins)


@dataclass(eq=False)
class Load(Scalar):
    tensor: Tensor
    index: tuple[Size | Scalar, ...]
    """A `Size` is known to be in range. A `Scalar` is not, and is checked when the kernel runs."""

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return tuple(position for position in self.index if isinstance(position, Scalar))

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(position for position in self.index if not isinstance(position, Scalar))

    @property
    def label(self) -> Hashable:
        return self.tensor, tuple(None if isinstance(position, Scalar) else position for position in self.index)

    def map(self, scalar: Callable[[Scalar], Scalar], size: Callable[[Size], Size]) -> Scalar:
        index = tuple([scalar(p) if isinstance(p, Scalar) else size(p) for p in self.index])
        return Load(self.element, self.tensor, index, origins=self.origins)


@dataclass(eq=False)
class Reduce(Scalar):
    """`value`, combined over `loops` by an op that may be applied in any order."""

    op: str
    loops: dict[str, Size]
    start: Number
    """The op's identity, or a constant that it does no harm to combine more than once."""
    value: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.value,)

    @property
    def label(self) -> Hashable:
        return self.op, tuple(self.loops.items()), self.start.label

    @cached_property
    def symbols(self) -> frozenset[str]:
        return self.value.symbols.union(*map(shapes.symbols, self.loops.values())).difference(self.loops)

    def map(self, scalar: Callable[[Scalar], Scalar], size: Callable[[Size], Size]) -> Scalar:
        loops = {name: size(extent) for name, extent in self.loops.items()}
        return Reduce(self.element, self.op, loops, self.start, scalar(self.value), origins=self.origins)

    @property
    def factors(self) -> tuple[Load, Load] | None:
        """The two operands, if this is a sum of products of them, as in a matmul or a convolution."""
        if self.op == "arith.addf" and isinstance(self.value, Apply) and self.value.op == "arith.mulf":
            left, right = map(unwidened, self.value.arguments)
            if isinstance(left, Load) and isinstance(right, Load) and not (left.operands or right.operands):
                return left, right
        return None

    def multiplying(self, factors: Iterable[Scalar]) -> Reduce:
        """This sum of products, with other factors."""
        assert isinstance(self.value, Apply)
        return replace(self, value=replace(self.value, arguments=tuple(factors)))


def unwidened(node: Scalar) -> Scalar:
    """The half of which `node` is a float32 copy, or else `node`."""
    is_copy = isinstance(node, Apply) and node.op == "arith.extf" and node.element == "f32"
    return node.operands[0] if is_copy else node


COMBINERS: Mapping[str, str] = {
    "arith.addf": "add",
    "arith.addi": "add",
    "arith.mulf": "mul",
    "arith.muli": "mul",
    "arith.andi": "and",
    "arith.ori": "or",
    **{f"arith.{name}": name for name in ("maximumf", "minimumf", "maxnumf", "minnumf")},
    **{f"arith.{name}": name for name in ("maxsi", "minsi", "maxui", "minui")},
}
"""The ops that a `Reduce` may have, each with its name in the vector dialect."""


def walk(root: Scalar) -> list[Scalar]:
    """Every node once, operands first."""
    seen: dict[Scalar, None] = {}
    _visit(root, seen)
    return list(seen)


def _visit(node: Scalar, seen: dict[Scalar, None]) -> None:
    """No closure: one that calls itself is a cycle, and collecting those costs the more the larger the model is."""
    for operand in node.operands:
        if operand not in seen:
            _visit(operand, seen)
    seen[node] = None


def structure(root: Scalar) -> object:
    """A key that equal expressions share."""
    position = {node: number for number, node in enumerate(walk(root))}
    return tuple((type(node), node.label, *map(position.get, node.operands)) for node in position)


def loads(root: Scalar) -> Iterator[Load]:
    return (node for node in walk(root) if isinstance(node, Load))


def reductions(root: Scalar) -> list[Reduce]:
    return [node for node in walk(root) if isinstance(node, Reduce)] if root.reduces else []


def all_extents(root: Scalar, loops: indexing.Extents) -> dict[str, Size]:
    """`loops`, and then those of the reductions in `root`."""
    return {**loops, **{name: extent for node in reductions(root) for name, extent in node.loops.items()}}


class Rewriter:
    """Copies expressions with their loops replaced, sharing the nodes that come out equal.

    `change` is given each new node, with its operands already done, and may return another in its place.
    """

    def __init__(self, extents: indexing.Extents, change: Callable[[Scalar], Scalar] = lambda node: node) -> None:
        self.extents = dict(extents)
        self._change = change
        self._shared: dict[object, Scalar] = {}

    def rewrite(self, root: Scalar, binding: Mapping[str, Size]) -> Scalar:
        def size(expression: Size) -> Size:
            return indexing.simplify(shapes.substitute(expression, binding), self.extents)

        return self._copy(size, {}, root)

    def _copy(self, size: Callable[[Size], Size], done: dict[Scalar, Scalar], node: Scalar) -> Scalar:
        if node not in done:
            if isinstance(node, Reduce):
                self.extents = {**node.loops, **self.extents}
            done[node] = self._share(self._change(node.map(lambda each: self._copy(size, done, each), size)))
        return done[node]

    def _share(self, node: Scalar) -> Scalar:
        shared = self._shared.setdefault((type(node), node.label, node.operands), node)
        if shared is not node:
            add_origins(shared, node.origins)
        return shared


def with_reductions(root: Scalar, extents: indexing.Extents, change: Callable[[Reduce], Scalar]) -> Scalar:
    return Rewriter(extents, lambda node: change(node) if isinstance(node, Reduce) else node).rewrite(root, {})


def add_origins(node: Scalar, origins: tuple[int, ...]) -> None:
    node.origins = tuple(dict.fromkeys(node.origins + origins))
