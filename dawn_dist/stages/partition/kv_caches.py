"""Finds KV caches: inputs that a model extends along one dynamic axis, reads only once extended, and returns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dawn_dist.ir.graph import tensors
from dawn_dist.ir.graph.expressions import Load, Tensor
from dawn_dist.ir.graph.tensors import Assembled, Computed, Memory
from dawn_dist.symbolic import indexing


@dataclass(frozen=True)
class Found:
    input: int
    output: int
    axis: int


def find(order: Sequence[Tensor], inputs: Sequence[Memory], outputs: Sequence[Computed]) -> dict[Tensor, Found]:
    """By the concatenation, whose first piece is the input. `order` has the live tensors, the outputs included."""
    readers: dict[Tensor, set[Tensor]] = defaultdict(set)
    for tensor in order:
        if _origin(tensor) is tensor or (isinstance(tensor, Computed) and tensor.stored):
            for source in tensor.reads:
                readers[_origin(source)].add(tensor)
    found: dict[Tensor, Found] = {}
    for slot, output in enumerate(outputs):
        whole = _origin(output)
        if not isinstance(whole, Assembled) or whole in found or (axis := _extended_axis(whole)) is None:
            continue
        first = whole.pieces[0].tensor
        given = _origin(first)
        is_read = whole.count != 0 and not readers[whole] <= set(outputs)
        if given in inputs and readers[given] == {first, whole} and is_read:
            found[whole] = Found(inputs.index(given), slot, axis)
    return found


def _extended_axis(whole: Assembled) -> int | None:
    """The axis along which every other piece lies behind the first, if the first's length there is dynamic."""
    first, *rest = whole.pieces
    differing = [axis for axis, size in enumerate(first.tensor.shape) if size != whole.shape[axis]]
    if len(differing) != 1 or any(offset != 0 for offset in first.offsets) or {*first.steps} != {1}:
        return None
    (axis,) = differing
    length = first.tensor.shape[axis]
    behind = all(indexing.at_most(length, piece.offsets[axis], {}) and piece.steps[axis] == 1 for piece in rest)
    return axis if behind and not isinstance(length, int) else None


def _origin(tensor: Tensor) -> Tensor:
    """What it is a plain copy of."""
    while isinstance(tensor, Computed) and isinstance(load := tensor.value, Load):
        if load.tensor.shape != tensor.shape or load.index != tensors.identity(tensor.shape):
            break
        tensor = load.tensor
    return tensor
