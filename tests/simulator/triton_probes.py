"""Triton kernels that reach the instructions which the examples do not."""

import triton
import triton.language as tl


@triton.jit
def specialised_matmul(a, b, c, m, n, k):
    """It makes its own tensor maps, and some warps only load while others only multiply."""
    lefts = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, 64])
    rights = tl.make_tensor_descriptor(b, [k, n], [n, 1], [64, 128])
    results = tl.make_tensor_descriptor(c, [m, n], [n, 1], [128, 128])
    top, left = tl.program_id(0) * 128, tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for start in tl.range(0, k, 64, warp_specialize=True):
        total = tl.dot(lefts.load([top, start]), rights.load([start, left]), total)
    results.store([top, left], total.to(tl.float16))


@triton.jit
def functions(x, out):
    index = tl.arange(0, 256)
    value = tl.load(x + index)
    results = (
        tl.log(value),
        tl.sqrt(value),
        tl.sqrt_rn(value),
        tl.div_rn(1.0, value),
        tl.erf(value),
        tl.floor(value),
        tl.ceil(value),
        tl.cumsum(value),
    )
    for row in tl.static_range(8):
        tl.store(out + 256 * row + index, results[row])


@triton.jit
def atomics(x, cells):
    index = tl.arange(0, 128)
    value = tl.load(x + 128 * tl.program_id(0) + index)
    tl.atomic_max(cells + index % 2, value)
    tl.atomic_min(cells + 2, tl.min(value))
    tl.atomic_xor(cells + 3, tl.xor_sum(value))
    tl.atomic_cas(cells + 4, 0, tl.program_id(0) + 7)
    tl.atomic_xchg(cells + 5, 9)
    tl.store(cells + 7 + tl.atomic_add(cells + 6, 1), tl.sum(value))
