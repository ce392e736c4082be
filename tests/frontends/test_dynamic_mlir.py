"""A `?` in a file of MLIR is a dimension of the program. Each answer is held to numpy's."""

import jax
import numpy as np
import pytest
import torch
from jax import export
from torch_mlir import fx

from dawn_dist.errors import StageError
from dawn_dist.frontends.sources import DynamicAxis, Input
from dawn_dist.plan.model import DType
from tests.compiling import HERE, VENDORS
from tests.frontends.test_mlir import LAYERS, WEIGHT, saved
from tests.importing import from_file

RANDOM = np.random.default_rng(0)
DYNAMIC = {
    name: text.replace("2x4", "?x4").replace("2x8", "?x8").replace("[2,", "[?,") for name, text in LAYERS.items()
}
DYNAMIC["linalg"] = DYNAMIC["linalg"].replace(
    "%zero = arith.constant dense<0.0> : tensor<?x8xf32>",
    """%first = arith.constant 0 : index
  %rows = tensor.dim %x, %first : tensor<?x4xf32>
  %nothing = arith.constant 0.0 : f32
  %zero = tensor.splat %nothing[%rows] : tensor<?x8xf32>""",
)
PRODUCT = """
func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>, %c: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x?xf32>) outs(%c : tensor<?x?xf32>) -> tensor<?x?xf32>
  %1 = linalg.softmax dimension(1) ins(%0 : tensor<?x?xf32>) outs(%c : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}"""
WINDOWS = """
func.func @main(%x: tensor<?xf32>, %taps: tensor<3xf32>, %y: tensor<?xf32>) -> (tensor<?xf32>, tensor<4xf32>) {
  %0 = linalg.conv_1d ins(%x, %taps : tensor<?xf32>, tensor<3xf32>) outs(%y : tensor<?xf32>) -> tensor<?xf32>
  %1 = tensor.extract_slice %x[5][4][2] : tensor<?xf32> to tensor<4xf32>
  return %0, %1 : tensor<?xf32>, tensor<4xf32>
}"""
SUM = """
func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = ADD %a, %b : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}"""


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def shapes(specs):
    return str([spec.shape for spec in specs])


@pytest.mark.parametrize("chip", [HERE, *(pytest.param(chip, marks=pytest.mark.slow) for chip in VENDORS)])
@pytest.mark.parametrize("dialect", DYNAMIC)
def test_a_layer_takes_any_batch(tmp_path, dialect, chip):
    model = from_file(saved(tmp_path, DYNAMIC[dialect]))
    assert {example.inputs[0].shape[0] for example in model.reference.examples} >= {1, 3, 5}
    compiled = model.verify(chip)
    assert [kind for kind, _ in compiled.launched] == ["contraction"]
    for rows in (1, 2, 129):
        np.testing.assert_allclose(compiled(x := normal(rows, 4))[0], np.tanh(x @ WEIGHT), atol=1e-5)


def test_sizes_that_ops_tie_together_are_one_dimension(tmp_path):
    model = from_file(saved(tmp_path, PRODUCT), dynamic=(DynamicAxis("arg1", 0, "depth"),))
    assert shapes(model.signature.inputs) == "[(arg0_0, depth), (depth, arg1_1), (arg0_0, arg1_1)]"
    compiled = model.verify()
    a, b, c = normal(9, 33), normal(33, 70), normal(9, 70)
    np.testing.assert_allclose(compiled(a, b, c)[0], jax.nn.softmax(a @ b + c), atol=1e-5)
    with pytest.raises(ValueError, match="has size 32, but must be depth, which is 33"):
        compiled(a, b[1:], c)


def test_what_is_no_equality_is_checked_at_each_call(tmp_path):
    compiled = from_file(saved(tmp_path, WINDOWS)).verify()
    x, taps, y = normal(12), normal(3), normal(10)
    for got, wanted in zip(compiled(x, taps, y), (np.correlate(x, taps) + y, x[5::2]), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    with pytest.raises(ValueError, match=r"arg0_0 = 12, arg2_0 = 11: it needs arg2_0 \+ 2 elements.*linalg.conv_1d"):
        compiled(x, taps, normal(11))
    with pytest.raises(ValueError, match=r"'arg0_0' is 11 .* at least 12"):
        compiled(x[1:], taps, y[1:])


@pytest.mark.parametrize("add", ["tosa.add", pytest.param("chlo.broadcast_add", marks=pytest.mark.slow)])
def test_a_size_is_stretched_from_one_only_if_it_has_its_own_name(tmp_path, add):
    named = (DynamicAxis("arg0", 0, "some"), DynamicAxis("arg1", 0, "others"))
    compiled = from_file(saved(tmp_path, SUM.replace("ADD", add)), dynamic=named).verify()
    for rows in ((1, 7), (7, 1), (7, 7)):
        a, b = (normal(count, 5) for count in rows)
        np.testing.assert_array_equal(compiled(a, b)[0], a + b)
    with pytest.raises(ValueError, match=r"others = 7, some = 2: sizes that are broadcast together must be equal"):
        compiled(a[:2], b)
    with pytest.raises(ValueError, match="has size 1, but must be arg0_1"):
        compiled(a, normal(7, 1))


def test_what_jax_exports_keeps_its_assertions(tmp_path):
    function = jax.jit(lambda x, y: (x.reshape(-1, 2, 4).sum(1) + y) @ WEIGHT)
    (half,) = export.symbolic_shape("n", constraints=["n >= 3"])
    exported = export.export(function)(*(jax.ShapeDtypeStruct((rows, 4), np.float32) for rows in (2 * half, half)))
    model = from_file(saved(tmp_path, exported.mlir_module_serialized, "net.mlirbc"))
    compiled, x, y = model.verify(), normal(18, 4), normal(9, 4)
    assert len(model.signature.dimensions) == 1
    np.testing.assert_allclose(compiled(x, y)[0], (x[::2] + x[1::2] + y) @ WEIGHT, atol=1e-5)
    for rows, message in (((17, 9), "size 17"), ((18, 8), "size 8"), ((4, 2), "at least 3")):
        with pytest.raises(ValueError, match=message):
            compiled(*(normal(count, 4) for count in rows))


class Choosy(torch.nn.Module):
    def forward(self, x, y, z):
        is_usual = 4 <= x.shape[0] <= 9 and y.shape == x.shape and z.shape[0] % 2 == 1
        return (x + 1, y + 1, z + 1) if is_usual else (-x, -y, -z)


def test_what_pytorch_exports_keeps_the_ranges_and_relations_of_its_sizes(tmp_path):
    rows, half = torch.export.Dim("rows", min=4, max=9), torch.export.Dim("half")
    example, dynamic = (torch.ones(5), torch.ones(5), torch.ones(7)), ({0: rows}, {0: rows}, {0: 2 * half + 1})
    exported = fx.export_and_import(Choosy(), *example, dynamic_shapes=dynamic, import_symbolic_shape_expressions=True)
    compiled = from_file(path := saved(tmp_path, str(exported))).verify()
    for sizes in ((4, 4, 3), (9, 9, 41)):
        arrays = list(map(normal, sizes))
        for got, wanted in zip(compiled(*arrays), Choosy()(*arrays), strict=True):
            np.testing.assert_array_equal(got, wanted)
    for sizes, message in {
        (3, 3, 7): "at least 4",
        (10, 10, 7): "at most 9",
        (5, 6, 7): "size 6",
        (5, 5, 8): "8",
    }.items():
        with pytest.raises(ValueError, match=message):
            compiled(*map(normal, sizes))

    def pinned(*sizes):
        return from_file(path, inputs=tuple(Input(f"arg{n}", DType.F32, (size,)) for n, size in enumerate(sizes)))

    pinned(6, 6, 5).verify()
    with pytest.raises(StageError, match=r"example inputs fail in runtime.assert.*net.mlir:3"):
        pinned(10, 10, 5).verify()


ATTENTION = """
func.func @main(%q: TYPE, %k: TYPE, %v: TYPE) -> TYPE {
  %none = torch.constant.none
  %zero = torch.constant.float 0.0
  %no = torch.constant.bool false
  %0 = torch.aten.scaled_dot_product_attention %q, %k, %v, %none, %zero, %no, %none, %no
    : TYPE, TYPE, TYPE, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> TYPE
  return %0 : TYPE
}""".replace("TYPE", "!torch.vtensor<[?,2,?,8],f32>")


@pytest.mark.slow
def test_attention_keeps_its_queries_and_keys_apart(tmp_path):
    model = from_file(path := saved(tmp_path, ATTENTION))
    assert [str(spec.shape[2]) for spec in model.signature.inputs] == ["arg0_2", "arg1_2", "arg1_2"]
    compiled, (query, key, value) = model.verify(), (normal(2, 2, length, 8) for length in (5, 70, 70))
    assert [kind for kind, _ in compiled.launched if kind != "elementwise"] == ["attention"]
    wanted = jax.nn.softmax(query @ key.swapaxes(2, 3) / 8**0.5) @ value
    np.testing.assert_allclose(compiled(query, key, value)[0], wanted, atol=1e-5)
    from_file(path, inputs=tuple(Input(f"arg{n}", DType.F32, (3, 2, 4, 8)) for n in range(3))).verify()


def test_an_example_fixes_the_sizes_that_have_no_name(tmp_path):
    path, given = saved(tmp_path, SUM.replace("ADD", "tosa.add")), (Input("arg0", DType.F32, (2, 6)),)
    model = from_file(path, inputs=given, dynamic=(DynamicAxis("arg0", 0, "rows"),))
    assert shapes(model.signature.inputs) == "[(rows, 6), (rows, 6)]"
    assert model.signature.dimensions[0].example == 2


DATA = """
func.func @main(%x: tensor<?xf32>, %n: tensor<1xi32>) -> tensor<?xf32> {
  %0 = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}"""
FACTOR = """
func.func @main(%x: tensor<?x2x2xf32>) -> tensor<?x2x2xf32> {
  %0 = stablehlo.cholesky %x : tensor<?x2x2xf32>
  return %0 : tensor<?x2x2xf32>
}"""
DEPTH = {"dynamic": (DynamicAxis("arg0", 1, "depth"),)}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (DYNAMIC["tosa"], DEPTH, r"'depth' is axis 1 of arg0, and the file has no `\?` there"),
        (PRODUCT, {**DEPTH, "inputs": (Input("arg1", DType.F32, (4, 5)),)}, "fixes the dimension 'depth' at 4"),
        (WINDOWS, {"dynamic": (DynamicAxis("arg0", 0, "n"),), "inputs": (Input("arg0", DType.F32, (5,)),)}, "n = 5"),
        (DATA, {}, r"net.mlir:3\): the size of the result of stablehlo.dynamic_iota depends on data"),
        (FACTOR, {}, "stablehlo.cholesky can be lowered only at a static size; to pin"),
    ],
    ids=range(5),
)
def test_what_cannot_be_dynamic_is_refused(tmp_path, text, options, message):
    with pytest.raises(StageError, match=message):
        from_file(saved(tmp_path, text), **options)
