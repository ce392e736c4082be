"""One compilation of an ONNX model serves every size, and refuses those that the model does not allow."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import dawn_dist
from dawn_dist.errors import StageError
from dawn_dist.frontends.config.notation import parse_input
from dawn_dist.frontends.onnx import reference
from dawn_dist.frontends.sources import DynamicAxis
from dawn_dist.lowerings.onnx.nodes import RULES
from dawn_dist.runtime import comparison
from dawn_dist.runtime.errors import InputShapeError
from tests.compiling import HERE, VENDORS
from tests.onnx_models import load, random, save

ROWS, IMAGE = "float[batch,seq,4] x", "float[batch,2,h,w] x"
SEQ = "s = Shape(x) \n n = Gather(s, one)"
CONSTANTS = {
    **{name: np.int64(number) for number, name in enumerate(["zero", "one", "two"])},
    **{name: np.array([number]) for number, name in enumerate(["at0", "at1", "at2", "at3"])},
    "last": np.array([-1]),
    "end": np.array([2**63 - 1]),
    "start": np.array([-(2**63)]),
}


def model(folder, inputs, nodes, opset=18, outputs="float[] y", **weights):
    return save(folder, f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **CONSTANTS, **weights)


def assert_matches(compiled, path, *inputs):
    engine = reference.runtime()
    options = engine.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = engine.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    session = engine.InferenceSession(str(path), options)
    expected = session.run(None, {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)})
    for got, wanted in zip(compiled(*inputs), expected, strict=True):
        assert comparison.compare(got, wanted).mismatch is None, [array.shape for array in inputs]


def case(name, inputs, nodes, *, slow=False, **settings):
    return pytest.param(inputs, nodes, settings, id=name, marks=[pytest.mark.slow] * slow)


def resize(name, attributes, slow=True):
    nodes = f"""s = Shape(x) \n m = Mul(s, times) \n d = Div(m, over) \n wanted = Add(d, more)
        y = Resize<{attributes}>(x, "", "", wanted)"""
    sizes = {"times": np.array([1, 1, 5, 1]), "over": np.array([1, 1, 3, 2]), "more": np.array([0, 0, 0, 1])}
    return case(name, IMAGE, nodes, slow=slow, **sizes)


CASES = [
    case("reshapes", ROWS, """a = Reshape(x, split) \n t = Transpose<perm = [1, 0, 3, 2]>(a) \n f = Reshape(t, rows)
         s = Shape(x) \n r = Reshape(f, s) \n y = Flatten(r)""", split=np.array([0, 0, 2, -1]), rows=np.array([-1, 4])),
    case("slices", ROWS, """a = Slice(x, at1, end, at1) \n b = Slice(x, at0, at3, at1)
         c = Slice(x, last, start, at1, back) \n d = Slice(x, back, last, at1) \n e = Exp(a)
         y = Concat<axis = 1>(e, b, c, d)""", back=np.array([-2])),
    case("what-may-be-empty", ROWS, """a = Slice(x, at1, end, at1) \n y = MatMul(a, w) \n z = ReduceSum(a, at1)
         m = Softmax(a)""", outputs="float[] y, float[] z, float[] m", w=random(4, 20)),
    case("expand-as-torchscript-writes-it", ROWS, """s = Shape<end = 2>(x) \n t = Concat<axis = 0>(s, last)
         e = Equal(t, last) \n w = Where(e, at1, t) \n first = Gather<axis = 1>(x, at0) \n y = Expand(first, w)"""),
    case("positions-and-triangle", ROWS, SEQ + """ \n r = Range(n, zero, back) \n c = Cast<to = 1>(r)
         v = Unsqueeze(n, at0) \n square = Concat<axis = 0>(v, v) \n f = ConstantOfShape<value = float[1] {2.}>(square)
         t = Trilu(f) \n u = Mul(t, c) \n k = Cast<to = 1>(n) \n q = Sqrt(k) \n y = Div(u, q)""", back=np.int64(-1)),
    case("rounded-floats", ROWS, SEQ + """ \n k = Cast<to = 1>(n) \n h = Div(k, three) \n c = Ceil(h)
         i = Cast<to = 7>(c) \n v = Unsqueeze(i, at0) \n y = Slice(x, at0, v, at1)""", three=np.float32(3)),
    case("sizes-as-floats", ROWS, SEQ + """ \n k = Cast<to = 1>(n) \n less = Sub(k, unit) \n d = Div(k, less)
         big = Mul(k, million) \n y = Min(d, big) \n more = Add(k, unit) \n z = Range(unit, more, unit)
         m = Sub(n, one) \n g = Max(m, one) \n q = Div(n, g) \n r = Mod(n, g)""",
         outputs="float[] y, float[] z, int64[] q, int64[] r", unit=np.float32(1), million=np.float32(1e6)),
    case("statistics", ROWS, """m = ReduceMean(x, at1) \n d = Sub(x, m) \n y = LogSoftmax<axis = 1>(d)
         i = ArgMax<axis = 1>(x) \n l = Gather<axis = 1>(x, last)""", outputs="float[] y, int64[] i, float[] l"),
    case("tile-and-pad", ROWS, """s = Shape(x) \n r = Min(s, at2) \n t = Tile(x, r) \n p = Pad<mode = "edge">(t, pads)
         v = Shape<start = 1, end = 2>(x) \n both = Concat<axis = 0>(v, at1) \n y = Pad(p, both, "", at1)""",
         pads=np.array([0, 2, 0, 1, 3, 0]), slow=True),
    case("general-path", ROWS, """c = CumSum(x, one) \n v, i = TopK<axis = 1>(c, at1)
         y = ScatterElements<axis = 1>(x, i, v)""", slow=True),
    case("einsum", ROWS, 'y = Einsum<equation = "bik,bjk->bij">(x, x) \n z = Einsum<equation = "bki,bkj">(x, x)',
         outputs="float[] y, float[] z", slow=True),
    case("lstm", ROWS, 'y, h = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r)',
         outputs="float[] y, float[] h", w=random(2, 12, 4), r=random(2, 12, 3), slow=True),
    case("loop", ROWS, SEQ + """ \n first = Gather<axis = 1>(x, zero)
         z, y = Loop(n, "", first)<body = b(int64 i, bool c, float[] v) => (bool go, float[] next, float[] out) {
         go = Identity(c) \n row = Gather<axis = 1>(x, i) \n next = Max(v, row) \n out = Neg(next) }>""", slow=True),
    case("branch", ROWS, """t = ReduceSum<keepdims = 0>(x) \n c = Greater(t, none)
         y = If(c)<then_branch = a() => (float[] p) { p = Neg(x) }, else_branch = b() => (float[] q) { q = Abs(x) }>""",
         none=np.float32(0), slow=True),
    case("same-padding", IMAGE, 'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 3]>(x, k)', k=random(5, 2, 3, 4)),
    case("transposed-conv", IMAGE, "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 1, 1]>(x, k)",
         k=random(2, 3, 3, 2), slow=True),
    case("pools", IMAGE, """
         y, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
         a = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)""",
         opset=19, outputs="float[] y, int64[] i, float[] a", slow=True),
    case("instance-norm", IMAGE, "y = InstanceNormalization(x, g, g)", g=random(2), slow=True),
    case("resize-by-scales", IMAGE, 'y = Resize(x, "", scales)', scales=np.float32([1, 1, 3, 1.5])),
    resize("nearest", 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'),
    resize("linear", 'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"', slow=False),
    resize("cubic", 'mode = "cubic", coordinate_transformation_mode = "align_corners", exclude_outside = 1'),
    case("non-zero", ROWS, """r = Relu(x) \n i = NonZero(r) \n t = Transpose(i) \n y = GatherND(x, t)""",
         outputs="float[] y, int64[] i"),
    case("compress", ROWS, """a = Gather(x, zero) \n b = Gather<axis = 1>(a, zero) \n c = Greater(b, none)
         k = Compress<axis = 1>(x, c) \n y = MatMul(k, w) \n j = NonZero(c) \n n = Shape(j)""",
         outputs="float[] y, int64[] n", none=np.float32(0), w=random(4, 3)),
]  # fmt: skip


@pytest.mark.parametrize(("inputs", "nodes", "settings"), CASES)
def test_it_matches_onnx_runtime_at_every_size(tmp_path, inputs, nodes, settings):
    path = model(tmp_path, inputs, nodes, **settings)
    compiled = load(path).check()
    for a, b, c in [(1, 1, 1), (1, 2, 3), (3, 1, 2), (2, 3, 8), (2, 4, 5), (5, 33, 18)]:
        assert_matches(compiled, path, random(a, b, 4) if inputs == ROWS else random(a, 2, b, c))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, 32), nn.Embedding(200, 32)
        self.norm, self.mixing, self.head = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 50)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length))
        q, k, v = self.mixing(self.norm(x)).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(x + mixed.transpose(1, 2).reshape(batch, length, -1))


def exported(folder, module, example, axes, dynamo):
    sizes = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    path = folder / "model.onnx"
    torch.onnx.export(module.eval(), (example,), path, input_names=["x"], dynamo=dynamo, verbose=False, **sizes)
    return path


EXPORTS = [(HERE, False), *(pytest.param(chip, True, marks=pytest.mark.slow) for chip in (HERE, *VENDORS))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("chip", "dynamo"), EXPORTS)
def test_an_exported_decoder_takes_the_tuned_kernels(tmp_path, chip, dynamo):
    torch.manual_seed(0)
    path = exported(tmp_path, Decoder(), torch.ones(2, 9, dtype=torch.int64), {0: "batch", 1: "length"}, dynamo)
    compiled = load(path).compile(chip)
    kinds = [kind for kind, _ in compiled.launched]
    assert (kinds.count("attention"), kinds.count("contraction"), kinds.count("general")) == (1, 2, 0)
    for shape in [(1, 1), (3, 2), (8, 7), (1, 129)]:
        assert_matches(compiled, path, np.random.default_rng(0).integers(50, size=shape))
    with pytest.raises(InputShapeError, match=r"dimension 'length' is 201 .* at most 200"):
        compiled(np.zeros((1, 201), np.int64))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("chip", "dynamo"), EXPORTS)
def test_an_exported_cnn_takes_the_tuned_kernels(tmp_path, chip, dynamo):
    torch.manual_seed(0)
    features = nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 3)
    module = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 16))
    path = exported(tmp_path, module, torch.ones(2, 3, 32, 40), {0: "batch", 2: "height", 3: "width"}, dynamo)
    compiled = load(path).compile(chip)
    assert [kind for kind, _ in compiled.launched].count("contraction") == 3
    for batch, height, width in [(1, 9, 9), (3, 17, 30)]:
        assert_matches(compiled, path, random(batch, 3, height, width))
    with pytest.raises(InputShapeError, match=r"dimension 'width' is 8 .* at least 9"):
        compiled(random(1, 3, 9, 8))


def shapes_of(loaded):
    return [tuple(map(str, spec.shape)) for spec in loaded.imported.signature.inputs]


def test_verify_has_several_sizes(tmp_path):
    examples = load(model(tmp_path, ROWS, "y = Relu(x)")).imported.reference.examples
    assert [each.inputs[0].shape[:2] for each in examples] == [(1, 128), (1, 1), (5, 7), (2, 129)]


def test_the_ops_tell_how_dimensions_are_related(tmp_path):
    inputs = "float[?,4] past, float[seq,4] x, float[total,?] mask"
    path = model(tmp_path, inputs, "j = Concat<axis = 0>(past, x) \n y = Add(j, mask)")
    loaded = load(path)
    assert shapes_of(loaded) == [("past_0", "4"), ("seq", "4"), ("past_0 + seq", "4")]
    with pytest.raises(InputShapeError, match=r"axis 0 of input 'mask' has size 1, but must be past_0 \+ seq"):
        loaded.check()(random(2, 4), random(3, 4), random(1, 4))


def test_default_sizes_move_to_where_the_model_runs(tmp_path):
    nodes = "j = Concat<axis = 0>(past, x) \n n = Shape(j) \n m = Slice(mask, at0, n) \n y = Add(j, m)"
    loaded = load(model(tmp_path, "float[past_len] past, float[seq] x, float[mask_len] mask", nodes))
    past, x, mask = map(len, loaded.inputs)
    assert past + x <= mask
    loaded.check()


def test_stated_sizes_must_be_where_the_model_runs(tmp_path):
    path = model(tmp_path, "float[a] x, float[b] z", "y = Add(x, z)")
    np.savez(tmp_path / "given.npz", random(3), random(4))
    with pytest.raises(StageError, match=r"onnx.Add \(y\) needs a == b, but the example inputs have a = 3, b = 4"):
        load(path, examples=str(tmp_path / "given.npz"))


def test_a_slice_of_a_table_must_be_within_it(tmp_path):
    nodes = """a = Shape<end = 1>(past) \n n = Shape<end = 1>(x) \n b = Add(a, n) \n p = Slice(table, a, b)
        y = Add(x, p)"""
    path = model(tmp_path, "float[before] past, float[now,4] x", nodes, table=random(10, 4))
    compiled = load(path).check()
    assert_matches(compiled, path, random(3), random(7, 4))
    with pytest.raises(InputShapeError, match=r"before = 3, now = 8: onnx.Add \(y\) needs before \+ now <= 10"):
        compiled(random(3), random(8, 4))


def test_a_reshape_must_keep_the_count(tmp_path):
    path = model(tmp_path, "float[seq,3] x", "r = Reshape(x, pairs) \n y = Neg(r)", pairs=np.array([-1, 2]))
    compiled = load(path).check()
    assert_matches(compiled, path, random(6, 3))
    with pytest.raises(InputShapeError, match=r"seq = 5: onnx.Reshape \(r\) needs"):
        compiled(random(5, 3))


def test_a_product_must_have_terms(tmp_path):
    nodes = "a = Slice(x, at1, end, at0) \n y = Gemm<transA = 1>(a, a)"
    with pytest.raises(InputShapeError, match=r"dimension 'seq' is 1 .* at least 2"):
        load(model(tmp_path, "float[seq,4] x", nodes)).check()(random(1, 4))


def test_a_size_of_one_that_changes_the_rank_is_refused(tmp_path):
    compiled = load(model(tmp_path, "float[batch,1,4] x", "y = Squeeze(x)")).check()
    assert compiled(random(3, 1, 4))[0].shape == (3, 4)
    with pytest.raises(InputShapeError, match=r"batch = 1: onnx.Squeeze \(y\) needs batch != 1"):
        compiled(random(1, 1, 4))


def test_dynamic_names_the_axes_that_vary(tmp_path):
    path = model(tmp_path, "float[1,seq,n] x, float[seq,n] b", "y = Add(x, b)")
    asked = DynamicAxis("x", 0, "s1"), DynamicAxis("x", 1, "s0")
    loaded = load(path, inputs=(parse_input("x", "1x3x4xf32"),), dynamic=asked)
    assert shapes_of(loaded) == [("s1", "s0", "4"), ("s0", "4")]
    assert len(loaded.imported.reference.examples) == 4
    loaded.check()


def test_a_dimension_may_be_named_with_a_word_of_python(tmp_path):
    compiled = load(model(tmp_path, ROWS, "y = Relu(x)"), dynamic=(DynamicAxis("x", 1, "in"),)).check()
    assert compiled(random(1, 7, 4))[0].shape == (1, 7, 4)


def test_a_dimension_that_the_model_fixes_is_refused_only_if_asked_for(tmp_path):
    path = model(tmp_path, ROWS, "y = Reshape(x, shape)", shape=np.array([0, 3, 8]))
    assert shapes_of(load(path)) == [("batch", "6", "4")]
    with pytest.raises(StageError, match=r"onnx.Reshape \(y\) fixes the dimension 'length' at 6"):
        load(path, dynamic=(DynamicAxis("x", 1, "length"),))


def test_an_op_that_needs_a_static_size_says_how_to_pin_it(tmp_path):
    path = model(tmp_path, IMAGE, 'y = Resize(x, "", scales)', scales=np.float32([1, 1, 0.7, 1]))
    with pytest.raises(
        StageError, match=r"onnx.Resize \(y\) needs a static size for the dimension 'h'; to pin it, give"
    ):
        load(path)
    with pytest.raises(StageError, match="""dimension 'rows'; to pin it, write "_" in its place"""):
        load(path, dynamic=(DynamicAxis("x", 2, "rows"),))
    np.savez(tmp_path / "given.npz", random(1, 2, 10, 3))
    assert shapes_of(load(path, examples=str(tmp_path / "given.npz"))) == [("batch", "2", "10", "w")]


@pytest.mark.slow
def test_the_python_call_takes_examples_by_position(tmp_path):
    program = dawn_dist.compile(model(tmp_path, f"{ROWS}, float[4] b", "y = Sub(x, b)"), (random(2, 3, 4), random(4)))
    np.testing.assert_array_equal(program(random(1, 9, 4), random(4)), random(1, 9, 4) - random(4))


def test_non_zero_of_a_large_constant_has_a_static_size(tmp_path):
    nodes = "f = ConstantOfShape<value = int64[1] {1}>(size) \n a = NonZero(f) \n b = NonZero(w) \n y = Neg(x)"
    path = model(tmp_path, "float[1] x", nodes, outputs="float[] y, int64[] a, int64[] b", size=np.array([100]),
                 w=np.eye(70, dtype=np.float32))  # fmt: skip
    loaded = load(path)
    assert [spec.shape for spec in loaded.imported.signature.outputs] == [(1,), (1, 100), (2, 70)]
    loaded.check()


def test_only_onnx_calls_a_node_malformed(tmp_path, monkeypatch):
    with pytest.raises(StageError, match=r"onnx.MatMul \(y\): it is malformed: .*input size 1"):
        load(model(tmp_path, ROWS, "y = MatMul(x)"))
    path = model(tmp_path, ROWS, "y = Relu(x)")
    onnx.checker.check_node(onnx.load(path).graph.node[0])
    monkeypatch.setitem(RULES, "Relu", lambda node, x: x.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        load(path)
