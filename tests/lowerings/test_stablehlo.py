"""StableHLO's ops on the values and shapes where lowerings go wrong, against XLA."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.importing import from_jax

RANDOM = np.random.default_rng(0)
FLOATS = np.array([0, -0.0, 1, -1, 0.5, -2.5, 300, 3e9, -3e9, np.inf, -np.inf, np.nan], np.float32)
BYTES = np.array([0, 1, 2, 7, 8, 127, 128, 200, 255], np.uint8)
BOOLS = np.array([[False, False, True, True], [False, True, False, True]])


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def check(function, *inputs):
    return [kind for kind, _ in from_jax(jax.jit(function), inputs).verify().launched]


def pooled_convolution(kernel, x):
    features = lax.conv_general_dilated(x, kernel, (2,), "SAME", feature_group_count=2)
    return (lax.reduce_window(features, -np.inf, lax.max, (1, 1, 3), (1, 1, 2), "SAME") ** 2).sum()


CASES = {
    "conversions saturate": (lambda x: [x.astype(kind) for kind in ("int32", "uint32", "int8")], FLOATS),
    "a power of a half": (lambda x: (x**0.5, x**-0.5), FLOATS),
    "order with NaN": (lambda x: (jnp.argsort(x), lax.top_k(x, 5), lax.cummin(x)), FLOATS),
    "unsigned bytes": (
        lambda x: (x // x[::-1], x.max(), jnp.sort(x[::-1]), lax.dot(x, x, preferred_element_type="int32")),
        BYTES,
    ),
    "bools": (lambda x: (x[0] + x[1], x[0] < x[1], x @ x.T), BOOLS),
    "bits of another width": (lambda x: lax.bitcast_convert_type(x, "uint8"), FLOATS),
    "indices outside": (
        lambda x, i: (x.at[i].add(x[:4], mode="drop"), x.take(i, 0), lax.dynamic_update_slice(x, x[:2], (i[2], i[0]))),
        normal(5, 3),
        np.array([1, 1, 9, -7], np.int32),
    ),
    "empty tensors": (lambda x: (x.sum(0), x.T @ x, jnp.pad(x, 1), jnp.sort(x, 0), x.cumsum(0)), normal(0, 3)),
    "a window with a start that is not neutral": (
        lambda x: lax.reduce_window(x, 1.5, lambda a, b: a * b, (2, 2), (1, 2), ((1, 0), (0, 1)), (2, 1)),
        normal(4, 5),
    ),
    "a scalar's window": (lambda x: lax.reduce_window(x[0], 1.5, lax.add, (), (), "VALID"), normal(2)),
    "a long running sum of halves": (jnp.cumsum, abs(normal(3000)).astype(jnp.bfloat16)),
    "gradients of windows": (jax.grad(pooled_convolution, (0, 1)), normal(4, 3, 3), normal(2, 6, 11)),
    "a loop that swaps its tensors": (
        lambda x: lax.while_loop(lambda s: s[0].sum() < 100, lambda s: (s[1] * 2 + 1, s[0]), (x, x + 1)),
        abs(normal(3, 4)),
    ),
    "a branch that is not there": (
        lambda i, x: [lax.switch(j, [jnp.sin, jnp.sort, jnp.transpose], x) for j in (i, i + 7)],
        np.int32(1),
        normal(3, 3),
    ),
    "a system that needs pivots": (jnp.linalg.solve, normal(3, 3) + 3 * np.eye(3, dtype=np.float32)[::-1], normal(3)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_xla(name):
    check(*CASES[name])


@pytest.mark.parametrize(("length", "kind"), [(3, "contraction"), (200, "general")])
def test_a_short_scan_takes_the_tuned_kernels_and_a_long_one_stays_a_loop(length, kind):
    def network(x, layers):
        return lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, layers)[0]

    assert kind in check(network, normal(4, 8), normal(length, 8, 8) / 3 + np.eye(8, dtype=np.float32) * 3)


MASK = (RANDOM.random((9, 11)) > 0.5) & (np.arange(9) != 3)[:, None]
"""One query sees no key."""


@pytest.mark.parametrize("options", [{"is_causal": True}, {"mask": MASK[None, None]}])
def test_attention_is_one_kernel(options):
    def attention(query, key, value):
        return jax.nn.dot_product_attention(query, key, value, **options)

    assert "attention" in check(attention, normal(2, 9, 4, 8), normal(2, 11, 2, 8), normal(2, 11, 2, 8))


def test_factorisations_and_triangular_systems_in_every_orientation():
    def function(a, b):
        flags = itertools.product((False, True), repeat=4)
        names = ("left_side", "lower", "transpose_a", "unit_diagonal")
        solved = [lax.linalg.triangular_solve(a, b, **dict(zip(names, each, strict=True))) for each in flags]
        return *solved, jnp.linalg.cholesky(a @ a.mT), *lax.linalg.lu(b[..., :3]), jnp.linalg.det(a[0, 0])

    check(function, normal(2, 3, 4, 4) + 4 * np.eye(4, dtype=np.float32), normal(2, 3, 4, 4))
