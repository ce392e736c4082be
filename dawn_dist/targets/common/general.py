"""The general path: upstream's bufferization and scalar loops, for whatever fits no class of kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch_mlir import ir
from torch_mlir.dialects import linalg

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.graph.expressions import CHECK
from dawn_dist.ir.linalg.bodies import IndescribableError
from dawn_dist.ir.mlir import builder, evaluation, modules
from dawn_dist.ir.mlir.attributes import read_layouts
from dawn_dist.ir.mlir.builder import Value, create, segments
from dawn_dist.ir.passes import attention
from dawn_dist.ir.passes.steps import Step, function_passes, module_passes
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import Fault
from dawn_dist.plan.shapes import Size
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common import authored, carried, facts, pads, sizes
from dawn_dist.targets.common.kernel_builder import KernelBuilder, KernelFactory

_REAL_WORK = 1024
"""Elements that take one thread of a GPU far longer than a launch does."""
_SLICE = ("offsets", "sizes", "strides")


def steps(factory: KernelFactory[KernelBuilder]) -> tuple[Step, ...]:
    return (
        Step("expand-attention", attention.expand),
        Step("tile", partial(_tile, factory=factory)),
        Step("crop-before-padding", pads.crop_first),
        *function_passes("convert-elementwise-to-linalg", "canonicalize", "tm-tensor-bufferize"),
        Step("mark-unaliased", _mark_unaliased),
        *module_passes("eliminate-empty-tensors", "one-shot-bufferize{allow-return-allocs-from-loops}", "canonicalize"),
        Step("settle-carried-tensors", carried.settle),
        *module_passes("canonicalize", "cse", "canonicalize"),
        Step("distribute", partial(authored.distribute, factory=factory)),
        Step("copy-with-loops", _copy_with_loops),
        Step("allocate-from-scratch", partial(_allocate_from_scratch, factory=factory)),
        *function_passes("tm-tensor-to-loops", "convert-linalg-to-loops"),
        *authored.LOWERING,
        Step("report-faults", partial(_report_faults, factory=factory)),
    )


@dataclass(frozen=True)
class _ParallelAxis:
    """A loop of `op` whose iterations are independent, and the axis that it runs along in each operand."""

    op: ir.Operation
    operands: Sequence[int | None]
    loop: int | None = None
    """The number of its loop, if the op is a Linalg op."""

    @property
    def results(self) -> Sequence[int | None]:
        return self.operands[len(self.operands) - len(self.op.results) :]


def _tile(module: ir.Module, factory: KernelFactory[KernelBuilder]) -> None:
    """Gives the kernel its flat arguments. If it is one op with a parallel loop, each tile takes slices of that."""
    old = modules.main_function(module)
    block = old.regions[0].blocks[0]
    *body, end = (op.operation for op in block.operations)
    reads, writes = read_layouts(old, "arg"), read_layouts(old, "res")
    work = max((indexing.estimate(shapes.product(shape)) for shape, _ in reads + writes), default=1)
    axis = (
        _parallel_axis(body[-1], [shape for shape, _ in writes])
        # Each tile would repeat whatever loops come before the last op.
        if body and [*end.operands] == [*body[-1].results] and not any(len(op.regions) for op in body[:-1])
        else None
    )
    extent = writes[0][0][axis.results[0] or 0] if axis else 1
    fewest = shapes.evaluate(extent, dict.fromkeys(shapes.symbols(extent), 1))
    is_serial = fewest < facts.FEW_THREADS and work >= _REAL_WORK * indexing.estimate(extent)
    with factory.replacing(module, byte_bools=False) as kernel:
        views = [_view(kernel, flat, *layout) for flat, layout in zip(kernel.buffers, reads + writes, strict=True)]
        for argument, view in zip(block.arguments, views[: len(reads)], strict=False):
            argument.replace_all_uses_with(create("bufferization.to_tensor", [view], [argument.type]).result)
        for argument, value in zip(block.arguments[len(reads) :], kernel.dimensions.values(), strict=True):
            argument.replace_all_uses_with(value.raw)
        outputs = views[len(reads) :]
        if axis is None:
            modules.move_here(body)
            _write(end.operands, outputs, in_place=any(op.name.startswith("scf.") for op in body))
        else:
            modules.move_here(body[:-1])
            with builder.loop(*kernel.share_out(extent, work)) as position:
                _take_slice(axis, position)
                _write(
                    axis.op.results, [_slice(out, a, position) for out, a in zip(outputs, axis.results, strict=True)]
                )
        kernel.describe("scalar loops" + (" on one thread" if extent == 1 else ""), vectorized=False)
        kernel.state(facts.SERIAL, is_serial)


def _parallel_axis(op: ir.Operation, results: Sequence[Sequence[Size]]) -> _ParallelAxis | None:
    """The longest axis along which the op's results can be computed in parallel."""
    found = []
    if op.name == "linalg.generic":
        maps = [list(attribute.value.results) for attribute in linalg.get_indexing_maps(op)]
        for loop, kind in enumerate(op.attributes["iterator_types"]):
            dim = ir.AffineDimExpr.get(loop)
            # In any other use than as a whole index, the loop could not be cut out of its operand.
            uses = [[axis for axis, e in enumerate(results) if f"d{loop}" in str(e)] for results in maps]
            is_plain = all(len(axes) < 2 and all(m[a] == dim for a in axes) for axes, m in zip(uses, maps, strict=True))
            if "parallel" in str(kind) and is_plain:
                found.append(_ParallelAxis(op, [next(iter(axes), None) for axes in uses], loop))
    elif op.name in ("tm_tensor.scan", "tm_tensor.sort"):
        along, rank = op.attributes["dimension"].value, op.operands[0].type.rank
        for axis in set(range(rank)) - {along}:
            # A scan's last operand, its running value, lacks the axis that it scans.
            found.append(_ParallelAxis(op, [axis - (o.type.rank < rank and axis > along) for o in op.operands]))
    found = [axis for axis in found if None not in axis.results]
    return max(found, key=lambda axis: indexing.estimate(results[0][axis.results[0] or 0]), default=None)


def _take_slice(axis: _ParallelAxis, position: Value) -> None:
    """Moves the op here, and makes it work on the slice at `position`."""
    op = axis.op
    for number, along in enumerate(axis.operands):
        op.operands[number] = _slice(op.operands[number], along, position)
    modules.move_here([op])
    for result, updated in zip(op.results, op.operands[len(op.operands) - len(op.results) :], strict=True):
        result.set_type(updated.type)
    for index in modules.find(op, "linalg.index".__eq__):
        if index.attributes["dim"].value == axis.loop:
            modules.replace(index, position.raw)


def _slice(whole: ir.Value, axis: int | None, position: Value) -> ir.Value:
    """Of a tensor or a memref. It keeps the axis, with size 1."""
    if axis is None:
        return whole
    kind, dynamic = whole.type, ir.ShapedType.get_dynamic_size()
    shape = [1 if number == axis else size for number, size in enumerate(kind.shape)]
    extents = [builder.extent(whole, number).raw for number, size in enumerate(shape) if size == dynamic]
    if isinstance(kind, ir.MemRefType):
        layout = ir.StridedLayoutAttr.get(dynamic, kind.get_strides_and_offset()[0])
        name, result = "memref.subview", ir.MemRefType.get(shape, kind.element_type, layout)
    else:
        name, result = "tensor.extract_slice", ir.RankedTensorType.get(shape, kind.element_type)
    offsets = [dynamic if number == axis else 0 for number in range(kind.rank)]
    return create(
        name,
        [whole, position.raw, *extents],
        [result],
        operandSegmentSizes=segments(1, 1, len(extents), 0),
        **_static(offsets, shape, [1] * kind.rank),
    ).result


def _view(kernel: KernelBuilder, flat: ir.Value, shape: Sequence[Size], strides: Sequence[Size]) -> ir.Value:
    if flat.type.memory_space is not None:
        # Upstream allocates in the default address space, and will not copy from one to another.
        generic = ir.MemRefType.get(flat.type.shape, flat.type.element_type)
        flat = create("memref.memory_space_cast", [flat], [generic]).result
    static = [builder.static_sizes(some) for some in (shape, strides)]
    dynamic = [builder.dynamic_sizes(some, kernel.dimensions) for some in (shape, strides)]
    kind = ir.MemRefType.get(static[0], flat.type.element_type, ir.StridedLayoutAttr.get(0, static[1]))
    counts = segments(1, 0, *map(len, dynamic))
    operands = [flat, *dynamic[0], *dynamic[1]]
    return create(
        "memref.reinterpret_cast", operands, [kind], operandSegmentSizes=counts, **_static([0], *static)
    ).result


def _static(offsets: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> dict[str, ir.Attribute]:
    parts = {"static_offsets": offsets, "static_sizes": shape, "static_strides": strides}
    return {name: ir.DenseI64ArrayAttr.get(list(numbers)) for name, numbers in parts.items()}


def _write(results: Sequence[ir.Value], outputs: Sequence[ir.Value], *, in_place: bool = False) -> None:
    """With `in_place`, a loop that fills an empty tensor fills the output instead."""
    flags = dict.fromkeys(["writable", *["restrict"] * in_place], ir.UnitAttr.get())
    for result, output in zip(results, outputs, strict=True):
        create("bufferization.materialize_in_destination", [result, output], **flags)


def _mark_unaliased(module: ir.Module) -> None:
    """A kernel writes none of what it reads, and the `tm_tensor` ops were given fresh buffers for their results."""
    for op in modules.find(module, "bufferization.to_tensor".__eq__):
        op.attributes["restrict"] = ir.UnitAttr.get()


def _copy_with_loops(module: ir.Module) -> None:
    """A strided `memref.copy` would call MLIR's runtime library."""
    for op in modules.find(module, "memref.copy".__eq__):
        with ir.InsertionPoint(op), op.location:
            linalg.copy(op.operands[0], outs=[op.operands[1]])
        op.erase()


def _allocate_from_scratch(module: ir.Module, factory: KernelFactory[KernelBuilder]) -> None:
    kernel = factory.reopen(module)
    for op in modules.find(module, "memref.alloc".__eq__):
        kind = op.result.type
        try:
            dynamic = [sizes.of(kernel, size) for size in op.operands]
        except IndescribableError:
            raise StageError(
                "a temporary's size does not follow from input shapes", op=modules.line(op.location)
            ) from None
        count = shapes.product([*dynamic, *(size for size in kind.shape if not ir.ShapedType.is_dynamic_size(size))])
        with ir.InsertionPoint(op), op.location:
            nbytes = count * elements.itemsize(str(kind.element_type))
            modules.replace(op, kernel.carve(kind, nbytes, list(op.operands)))


def _report_faults(module: ir.Module, factory: KernelFactory[KernelBuilder]) -> None:
    """What would abort, trap or stray becomes the kernel's status."""
    kernel = factory.reopen(module)
    risky = {CHECK, "memref.load", "memref.store", "memref.subview", *evaluation.DIVISIONS}
    for op in modules.find(module, risky.__contains__):
        with ir.InsertionPoint(op), op.location:
            if op.name == CHECK:
                is_about_an_index = "index" in op.attributes["msg"].value.lower()
                kernel.check(
                    Value.of(op.operands[0]), Fault.INDEX_OUT_OF_RANGE if is_about_an_index else Fault.FAILED_CHECK
                )
                op.erase()
            elif op.name in evaluation.DIVISIONS:
                dividend, divisor = map(Value.of, op.operands)
                modules.replace(op, evaluation.divide(op.name, dividend, divisor, kernel.check).raw)
            elif op.name == "memref.subview":
                _check_slice(kernel, op)
            else:
                _check_access(kernel, op)


def _check_slice(kernel: KernelBuilder, op: ir.Operation) -> None:
    """Where a computed slice falls outside, its offset, size or step becomes 0."""
    numbers = iter(range(1, len(op.operands)))
    places = [
        [next(numbers) if ir.ShapedType.is_dynamic_size(size) else None for size in op.attributes[f"static_{part}"]]
        for part in _SLICE
    ]
    for axis, dynamic in enumerate(zip(*places, strict=True)):
        if not any(dynamic):
            continue
        offset, size, step = (
            builder.constant(op.attributes[f"static_{part}"][axis]) if n is None else Value.of(op.operands[n])
            for part, n in zip(_SLICE, dynamic, strict=True)
        )
        extent = builder.extent(op.operands[0], axis)
        inside = size.equals(0) | (offset.within(extent) & (offset + (size - 1) * step).within(extent))
        kernel.check(inside, Fault.INDEX_OUT_OF_RANGE)
        for number in filter(None, dynamic):
            op.operands[number] = builder.select(inside, Value.of(op.operands[number]), 0).raw


def _check_access(kernel: KernelBuilder, op: ir.Operation) -> None:
    """LLVM removes the checks that a loop's own bounds decide."""
    memory, *index = op.operands[op.name == "memref.store" :]
    inside = builder.every(*(Value.of(at).within(builder.extent(memory, axis)) for axis, at in enumerate(index)))
    if inside is not None:
        kernel.check(inside, Fault.INDEX_OUT_OF_RANGE)
        zeros = [builder.constant(0, str(result.type)) for result in op.results]
        results = builder.choose(inside, lambda: [Value.of(result) for result in op.clone().results], zeros)
        modules.replace(op, *(result.raw for result in results))
