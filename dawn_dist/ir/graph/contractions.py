"""The contraction: a matmul or a convolution, as its M, N, K and batch loops and its two operands."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Load, Reduce, Scalar
from dawn_dist.ir.graph.tensors import Memory
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing


@dataclass(frozen=True)
class Factor:
    """An operand of a contraction."""

    load: Load
    decoded: Scalar
    """What is multiplied, as an expression of `load`. It is the load itself, or a half widened to float32."""

    @property
    def element(self) -> str:
        """The type in which it is stored, before it is decoded."""
        return self.load.element

    @property
    def memory(self) -> Memory:
        return tensors.memory_of(self.load.tensor)

    @property
    def address(self) -> Size:
        return tensors.address(self.load)

    def reading(self, load: Load) -> "Factor":
        """The same decode expression over a copy of the operand. It belongs to no op of the model."""

        def rebuilt(node: Scalar) -> Scalar:
            return load if node is self.load else replace(node.map(rebuilt, lambda size: size), origins=())

        return Factor(load, rebuilt(self.decoded))


@dataclass(frozen=True)
class Contraction:
    """The sum over K of `left` times `right`. Each of the parallel `loops` is one of M, N and batch."""

    sum: Reduce
    left: Factor
    right: Factor
    loops: dict[str, Size]

    @staticmethod
    def find(value: Scalar, loops: dict[str, Size]) -> "Contraction | None":
        """None unless the only reduction in `value` is a sum of products of two loads."""
        match expressions.reductions(value):
            case [Reduce(factors=(first, second)) as node]:
                left, right = node.value.operands
                return Contraction(node, Factor(first, left), Factor(second, right), loops)
        return None

    @cached_property
    def m(self) -> dict[str, Size]:
        return {loop: extent for loop, extent in self.loops.items() if loop not in self.right.load.symbols}

    @cached_property
    def n(self) -> dict[str, Size]:
        return {loop: extent for loop, extent in self.loops.items() if loop not in self.m and loop not in self.batch}

    @property
    def k(self) -> dict[str, Size]:
        return self.sum.loops

    @cached_property
    def batch(self) -> dict[str, Size]:
        shared = self.left.load.symbols & self.right.load.symbols
        return {loop: extent for loop, extent in self.loops.items() if loop in shared}

    @property
    def rows(self) -> Size:
        """All of M, as `columns` is of N and `depth` of K."""
        return shapes.product(self.m.values())

    @property
    def columns(self) -> Size:
        return shapes.product(self.n.values())

    @property
    def depth(self) -> Size:
        return shapes.product(self.k.values())

    @cached_property
    def slides(self) -> dict[str, str]:
        """For each loop of M that a convolution's window slides along, the loop of K on the same axis of `left`."""
        return dict(pair for pair in product(self.m, self.k) if self._overlap(pair))

    @property
    def elements(self) -> tuple[str, ...]:
        """The types in which an instruction may multiply the operands: as they are stored, or else decoded."""
        is_alike = self.left.element == self.right.element
        return (self.left.element, self.sum.element) if is_alike else (self.sum.element,)

    def around(self, column: str) -> dict[str, Size]:
        """The batch, with the rest of N, where only this loop of N is packed in panels."""
        return {loop: extent for loop, extent in self.loops.items() if loop not in self.m and loop != column}

    def transposed(self) -> "Contraction":
        return replace(self, left=self.right, right=self.left)

    def _overlap(self, pair: tuple[str, str]) -> bool:
        """Whether each of two loops steps within the span of the other, so that they go over the same memory."""
        extents = self.loops | self.k
        if (strides := indexing.strides(self.left.address, pair, extents)) is None:
            return False
        first, second = (abs(indexing.estimate(stride)) for stride in strides)
        first_count, second_count = (indexing.estimate(extents[loop]) for loop in pair)
        return first < second * second_count and second < first * first_count
