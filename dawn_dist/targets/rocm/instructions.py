"""AMD's instructions, as the CDNA 2 and CDNA 3 ISA guides define them."""

from collections.abc import Mapping, Sequence

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value, create, integer_attribute
from dawn_dist.ir.passes.steps import module_passes
from dawn_dist.targets.common.dots import MmaAtom
from dawn_dist.targets.gpu.vendor import Vendor

_ACQUIRE, _RELEASE = 4, 5


class Amd(Vendor):
    calling_convention = "amdgpu_kernelcc"
    thread_id, block_id = "rocdl.workitem.id.x", "rocdl.workgroup.id.x"

    def __init__(self, chip: str) -> None:
        self.steps = module_passes(f"convert-amdgpu-to-rocdl{{chipset={chip}}}")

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

    def load_fragment(self, start: Pointer) -> Value:
        return start.load(8)

    def mma(self, atom: MmaAtom, left: Value, right: Value, acc: Sequence[Value]) -> list[Value]:
        """One instruction for each half of what a lane has read."""
        (total,) = acc
        sizes = {name: integer_attribute(size, "i32") for name, size in (("m", atom.m), ("n", atom.n), ("k", atom.k))}
        for half in (range(4), range(4, 8)):
            operands = [builder.shuffle(side, side, half).raw for side in (left, right)]
            total = Value.of(create("amdgpu.mfma", [*operands, total.raw], [total.raw.type], 0, **sizes).result)
        return [total]
