"""Attention on the general path, which samples are held to, is PyTorch's."""

import math

import numpy as np
import pytest
import torch

from dawn_dist.ir.graph.tensors import Memory
from dawn_dist.ir.linalg import writer
from dawn_dist.ir.mlir import calls, modules
from dawn_dist.ir.passes import attention
from dawn_dist.plan.shapes import symbol
from dawn_dist.runtime.comparison import compare
from dawn_dist.stages.verify import host_kernels
from dawn_dist.symbolic import indexing
from tests.simulator.verifying import random

ELEMENTS = {torch.bool: "i1", torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
Q, K, V = random(2, 4, 5, 8), random(2, 4, 7, 8), random(2, 4, 7, 3)
SOME = (random(5, 7) > 0).index_fill(0, torch.tensor(2), False)


def kernel(tensors, scale=None, causal=False, symbolic=()):
    """The last tensor is the result. Each size among `symbolic` becomes a dimension."""
    views = []
    for number, tensor in enumerate(tensors):
        shape = tuple(symbol(f"s{symbolic.index(size)}") if size in symbolic else size for size in tensor.shape)
        views.append(Memory(shape, ELEMENTS[tensor.dtype], number, indexing.row_major(shape)))
    with modules.context():
        border = writer.KernelSignature(tuple(views[:-1]), (views[-1],), len(symbolic), (None,) * len(views))
        return writer.write_attention(scale, causal, calls.Masking(), border)


@pytest.mark.parametrize(
    ("operands", "options"),
    [
        ((Q, K, V), {}),
        ((Q, K, V), {"causal": True, "scale": 30.0}),
        ((Q, K, V, SOME), {}),
        ((Q, K, V, random(2, 1, 1, 7).index_fill(0, torch.tensor(1), -math.inf)), {}),
        ((Q, K[:, :2], V[:, :2]), {"causal": True}),
        ((Q[:1, :, :1], K[:1, :, :1], V[:1, :, :1, :1]), {"causal": True}),
        ((Q.index_fill(2, torch.tensor(3), math.nan), K, V), {}),
        ((Q, K, V, SOME), {"symbolic": (5, 7, 8)}),
        ((Q.double(), K.double(), V.double()), {}),
        # These scores overflow a half.
        ((Q.half() * 300, K.half() * 300, V.half(), random(5, 7).half()), {}),
        ((Q.bfloat16(), K.bfloat16(), V.bfloat16()), {}),
    ],
    ids=["plain", "causal", "bools", "floats", "grouped", "ones", "nan", "dynamic", "f64", "f16", "bf16"],
)
def test_it_matches_pytorch(operands, options):
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in operands]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(
            *wide, is_causal=options.get("causal", False), scale=options.get("scale"), enable_gqa=True
        ).to(operands[0].dtype)
    tensors = [*(tensor.contiguous() for tensor in operands), torch.full(expected.shape, 9, dtype=expected.dtype)]
    buffers = [tensor.flatten().view(torch.uint8).numpy() for tensor in tensors]
    assert host_kernels.run(kernel(tensors, **options), buffers, options.get("symbolic", ()), general=True) == 0
    tolerance = max(torch.finfo(expected.dtype).eps, 1e-12 if expected.dtype is torch.float64 else 1e-5)
    assert compare(*(np.asarray(t.double()) for t in (tensors[-1], expected)), tolerance).mismatch is None


def test_it_leaves_linalg_at_the_one_position_that_the_launch_knows():
    with modules.context():
        module = modules.parse(kernel([Q, K, V, random(2, 4, 5, 3)]))
        attention.expand(module)
        expanded = modules.text(module)
        attention.expand(module)
        assert modules.text(module) == expanded
    assert "dawn.attention" not in expanded
    assert {line.partition(":")[0] for line in expanded.split('"kernel":')[1:]} == {"1"}
