"""One compilation of a JAX function serves every size. Each answer is held to JAX's own at that size."""

import functools
import itertools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from torch.export import Dim

import dawn_dist
from dawn_dist.errors import StageError
from dawn_dist.runtime import comparison
from tests.compiling import HERE, VENDORS
from tests.frontends.imports import write
from tests.importing import from_jax

RANDOM = np.random.default_rng(0)
slow = pytest.mark.slow


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_matches(compiled, function, *inputs):
    for got, wanted in zip(compiled(*inputs), jax.tree.leaves(function(*inputs)), strict=True):
        assert (mismatch := comparison.compare(got, np.asarray(wanted)).mismatch) is None, mismatch


def kinds(compiled):
    return [kind for kind, _ in compiled.launched]


MATRIX, TABLE, TAPS = normal(8, 8) / 3, normal(20, 8), normal(8, 8, 3)


def pooled(x, start, combine, width, stride, padding):
    return lax.reduce_window(x, start, combine, (1, width, 1), (1, stride, 1), padding)


FUNCTIONS = {
    "slices": lambda x: (x[:, 1:] * 2, x[:, -1], x[:, ::2], x[::-1], x[:, : x.shape[1] // 2].sum(1)),
    "padding": lambda x: (
        jnp.pad(x, ((0, 0), (x.shape[0], -x.shape[1] % 4), (0, 0))),
        lax.pad(x, 1.5, ((1, 0, 0), (-1, 2, 1), (0, -2, 0))),
    ),
    "windows": lambda x: (pooled(x, -np.inf, lax.max, 3, 2, "SAME"), x.cumsum(1)),
    "a scan along a dimension": lambda x: lax.scan(lambda c, y: (jnp.tanh(c @ MATRIX + y), c), x[0], x),
}
MORE = {
    "rows": lambda x: jax.nn.softmax(jax.nn.gelu(x @ MATRIX, approximate=False), 1) + x.mean(0),
    "joins": lambda x: (jnp.concatenate([x, x[:, :1], -x], 1), jnp.tile(x, (2, 1, 1)), jnp.roll(x, 1, 1)),
    "reshapes": lambda x: (x.transpose(1, 0, 2).reshape(-1, 8) @ MATRIX, x.reshape(x.shape[0], -1).sum(1)),
    "convolutions": lambda x: (
        lax.conv(x.mT, TAPS, (1,), "VALID"),
        lax.conv_general_dilated(x.mT, TAPS[:, :4], (1,), ((2, 2),), lhs_dilation=(2,), feature_group_count=2),
    ),
    "odd windows": lambda x: (
        pooled(x, 1.5, lambda a, b: a * b, 2, 1, "SAME"),
        pooled(x, 0.0, lax.add, x.shape[1], 1, "VALID"),
        lax.cummax(x, 0, reverse=True),
        lax.cumlogsumexp(x, 1),
    ),
    "order": lambda x: (x.argmax(1), jnp.sort(x, 1), lax.top_k(x, 3)),
    "gathers": lambda x: (
        jnp.take(TABLE, (x[..., 0] * 9).astype(int), axis=0, mode="clip"),
        jnp.take_along_axis(x, x.argmin(1)[:, None], 1),
        lax.dynamic_slice_in_dim(x, (x[0, 0, 0] * 9).astype(int), x.shape[1] // 2, 1),
    ),
    "updates": lambda x: (
        x.at[x.argmax(0)[0]].add(1.0),
        lax.dynamic_update_slice(jnp.tile(x, (1, 2, 1)), x * 2, (0, (x[0, 0, 0] * 3).astype(int), 0)),
    ),
    "a branch": lambda x: lax.cond(x[0, 0, 0] > 0, lambda x: x - x.mean(1, keepdims=True), jnp.flip, x),
    "sizes as numbers": lambda x: (x.shape[0] * x.shape[1] // 3, jnp.eye(x.shape[1]), x.var(1)),
    "narrow types": lambda x: (abs(x * 50).astype("uint8").reshape(-1)[::3] ** 2, lax.reduce_precision(x, 5, 10)),
}


@pytest.mark.parametrize("name", [*FUNCTIONS, *(pytest.param(name, marks=slow) for name in MORE)])
def test_dynamic_ops_agree_with_xla(name):
    function = jax.jit((FUNCTIONS | MORE)[name])
    model = from_jax(function, normal(3, 6, 8), "batch, length, _")
    sizes = {example.inputs[0].shape[:2] for example in model.reference.examples}
    assert sizes >= {(3, 6), (1, 1), (1, 6), (3, 1), (5, 7)}
    assert_matches(model.verify(), function, normal(2, 67, 8))


def attention(x):
    heads = (x @ MATRIX).reshape(*x.shape[:2], 2, 4)
    return jax.nn.dot_product_attention(heads, -heads, heads, is_causal=True)


KERNELS = normal(3, 3, 3, 8), normal(3, 3, 1, 8), normal(3, 3, 8, 16) / 8


def network(image):
    def layer(x, kernel, stride, padding, groups=1):
        layout = ("NHWC", "HWIO", "NHWC")
        return jnp.tanh(lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layout, groups))

    x = layer(image, KERNELS[0], 2, "SAME")
    x = lax.reduce_window(layer(x, KERNELS[1], 1, "SAME", 8), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    return layer(x, KERNELS[2], 1, ((1, 1), (1, 1))).mean((1, 2))


@pytest.mark.parametrize("chip", [HERE, *(pytest.param(chip, marks=slow) for chip in VENDORS)])
def test_attention_is_fused(chip):
    compiled = from_jax(function := jax.jit(attention), normal(1, 1, 8), "batch, length, _").verify(chip)
    assert (kinds(compiled).count("attention"), kinds(compiled).count("contraction")) == (1, 1)
    assert_matches(compiled, function, normal(2, 129, 8))


@pytest.mark.parametrize("chip", [HERE, *(pytest.param(chip, marks=slow) for chip in VENDORS)])
def test_a_convolutional_network_takes_any_image(chip):
    compiled = from_jax(function := jax.jit(network), normal(2, 9, 12, 3), "batch, height, width, _").verify(chip)
    assert kinds(compiled).count("contraction") == 3
    assert not {"general", "gather"} & set(kinds(compiled))
    assert_matches(compiled, function, normal(1, 33, 50, 3))


@slow
def test_the_example_transformer():
    function, example = runpy.run_path(str(Path(__file__).parents[2] / "examples/jax_transformer.py"))["build"]()
    compiled = from_jax(function, example, "batch, length").verify()
    assert kinds(compiled).count("attention") == 4
    for sizes in zip(range(1, 9), itertools.cycle((500, 129, 128, 127, 7, 2, 1))):
        assert_matches(compiled, function, RANDOM.integers(4096, size=sizes, dtype=np.int32))


@slow
def test_half_precision_is_held_to_float32_at_each_size():
    function = jax.jit(lambda x: jax.nn.softmax(x @ MATRIX.astype(jnp.bfloat16), 0))
    model = from_jax(function, normal(3, 8).astype(jnp.bfloat16), "rows, _")
    assert [bool(example.own_errors) for example in model.reference.examples] == [True] * 4
    model.verify()


def test_each_way_to_say_what_is_dynamic():
    def shapes(dynamic_shapes):
        arguments = (normal(4, 3), {"y": normal(4)})
        signature = from_jax(jax.jit(lambda x, more: (x, more["y"])), arguments, dynamic_shapes).signature
        return str([spec.shape for spec in signature.inputs])

    n, rows = Dim("n"), export.symbolic_shape("n, 3")
    assert shapes(("n, ...", {"y": "2*m"})) == "[(n, 3), (2*m,)]"
    assert shapes({"x": rows, "more": {"y": rows[:1]}}) == shapes(({0: n}, {"y": [n]})) == "[(n, 3), (n,)]"
    assert shapes(({-1: Dim.DYNAMIC}, None)) == "[(4, x_1), (4,)]"


def test_constraints_let_it_trace_and_are_checked_at_each_call():
    function = jax.jit(lambda x: (x + jnp.asarray(TABLE)[: x.shape[0]]).reshape(x.shape[0] // 2, 2, 8).sum(1))
    with pytest.raises(StageError, match=r"tracing the function failed at .*constraints of"):
        from_jax(function, normal(6, 8), "n, _")
    shape = export.symbolic_shape("n, 8", constraints=["n >= 4", "n <= 20", "mod(n, 2) == 0"])
    compiled = from_jax(function, normal(6, 8), (shape,)).verify()
    for rows, message in ((2, "'n' is 2.*at least 4"), (22, "'n' is 22.*at most 20"), (7, "n = 7: it was traced for")):
        with pytest.raises(ValueError, match=message):
            compiled(normal(rows, 8))
    assert_matches(compiled, function, normal(20, 8))


def test_a_size_that_a_function_treats_apart_is_refused_and_no_other():
    def choosy(x, y):
        (n,), (m,) = x.shape, y.shape
        is_usual = n != 1 and n not in (6, 8.0) and x.shape != y.shape and m % 10 and n != 0 and n != "auto"
        return jax.nn.softmax(x) + y.sum() if is_usual else -x

    compiled = from_jax(jax.jit(choosy), (normal(3), normal(4)), ("n", "m")).verify()
    for n, m in itertools.product(range(1, 12), repeat=2):
        x, y = normal(n), normal(m)
        if n in (1, 6, 8, m) or m == 10:
            with pytest.raises(ValueError, match=r"test_dynamic_jax.py:\d+ was traced for sizes with|at least 2"):
                compiled(x, y)
        else:
            np.testing.assert_allclose(compiled(x, y)[0], choosy(x, y), atol=1e-5)
    with pytest.raises(StageError, match=r"does not allow the example's n = 6.*n != 6"):
        from_jax(jax.jit(choosy), (normal(6), normal(4)), ("n", "m"))
    (size,) = export.symbolic_shape("n")
    assert size != 1
    assert size


def test_a_size_that_jax_itself_treats_apart_is_refused_and_no_other():
    scaled, doubled = jax.jit(lambda x, n: x * n, static_argnums=1), functools.cache(lambda n: 2 * n)

    def function(x, y):
        (n,), rows = x.shape, x[:, None] * y
        shortcuts = jnp.vectorize(jnp.sin)(x), jnp.take(y, x[1:].astype(int), mode="clip"), jnp.average(rows.T, 1, x)
        return jnp.array_equal(x, y), scaled(1.0, n) + doubled(n), *shortcuts

    compiled = from_jax(function := jax.jit(function), (normal(3), normal(4)), ("n", "m")).verify()
    for n, m in ((1, 2), (2, 1)):
        assert_matches(compiled, function, normal(n), normal(m))
    with pytest.raises(ValueError, match=r"JAX's array_equal at test_dynamic_jax.py:\d+ was traced .* n != m"):
        compiled(*[normal(5)] * 2)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda n, m: n in {17, 18},
        lambda n, m: {17: 2}.get(n, 1),
        lambda n, m: len({n, m}),
        lambda n, m: jnp.negative({(17, 8): 2}.get((n, 8), 1)),
        lambda n, m: len(frozenset(size for size in (n + 1, m))),
    ],
    ids=range(5),
)
def test_a_size_that_is_a_key_is_refused(lookup):
    with pytest.raises(StageError, match=r"test_dynamic_jax.py:\d+ uses the dynamic size n.* as a key"):
        from_jax(jax.jit(lambda x: x * lookup(*x.shape)), normal(3, 4), "n, m")


@pytest.mark.parametrize(
    ("function", "dynamic_shapes", "message"),
    [
        (jnp.linalg.inv, "n, n", "lapack_sgetrf_ffi can be lowered only at a static size; to pin"),
        (jnp.negative, "2*n, _", "example inputs do not fit.*'n'"),
        (jnp.negative, "n*n, _", "no input's size is a multiple of 'n'"),
        (jnp.negative, ({2: "n"},), "does not describe x, whose rank is 2"),
        (jnp.negative, {"y": "n, _"}, "unknown argument 'y'"),
        (jnp.negative, "n, 5", "reading the dynamic shapes failed"),
    ],
    ids=range(6),
)
def test_what_cannot_be_dynamic_is_refused(function, dynamic_shapes, message):
    with pytest.raises(StageError, match=message):
        from_jax(jax.jit(lambda x: function(x)), normal(3, 3), dynamic_shapes).verify()


@slow
@pytest.mark.parametrize(("entry", "third"), [('dynamic = { x = ["rows"] }', ""), ("", ', ("rows, _",)')])
def test_a_zoo_file_or_its_source_names_the_dimensions(tmp_path, entry, third):
    text = f"""
        import jax, numpy as np
        def build():
            return jax.jit(lambda x: x.cumsum(0)), (np.ones((2, 4), np.float32),){third}
    """
    write(tmp_path / "net.py", text)
    program = dawn_dist.compile(write(tmp_path / "zoo.toml", f'[models.net]\nsource = "net.py:build"\n{entry}'))
    np.testing.assert_allclose(program(x := normal(9, 4)), x.cumsum(0), atol=1e-5)
