"""Right programs verify where ONNX Runtime departs from the specification."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.onnx_models import load, parse, random, save

UPPER, LOWER = 'auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"'
DILATED = "kernel_shape = [3, 2], dilations = [2, 3], strides = [2, 1]"


def checked(folder, inputs, outputs, nodes, opset=23, *, is_defined=True, functions="", **weights):
    """Holds the program to its reference, and to ONNX's own implementation where that has an answer."""
    results = ", ".join(name if " " in name else f"float[] {name}" for name in outputs.split(","))
    text = f"({inputs}) => ({results}) {{ {nodes} }} {functions}"
    loaded = load(save(folder, text, opset, **weights))
    got = loaded.check()(*loaded.inputs)
    if is_defined:
        own = ReferenceEvaluator(parse(text, opset, **weights))
        for mine, wanted in zip(
            got, own.run(None, dict(zip(own.input_names, loaded.inputs, strict=False))), strict=True
        ):
            np.testing.assert_allclose(mine, wanted, atol=1e-5)
    return loaded, got


def test_dilated_windows_with_same_padding(tmp_path):
    nodes = f"""
        a = AveragePool<{DILATED}, {UPPER}>(x)
        b = AveragePool<{DILATED}, {LOWER}, count_include_pad = 1>(x)
        c = MaxPool<{DILATED}, {UPPER}>(x)
        d = Conv<dilations = [2, 3], {LOWER}>(x, w)"""
    checked(tmp_path, "float[2,2,8,7] x", "a,b,c,d", nodes, w=random(3, 2, 3, 2))


def test_the_places_of_maxima_and_quantised_windows(tmp_path):
    nodes = f"""
        a, i = MaxPool<{DILATED}, {LOWER}>(x)
        b, j = MaxPool<{DILATED}, {UPPER}, storage_order = 1>(x)
        c = LpPool<{DILATED}, {UPPER}>(x)
        d = ConvInteger<{DILATED}, {UPPER}>(q, w, zero)"""
    weights = {"w": abs(random(3, 2, 3, 2) * 9).astype(np.uint8), "zero": np.uint8(3)}
    inputs, outputs = "float[2,2,8,7] x, uint8[1,2,8,7] q", "a,int64[] i,b,int64[] j,c,int32[] d"
    checked(tmp_path, inputs, outputs, nodes, is_defined=False, **weights)


@pytest.mark.parametrize(("opset", "kind"), [(9, "float"), (22, "float16")])
def test_strides_beyond_the_kernel_at_every_size(tmp_path, opset, kind):
    nodes = f"""
        a = MaxPool<kernel_shape = [1], strides = [4], {LOWER}>(x)
        b = ConvTranspose<strides = [4], {UPPER}>(x, w, bias)
        c = ConvTranspose<strides = [2], output_padding = [1], {LOWER}>(x, w)"""
    dtype = np.float16 if kind == "float16" else np.float32
    weights = {"w": np.array([[[1, 2]]], dtype), "bias": np.ones(1, dtype)}
    outputs = ",".join(f"{kind}[] {name}" for name in "abc")
    loaded, (a, b, _) = checked(tmp_path, f"{kind}[1,1,n] x", outputs, nodes, opset, is_defined=False, **weights)
    x = loaded.inputs[0].ravel()
    assert len(loaded.imported.reference.examples) == 4
    np.testing.assert_array_equal(a.ravel(), x[::4])
    np.testing.assert_allclose(b.ravel(), np.outer(x, [1, 2, 0, 0]).ravel() + 1, atol=5e-3)


def test_such_a_node_in_a_function_and_a_branch(tmp_path):
    pool = """<domain: "own", opset_import: ["": 23]> pool <pad> (v) => (r) {
        r = AveragePool<kernel_shape = [2], dilations = [3], auto_pad: string = @pad>(v) }"""
    nodes = f"""
        a = own.pool<pad = "SAME_UPPER">(x)
        b = If<then_branch = yes() => (float[] p) {{ p = MaxPool<kernel_shape = [2], dilations = [3], {UPPER}>(x) }},
               else_branch = no() => (float[] q) {{ q = Neg(x) }}>(flag)"""
    checked(tmp_path, "float[1,1,7] x", "a,b", nodes, functions=pool, flag=np.True_)


def test_hidden_scores_are_minus_infinity_and_the_lowest_number_stays(tmp_path):
    nodes = """
        a, "", "", causal = Attention<is_causal = 1, qk_matmul_output_mode = 2>(x, x, x, added)
        b, keys, values, masked = Attention<qk_matmul_output_mode = 2>(x, x, x, seen, x, x)"""
    added, seen = np.zeros((3, 3), np.float32), np.tri(3, 6, 2, dtype=bool)
    added[2, 0] = np.finfo(np.float32).min
    _, got = checked(tmp_path, "float[1,2,3,4] x", "a,causal,b,masked", nodes, added=added, seen=seen)
    assert (got[1][0, 0, 0, 1], got[1][0, 0, 2, 0]) == (-np.inf, added[2, 0])
