"""Every rule. `import` runs them too, to learn the shapes, so the two stages cannot disagree."""

from collections.abc import Sequence

from dawn_dist.lowerings.onnx.nodes import RULES, Node
from dawn_dist.lowerings.onnx.rules import (  # noqa: F401
    arithmetic,
    contractions,
    control,
    indexing,
    movement,
    normalisations,
    quantisation,
    recurrent,
    reductions,
    resizing,
    sampling,
    selecting,
    signals,
    windows,
)
from dawn_dist.lowerings.ops.tensors import Tensor

MEASURING = ("Compress", "NonZero")
"""These take the attribute `dialect.MEASURES`."""


def has(op: str) -> bool:
    return op in RULES


def lower(node: Node, operands: Sequence[Tensor | None]) -> list[Tensor]:
    made = RULES[node.op](node, *operands)
    results = [made] if isinstance(made, Tensor) else list(made)
    if len(results) < node.outputs:
        raise ValueError(f"it has {node.outputs} outputs, and only {len(results)} can be computed")
    return results[: node.outputs]
