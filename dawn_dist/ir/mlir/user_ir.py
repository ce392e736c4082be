"""Parses MLIR that came from outside Dawn, within the limits."""

import re
from itertools import accumulate

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.plan import limits

BYTECODE = b"ML\xefR"
_NO_BRACKETS = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*|->| [<>]=')
_STEPS = dict.fromkeys(b"([{<", 1) | dict.fromkeys(b")]}>", -1)
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in _STEPS)
_SIZES = re.compile(r"tensor<\[?((?:(?:\d+|\?)[x,\]])+)")


def parse(source: str | bytes) -> ir.Module:
    """Raises `ir.MLIRError` for what is not valid, since each caller has its own words for that."""
    data = source.encode() if isinstance(source, str) else source
    if not data.startswith(BYTECODE):
        brackets = _NO_BRACKETS.sub(b"", data).translate(None, _OTHER_BYTES)
        if (depth := max(accumulate(map(_STEPS.__getitem__, brackets)), default=0)) > limits.IR_NESTING:
            raise _too_deep(depth)
    return checked(ir.Module.parse(data))


def checked(module: ir.Module) -> ir.Module:
    kinds: dict[ir.Type, ir.Location] = {}
    pending = [(module.operation, 0)]
    while pending:
        op, depth = pending.pop()
        if depth > limits.IR_NESTING:
            raise _too_deep(depth)
        blocks = [block for region in op.regions for block in region.blocks]
        for value in (*op.results, *(argument for block in blocks for argument in block.arguments)):
            kinds[value.type] = op.location
        pending += ((inner.operation, depth + 1) for block in blocks for inner in block)
    for kind, location in kinds.items():
        for sizes in _SIZES.findall(str(kind)):
            shape = [size if size == "?" else int(size) for size in re.findall(r"\d+|\?", sizes)]
            if excess := limits.tensor_excess(shape):
                line = re.match(r'loc\("-":(\d+):', str(location))
                raise StageError(f"a tensor{f' in line {line[1]}' if line else ''} {excess}")
    return module


def _too_deep(depth: int) -> StageError:
    return StageError(f"the IR is nested {depth:,} deep, and the limit is {limits.IR_NESTING:,}")
