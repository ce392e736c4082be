"""Reading and printing modules, and the locations that tie each op to its origin."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from itertools import count

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager

from dawn_dist import activity
from dawn_dist.errors import StageError

_LINE = re.compile(r'"(?:op|kernel)":(\d+):')
_POSITION = re.compile(r'"kernel":(\d+):')
_KERNELS_IN_A_CONTEXT = 100
"""A context never frees a type or an attribute."""
_uses = count()

_stablehlo.register_stablehlo_passes()


def context() -> AbstractContextManager[ir.Context]:
    return _entered(_new_context())


def kernel_context() -> AbstractContextManager[ir.Context]:
    """One that other kernels have used, since loading the dialects takes longer than most kernels' steps."""
    return _entered(_shared_context(next(_uses) // _KERNELS_IN_A_CONTEXT))


@lru_cache(maxsize=1)
def _shared_context(_generation: int) -> ir.Context:
    return _new_context()


@contextmanager
def _entered(chosen: ir.Context) -> Iterator[ir.Context]:
    with ExitStack() as stack, chosen, ir.Location.unknown():
        # Expressions are walked by recursion, and one kernel's can be some hundreds of ops deep.
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))
        yield chosen


def _new_context() -> ir.Context:
    with ir.Context() as created, ir.Location.unknown():
        # Stages already run side by side, and one thread keeps diagnostics in order.
        created.enable_multithreading(False)
        torch_dialect.register_dialect(created)
        # The bindings cannot register `tm_tensor`, but a pass that needs it loads it.
        PassManager.parse("builtin.module(func.func(convert-torch-to-tmtensor))").run(ir.Module.create().operation)
        # The same holds for `chlo`.
        PassManager.parse("builtin.module(func.func(stablehlo-complex-math-expander))").run(
            ir.Module.create().operation
        )
    return created


def parse(source: str | bytes) -> ir.Module:
    activity.begin("parse")
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        raise failure(error, "parse") from None


def text(module: ir.Module) -> str:
    """Locations are printed in place, so that any line can be read, or cut out, on its own."""
    activity.begin("print")
    printed: str = module.operation.get_asm(enable_debug_info=True, use_local_scope=True)
    return printed + "\n"


def failure(error: ir.MLIRError, step: str) -> StageError:
    """The first diagnostic, tied to the op that it is about."""
    if not error.error_diagnostics:
        return StageError(str(error), step=step)
    first = error.error_diagnostics[0]
    return StageError(first.message, step=step, op=line(first.location))


def in_text(error: ir.MLIRError) -> str:
    """The first diagnostic about a text that a user wrote, with its line."""
    first = error.error_diagnostics[0]
    place = re.search(r'"-":(\d+):', str(first.location))
    return f"line {place[1]}: {first.message}" if place else str(first.message)


def op_location(op_id: int) -> ir.Location:
    return ir.Location.file("op", op_id, 0)


def position_location(position: int) -> ir.Location:
    return ir.Location.file("kernel", position, 0)


def location_of(positions: Sequence[int]) -> ir.Location:
    """That of the first of a kernel's positions, or the current one if there is none."""
    return position_location(positions[0]) if positions else ir.Location.current


def lines(location: ir.Location) -> tuple[int, ...]:
    """The op ids, or in a kernel the positions, that a location names. Rewrites fuse several into one."""
    return tuple(map(int, _LINE.findall(str(location))))


def positions(location: ir.Location) -> tuple[int, ...]:
    """Only those in a kernel. In a model, a body's argument has the location of the op that made its tensor."""
    return tuple(map(int, _POSITION.findall(str(location))))


def line(location: ir.Location) -> int | None:
    return next(iter(lines(location)), None)


def defined_functions(module: ir.Module) -> list[ir.OpView]:
    return [op for op in module.body if op.operation.name == "func.func" and len(op.regions[0].blocks)]


def main_function(module: ir.Module) -> ir.OpView:
    """The one function that has a body. The others are declarations."""
    defined = defined_functions(module)
    if len(defined) != 1:
        raise StageError(f"the module must define one function, and it defines {len(defined)}")
    return defined[0]


def find(root: ir.Module | ir.OpView | ir.Operation, wanted: Callable[[str], bool]) -> list[ir.Operation]:
    """The ops in `root` whose names are wanted, inner ones first. The caller may change them."""
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if wanted(operation.name):
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[-1].operation


def block_arguments(op: ir.Operation) -> list[ir.BlockArgument]:
    """Those of all the blocks in its own regions."""
    return [argument for region in op.regions for block in region.blocks for argument in block.arguments]


def move_here(ops: Iterable[ir.Operation]) -> None:
    """Moves the ops to the current insertion point."""
    for op in ops:
        ir.InsertionPoint.current.insert(op.detach_from_parent())


def replace(operation: ir.Operation, *results: ir.Value) -> None:
    for old, new in zip(operation.results, results, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()


def refill(module: ir.Module, other: ir.Module) -> None:
    """Moves the ops of `other` into `module`, in the place of its own."""
    for op in list(module.body):
        op.erase()
    for op in list(other.body):
        module.body.append(op)


def relocate(root: ir.OpView | ir.Operation, location: ir.Location) -> None:
    for op in find(root, bool):
        op.location = location
        for argument in block_arguments(op):
            argument.set_location(location)


def is_free(value: ir.Value) -> bool:
    """Whether an op that uses it can make it anew at no cost, rather than read it from memory."""
    if isinstance(value.owner, ir.Block):
        return False
    is_constant = value.owner.name == "ub.poison" or isinstance(value.type, ir.VectorType)
    return value.owner.name == "tensor.empty" or (is_constant and not len(value.owner.operands))


def used_by(root: ir.Operation) -> list[ir.Value]:
    """The operands of `root` and of the ops in it, once each. A free value comes after those that it is made from."""
    used: dict[ir.Value, None] = {}
    for value in (operand for op in find(root, bool) for operand in op.operands):
        used.update(dict.fromkeys([*value.owner.operands, value] if is_free(value) else [value]))
    return list(used)
