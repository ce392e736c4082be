"""Triton kernels for the common cases. Every matrix is row-major, and no size need be a multiple of a block's."""

# Triton's custom is to spell compile-time constants in capitals.
# ruff: noqa: N803

import triton
import triton.language as tl


@triton.jit
def vector_add(x, y, out, length, BLOCK: tl.constexpr):
    """The grid is (blocks of `length`,)."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < length
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    """The grid is (rows,), and a row fits in a block."""
    column = tl.arange(0, BLOCK)
    index = tl.program_id(0) * width + column
    logits = tl.load(x + index, column < width, other=-float("inf"))
    weights = tl.exp(logits - tl.max(logits))
    tl.store(out + index, weights / tl.sum(weights), column < width)


@triton.jit
def layer_norm_backward(x, weight, dy, dx, dweight, dbias, width, epsilon, BLOCK: tl.constexpr):
    """The grid is (rows,). Every row adds its share to `dweight` and `dbias`, which start as zeros."""
    column = tl.arange(0, BLOCK)
    inside = column < width
    index = tl.program_id(0) * width + column
    row = tl.load(x + index, inside, other=0.0)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    normal = centred * scale
    incoming = tl.load(dy + index, inside, other=0.0)
    tl.atomic_add(dweight + column, incoming * normal, inside)
    tl.atomic_add(dbias + column, incoming, inside, sem="relaxed")
    dnormal = incoming * tl.load(weight + column, inside, other=0.0)
    drift = (tl.sum(dnormal) + normal * tl.sum(dnormal * normal)) / width
    tl.store(dx + index, (dnormal - drift) * scale, inside)


@triton.jit
def matmul(a, b, c, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """The grid is (blocks of `m`, blocks of `n`). Triton pipelines the loop by `num_stages`."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), other=0.0)
        right = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


@triton.jit
def descriptor_matmul(a, b, c, k):
    """`a`, `b` and `c` are tensor descriptors, whose blocks set the tile. The grid is that of `matmul`."""
    top = tl.program_id(0) * c.block_shape[0]
    left = tl.program_id(1) * c.block_shape[1]
    total = tl.zeros(c.block_shape, tl.float32)
    for start in range(0, k, a.block_shape[1]):
        total = tl.dot(a.load([top, start]), b.load([start, left]), total)
    c.store([top, left], total.to(c.dtype))


@triton.jit
def causal_attention(q, k, v, out, length, scale, HEAD: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):
    """FlashAttention on tensors of (batch, heads, `length`, `HEAD`). The grid is (blocks of `length`, heads, batch)."""
    head = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    features = head * length * HEAD + tl.arange(0, HEAD)[None, :]
    first = tl.program_id(0) * BLOCK_Q
    rows = first + tl.arange(0, BLOCK_Q)[:, None]
    queries = tl.load(q + features + rows * HEAD, rows < length, other=0.0)
    peak = tl.full((BLOCK_Q,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_Q,), tl.float32)
    total = tl.zeros((BLOCK_Q, HEAD), tl.float32)
    for start in range(0, tl.minimum(first + BLOCK_Q, length), BLOCK_K):
        seen = start + tl.arange(0, BLOCK_K)
        index, inside = features + seen[:, None] * HEAD, seen[:, None] < length
        keys = tl.load(k + index, inside, other=0.0)
        scores = tl.where(seen[None, :] <= rows, tl.dot(queries, keys.T) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + index, inside, other=0.0)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(out + features + rows * HEAD, (total / mass[:, None]).to(out.dtype.element_ty), rows < length)
