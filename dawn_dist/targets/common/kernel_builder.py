"""The function that a schedule fills: `(reads, writes, scratch, dimensions, tile) -> status`, on flat memrefs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch_mlir import ir

from dawn_dist.ir.linalg.reader import dimension_name
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.attributes import read_alignments
from dawn_dist.ir.mlir.builder import Pointer, Value, create, segments
from dawn_dist.ir.mlir.evaluation import Scope
from dawn_dist.ir.passes.steps import Step
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import ENTRY, FAULTS, Fault
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common import facts


class KernelBuilder(ABC):
    """A view of such a function. All that it knows is in the IR, so each step can make its own."""

    shuffles_pairs = False

    def __init__(self, function: ir.Operation | ir.OpView) -> None:
        self.function = function
        block = function.regions[0].blocks[0]
        self._status = Pointer(_returned(block).owner.operands[0], "i32")
        arguments = list(block.arguments)
        count = sum(isinstance(argument.type, ir.MemRefType) for argument in arguments)
        *self.buffers, self._scratch = arguments[:count]
        *dimensions, self.tile = map(Value.of, arguments[count:])
        self.dimensions = {dimension_name(number): value for number, value in enumerate(dimensions)}
        self.reads: list[Pointer] = []
        self.writes: list[Pointer] = []

    @abstractmethod
    def reduction_width(self, extent: Size) -> int | None: ...

    @abstractmethod
    def share_out(self, count: Size, work: int) -> tuple[Value, Value]:
        """This thread's span of `count` independent steps, which have about `work` elements among them."""

    @abstractmethod
    def carve(self, kind: ir.Type, nbytes: Size, dynamic_sizes: Sequence[ir.Value]) -> ir.Value:
        """A memref in scratch memory that no other thread uses."""

    def scope(self, extents: indexing.Extents) -> Scope:
        return Scope(self, extents, self.dimensions)

    def size(self, size: Size) -> Value:
        return builder.evaluate(size, self.dimensions)

    def state(self, fact: str, value: object) -> None:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        self.function.attributes[fact] = ir.StringAttr.get(text)

    def stated(self, fact: str) -> str:
        return str(self.function.attributes[fact].value)

    def describe(self, schedule: str, *, vectorized: bool = True) -> None:
        self.state(facts.SCHEDULE, schedule)
        self.state(facts.VECTORIZED, vectorized)

    def split(self, counts: Sequence[Size]) -> list[Value]:
        """Makes the tiles a row-major grid, and gives this tile's place in it."""
        self.state(facts.TILES, shapes.product(counts))
        return builder.unravel(self.tile, [self.size(count) for count in counts])

    def reserve(self, nbytes: Size) -> Value:
        """The offset of so much more scratch memory."""
        used = shapes.parse(self.stated(facts.SCRATCH))
        self.state(facts.SCRATCH, used + nbytes)
        return self.size(used)

    def is_about_status(self, op: ir.Operation) -> bool:
        return self._status.raw in list(op.operands)

    def check(self, holds: Value, fault: Fault) -> None:
        """The first fault is the one reported."""
        code = (modules.line(ir.Location.current) or 0) * FAULTS + fault
        with builder.when(~holds):
            earlier = self._status.load()
            self._status.store(builder.select(earlier.equals(0), code, earlier))


F = TypeVar("F", bound=KernelBuilder, covariant=True)


@dataclass(frozen=True)
class KernelFactory(Generic[F]):
    """How one target makes its kernel builders."""

    open: Callable[[ir.Operation | ir.OpView], F]
    space: int | None = None
    """The address space of buffers."""
    alignment: int | None = None
    """Of a buffer that states none, on a target to which that matters."""

    def reopen(self, module: ir.Module) -> F:
        return self.open(modules.main_function(module))

    def step(self, name: str, emit: Callable[[F], None]) -> Step:
        def apply(module: ir.Module) -> None:
            with self.replacing(module) as kernel:
                emit(kernel)

        return Step(name, apply)

    @contextmanager
    def replacing(self, module: ir.Module, *, byte_bools: bool = True) -> Iterator[F]:
        """A builder for the kernel in `module`, to be used in the block. All that the module held is then erased."""
        old, others = modules.main_function(module), list(module.body)
        signature = old.attributes["function_type"].value
        reads = [str(kind.element_type) for kind in signature.inputs if isinstance(kind, ir.ShapedType)]
        writes = [str(kind.element_type) for kind in signature.results]
        arguments = [Pointer.type_for(element, self.space) for element in (*reads, *writes, "i8")]
        if not byte_bools:
            for number, element in enumerate(reads + writes):
                flat = arguments[number]
                arguments[number] = ir.MemRefType.get(flat.shape, builder.type_of(element), None, flat.memory_space)
        arguments += [ir.IndexType.get()] * (len(signature.inputs) - len(reads) + 1)
        # Loops and stores belong to the op that makes the result.
        with modules.position_location(modules.line(_returned(old.regions[0].blocks[0]).location) or 1):
            function, end = _empty_function(module, arguments)
            kernel = self.open(function)
            kernel.state(facts.TILES, 1)
            kernel.state(facts.SCRATCH, 0)
            if self.alignment:
                kernel.state(facts.ALIGNMENTS, " ".join(map(str, read_alignments(old, self.alignment))))
            pointers = [Pointer(raw, element) for raw, element in zip(kernel.buffers, reads + writes, strict=True)]
            kernel.reads, kernel.writes = pointers[: len(reads)], pointers[len(reads) :]
            with ir.InsertionPoint(end):
                yield kernel
        for op in others:
            op.erase()
        module.operation.verify()


def _empty_function(module: ir.Module, arguments: Sequence[ir.Type]) -> tuple[ir.Operation, ir.Operation]:
    """The function, and the op before which its work goes: the load of the status that it returns."""
    with ir.InsertionPoint(module.body):
        function = builder.function(ENTRY, arguments, [builder.type_of("i32")])
    with ir.InsertionPoint(function.regions[0].blocks.append(*arguments)):
        slot = ir.MemRefType.get([1], builder.type_of("i32"))
        status = Pointer(create("memref.alloca", [], [slot], operandSegmentSizes=segments(0, 0)).result, "i32")
        status.store(builder.constant(0, "i32"))
        end = status.load().raw
        create("func.return", [end])
    return function, end.owner


def _returned(block: ir.Block) -> ir.Value:
    return modules.terminator(block).operands[0]
