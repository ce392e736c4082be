"""Reads the calls that make up an attention as tensors of the graph."""

from collections.abc import Sequence
from functools import cache

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import tensors
from dawn_dist.ir.graph.expressions import Load, Scalar, Score, Tensor
from dawn_dist.ir.graph.tensors import COLUMN, ROW, Attention, Computed, Scores
from dawn_dist.ir.linalg import bodies, views
from dawn_dist.ir.mlir import calls, modules
from dawn_dist.plan.shapes import Size, symbol

KINDS = (calls.ATTENTION, calls.SCORES)


def read(op: ir.Operation, declared: ir.OpView, operands: Sequence[Tensor]) -> Tensor:
    attributes, element = declared.attributes, bodies.element_of(op.result.type)
    query, key = operands[:2]
    if calls.kind(op) == calls.SCORES:
        batch = views.broadcast_shape([query.shape[:-2], key.shape[:-2]])
        return Scores((*batch, query.shape[-2], key.shape[-2]), element)
    batch = views.broadcast_shape([operand.shape[:-2] for operand in operands])
    loads = [operand.at(_index(operand, batch)) for operand in operands]
    blocks = loads.pop() if calls.BLOCKS in attributes else None
    scale = attributes[calls.SCALE].value if calls.SCALE in attributes else None
    shape, (keys, depth) = (*batch, query.shape[-2], operands[2].shape[-1]), key.shape[-2:]
    causal, masking = attributes[calls.CAUSAL].value, calls.Masking.of(declared)
    attention = Attention(shape, element, tuple(loads[:3]), keys, depth, scale, causal, masking, blocks=blocks)
    attention.masks = tuple(loads[3:])
    if calls.MODIFIED in attributes:
        *masks, attention.modifier = (fused(load, attention, modules.line(op.location)) for load in loads[3:])
        attention.masks = tuple(masks)
    return attention


def _index(operand: Tensor, batch: Sequence[Size]) -> list[Size]:
    matrix = [0 if size == 1 else symbol(loop) for size, loop in zip(operand.shape[::-1], (COLUMN, ROW), strict=False)]
    return [*views.broadcast(operand.shape[:-2], batch), *matrix[::-1]]


def fused(root: Load, attention: Attention, op: int | None = None) -> Scalar:
    """With all the arithmetic that is as large as the scores. What is made once a head, query or key stays apart."""

    @cache
    def follows_scores(tensor: Tensor) -> bool:
        return isinstance(tensor, Scores) or (isinstance(tensor, Computed) and any(map(follows_scores, tensor.reads)))

    def is_fused(load: Load) -> bool:
        tensor = load.tensor
        assert isinstance(tensor, Computed)
        if load.operands or tensor.value.reduces:
            return False
        is_free = tensor.is_view or not tensor.reads
        return is_free or tensor is root.tensor or load.symbols >= {ROW, COLUMN} or follows_scores(tensor)

    def place(load: Load) -> Scalar:
        if isinstance(load.tensor, Scores) and list(load.index) == _index(load.tensor, attention.shape[:-2]):
            return Score(load.element, origins=load.origins)
        if follows_scores(load.tensor):
            message = "a score may be changed only by elementwise arithmetic on that one score"
            raise StageError(message, op=op)
        return load

    return tensors.inline(root, attention.extents(*attention.scores), is_fused, place)
