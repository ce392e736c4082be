"""NVIDIA's instructions, as the PTX ISA defines them."""

from collections.abc import Mapping, Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Pointer, Value, create, integer_attribute
from dawn_dist.ir.passes.steps import module_passes
from dawn_dist.targets.common.dots import MmaAtom
from dawn_dist.targets.cuda.wgmma import Wgmma
from dawn_dist.targets.gpu.chips import WIDEST
from dawn_dist.targets.gpu.vendor import Vendor


class TensorCoreSoftmax:
    def as_left(self, fragment: Value) -> Value:
        return Value(_reshaped(fragment.raw, _pairs(4, fragment.element)), fragment.element, 8)

    def read_transposed(self, start: Pointer) -> Value:
        return _load_matrices(start, transposed=True)

    def exp2(self, power: Value) -> Value:
        return builder.apply("nvvm.ex2", power, ftz=ir.BoolAttr.get(True))


def _load_matrices(start: Pointer, *, transposed: bool) -> Value:
    """The four 8×8 quarters of a fragment."""
    place = [start.raw, builder.index(start.offset).raw]
    options = {"transpose": ir.BoolAttr.get(transposed), "numTiles": integer_attribute(4, "i32")}
    return Value(create("nvgpu.ldmatrix", place, [_pairs(4, start.element)], **options).result, start.element, 8)


def _pairs(count: int, element: str) -> ir.Type:
    return ir.VectorType.get([count, 2], builder.type_of(element))


def _reshaped(value: ir.Value, kind: ir.Type) -> ir.Value:
    return create("vector.shape_cast", [value], [kind]).result


def _row(pairs: ir.Value, number: int) -> Value:
    kind = ir.VectorType.get([2], pairs.type.element_type)
    return Value.of(
        create("vector.extract", [pairs], [kind], static_position=ir.DenseI64ArrayAttr.get([number])).result
    )


class CpAsync:
    def start(self, target: Pointer, source: Pointer, count: int, wanted: Value | None) -> None:
        places = [value for side in (target, source) for value in (side.raw, builder.index(side.offset).raw)]
        read = [builder.select(wanted, count, 0).raw] if wanted else []
        # An operand is read once by each block, so it would only crowd the first-level cache.
        bypass = {"bypassL1": ir.UnitAttr.get()} if count * elements.itemsize(source.element) == WIDEST else {}
        attributes = {
            "dstElements": integer_attribute(count, "index"),
            "operandSegmentSizes": builder.segments(1, 1, 1, 1, len(read)),
            **bypass,
        }
        ir.Operation.create(
            "nvgpu.device_async_copy", [ir.Type.parse("!nvgpu.device.async.token")], places + read, attributes
        )

    def commit(self) -> None:
        create("nvvm.cp.async.commit.group")

    def wait(self, pending: int) -> None:
        create("nvvm.cp.async.wait.group", n=integer_attribute(pending, "i32"))


class Nvidia(Vendor):
    copies = CpAsync()
    register_softmax = TensorCoreSoftmax()
    warpgroup = Wgmma()
    steps = module_passes("convert-nvgpu-to-nvvm")
    # With line tables proper, ptxas would compile for debugging.
    lines = "DebugDirectivesOnly"
    calling_convention = "ptx_kernelcc"
    thread_id, block_id = "nvvm.read.ptx.sreg.tid.x", "nvvm.read.ptx.sreg.ctaid.x"

    def launch_bounds(self, threads: int) -> Mapping[str, str]:
        # Unless it is told that one resident block will do, ptxas spills to make room for more.
        return {"nvvm.reqntid": str(threads), "nvvm.minctasm": "1"}

    def barrier(self) -> None:
        create("nvvm.barrier", operandSegmentSizes=builder.segments(0, 0))

    def keep_order(self) -> None:
        """Asynchronous copies keep their place by themselves."""

    def exchange(self, word: Value, lane: Value, distance: int) -> Value:
        everyone, offset, last = (builder.constant(number, "i32").raw for number in (-1, distance, 31))
        kind = ir.Attribute.parse("#nvvm<shfl_kind bfly>")
        return Value.of(create("nvvm.shfl.sync", [everyone, word.raw, offset, last], [word.raw.type], kind=kind).result)

    def load_fragment(self, start: Pointer) -> Value:
        return _load_matrices(start, transposed=False)

    def mma(self, atom: MmaAtom, left: Value, right: Value, acc: Sequence[Value]) -> list[Value]:
        shape = ir.ArrayAttr.get([integer_attribute(size) for size in (atom.m, atom.n, atom.k)])
        updated = []
        for half, total in enumerate(acc):
            first, second = (_row(right.raw, 2 * half + number) for number in range(2))
            columns = _reshaped(builder.shuffle(first, second, range(4)).raw, _pairs(2, atom.operand))
            before = _reshaped(total.raw, _pairs(2, atom.accumulator))
            after = create("nvgpu.mma.sync", [left.raw, columns, before], [before.type], mmaShape=shape).result
            updated.append(Value.of(_reshaped(after, total.raw.type)))
        return updated
