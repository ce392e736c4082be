"""The most that Dawn takes. Each is far above real use, and turns an input that would run for hours into a refusal."""

import math
from collections.abc import Sequence

ZOO_BYTES = 8 << 20
ZOO_NESTING = 32
MODELS = 50_000
NAME_CHARACTERS = 255

MLIR_FILE_BYTES = 8 << 30
"""Such a file may hold its weights."""
IR_BYTES = 256 << 20
IR_NESTING = 1_000
"""Of brackets of any kind. MLIR's parser recurses on each, and has no limit but its stack."""

ONNX_NODES = 1_000_000
"""With each call of a function replaced by its nodes."""

RANK = 32
ELEMENTS = 1 << 40

EXPRESSION_CHARACTERS = 1_000_000
EXPRESSION_TERMS = 1_000
EXPRESSION_BITS = 256


def tensor_excess(shape: Sequence[object]) -> str | None:
    """What a tensor has too much of, to follow its name in a message. Only sizes that are numbers count."""
    if len(shape) > RANK:
        return f"has {len(shape):,} axes, and the limit is {RANK}"
    if math.prod(size for size in shape if isinstance(size, int)) > ELEMENTS:
        return f"has the shape {'x'.join(map(str, shape))}, and the limit is {ELEMENTS:,} elements"
    return None


def size_excess(nbytes: int, limit: int) -> str | None:
    return f"is larger than the limit of {limit >> 20:,} MiB" if nbytes > limit else None
