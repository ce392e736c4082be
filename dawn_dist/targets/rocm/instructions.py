"""AMD's instructions, as the CDNA 2 and CDNA 3 ISA guides define them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value, create, integer_attribute
from dawn_dist.ir.passes.steps import module_passes
from dawn_dist.targets.gpu.mma_atoms import Place
from dawn_dist.targets.gpu.vendor import numbering

_ACQUIRE, _RELEASE = 4, 5


@dataclass(frozen=True)
class MatrixCore:
    """Two 16×16×16 `mfma` in a row, each on half of what a lane reads.

    The first so takes `k` = 0–3, 8–11, and so on. Both operands do the same, and the order of a sum does not matter.
    """

    operand: str
    name: str = "mfma"
    accumulator: str = "f32"
    size: int = 16
    depth: int = 32
    vectors: tuple[int, ...] = (4,)
    padding: int = 4

    def left(self, lane: Value) -> Sequence[Place]:
        return [(lane % 16, lane // 16 * 8)]

    right = left

    def read(self, start: Pointer) -> Value:
        return start.load(8)

    def multiply(self, left: Sequence[Value], right: Sequence[Value], acc: Sequence[Value]) -> list[Value]:
        (total,) = acc
        sizes = {name: integer_attribute(16, "i32") for name in "mnk"}
        for half in (range(4), range(4, 8)):
            operands = [builder.shuffle(side[0], side[0], half).raw for side in (left, right)]
            total = Value.of(create("amdgpu.mfma", [*operands, total.raw], [total.raw.type], 0, **sizes).result)
        return [total]

    def places(self, lane: Value) -> Sequence[Place]:
        return [(lane // 16 * 4 + down, lane % 16) for down in range(4)]


class Amd:
    copies = register_softmax = warpgroup = None
    lines = "LineTablesOnly"
    calling_convention = "amdgpu_kernelcc"

    def __init__(self, chip: str) -> None:
        self.steps = module_passes(f"convert-amdgpu-to-rocdl{{chipset={chip}}}")

    def thread(self, count: int) -> ir.Value:
        return numbering("rocdl.workitem.id.x", count)

    def block(self, count: int) -> ir.Value:
        return numbering("rocdl.workgroup.id.x", count)

    def launch_bounds(self, threads: int) -> Mapping[str, str]:
        return {"amdgpu-flat-work-group-size": f"{threads},{threads}"}

    def barrier(self) -> None:
        scope = ir.StringAttr.get("workgroup")
        create("llvm.fence", ordering=integer_attribute(_RELEASE), syncscope=scope)
        create("rocdl.s.barrier")
        create("llvm.fence", ordering=integer_attribute(_ACQUIRE), syncscope=scope)

    def keep_order(self) -> None:
        barrier = ir.Operation.parse("rocdl.sched.barrier none").operation
        barrier.location = ir.Location.current
        ir.InsertionPoint.current.insert(barrier)

    def exchange(self, word: Value, lane: Value, distance: int) -> Value:
        byte = ((lane ^ distance) * 4).cast("index_castui", "i32")
        return Value.of(create("rocdl.ds_bpermute", [byte.raw, word.raw], [word.raw.type]).result)

    def mma_atom(self, element: str) -> MatrixCore:
        return MatrixCore(element)
