"""A kernel as the schedules see it: one expression in a nest of parallel loops, or one attention."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from torch_mlir import ir

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Load, Reduce, Scalar
from dawn_dist.ir.graph.tensors import Attention, Computed, Memory, Padded
from dawn_dist.ir.linalg.reader import read_graph
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import read_layouts
from dawn_dist.plan.launches import KernelClass
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic import indexing


@dataclass(frozen=True)
class Contraction:
    """A sum of products, in which `right` has loops of its own: the columns."""

    sum: Reduce
    left: Load
    right: Load
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Depthwise:
    """A convolution in which each channel, or group of them, has weights of its own."""

    sum: Reduce
    image: Load
    weight: Load
    channels: tuple[str, ...]
    slides: dict[str, str]
    """For each loop that the window slides along, the loop of the sum that goes along the same axis of the image."""


@dataclass(frozen=True)
class Nest:
    """`output[address] = value` in every iteration of `loops`, which are given outermost first."""

    loops: dict[str, Size]
    value: Scalar
    address: Size

    @cached_property
    def extents(self) -> dict[str, Size]:
        return expressions.all_extents(self.value, self.loops)

    @cached_property
    def contraction(self) -> Contraction | None:
        match expressions.reductions(self.value):
            case [Reduce(factors=(left, right)) as node]:
                columns = own_loops(right, left, self.loops)
                return Contraction(node, left, right, columns) if columns else None
        return None

    @cached_property
    def depthwise(self) -> Depthwise | None:
        match expressions.reductions(self.value):
            case [Reduce(factors=(first, second)) as node]:
                channels = tuple(loop for loop in self.loops if loop in first.symbols & second.symbols)
                for image, weight in ((first, second), (second, first)):
                    pairs = product(own_loops(image, weight, self.loops), node.loops)
                    if channels and (slides := dict(pair for pair in pairs if _overlap(image, pair, self.extents))):
                        return Depthwise(node, image, weight, channels, slides)
        return None

    @cached_property
    def rows(self) -> frozenset[str]:
        """The loops that the reductions depend on, or all if there is none."""
        reductions = expressions.reductions(self.value)
        return frozenset(loop for loop in self.loops if not reductions or any(loop in r.symbols for r in reductions))

    @property
    def kind(self) -> KernelClass:
        if self.value.reduces:
            return KernelClass.CONTRACTION if self.contraction or self.depthwise else KernelClass.REDUCTION
        gathers = any(load.operands for load in expressions.loads(self.value))
        return KernelClass.GATHER if gathers else KernelClass.ELEMENTWISE


@dataclass(frozen=True)
class AttentionNest:
    """An attention whose operands are in memory."""

    attention: Attention
    strides: tuple[Size, ...]
    """The output's."""

    @property
    def address(self) -> Size:
        index = (*tensors.identity(self.attention.shape[:-2]), symbol(tensors.ROW), symbol(tensors.COLUMN))
        return indexing.dot(index, self.strides)


def own_loops(operand: Load, other: Load, loops: indexing.Extents) -> tuple[str, ...]:
    return tuple(loop for loop in loops if loop in operand.symbols and loop not in other.symbols)


def _overlap(load: Load, pair: tuple[str, str], extents: indexing.Extents) -> bool:
    """Whether each of two loops steps within the span of the other, so that they go over the same memory."""
    if (strides := indexing.strides(tensors.address(load), pair, extents)) is None:
        return False
    first, second = (abs(indexing.estimate(stride)) for stride in strides)
    return first < second * indexing.estimate(extents[pair[1]]) and second < first * indexing.estimate(extents[pair[0]])


def read_kernel(module: ir.Module) -> Nest | AttentionNest | None:
    """None if the kernel fits no class, and must take the general path."""
    graph = read_graph(module)
    if len(graph.results) != 1 or graph.checks or graph.constraints:
        return None
    (result,) = graph.results
    ((_, strides),) = read_layouts(modules.main_function(module), "res")
    if isinstance(result, Attention) and all(map(_is_in_memory, result.reads)):
        return AttentionNest(result, strides)
    for tensor in graph.tensors:
        if not isinstance(tensor, Memory | Padded | Computed) or (isinstance(tensor, Computed) and tensor.stored):
            return None
    loops, index = tensors.axes(result.shape), tensors.identity(result.shape)
    value = tensors.inline(result.at(index), loops, lambda load: True, lambda load: load)
    return Nest(loops, value, indexing.dot(index, strides))


def _is_in_memory(tensor: expressions.Tensor) -> bool:
    return isinstance(tensor.source if isinstance(tensor, Padded) else tensor, Memory)
