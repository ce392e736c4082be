"""Attention that a model spells out becomes one kernel, which gives what the spelling does."""

import math

import pytest
import torch

from dawn_dist.ir.linalg import nests
from dawn_dist.ir.mlir import modules
from tests.compiling import HERE, VENDORS, Function, assert_matches, check, finish, imported
from tests.importing import from_file

LOWEST = torch.finfo(torch.float32).min


def operands(queries=9, keys=35):
    """The second query sees no key, and the third has a NaN."""
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, queries, 8), torch.randn(2, 3, keys, 8), torch.randn(2, 3, keys, 5)
    seen = torch.rand(2, 1, queries, keys) > 0.3
    seen[:, :, 1:2], q[0, 0, 2:3, 0] = False, math.nan
    return q, k, v, seen


def bias(seen, hidden=-math.inf):
    return torch.where(seen, 0.0, hidden)


def cleared(weights):
    return torch.where(weights.isnan(), 0.0, weights)


def by_hand(scores):
    shares = (scores - scores.amax(-1, keepdim=True)).exp()
    return shares * shares.sum(-1, keepdim=True).reciprocal()


WEIGHTS = {
    "plain": lambda s, seen: s.softmax(-1),
    "added": lambda s, seen: (s / 8**0.5 + bias(seen)).softmax(-1),
    "added-lowest": lambda s, seen: (bias(seen, LOWEST) + s * 0.3).softmax(-1),
    "filled": lambda s, seen: s.masked_fill(~seen, -1e4).softmax(-1),
    "two-masks": lambda s, seen: (torch.where(seen, s, LOWEST) + bias(seen[:1, :, :1], -3.0)).softmax(-1),
    "cleared": lambda s, seen: cleared((s + bias(seen)).softmax(-1)),
    "scaled-by-data": lambda s, seen: (s / seen.float().mean()).softmax(-1),
}
OTHERS = {
    "along-queries": lambda s, seen: s.softmax(-2),
    "capped": lambda s, seen: s.tanh().softmax(-1),
    "scaled-last": lambda s, seen: ((s + seen) * 2).softmax(-1),
    "another-sum": lambda s, seen: (s - s.amax(-1, True)).exp() / s.exp().sum(-1, True),
    "gated": lambda s, seen: s.softmax(-1) * seen,
}


def attending(weights):
    return lambda q, k, v, seen: weights(q @ k.transpose(-1, -2), seen) @ v


def kinds(compiled):
    return [kind for kind, _ in compiled.launched]


def assert_fused(compiled):
    assert kinds(compiled).count("attention") == 1
    assert "contraction" not in kinds(compiled)


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_spelling_keeps_its_answer_for_hidden_rows_and_nan(name):
    model, inputs = Function(attending(WEIGHTS[name])), operands()
    parts, blobs = imported(model, inputs)
    for chip, options in [(HERE, {}), (HERE, {"path": "general"}), (VENDORS[len(name) % 2], {})]:
        assert_matches(compiled := finish(parts, blobs, chip, **options), model, inputs)
        assert_fused(compiled)


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_looks_like_it_is_left_alone(name):
    assert "attention" not in kinds(check(attending(OTHERS[name]), *operands(9, 9)))


@pytest.mark.parametrize(
    "function",
    [
        attending(lambda s, seen: by_hand(s)),
        lambda q, k, v, seen: attending(WEIGHTS["added"])(q[:, :, :1], k, v, seen[:, :, :1]),
        lambda q, k, v, seen: attending(WEIGHTS["added"])(q, k[:, :1], v[:, :1], seen),
        lambda q, k, v, seen: attending(WEIGHTS["added"])(q[0, 1], k[0, 1], v[0, 1], seen[0, 0]),
        lambda q, k, v, seen: torch.einsum("bhkq,bhkd->bqhd", torch.einsum("bhkd,bhqd->bhkq", k, q).softmax(2), v),
        lambda q, k, v, seen: attending(WEIGHTS["filled"])(q.double(), k.double(), v.double(), seen),
        lambda q, k, v, seen: attending(WEIGHTS["plain"])(q * 0.5, 0.7 * k, v, seen),
    ],
    ids=["reciprocal", "one-query", "shared-keys", "no-batch", "transposed", "f64", "scaled-first"],
)
def test_any_arrangement(function):
    assert_fused(check(function, *operands()))


@pytest.mark.parametrize("chip", [HERE, *VENDORS])
def test_a_kernel_that_is_edited_to_spell_it_out_is_computed_as_written(chip):
    q, k, v, seen = (x[0, 0] for x in operands())
    model, inputs = Function(attending(lambda s, mask: (s + mask).softmax(-1))), (q, k, v, bias(seen))
    parts, blobs = imported(model, inputs)
    fused = finish(parts, blobs, chip)
    assert kinds(fused) == ["attention"]
    edited = finish(parts, blobs, chip, edit=lambda _: fused.text("linalg.ir").replace("@main", "@kernel"))
    assert edited.launched[0][1].schedule != fused.launched[0][1].schedule
    assert_matches(edited, model, inputs)


LINALG = """
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : T
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : T) -> T
  %t = linalg.transpose ins(%k : T) outs(%empty : T) permutation = [0, 2, 1]
  %s = linalg.batch_matmul ins(%q, %t : T, T) outs(%zeros : T) -> T
  %p = linalg.softmax dimension(2) ins(%s : T) outs(%empty : T) -> T
  %r = linalg.batch_matmul ins(%p, %v : T, T) outs(%zeros : T) -> T
"""
TOSA = """
  %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
  %shift = "tosa.const"() {values = dense<0> : tensor<1xi8>} : () -> tensor<1xi8>
  %s = tosa.matmul %q, %k, %zero, %zero : (T, T, tensor<1xf32>, tensor<1xf32>) -> T
  %highest = "tosa.reduce_max"(%s) {axis = 2 : i32} : (T) -> tensor<2x9x1xf32>
  %gap = tosa.sub %s, %highest : (T, tensor<2x9x1xf32>) -> T
  %e = tosa.exp %gap : (T) -> T
  %total = "tosa.reduce_sum"(%e) {axis = 2 : i32} : (T) -> tensor<2x9x1xf32>
  %share = tosa.reciprocal %total : (tensor<2x9x1xf32>) -> tensor<2x9x1xf32>
  %p = tosa.mul %e, %share, %shift : (T, tensor<2x9x1xf32>, tensor<1xi8>) -> T
  %r = tosa.matmul %p, %v, %zero, %zero : (T, T, tensor<1xf32>, tensor<1xf32>) -> T
"""


@pytest.mark.parametrize("body", [LINALG, TOSA], ids=["linalg", "tosa"])
def test_other_dialects(body, tmp_path):
    text = f"func.func @main(%q: T, %k: T, %v: T) -> T {{ {body} return %r : T }}"
    (tmp_path / "model.mlir").write_text(text.replace("T", "tensor<2x9x9xf32>"))
    assert_fused(from_file(tmp_path / "model.mlir").verify())


def test_dynamic_sizes():
    batch, keys, function = torch.export.Dim("batch"), torch.export.Dim("keys"), attending(WEIGHTS["added"])
    sizes = {0: batch}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 3: keys}
    assert_fused(compiled := check(function, *operands(), dynamic_shapes=sizes))
    assert_matches(compiled, Function(function), operands(keys=300))


def test_half_precision_operands_are_read_as_they_are():
    q, k, v, seen = operands()
    inputs = q.nan_to_num().half(), k.half(), v.half(), seen
    model = Function(attending(lambda s, seen: s.masked_fill(~seen, -1e4).float().softmax(-1).half()))
    parts, blobs = imported(model, inputs)
    for chip in (HERE, VENDORS[0]):
        assert_fused(compiled := finish(parts, blobs, chip))
        torch.testing.assert_close(torch.from_numpy(compiled(*inputs)[0]), model(*inputs), atol=1e-2, rtol=0)
    (kernel,) = (kernel.id for kernel in compiled.linked.plan.kernels if kernel.kind == "attention")
    with modules.context():
        nest = nests.read_kernel(modules.parse(compiled.text(f"partition.kernel/{kernel}")))
    assert [load.element for load in nest.attention.operands[:3]] == ["f16"] * 3
