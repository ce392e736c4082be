"""A launch of each example kernel, with a check of its results against numpy in float64."""

import numpy as np

from tests.simulator.triton_launcher import Descriptor, Launch, example, probe


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def whole(*shape):
    """Sums of products of these are exact in float32, and here in float16."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def unwritten(*shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


def blocks(size, block):
    return -(-size // block)


def assert_close(got, exact, share=1e-5):
    np.testing.assert_allclose(got, exact, rtol=0, atol=share * np.abs(exact).max(), equal_nan=False)


def vector_add(chip, length):
    x, y, out = *random(2, length), unwritten(length)
    launch = Launch(example("vector_add"), chip, (blocks(length, 512),), [x, y, out, length], {"BLOCK": 512})
    return launch, lambda: np.testing.assert_array_equal(out, x + y)


def softmax(chip, width):
    x, out = 4 * random(3, width), unwritten(3, width)
    weights = np.exp(x.astype(float))
    launch = Launch(example("softmax"), chip, (3,), [x, out, width], {"BLOCK": 512})
    return launch, lambda: assert_close(out, weights / weights.sum(1, keepdims=True))


def layer_norm_backward(chip, width):
    rows, epsilon = 5, 1e-2
    x, dy, weight = *random(2, rows, width), random(width)
    dx, (dweight, dbias) = unwritten(rows, width), np.zeros((2, width), np.float32)

    def normalised(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)

    def check():
        assert_close(dbias, dy.sum(0, float))
        assert_close(dweight, (dy * normalised(x.astype(float))).sum(0))
        # Central differences share no formula with the kernel.
        step = 1e-5 * np.eye(width)
        change = normalised(x[:, None] + step) - normalised(x[:, None] - step)
        assert_close(dx, (change * (dy * weight)[:, None]).sum(-1) / 2e-5)

    arguments = [x, weight, dy, dx, dweight, dbias, width, epsilon]
    return Launch(example("layer_norm_backward"), chip, (rows,), arguments, {"BLOCK": 512}), check


def matmul(chip, sizes, dtype="float16", tile=(64, 64, 32), **options):
    def narrow(x):
        if dtype != "bfloat16":
            return x.astype(dtype)
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)

    m, n, k = sizes
    a, b, c = whole(m, k), whole(k, n), narrow(unwritten(m, n))
    constants = dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K"), tile, strict=True)) | options
    grid = blocks(m, tile[0]), blocks(n, tile[1])
    launch = Launch(example("matmul"), chip, grid, [narrow(a), narrow(b), c, m, n, k], constants)
    return launch, lambda: np.testing.assert_array_equal(c, narrow(a @ b))


def descriptor_matmul(chip, sizes, tile=(64, 64, 32), **options):
    (m, n, k), (rows, columns, depth) = sizes, tile
    a, b, c = whole(m, k).astype(np.float16), whole(k, n).astype(np.float16), unwritten(m, n, dtype=np.float16)
    arguments = [Descriptor(a, (rows, depth)), Descriptor(b, (depth, columns)), Descriptor(c, (rows, columns)), k]
    launch = Launch(example("descriptor_matmul"), chip, (blocks(m, rows), blocks(n, columns)), arguments, options)
    return launch, lambda: np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))


def causal_attention(chip, length, head=32, tile=(64, 32), **options):
    q, k, v = random(3, 2, 3, length, head, dtype=np.float16)
    out, scale = unwritten(*q.shape, dtype=np.float16), head**-0.5
    weights = np.tril(np.exp(q.astype(float) @ k.astype(float).mT * scale))
    constants = {"HEAD": head, "BLOCK_Q": tile[0], "BLOCK_K": tile[1], **options}
    grid = blocks(length, tile[0]), 3, 2
    launch = Launch(example("causal_attention"), chip, grid, [q, k, v, out, length, scale], constants)
    # The weights and the result are each rounded to float16 once.
    return launch, lambda: assert_close(out, weights / weights.sum(-1, keepdims=True) @ v, 2**-10)


def specialised_matmul(chip, sizes):
    m, n, k = sizes
    a, b, c = whole(m, k).astype(np.float16), whole(k, n).astype(np.float16), unwritten(m, n, dtype=np.float16)
    launch = Launch(probe("specialised_matmul"), chip, (blocks(m, 128), blocks(n, 128)), [a, b, c, m, n, k])
    return launch, lambda: np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
