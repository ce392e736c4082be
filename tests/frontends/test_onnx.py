"""ONNX files: their weights, inputs, functions and identities, and those that must be refused."""

import hashlib

import numpy as np
import onnx
import pytest

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.frontends.config.notation import parse_input
from dawn_dist.plan.shapes import symbol
from dawn_dist.runtime.errors import KernelCheckError
from tests.frontends.imports import import_source
from tests.onnx_models import load, parse, random, save

LAYER = "(float[2,8] x) => (float[2,4] y) { p = MatMul(x, w) \n s = Mul(p, gain) \n y = Reshape(s, shape) }"
TEXT = """(int64[batch,seq] input_ids, int64[batch,seq] attention_mask) => (float[batch,seq,4] y) {
    y = Gather(table, input_ids) }"""


def layer(gain=2.0):
    return parse(LAYER, w=random(8, 4) * gain, gain=np.float32(gain), shape=np.array([2, -1]))


def with_external_data(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights.bin", size_threshold=100)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_weights_stay_outside_the_ir_even_if_scalar(tmp_path):
    found = []
    for gain in (2.0, 3.0):
        onnx.save(layer(gain), tmp_path / "model.onnx")
        found.append(load(tmp_path / "model.onnx").imported)
    assert {spec.name for spec in found[0].signature.weights} == {"w", "gain"}
    assert found[0].ir == found[1].ir
    assert found[0].weights != found[1].weights


def test_external_data_is_read_and_recorded(tmp_path):
    path = with_external_data(tmp_path)
    load(path).check()
    read = {entry.path for entry in import_source(path).reads.entries if entry.digest}
    assert {str(path), str(tmp_path / "weights.bin")} <= read


def with_large_external_data(folder, dtype=np.float32):
    name = {np.float32: "float", np.float16: "float16"}[dtype]
    weights = {"a": random(8, 333).astype(dtype), "b": random(333, 4).astype(dtype)}
    model = parse(f"({name}[2,8] x) => ({name}[2,4] y) {{ p = MatMul(x, a) \n y = MatMul(p, b) }}", **weights)
    onnx.save(model, folder / "inline.onnx")
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_data_that_stays_in_its_file_imports_as_it_does_inline(tmp_path, dtype):
    apart, inline = load(with_large_external_data(tmp_path, dtype)), load(tmp_path / "inline.onnx")
    assert (apart.imported.weights, apart.imported.reference) == (inline.imported.weights, inline.imported.reference)


def test_a_large_file_is_recorded_with_the_digest_of_all_of_it(tmp_path):
    path = with_large_external_data(tmp_path)
    with (tmp_path / "weights.bin").open("ab") as file:
        file.write(bytes(range(256)) * 70_000)
    digests = {entry.path: entry.digest for entry in import_source(path).reads.entries}
    assert digests[f"{tmp_path}/weights.bin"] == hashlib.sha256((tmp_path / "weights.bin").read_bytes()).hexdigest()


def test_external_data_of_another_shape_is_named(tmp_path):
    path = with_large_external_data(tmp_path)
    model = onnx.load(path, load_external_data=False)
    (length,) = (entry for entry in model.graph.initializer[0].external_data if entry.key == "length")
    length.value = "4000"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(StageError, match=r"the data of 'a' does not fit its shape \[8, 333\]"):
        load(path)


@pytest.mark.parametrize("location", ["../weights.bin", "{}/weights.bin", "link.bin"])
def test_external_data_stays_in_the_models_folder(tmp_path, location):
    path = with_external_data(tmp_path / "model", location.format(tmp_path))
    (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(StageError, match="outside the model's folder"):
        load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "is not a file"), (b"12345", "cut short: it has 5 bytes"), (b"version https://git-lfs.", "Git LFS")],
)
def test_bad_external_data_is_named(tmp_path, content, message):
    path = with_external_data(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(StageError, match=message):
        load(path)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = layer().SerializeToString()
    # The last field names a domain that the model does not use.
    for length in range(1, len(whole) - 9):
        (tmp_path / "model.onnx").write_bytes(whole[:length])
        with pytest.raises(StageError, match="cut short"):
            load(tmp_path / "model.onnx")


def test_symbolic_dimensions_get_defaults_and_indices_fit_their_table(tmp_path):
    ids, mask = load(save(tmp_path, TEXT, table=random(50, 4))).inputs
    assert ids.shape == mask.shape == (1, 128)
    assert 10 < ids.max() < 50
    assert set(mask.ravel()) == {0, 1}


def test_one_given_input_fixes_a_dimension_for_all(tmp_path):
    path = save(tmp_path, TEXT, table=random(50, 4))
    signature = load(path, inputs=(parse_input("input_ids", "3x7xi64"),)).imported.signature
    assert [spec.shape for spec in (*signature.inputs, *signature.outputs)] == [(3, 7), (3, 7), (3, 7, 4)]
    with pytest.raises(StageError, match=r"takes input_ids as i64\[batch, seq\], not as i32\[3, 7\]"):
        load(path, inputs=(parse_input("input_ids", "3x7xi32"),))
    with pytest.raises(StageError, match="did you mean 'input_ids'"):
        load(path, inputs=(parse_input("input_id", "3x7xi64"),))


def test_an_input_that_decides_a_shape_is_fixed_to_its_example(tmp_path):
    path = save(tmp_path, "(float[6] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }")
    np.savez(tmp_path / "given.npz", shape=np.array([2, 3]))
    compiled = load(path, examples=str(tmp_path / "given.npz")).check()
    with pytest.raises(KernelCheckError, match=r"the input shape decides a shape, and must be \[2, 3\]"):
        compiled(random(6), np.array([3, 2]))


def test_an_expected_output_needs_its_inputs(tmp_path):
    path = save(tmp_path, "(float[6] x) => (float[6] y) { y = Relu(x) }")
    np.savez(tmp_path / "given.npz", y=random(6))
    with pytest.raises(StageError, match="expected outputs, but not the input x"):
        load(path, examples=str(tmp_path / "given.npz"))


def test_shape_arithmetic_leaves_no_op_and_the_rest_keep_their_names(tmp_path):
    text = """(float[n,6] x) => (float[] y) {
        shape = Shape(x) \n rows = Gather(shape, first) \n rest = Constant<value_ints = [2, -1]>()
        wanted = Concat<axis = 0>(rows, rest)
        ["/block/head.0/Reshape"] y = Reshape(x, wanted) }"""
    (op,) = load(save(tmp_path, text, first=np.array([0]))).imported.ops.ops
    assert (op.name, op.kind, op.module) == ("/block/head.0/Reshape", "onnx.Reshape", "block.head.0")
    assert op.shapes == ((symbol("n"), 2, 3),)


def test_functions_are_expanded_with_their_attributes(tmp_path):
    text = """(float[3,4] x) => (float[3,4] y) { h = own.Leak<slope = 0.5>(x) \n s = own.Leak(h) \n y = Shrink(s) }
        <domain: "own", opset_import: ["": 17]> Leak<slope: float = 0.75>(a) => (b) {
            b = LeakyRelu<alpha: float = @slope>(a) }"""
    load(save(tmp_path, text)).check()


def test_all_missing_ops_are_named_at_once(tmp_path):
    text = "(float[4] x) => (float[] y) { n = Unique(x) \n r = RandomNormalLike(x) \n y = own.Thing(n, r) }"
    with pytest.raises(UnsupportedError) as refusal:
        load(save(tmp_path, text))
    assert refusal.value.missing == ("onnx.Unique", "onnx.RandomNormalLike", "own.Thing")


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(float[4] x, int64[1] n) => (float[] y) { y = Reshape(x, n) }", 17, "depends on the values of n"),
        ("(float[4] x, float[3] z) => (float[] y) { y = Add(x, z) }", 17, r"onnx.Add \(y\): shape mismatch"),
        ("(float[4] x) => (float[4] y) { y = Add(x, x) }", 6, "convert it to opset 7"),
        ("(float[4] x) => (float[4] y) { y = Add(x, ghost) }", 17, "uses 'ghost' before"),
        ("(string[4] x) => (string[4] y) { y = Identity(x) }", 17, "tensors of strings"),
        ("(float[4] x) => (seq(float[4]) y) { y = SequenceConstruct(x) }", 17, "takes and gives only tensors"),
    ],
)
def test_a_refusal_says_why(tmp_path, text, opset, message):
    with pytest.raises(StageError, match=message):
        load(save(tmp_path, text, opset))
