"""Gives a kernel the calling convention of `plan/binaries.py`."""

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import create
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import GPU_ALIGNMENT
from dawn_dist.targets.common import facts, lowering
from dawn_dist.targets.gpu.kernel_builder import GLOBAL
from dawn_dist.targets.gpu.vendor import Vendor, numbering

_MOST_BLOCKS = (1 << 31) - 1


def bind_arguments(module: ir.Module, vendor: Vendor) -> None:
    entry = lowering.EntryFunction.of(module)
    attributes, pointer = entry.function.attributes, f"!llvm.ptr<{GLOBAL}>"
    if facts.THREADS not in attributes:
        attributes[facts.THREADS] = ir.StringAttr.get("1")
    tiles = shapes.parse(entry.fact(facts.TILES))
    with ir.InsertionPoint.at_block_begin(entry.block), entry.function.location:
        *buffers, status = (entry.add(pointer) for _ in range(entry.buffers + 1))
        dims = [entry.add("i64") for _ in range(entry.dimensions)]
        block = numbering(vendor.block_id, max(1, min(tiles, _MOST_BLOCKS)) if isinstance(tiles, int) else _MOST_BLOCKS)
        entry.bind(buffers, dims, create("llvm.zext", [block], [builder.type_of("i64")]).result, "void")
    for end in modules.find(entry.function, "llvm.return".__eq__):
        _store_status(end, status)

    # From these LLVM proves which vector accesses are aligned. No kernel reads what it writes.
    alignments = [*map(int, entry.fact(facts.ALIGNMENTS).split()), GPU_ALIGNMENT, 4]
    described = [{"llvm.align": builder.integer_attribute(n), "llvm.noalias": ir.UnitAttr.get()} for n in alignments]
    attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in described + [{}] * len(dims)])
    attributes["CConv"] = ir.Attribute.parse(f"#llvm.cconv<{vendor.calling_convention}>")
    entry.pass_on(vendor.launch_bounds(int(entry.fact(facts.THREADS))))


def _store_status(end: ir.Operation, status: ir.Value) -> None:
    """A GPU kernel returns nothing. A thread that has a fault stores it."""
    (code,) = end.operands
    leave = end.block.create_after()
    report = end.block.create_after()
    with end.location:
        with ir.InsertionPoint(end):
            differs = builder.integer_attribute(1)
            failed = create("llvm.icmp", [code, lowering.integer(0, "i32")], [builder.type_of("i1")], predicate=differs)
            counts = {"operandSegmentSizes": builder.segments(1, 0, 0)}
            ir.Operation.create("llvm.cond_br", [], [failed.result], counts, successors=[report, leave])
        end.erase()
        with ir.InsertionPoint(report):
            create("llvm.store", [code, status])
            ir.Operation.create("llvm.br", successors=[leave])
        with ir.InsertionPoint(leave):
            create("llvm.return")
