"""A kernel as the schedules see it: one expression in a nest of parallel loops, or one attention."""

from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.contractions import Contraction
from dawn_dist.ir.graph.expressions import Scalar
from dawn_dist.ir.graph.tensors import Attention, Computed, Memory, Padded
from dawn_dist.ir.linalg.reader import read_graph
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import read_layouts
from dawn_dist.plan.launches import KernelClass
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.symbolic import indexing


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
        """None unless the right operand has loops of its own, to be N."""
        found = Contraction.find(self.value, self.loops)
        return found if found and found.n else None

    @cached_property
    def depthwise(self) -> Contraction | None:
        """A convolution in which each channel, or group of them, has weights of its own. The image is on the left."""
        found = Contraction.find(self.value, self.loops)
        return (
            next((each for each in (found, found.transposed()) if each.slides), None) if found and found.batch else None
        )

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
    """The strides of the output, in elements."""

    @property
    def address(self) -> Size:
        index = (*tensors.identity(self.attention.shape[:-2]), symbol(tensors.ROW), symbol(tensors.COLUMN))
        return indexing.dot(index, self.strides)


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
