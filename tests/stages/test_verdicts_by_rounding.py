"""`verify` passes right programs that differ by rounding or by ties, and fails them once a fault is planted."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from dawn_dist import extras
from dawn_dist.frontends import rounding
from dawn_dist.plan import codec
from dawn_dist.plan.model import DType, Reference, Signature, TensorSpec
from dawn_dist.plan.verdict import Verdict
from dawn_dist.runtime import archive, comparison
from dawn_dist.runtime.reference import read_tensors
from tests import compiling, onnx_models
from tests.frontends.test_mlir import LAYERS, saved
from tests.importing import from_file, from_jax


class Answering:
    def __init__(self, function, count=1):
        self.function = function
        self.signature = Signature((), (), tuple(TensorSpec(f"out{n}", DType.F32, ()) for n in range(count)))

    def __call__(self, *inputs):
        return tuple(map(np.asarray, self.function(*inputs)))


def checked(function, reference, blobs):
    return comparison.check(Answering(function, len(reference.examples[0].outputs)), reference, blobs.get)


def imported(function, *inputs):
    parts, blobs = compiling.imported(compiling.Function(function), inputs)
    return parts, blobs, codec.decode(blobs[parts["import.reference"]], Reference)


def verdict(compiled):
    parts = compiling.run_stage("verify", compiled.parts, compiled.blobs, compiled.linked.target)
    return codec.decode(compiled.blobs[parts["verify.report"]], Verdict)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_long_sum_is_held_to_the_exact_answer_and_its_trials_are_exported(tmp_path):
    parts, blobs, reference = imported(lambda x: torch.norm(x), torch.full((1 << 22,), 0.3))
    compiled = compiling.finish(parts, blobs)
    archive.write(tmp_path / "norm.dawn", compiled.linked, reference, blobs.get)
    (x,), (eager,) = (
        read_tensors(side, blobs.get) for side in (reference.examples[0].inputs, reference.examples[0].outputs)
    )
    own = abs(eager / np.linalg.norm(x.astype(np.float64)) - 1)
    assert own > 2e-4

    def norm(scale):
        return Answering(lambda x: [np.float32(np.linalg.norm(x.astype(np.float64)) * scale)])

    with archive.opened(tmp_path / "norm.dawn") as file:
        assert comparison.check(archive.load(tmp_path / "norm.dawn"), file.reference(), file.read).mismatch is None
        assert comparison.check(norm(1), file.reference(), file.read).mismatch is None
        assert comparison.check(norm(1), file.reference(), file.read, 1e-4).mismatch
        assert "against the exact answer" in comparison.check(norm(1 + 5 * own), file.reference(), file.read).mismatch


def test_long_sums_of_onnx_and_of_mlir(tmp_path):
    x = np.random.default_rng(0).uniform(1, 1.02, 1 << 22).astype(np.float32)
    np.savez(examples := tmp_path / "x.npz", x)
    graph = f"(float[{x.size}] x) => (float[{x.size}] y) {{ y = CumSum(x, axis) }}"
    onnx = onnx_models.load(onnx_models.save(tmp_path, graph, axis=np.int64(0)), examples=str(examples))
    text = f"""func.func @main(%x: tensor<{x.size}xf32>) -> tensor<f32> {{
      %zero = arith.constant dense<0.0> : tensor<f32>
      %0 = linalg.reduce {{ arith.addf }} ins(%x : tensor<{x.size}xf32>) outs(%zero : tensor<f32>) dimensions = [0]
      return %0 : tensor<f32>
    }}"""
    mlir = from_file(saved(tmp_path, text), examples=str(examples))
    for reference, blobs, total in (
        (onnx.imported.reference, onnx.blobs, np.cumsum),
        (mlir.reference, mlir.blobs, np.sum),
    ):
        for scale, is_right in ((1, True), (1.1, False)):
            found = checked(lambda x, f=total, s=scale: [np.float32(f(x, dtype=np.float64) * s)], reference, blobs)
            assert (found.mismatch is None) == is_right


def test_an_ordinary_float32_model_is_run_once():
    calls = []

    def model(x):
        calls.append(type(x) is torch.Tensor)
        return (x @ x.T).softmax(-1)

    (example,) = imported(model, torch.randn(1024, 64))[2].examples
    assert (sum(calls), example.trials) == (1, ())


def test_noise_in_a_model_is_not_taken_for_rounding():
    random = np.random.default_rng(0)
    parts, blobs, _ = imported(lambda x: x.sum(0) + random.normal(0, 0.1), torch.randn(4, 8))
    assert verdict(compiling.finish(parts, blobs)).status == "failed"


def test_a_sum_that_cancels_to_rounding_error_neither_fails_nor_verifies():
    parts, blobs, reference = imported(lambda x: (x - x.mean(0)).sum(0), torch.randn(300, 16))
    found = verdict(compiling.finish(parts, blobs))
    assert (found.status, "mostly rounding error" in found.reason) == ("compiled", True), found.reason
    assert checked(lambda x: [np.full(16, 1e-2, np.float32)], reference, blobs).mismatch


@pytest.mark.parametrize("size", [1, 8, 512])
def test_luck_fails_next_to_no_right_program_and_passes_next_to_no_wrong_one(size):
    """Each side's error is drawn afresh for every input, with a spread that is equal or eight times as wide."""
    random = np.random.default_rng(size)

    def off_by(spread):
        return lambda inputs: [(inputs[0][:size] + spread * random.standard_normal(size)).astype(np.float32)]

    failures = {1: 0, 8: 0}
    for _ in range(200):
        blobs, inputs = compiling.Blobs(), [random.uniform(1, 2, 512).astype(np.float32)]
        framework = rounding.Framework(off_by(1e-3), off_by(0), DType.F16)
        reference = Reference((rounding.example(inputs, framework.own(inputs), framework, blobs.put),), "", DType.F16)
        for times in failures:
            failures[times] += bool(checked(lambda x, t=times: off_by(t * 1e-3)([x]), reference, blobs).mismatch)
    # One number can come within the plain tolerance by luck.
    assert failures[1] == 0
    assert failures[8] >= 195


def test_luck_does_not_fail_a_large_output_that_one_rounded_number_scales():
    random = np.random.default_rng(0)

    def scaled_by(errors):
        return lambda inputs: [inputs[0] * np.float32(1 + next(errors))]

    blobs, inputs = compiling.Blobs(), [random.uniform(1, 2, 1 << 20).astype(np.float32)]
    framework = rounding.Framework(scaled_by(itertools.cycle([2e-4, 2e-3, -1e-3])), list, DType.F16)
    reference = Reference((rounding.example(inputs, framework.own(inputs), framework, blobs.put),), "", DType.F16)
    for error, is_right in ((1e-3, True), (8e-3, False)):
        found = checked(lambda x, e=error: scaled_by(itertools.repeat(e))([x]), reference, blobs)
        assert (found.mismatch is None) == is_right


def test_a_sum_that_the_framework_gets_exactly_by_luck_is_still_held_to_the_exact_answer():
    errors = itertools.chain([0, 3e-4, -4e-4, 0], itertools.cycle([3e-4, -1e-4]))
    blobs, inputs = compiling.Blobs(), [np.float32([1, 2])]
    framework = rounding.Framework(lambda x: [x[0][:1] + np.float32(next(errors))], lambda x: [x[0][:1]], DType.F32)
    reference = Reference((rounding.example(inputs, framework.own(inputs), framework, blobs.put),), "")
    assert checked(lambda x: [x[:1] + np.float32(2e-4)], reference, blobs).mismatch is None
    assert checked(lambda x: [x[:1] + np.float32(2e-3)], reference, blobs).mismatch


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_a_scalar_a_threshold_and_an_overflow(dtype):
    def model(x, w):
        y = (x @ w).tanh() @ w.T
        return y, y.mean(), y > 1, y.argmax(-1), x * (torch.finfo(dtype).max / 2)

    parts, blobs, reference = imported(model, torch.randn(64, 48).to(dtype), torch.randn(48, 96).to(dtype) / 4)
    assert verdict(compiling.finish(parts, blobs)).status == "verified"
    for right, wrong in (("math.tanh", "math.erf"), ("cmpf ogt", "cmpf olt")):
        planted = compiling.finish(parts, blobs, edit=lambda text, a=right, b=wrong: text.replace(a, b))
        assert checked(planted, reference, blobs).mismatch


def test_ties_may_come_in_another_order_than_pytorchs_but_a_wrong_place_fails():
    def model(x, table):
        top = x.topk(40).indices
        loose = x.topk(9, 0, largest=False, sorted=False)
        return top, table[top], *loose, *x.kthvalue(50), *x.mode(), *x.median(1), x.argsort(descending=True)

    inputs = torch.randint(4, (20, 200)).float(), torch.randn(200)
    parts, blobs, reference = imported(model, *inputs)
    compiled = compiling.finish(parts, blobs)
    top, *others = compiled(*inputs)
    assert (top != model(*inputs)[0].numpy()).any()
    assert verdict(compiled).status == "verified"
    top = top.copy()
    top[0, 1] = top[0, 0]
    assert "out0" in checked(lambda *_: [top, *others], reference, blobs).mismatch


def test_open_orders_of_onnx_and_jax(tmp_path):
    graph = "(float[4, 300] x) => (float[4, 90] y, int64[4, 90] i) { y, i = TopK<sorted = 0>(x, k) }"
    onnx_models.load(onnx_models.save(tmp_path, graph, k=np.int64([90]))).check()
    ties = np.random.default_rng(0).integers(4, size=300).astype(np.float32)
    from_jax(jax.jit(lambda x: jnp.argsort(x, stable=False)), (ties,)).verify()


@pytest.mark.parametrize("chip", [compiling.HERE, "cuda:sm_80"])
def test_an_output_with_nothing_finite_verifies_nothing(chip):
    parts, blobs, reference = imported(lambda x: (x + 1, (-x).log()), torch.rand(8) + 1)
    found = verdict(compiling.finish(parts, blobs, chip))
    assert (found.status, "'output1' has nothing finite" in found.reason) == ("compiled", True)
    assert checked(lambda x: [x + 1, x], reference, blobs).mismatch


def test_a_file_of_mlir_is_verified_only_by_what_shares_no_lowering(tmp_path, monkeypatch):
    def status(dialect):
        model = from_file(saved(tmp_path, LAYERS[dialect]))
        return verdict(compiling.finish(model.parts, model.blobs)).status

    assert [status("stablehlo"), status("linalg")] == ["verified", "compiled"]
    model = from_file(saved(tmp_path, LAYERS["linalg"]))
    planted = compiling.finish(model.parts, model.blobs, edit=lambda text: text.replace("math.tanh", "math.erf"))
    assert verdict(planted).status == "failed"
    monkeypatch.setitem(extras.EXTRAS, "jax", {"no_such_module": ""})
    assert status("stablehlo") == "compiled"
