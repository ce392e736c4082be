"""`parse`: any MLIR, as text or bytecode, becomes text in which each op's location is its id."""

import re

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.model import Op, OpTable
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.lower import engines, generic
from dawn_dist.stages.lower.engines import preload as preload

_SOURCE = re.compile(rf"({generic.STRING}):(\d+):")
_PARSED = ("-", "<stdin>")
"""The file that MLIR names for an op that was written with no location."""
_SYMBOL = re.compile(rf"sym_name = ({generic.STRING})")
_SHAPE = re.compile(r"(?:tensor|memref|vector)<((?:\d+x)+)(?![?\[\d])")
_ESCAPE = re.compile(rb'\\([0-9A-F]{2}|["\\])')


def run(request: Request, blobs: Blobs) -> Parts:
    """The option `file` is where the input `source` was read from."""
    with engines.traced(request, blobs) as (engine, parts):
        activity.begin("parse")
        original = engine.print(blobs.get(request.inputs["source"]), is_generic=True).split("\n")
        ops = generic.ops(original)
        if not ops or any(op.last < 0 for op in ops):
            raise StageError("the tool did not print MLIR's generic form with locations, as `mlir-opt` does")
        # An op that its dialect's syntax leaves out, such as the body of `linalg.matmul`, shares its parent's id.
        trial = engine.print(_numbered(original, ops, list(range(len(ops)))), is_generic=False)
        visible = {int(index) for index, _ in generic.PLACE.findall(trial)}
        ids, table = [0], list[Op]()
        for index, op in enumerate(ops[1:], 1):
            if index in visible:
                table.append(_describe(original, ops, index, len(table) + 1, request.options["file"]))
            ids.append(len(table) if index in visible else ids[op.parent or 0])
        numbered = _numbered(original, ops, ids)
        parts["ir"] = blobs.put(engine.print(numbered, is_generic=False).encode())
        parts["generic"] = blobs.put(numbered)
        parts["ops"] = blobs.put(codec.encode(OpTable(tuple(table))))
    return parts


def _numbered(original: list[str], ops: list[generic.Printed], ids: list[int]) -> bytes:
    lines = list(original)
    for op, op_id in zip(ops, ids, strict=True):
        generic.relocate(lines, op, f'"op":{op_id}:0' if op_id else "unknown")
    return "\n".join(lines).encode()


def _describe(lines: list[str], ops: list[generic.Printed], index: int, op_id: int, file: str) -> Op:
    op, source = ops[index], ""
    if place := _SOURCE.search(generic.location(lines[op.last])):
        path = _unquoted(place[1])
        source = f"{file if path in _PARSED else path}:{place[2]}"
    symbols, around = list[str](), op
    while around.parent is not None:
        symbols[:0] = map(_unquoted, _SYMBOL.findall(lines[around.first] + lines[around.last])[:1])
        around = ops[around.parent]
    results = lines[op.last].rpartition(") -> ")[2]
    shapes = tuple(tuple(map(int, sizes[:-1].split("x"))) for sizes in _SHAPE.findall(results))
    name = f"{op.kind.partition('.')[2].replace('.', '_')}_{op_id}"
    return Op(op_id, name, op.kind, ".".join(symbols), source, shapes)


def _unquoted(string: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else escape[1]

    return _ESCAPE.sub(byte, string[1:-1].encode()).decode(errors="replace")
