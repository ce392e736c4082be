"""All that the shared schedules need to know of one vendor's instructions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch_mlir import ir

from dawn_dist.ir.mlir.builder import Pointer, Value, create, type_of
from dawn_dist.ir.passes.steps import Step
from dawn_dist.targets.common.dots import MmaAtom


class AsynchronousCopies(Protocol):
    """From global to shared memory, past the registers."""

    def start(self, target: Pointer, source: Pointer, count: int, wanted: Value | None) -> None:
        """Of 4, 8 or 16 aligned bytes. Unless it is `wanted`, nothing is read and zeros are written."""

    def commit(self) -> None:
        """Closes a group of this thread's copies."""

    def wait(self, pending: int) -> None:
        """Until only this thread's latest `pending` groups can be unfinished."""


class SharedMatrix(NamedTuple):
    """An operand in a swizzled tile. Distances count elements."""

    start: Pointer
    pitch: int
    panel: int
    transposed: bool = False
    """K goes down the tile's rows."""


class RegisterSoftmax(Protocol):
    """What a softmax between two matmuls needs, where an atom's accumulators lie as its left operand must."""

    def as_left(self, fragment: Value) -> Value: ...

    def read_transposed(self, start: Pointer) -> Value:
        """A right operand whose K goes down a tile's rows. A lane gives the place that it would for a left one."""

    def exp2(self, power: Value) -> Value:
        """The hardware's, in float32: good to a few steps, and 0 in the place of a subnormal result."""


class WarpgroupMma(Protocol):
    """The instructions of a `WarpgroupAtom`."""

    def publish(self) -> None:
        """Lets the multiplications after the next barrier see what this thread has put in shared memory."""

    def start(
        self, atom: MmaAtom, acc: Sequence[Value], operands: Sequence[tuple[SharedMatrix | Value, SharedMatrix]]
    ) -> list[Value]:
        """One group, which adds the matmul of each pair. A left operand may be a fragment in registers."""

    def wait(self, pending: int) -> None:
        """Until only the latest `pending` groups can be unfinished."""

    def finish(self, acc: Sequence[Value]) -> list[Value]:
        """Waits for every group. Nothing but `start` may use the accumulators before that."""


class Vendor(Protocol):
    register_softmax: RegisterSoftmax | None = None
    warpgroup: WarpgroupMma | None = None
    copies: AsynchronousCopies | None = None
    steps: Sequence[Step]
    """They lower the vendor's ops to its part of the LLVM dialect."""
    lines: str = "LineTablesOnly"
    """The kind of debug information that gives line tables and changes no instruction."""
    calling_convention: str
    thread_id: str
    block_id: str
    """The ops that read a thread's number in its block, and a block's in its launch."""

    def launch_bounds(self, threads: int) -> Mapping[str, str]:
        """The function attributes that tell the register allocator a block's size."""

    def barrier(self) -> None:
        """Also makes each thread's writes to shared memory visible to the others."""

    def keep_order(self) -> None:
        """Stops the compiler from moving instructions past this point, where it would undo a pipeline."""

    def exchange(self, word: Value, lane: Value, distance: int) -> Value:
        """The `i32` that the lane `lane ^ distance` passes. The whole warp must take part."""

    def load_fragment(self, start: Pointer) -> Value:
        """A matrix unit's operand, from the place in shared memory that its layout gives this lane."""

    def mma(self, atom: MmaAtom, left: Value, right: Value, acc: Sequence[Value]) -> list[Value]:
        """Updates one fragment's accumulators on the matrix unit."""


def numbering(op: str, count: int) -> ir.Value:
    """Reads a thread's or a block's number. Knowing its range lets LLVM do index arithmetic in 32 bits."""
    return create(op, [], [type_of("i32")], range=ir.Attribute.parse(f"#llvm.constant_range<i32, 0, {count}>")).result
