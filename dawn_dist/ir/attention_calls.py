"""Reads a call to attention as a tensor of the graph."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir import bodies, calls, views
from dawn_dist.ir.tensors import COLUMN, ROW, Attention, Tensor
from dawn_dist.plan.shapes import symbol


def read(op: ir.Operation, declared: ir.OpView, operands: Sequence[Tensor]) -> Attention:
    attributes = declared.attributes
    query, key, value = operands[:3]
    batch = views.broadcast_shape([operand.shape[:-2] for operand in operands])
    loads = []
    for operand in operands:
        matrix = [
            0 if size == 1 else symbol(loop) for size, loop in zip(operand.shape[::-1], (COLUMN, ROW), strict=False)
        ]
        loads.append(operand.at([*views.broadcast(operand.shape[:-2], batch), *matrix[::-1]]))
    scale = attributes[calls.SCALE].value if calls.SCALE in attributes else None
    shape = (*batch, query.shape[-2], value.shape[-1])
    element, causal = bodies.element_of(op.result.type), attributes[calls.CAUSAL].value
    keys, depth = key.shape[-2:]
    return Attention(shape, element, tuple(loads), keys, depth, scale, causal, calls.Masking.of(declared))
