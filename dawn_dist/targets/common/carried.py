"""Gives each tensor that a loop carries one place in memory.

Bufferization lets an iteration hand a new allocation to the next. A kernel's allocations are fixed places in its
scratch memory, so the next iteration would overwrite what it is reading.
"""

from torch_mlir import ir

from dawn_dist.ir.graph.expressions import CHECK
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Value, create, segments


def settle(module: ir.Module) -> None:
    for loop in modules.find(module, {"scf.for", "scf.while"}.__contains__):
        with loop.location:
            _settle(loop)


def _settle(loop: ir.Operation) -> None:
    first, end = loop.regions[0].blocks[0], modules.terminator(loop.regions[len(loop.regions) - 1].blocks[0])
    count = len(end.operands)
    arguments, skipped = list(first.arguments)[len(first.arguments) - count :], len(loop.operands) - count
    carried = [number for number in range(count) if isinstance(arguments[number].type, ir.MemRefType)]
    moving = [number for number in carried if _origin(end.operands[number], loop) != arguments[number]]
    # One may be yielded in the place of another, so all are read before any is written.
    with ir.InsertionPoint(end):
        sources = {number: _origin(end.operands[number], loop) for number in moving}
        fresh = {number for number, source in sources.items() if _is_allocated_in(source, loop)}
        sources = {n: end.operands[n] if n in fresh else _copied(end.operands[n]) for n in moving}
    for number in carried:
        home = loop.operands[skipped + number]
        if number in moving:
            with ir.InsertionPoint(loop):
                copy = _copied(home)
                home = copy if copy.type == home.type else create("memref.cast", [copy], [home.type]).result
            with ir.InsertionPoint(end):
                _copy(sources[number], copy)
        arguments[number].replace_all_uses_with(home)
        loop.operands[skipped + number] = end.operands[number] = home
        if loop.name == "scf.for":
            loop.results[number].replace_all_uses_with(home)
    if loop.name == "scf.while":
        after, passed = loop.regions[1].blocks[0], modules.terminator(first).operands[1:]
        for value, argument, result in zip(passed, after.arguments, loop.results, strict=True):
            if isinstance(value.type, ir.MemRefType) and not _is_inside(value, loop):
                argument.replace_all_uses_with(value)
                result.replace_all_uses_with(value)


def _origin(memory: ir.Value, loop: ir.Operation) -> ir.Value:
    """What it is another name for."""
    if isinstance(memory.owner, ir.Block):
        if loop.name == "scf.while" and memory.owner == loop.regions[1].blocks[0]:
            return _origin(modules.terminator(loop.regions[0].blocks[0]).operands[1 + memory.arg_number], loop)
        return memory
    return _origin(memory.owner.operands[0], loop) if memory.owner.name == "memref.cast" else memory


def _is_allocated_in(memory: ir.Value, loop: ir.Operation) -> bool:
    return not isinstance(memory.owner, ir.Block) and memory.owner.name == "memref.alloc" and _is_inside(memory, loop)


def _is_inside(value: ir.Value, loop: ir.Operation) -> bool:
    op = value.owner.owner.operation if isinstance(value.owner, ir.Block) else value.owner.operation
    while op is not None and op != loop:
        op = op.parent
    return op is not None


def _copied(memory: ir.Value) -> ir.Value:
    sizes = [size.raw for size in _dynamic_sizes(memory)]
    kind = ir.MemRefType.get(memory.type.shape, memory.type.element_type)
    copy = create("memref.alloc", sizes, [kind], operandSegmentSizes=segments(len(sizes), 0)).result
    create("memref.copy", [memory, copy])
    return copy


def _copy(source: ir.Value, target: ir.Value) -> None:
    for given, wanted in zip(_dynamic_sizes(source), _dynamic_sizes(target), strict=True):
        create(CHECK, [given.equals(wanted).raw], msg=ir.StringAttr.get("a loop changes the shape of a tensor"))
    create("memref.copy", [source, target])


def _dynamic_sizes(memory: ir.Value) -> list[Value]:
    axes = [axis for axis, size in enumerate(memory.type.shape) if ir.ShapedType.is_dynamic_size(size)]
    return [builder.extent(memory, axis) for axis in axes]
