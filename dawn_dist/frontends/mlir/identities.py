"""Gives each op an id, and finds the line that it came from."""

import re
from collections.abc import Iterator

from torch_mlir import ir

from dawn_dist.frontends.deps.installed import Owner, owner
from dawn_dist.frontends.mlir import constants, types
from dawn_dist.ir.mlir import modules
from dawn_dist.plan.model import Op, OpTable

_CONTROL_FLOW = (
    *("stablehlo.while", "stablehlo.case", "stablehlo.if"),
    *("tosa.cond_if", "tosa.while_loop"),
    *("torch.prim.", "scf."),
)
"""Their regions hold ops on tensors. Any other region is the arithmetic of its op, and shares that op's id."""
_NOT_OPS = (*constants.HOLDERS, "tosa.const_shape", "torch.constant.", "torch.prim.ListConstruct", "tensor.empty")
_PARSED = "-"
"""The file that MLIR names for an op that was written with no location."""
_JAX_CALL = re.compile(r"jit\([^/]*\)|closed_call|.*->.*")
"""Scopes that JAX adds by itself. The last is that of an `einsum`."""


def assign(module: ir.Module, file: str | None) -> OpTable:
    """`file` is the one that the module was parsed from."""
    function, ops = modules.main_function(module), list[Op]()
    found = [(op, _describe(op, op_id, file)) for op_id, op in enumerate(_in_order(function), 1)]
    module.operation.location = ir.Location.unknown()
    modules.relocate(function, ir.Location.unknown())
    for op, described in found:
        modules.relocate(op, modules.op_location(described.id))
        ops.append(described)
    return OpTable(tuple(ops))


def _in_order(parent: ir.OpView | ir.Operation) -> Iterator[ir.Operation]:
    for block in (block for region in parent.regions for block in region.blocks):
        for op in (each.operation for each in list(block.operations)[:-1]):
            if not op.name.startswith(_NOT_OPS):
                yield op
            if op.name.startswith(_CONTROL_FLOW):
                yield from _in_order(op)


def _describe(op: ir.Operation, op_id: int, file: str | None) -> Op:
    places = list(_frames(op.location))
    lines = [place for place in places if isinstance(place, ir.FileLineColLoc) and (file or place.filename != _PARSED)]
    # The line that calls a library's layer tells more than the line inside it, which every model shares.
    line = next((place for place in lines if owner(place.filename) is Owner.USER), next(iter(lines), None))
    source = ""
    if line is not None:
        path = file if line.filename == _PARSED else line.filename.rpartition("site-packages/")[2]
        source = f"{path}:{line.start_line}"
    # JAX names an op by its scopes and then its primitive, as in `jit(f)/encoder/layer0/dot_general`.
    paths = [place.name_str for place in places if isinstance(place, ir.NameLoc) and "/" in place.name_str]
    scopes = [scope for path in reversed(paths) for scope in path.split("/")[:-1] if not _JAX_CALL.fullmatch(scope)]
    tensors = filter(None, (types.read(result.type) for result in op.results))
    shapes = tuple(tensor.known_sizes for tensor in tensors if tensor.is_static)
    name = f"{op.name.partition('.')[2].replace('.', '_')}_{op_id}"
    return Op(op_id, name, op.name.removeprefix("torch."), ".".join(scopes), source, shapes)


def _frames(place: ir.Location) -> Iterator[ir.Location]:
    """A location and those nested in it, with a callee before its caller."""
    yield place
    if isinstance(place, ir.NameLoc):
        yield from _frames(place.child_loc)
    elif isinstance(place, ir.CallSiteLoc):
        yield from _frames(place.callee)
        yield from _frames(place.caller)
    elif isinstance(place, ir.FusedLoc):
        for part in place.locations:
            yield from _frames(part)
