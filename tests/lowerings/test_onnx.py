"""ONNX's ops against ONNX Runtime, in the forms that the standard's own node tests leave out."""

import numpy as np
import pytest

from dawn_dist.runtime.errors import KernelError
from tests.compiling import HERE, VENDORS
from tests.onnx_models import load, random, save

IMAGE, SEQUENCE = "float[2,4,7,6] x", "float[5,3,4] x"
FLAG = "s = ReduceSum<keepdims = 0>(x) \n c = Greater(s, zero)"
ZERO = np.float32(0)


def ints(*numbers):
    return np.array(numbers, np.int64)


def case(name, inputs, nodes, opset=17, outputs="float[] y", **weights):
    return pytest.param(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, weights, id=name)


def recurrent(op, gates, attributes):
    nodes = f'y, h = {op}<hidden_size = 6, direction = "bidirectional", {attributes}>(x, w, r, b, lengths, start)'
    weights = {"w": random(2, 6 * gates, 4), "r": random(2, 6 * gates, 6), "b": random(2, 12 * gates)}
    given = {"lengths": np.array([5, 2, 3], np.int32), "start": random(2, 3, 6)}
    return case(op, SEQUENCE, nodes, outputs="float[] y, float[] h", **weights, **given)


CASES = [
    case("grouped-conv", IMAGE,
         "y = Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, w, b)",
         w=random(6, 2, 3, 2), b=random(6)),
    case("depthwise-conv", IMAGE, 'y = Conv<group = 4, auto_pad = "SAME_LOWER">(x, w)', 7, w=random(4, 1, 2, 3)),
    case("transposed-conv", IMAGE,
         "y = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 3, 1], output_padding = [1, 0]>(x, w, b)",
         w=random(4, 3, 3, 2), b=random(6)),
    case("pool-with-indices", IMAGE, "y, i = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], "
         "ceil_mode = 1, storage_order = 1>(x)", outputs="float[] y, int64[] i"),
    case("average-pool", IMAGE, "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
         "ceil_mode = 1, count_include_pad = 1>(x)", 19),
    case("region-pool", IMAGE, "y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, r)",
         r=np.float32([[1, 0, 1, 9, 11], [0, 7, 9, 30, 30]])),
    case("region-align", IMAGE, "y = RoiAlign<output_height = 2, output_width = 3>(x, r, i)",
         r=np.float32([[0, 1, 4.5, 6], [-3, 2, 9, 3]]), i=ints(1, 0)),
    case("old-softmax", IMAGE, "y = Softmax<axis = 2>(x)", 11),
    case("old-attributes", IMAGE, "s = Slice<starts = [1], ends = [99], axes = [2]>(x) \n c = Clip<min = -0.5>(s)\n"
         'p = Pad<pads = [0, 0, 2, -1, 0, 0, 3, 2], mode = "reflect">(c) \n'
         'y = Upsample<scales = [1., 1., 2., 3.]>(p)', 7),
    case("old-resize", IMAGE, 'y = Resize<mode = "linear">(x, scales)', 10, scales=np.float32([1, 1, 1.5, 0.7])),
    case("nearest-resize", IMAGE, 'y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
         '(x, "", "", sizes)', sizes=ints(2, 4, 17, 14)),
    case("top-k-and-scatter", SEQUENCE, 'v, i = TopK<axis = 0>(x, k) \n a = CumSum<reverse = 1>(v, axis) \n'
         'y = ScatterElements<reduction = "add">(x, i, a)', k=ints(3), axis=np.int64(-1)),
    case("sequences", SEQUENCE, "s = SplitToSequence(x, two) \n a = SequenceAt(s, two) \n t = SequenceInsert(s, a)\n"
         "y = ConcatFromSequence<axis = 0>(t)", two=np.int64(2)),
    case("half", "float16[3,40] x", "p = MatMul(x, w) \n y = Softmax(p)", outputs="float16[] y",
         w=random(40, 9).astype(np.float16) / 8),
    recurrent("RNN", 1, 'activations = ["LeakyRelu", "Tanh"], activation_alpha = [0.3]'),
    recurrent("GRU", 3, "linear_before_reset = 1"),
    recurrent("LSTM", 4, "clip = 2.0"),
    case("long-lstm", "float[300,1,4] x", "y = LSTM<hidden_size = 3>(x, w, r)", w=random(1, 12, 4), r=random(1, 12, 3)),
    case("if", SEQUENCE, FLAG + """
        y = If(c)<then_branch = a() => (float[] t) { t = MatMul(x, w) },
                  else_branch = b() => (float[] e) { j = Concat<axis = 2>(x, x) \n m = Pad(j, pads) \n e = Exp(m) }>""",
         zero=ZERO, w=random(4, 9), pads=ints(0, 0, 1, 0, 0, 0)),
    case("while", SEQUENCE, """y = Loop("", yes, x)<body = b(int64 i, bool c, float[5,3,4] v) =>
        (bool go, float[] next) {
        next = Add(v, v) \n top = ReduceMax<keepdims = 0>(next) \n go = Less(top, limit) }>""",
         yes=np.bool_(True), limit=np.float32(100)),
    case("counted-loop", SEQUENCE, """z, y = Loop(n, "", start)<body = b(int64 i, bool c, float[3,4] v) =>
        (bool go, float[] next, float[] out) { go = Identity(c) \n row = Gather(x, i) \n next = Add(v, row)
        out = Tanh(next) }>""", n=np.int64(5), start=random(3, 4)),
    case("scan", "float[2,260] x", """z, y = Scan(start, x)<num_scan_inputs = 1, scan_input_axes = [1],
        scan_input_directions = [1], scan_output_axes = [1],
        body = b(float[2] v, float[2] e) => (float[2] next, float[2] out) {
        next = Max(v, e) \n out = Sub(next, e) }>""", start=random(2)),
]  # fmt: skip


@pytest.mark.parametrize(("text", "opset", "weights"), CASES)
def test_it_matches_onnx_runtime(tmp_path, text, opset, weights):
    load(save(tmp_path, text, opset, **weights)).check()


def test_an_index_out_of_range_is_a_fault(tmp_path):
    compiled = load(save(tmp_path, "(int64[2] i) => (float[] y) { y = Gather(w, i) }", w=random(5, 3))).check()
    np.testing.assert_array_equal(compiled(ints(-1, -5))[0], random(5, 3)[[4, 0]])
    with pytest.raises(KernelError, match="index"):
        compiled(ints(0, 5))


@pytest.mark.parametrize(
    "node", ["ReverseSequence<time_axis = 0, batch_axis = 1>(x, n)", 'RNN<hidden_size = 3>(x, w, r, "", m)']
)
def test_a_sequence_length_out_of_range_is_a_fault(tmp_path, node):
    nodes = f"n = Add(extra, lengths) \n m = Cast<to = 6>(n) \n y = {node}"
    weights = {"w": random(1, 3, 4), "r": random(1, 3, 3), "lengths": ints(0, 1)}
    path = save(tmp_path, f"(float[300,2,4] x, int64[2] extra) => (float[] y) {{ {nodes} }}", **weights)
    compiled = load(path).check()
    for extra in (-1, 300):
        with pytest.raises(KernelError):
            compiled(random(300, 2, 4), ints(extra, extra))


def test_the_mean_of_large_integers_does_not_wrap(tmp_path):
    compiled = load(save(tmp_path, "(int32[2] x) => (int32[] y) { y = ReduceMean(x) }")).check()
    assert compiled(np.full(2, 1 << 30, np.int32))[0] == 1 << 30


@pytest.mark.parametrize("chip", [HERE, *VENDORS])
def test_a_transformer_layer_takes_the_tuned_kernels(tmp_path, chip):
    text = """(float[1,8,32] x, float[1,1,1,8] bias) => (float[] y) {
        n = LayerNormalization(x, gain, shift) \n p = MatMul(n, w) \n b = Add(p, shift) \n s = Reshape(b, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(s) \n k = Transpose<perm = [0, 2, 3, 1]>(s)
        scores = MatMul(q, k) \n scaled = Div(scores, root) \n masked = Add(scaled, bias) \n weights = Softmax(masked)
        mixed = MatMul(weights, q) \n t = Transpose<perm = [0, 2, 1, 3]>(mixed) \n joined = Reshape(t, flat)
        o = MatMul(joined, w) \n g = Gelu(o) \n y = Add(g, x) }"""
    weights = {"gain": random(32), "shift": random(32), "w": random(32, 32) / 8, "root": np.float32(4)}
    compiled = load(save(tmp_path, text, 20, heads=ints(1, 8, 2, 16), flat=ints(1, 8, 32), **weights)).check(chip)
    assert [kind for kind, _ in compiled.launched] == ["reduction", "contraction", "attention", "contraction"]
