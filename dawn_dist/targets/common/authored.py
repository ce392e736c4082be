"""The general path's steps for loops and vectors that a user wrote, by hand or through a transform script."""

from collections.abc import Iterator
from contextlib import suppress

from torch_mlir import ir

from dawn_dist.ir.linalg.bodies import IndescribableError
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.ir.passes import steps
from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, ceildiv
from dawn_dist.symbolic import indexing
from dawn_dist.targets.common import facts, sizes
from dawn_dist.targets.common.kernel_builder import KernelBuilder, KernelFactory

_FORALL = "scf.forall"
_WORK_OF_A_STEP = 1 << 20
"""So much that a CPU gives each iteration a tile of its own: the author chose their size."""
_PURE = (
    *("arith.", "affine.apply", "affine.min", "affine.max", "ub.", "vector.create_mask", "vector.constant_mask"),
    *("memref.alloc", "memref.cast", "memref.dim", "memref.subview", "memref.reinterpret_cast"),
    *("memref.memory_space_cast", "memref.expand_shape", "memref.collapse_shape"),
)

LOWERING = steps.function_passes(
    "scf-forall-to-for", "lower-vector-mask", "lower-vector-multi-reduction", "convert-vector-to-scf{full-unroll}"
)


def distribute(module: ir.Module, factory: KernelFactory[KernelBuilder]) -> None:
    """If all the kernel's work is in one `scf.forall`, or a perfect nest of them, threads share its iterations."""
    kernel = factory.reopen(module)
    nest: list[tuple[ir.Operation, list[Size]]] = []
    block = kernel.function.regions[0].blocks[0]
    with suppress(IndescribableError):
        while len(working := _working(block, kernel)) == 1 and working[0].name == _FORALL:
            nest.append((working[0], _counts(working[0], kernel)))
            block = working[0].regions[0].blocks[0]
    if nest:
        _flatten(nest, kernel)
    is_vectorized = bool(modules.find(module, lambda name: name.startswith("vector.")))
    if nest or is_vectorized:
        kind = "vector" if is_vectorized else "scalar"
        kernel.describe(f"{kind} loops as written" + ("" if nest else ", on one thread"), vectorized=is_vectorized)


def _working(block: ir.Block, kernel: KernelBuilder) -> list[ir.Operation]:
    ops = (op.operation for op in list(block.operations)[:-1])
    return [op for op in ops if not op.name.startswith(_PURE) and not kernel.is_about_status(op)]


def _bounds(forall: ir.Operation) -> Iterator[list[int | ir.Value]]:
    """The lower bounds, the upper bounds and the steps."""
    dynamic = iter(forall.operands)
    for name in ("staticLowerBound", "staticUpperBound", "staticStep"):
        yield [next(dynamic) if ir.ShapedType.is_dynamic_size(size) else size for size in forall.attributes[name]]


def _counts(forall: ir.Operation, kernel: KernelBuilder) -> list[Size]:
    known = [[size if isinstance(size, int) else sizes.of(kernel, size) for size in some] for some in _bounds(forall)]
    return [ceildiv(stop - start, step) for start, stop, step in zip(*known, strict=True)]


def _flatten(nest: list[tuple[ir.Operation, list[Size]]], kernel: KernelBuilder) -> None:
    counts = [count for _, own in nest for count in own]
    total, outermost = shapes.product(counts), nest[0][0]
    span_work = _WORK_OF_A_STEP * indexing.estimate(total)
    with ir.InsertionPoint(outermost), outermost.location, builder.loop(*kernel.share_out(total, span_work)) as number:
        places = iter(builder.unravel(number, [kernel.size(count) for count in counts]))
        modules.move_here([outermost])
    for forall, _ in nest:
        block, (starts, _stops, strides) = forall.regions[0].blocks[0], _bounds(forall)
        with ir.InsertionPoint(forall), forall.location:
            for argument, *bounds in zip(block.arguments, starts, strides, strict=True):
                start, step = (each if isinstance(each, int) else Value.of(each) for each in bounds)
                argument.replace_all_uses_with((next(places) * step + start).raw)
        for op in list(block.operations)[:-1]:
            op.move_before(forall)
        forall.erase()
    kernel.state(facts.SERIAL, kernel.stated(facts.SERIAL) == "true" and indexing.estimate(total) < facts.FEW_THREADS)
