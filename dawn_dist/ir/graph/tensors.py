"""A function on tensors as a graph, in which each tensor says how its elements come about."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch_mlir import ir

from dawn_dist.ir.graph import expressions
from dawn_dist.ir.graph.expressions import Load, Number, Scalar, Tensor
from dawn_dist.ir.mlir.calls import BLOCK, Masking
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic import indexing


def axis_name(axis: int) -> str:
    """The loop over a tensor's own axis. No dimension can have such a name."""
    return f"%{axis}"


def by_axis(sizes: Iterable[Size]) -> dict[str, Size]:
    """Of a shape, a loop for every axis. Of an index, the binding that takes an expression to that element."""
    return {axis_name(axis): size for axis, size in enumerate(sizes)}


def axes(shape: Sequence[Size]) -> dict[str, Size]:
    """A loop for each axis that needs one."""
    return {axis_name(axis): size for axis, size in enumerate(shape) if size != 1}


def identity(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(0 if size == 1 else symbol(axis_name(axis)) for axis, size in enumerate(shape))


def over_axes(root: Scalar, loops: indexing.Extents, change: Callable[[Scalar], Scalar] = lambda node: node) -> Scalar:
    """`root` as the element of a tensor that has an axis for each of `loops`. `change` is as a `Rewriter` has it."""
    shape = tuple(loops.values())
    return expressions.Rewriter(axes(shape), change).rewrite(root, dict(zip(loops, identity(shape), strict=True)))


@dataclass(eq=False)
class Memory(Tensor):
    """A strided view of a buffer. A function's arguments are its first buffers."""

    buffer: int
    strides: tuple[Size, ...]
    offset: Size = 0

    @property
    def span(self) -> Size:
        """Elements from the first to the last."""
        return indexing.dot((size - 1 for size in self.shape), self.strides) + 1


@dataclass(eq=False)
class Computed(Tensor):
    value: Scalar
    """One element, as an expression over the loops `axes(shape)`."""
    stored: bool = False
    """What reads it needs it in memory, so it is never fused into that."""

    @cached_property
    def reads(self) -> Sequence[Tensor]:
        return [load.tensor for load in expressions.loads(self.value)]

    def redefine(self, value: Scalar) -> None:
        self.value = value
        vars(self).pop("reads", None)

    @property
    def is_view(self) -> bool:
        return isinstance(self.value, Load) and not self.value.operands

    @property
    def is_contraction(self) -> bool:
        return any(node.factors for node in expressions.reductions(self.value))


@dataclass(eq=False)
class Count(Computed):
    """A scalar whose value is a measured dimension's. All that mentions the dimension comes after it."""

    dimension: str = field(kw_only=True)


@dataclass(eq=False)
class Padded(Tensor):
    source: Tensor
    low: tuple[Size, ...]
    fill: Number

    @property
    def reads(self) -> Sequence[Tensor]:
        return (self.source,)

    @property
    def high(self) -> tuple[Size, ...]:
        return tuple(
            size - low - inner for size, low, inner in zip(self.shape, self.low, self.source.shape, strict=True)
        )

    @property
    def padded_axes(self) -> list[int]:
        return [axis for axis, ends in enumerate(zip(self.low, self.high, strict=True)) if ends != (0, 0)]


@dataclass(frozen=True)
class Piece:
    tensor: Computed
    offsets: tuple[Size, ...]
    steps: tuple[Size, ...]


@dataclass(eq=False)
class Assembled(Tensor):
    """Written piece by piece, in order: a concatenation, or a tensor with a slice replaced."""

    pieces: tuple[Piece, ...]

    @property
    def reads(self) -> Sequence[Tensor]:
        return [piece.tensor for piece in self.pieces]


ROW, COLUMN = "%row", "%column"


@dataclass(eq=False)
class Scores(Tensor):
    """See `calls.SCORES`."""


@dataclass(eq=False)
class Attention(Tensor):
    """See `calls.ATTENTION`. Its shape is the batch axes, the queries, and the width of a value.

    Each of its expressions is over the batch axes, `ROW` and `COLUMN`.
    """

    operands: tuple[Load, ...]
    """Query, key and value."""
    keys: Size
    depth: Size
    scale: float | None
    causal: bool
    masking: Masking = field(default_factory=Masking)
    masks: tuple[Scalar, ...] = ()
    """Loads, unless there is a modifier."""
    modifier: Scalar | None = None
    blocks: Load | None = None
    """Its `ROW` and `COLUMN` count blocks."""

    @property
    def adjustments(self) -> tuple[Scalar, ...]:
        """The expressions that are evaluated for each score."""
        return (self.modifier, *self.masks) if self.modifier else self.masks

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        return (*self.operands, *self.adjustments, *([self.blocks] if self.blocks else []))

    @property
    def reads(self) -> Sequence[Tensor]:
        return [load.tensor for root in self.expressions for load in expressions.loads(root)]

    @property
    def computed_in(self) -> str:
        return "f64" if self.element == "f64" else "f32"

    @property
    def matrices(self) -> list[tuple[Size, Size]]:
        """The extents of `ROW` and `COLUMN` for each operand."""
        *_, queries, width = self.shape
        return [(queries, self.depth), (self.keys, self.depth), (self.keys, width)]

    @property
    def scores(self) -> tuple[Size, Size]:
        """The rows and columns of one matrix of scores, which the masks and the modifier range over."""
        return self.shape[-2], self.keys

    @property
    def grid(self) -> tuple[Size, Size]:
        """The rows and columns of one table of `blocks`."""
        return shapes.ceildiv(self.shape[-2], BLOCK), shapes.ceildiv(self.keys, BLOCK)

    def extents(self, rows: Size, columns: Size) -> dict[str, Size]:
        """The loops around one of its matrices."""
        return axes(self.shape[:-2]) | {ROW: rows, COLUMN: columns}


@dataclass(eq=False)
class Opaque(Tensor):
    """A result of an op that no expression describes. It is a kernel of its own, on the general path."""

    operation: ir.Operation
    captures: dict[ir.Value, Tensor | Number]
    """What the op uses from outside itself. A scalar that is no constant is a tensor of rank 0."""
    siblings: list[Opaque]
    """All the op's results, in order."""

    @property
    def reads(self) -> Sequence[Tensor]:
        return [capture for capture in self.captures.values() if isinstance(capture, Tensor)]


@dataclass(frozen=True)
class Graph:
    arguments: tuple[Memory, ...]
    tensors: tuple[Tensor, ...]
    """Each comes after those it reads."""
    results: tuple[Tensor, ...]
    checks: tuple[Computed, ...]
    """Assertions about data, to be run although nothing reads them."""
    constraints: tuple[Constraint, ...]
    module: ir.Module
    """An `Opaque` points into this, and an op does not keep its module alive."""


def address(load: Load) -> Size:
    """Where in its buffer a load of `Memory`, or of padded `Memory`, reads. Indices from data count as 0."""
    index = [0 if isinstance(position, Scalar) else position for position in load.index]
    memory = load.tensor
    if isinstance(memory, Padded):
        index, memory = [position - low for position, low in zip(index, memory.low, strict=True)], memory.source
    assert isinstance(memory, Memory)
    return memory.offset + indexing.dot(index, memory.strides)


def padded_loops(load: Load) -> frozenset[str]:
    """The loops, and dimensions, that decide whether a load falls on padding."""
    padded = load.tensor.padded_axes if isinstance(load.tensor, Padded) else ()
    return frozenset().union(*(shapes.symbols(load.sizes[axis]) for axis in padded))


def memory_of(tensor: Tensor) -> Memory:
    memory = tensor.source if isinstance(tensor, Padded) else tensor
    assert isinstance(memory, Memory)
    return memory


def inline(
    root: Scalar, extents: indexing.Extents, fused: Callable[[Load], bool], place: Callable[[Load], Scalar]
) -> Scalar:
    """`root` with the `fused` loads of computed tensors replaced by their expressions, and the others by `place`."""
    expanded: dict[object, Scalar] = {}

    def change(node: Scalar) -> Scalar:
        if not isinstance(node, Load):
            return node
        if not (isinstance(node.tensor, Computed) and fused(node)):
            return place(node)
        if node.label not in expanded:
            expanded[node.label] = rewriter.rewrite(node.tensor.value, by_axis(node.sizes))
        result = expanded[node.label]
        if node.tensor.is_view or isinstance(result, Load):
            expressions.add_origins(result, node.tensor.origins)
        return result

    rewriter = expressions.Rewriter(extents, change)
    return rewriter.rewrite(root, {})
