"""Files of MLIR in each dialect and form. Each answer is held to numpy's or PyTorch's as well as to the reference."""

import io

import numpy as np
import pytest
import torch
from torch_mlir import fx
from torch_mlir._mlir_libs import _stablehlo

import dawn_dist
from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.frontends.sources import UNFUSED, Input
from dawn_dist.ir.mlir import modules
from dawn_dist.plan.model import DType
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import STAGES
from tests.importing import from_file

WEIGHT = np.arange(32, dtype=np.float32).reshape(4, 8) / 8 - 2
STABLEHLO = """
func.func @main(%x: tensor<2x4xf32>) -> tensor<2x8xf32> {
  %w = stablehlo.constant dense<WEIGHT> : tensor<4x8xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
    : (tensor<2x4xf32>, tensor<4x8xf32>) -> tensor<2x8xf32>
  %1 = call @activate(%0) : (tensor<2x8xf32>) -> tensor<2x8xf32>
  return %1 : tensor<2x8xf32>
}
func.func private @activate(%x: tensor<2x8xf32>) -> tensor<2x8xf32> {
  %0 = stablehlo.tanh %x : tensor<2x8xf32>
  return %0 : tensor<2x8xf32>
}
"""
TOSA = """
func.func @main(%x: tensor<2x4xf32>) -> tensor<2x8xf32> {
  %w = "tosa.const"() <{values = dense<[WEIGHT]> : tensor<1x4x8xf32>}> : () -> tensor<1x4x8xf32>
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %in = tosa.const_shape {values = dense<[1, -1, 4]> : tensor<3xindex>} : () -> !tosa.shape<3>
  %out = tosa.const_shape {values = dense<[-1, 8]> : tensor<2xindex>} : () -> !tosa.shape<2>
  %0 = tosa.reshape %x, %in : (tensor<2x4xf32>, !tosa.shape<3>) -> tensor<1x2x4xf32>
  %1 = tosa.matmul %0, %w, %zero, %zero
    : (tensor<1x2x4xf32>, tensor<1x4x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<1x2x8xf32>
  %2 = tosa.reshape %1, %out : (tensor<1x2x8xf32>, !tosa.shape<2>) -> tensor<2x8xf32>
  %3 = tosa.tanh %2 : (tensor<2x8xf32>) -> tensor<2x8xf32>
  return %3 : tensor<2x8xf32>
}
"""
LINALG = """
func.func @forward(%x: tensor<2x4xf32>) -> tensor<2x8xf32> {
  %w = arith.constant dense_resource<weight> : tensor<4x8xf32>
  %zero = arith.constant dense<0.0> : tensor<2x8xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<2x4xf32>, tensor<4x8xf32>) outs(%zero : tensor<2x8xf32>) -> tensor<2x8xf32>
  %1 = math.tanh %0 : tensor<2x8xf32>
  return %1 : tensor<2x8xf32>
}
{-# dialect_resources: { builtin: { weight: "0x04000000BYTES" } } #-}
"""
TORCH = """
func.func @main(%x: !torch.vtensor<[2,4],f32>) -> !torch.vtensor<[2,8],f32> {
  %w = torch.vtensor.literal(dense<WEIGHT> : tensor<4x8xf32>) : !torch.vtensor<[4,8],f32>
  %0 = torch.aten.mm %x, %w : !torch.vtensor<[2,4],f32>, !torch.vtensor<[4,8],f32> -> !torch.vtensor<[2,8],f32>
  %1 = torch.aten.tanh %0 : !torch.vtensor<[2,8],f32> -> !torch.vtensor<[2,8],f32>
  return %1 : !torch.vtensor<[2,8],f32>
}
"""
LAYERS = {
    name: text.replace("WEIGHT", str(WEIGHT.tolist())).replace("BYTES", WEIGHT.tobytes().hex())
    for name, text in {"stablehlo": STABLEHLO, "tosa": TOSA, "linalg": LINALG, "torch": TORCH}.items()
}


def saved(folder, content, name="net.mlir"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def bytecode(text):
    with modules.context():
        modules.parse(text).operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


def portable(text):
    with modules.context():
        return _stablehlo.serialize_portable_artifact(modules.parse(text), _stablehlo.get_minimum_version())


def check_layer(model):
    (x,), (answer,) = model.example
    np.testing.assert_allclose(answer, np.tanh(x @ WEIGHT), atol=1e-5)
    return model.verify()


@pytest.mark.parametrize("dialect", LAYERS)
def test_a_layer_is_verified_with_its_weight_outside_the_ir(tmp_path, dialect):
    model = from_file(path := saved(tmp_path, LAYERS[dialect]))
    assert [kind for kind, _ in check_layer(model).launched] == ["contraction"]
    assert [spec.shape[-2:] for spec in model.signature.weights] == [(4, 8)]
    assert ("XLA" if dialect == "stablehlo" else "the unfused general path") in model.reference.framework
    line = next(number for number, text in enumerate(LAYERS[dialect].splitlines(), 1) if ".tanh" in text)
    assert (model.ops[-1].kind.rpartition(".")[2], model.ops[-1].source) == ("tanh", f"{path}:{line}")


@pytest.mark.parametrize(("dialect", "form"), [("stablehlo", bytecode), ("stablehlo", portable), ("linalg", bytecode)])
def test_binary_forms_are_read_and_a_truncated_one_is_named(tmp_path, dialect, form):
    data = form(LAYERS[dialect])
    check_layer(from_file(saved(tmp_path, data, "net.mlirbc")))
    with pytest.raises(StageError, match="cut short"):
        from_file(saved(tmp_path, data[: len(data) // 2], "net.mlirbc"))


@pytest.mark.parametrize("dialect", ["stablehlo", "tosa", "torch"])
def test_inputs_alone_fix_the_dynamic_sizes(tmp_path, dialect):
    path = saved(tmp_path, LAYERS[dialect].replace("2x4", "?x4").replace("2x8", "?x8").replace("[2,", "[?,"))
    model = from_file(path, inputs=(Input("arg0", DType.F32, (3, 4)),))
    assert model.signature.outputs[0].shape == (3, 8)
    check_layer(model)


@pytest.mark.parametrize("dialect", ["stablehlo", "torch"])
def test_bfloat16_crosses_the_border_as_float32(tmp_path, dialect):
    model = from_file(saved(tmp_path, LAYERS[dialect].replace("f32", "bf16")))
    assert (model.reference.dtype, model.signature.weights[0].dtype) == (DType.BF16, DType.BF16)
    check_layer(model)


def test_expected_outputs_take_the_place_of_the_general_path(tmp_path):
    path, x = saved(tmp_path, LAYERS["stablehlo"]), np.ones((2, 4), np.float32)
    np.savez(tmp_path / "net.npz", x, output0=np.tanh(x @ WEIGHT))
    assert from_file(path, examples=str(tmp_path / "net.npz")).reference.framework == "the outputs in net.npz"
    np.testing.assert_allclose(dawn_dist.compile(path)(2 * x), np.tanh(2 * x @ WEIGHT), atol=1e-6)
    np.savez(tmp_path / "net.npz", x, output0=x @ WEIGHT)
    with pytest.raises(AssertionError, match=r"differs from the outputs in net\.npz"):
        from_file(path, examples=str(tmp_path / "net.npz")).verify()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.LayerNorm(8)

    def forward(self, x):
        x = torch.max_pool2d(self.convolution(x).relu(), 2)
        x = self.norm(x.flatten(2).transpose(1, 2))[None]
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).mean(2)


@pytest.mark.parametrize("dialect", ["torch", "tosa"])
def test_what_torch_mlir_exports_is_verified(tmp_path, dialect):
    network = Network().eval()
    text = str(fx.export_and_import(network, torch.ones(2, 3, 6, 6), output_type=dialect))
    model = from_file(saved(tmp_path, text))
    (x,), (answer,) = model.example
    np.testing.assert_allclose(answer, network(torch.tensor(x)).detach(), atol=1e-4)
    model.verify()


def test_stablehlos_own_ops_solve_a_system(tmp_path):
    text = """
    func.func @main(%a: tensor<4x4xf32>, %b: tensor<2x4xf32>) -> tensor<2x4xf32> {
      %u = stablehlo.cholesky %a : tensor<4x4xf32>
      %x = "stablehlo.triangular_solve"(%u, %b) {left_side = false, lower = false, unit_diagonal = false,
        transpose_a = #stablehlo<transpose TRANSPOSE>} : (tensor<4x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
      return %x : tensor<2x4xf32>
    }"""
    a, b = WEIGHT @ WEIGHT.T + np.eye(4, dtype=np.float32), WEIGHT[:2, :4]
    np.savez(tmp_path / "net.npz", a, b, output0=b @ np.linalg.inv(np.linalg.cholesky(a)))
    from_file(saved(tmp_path, text), examples=str(tmp_path / "net.npz")).verify()


@pytest.mark.parametrize("result", ["3x1x4", "3x4"])
def test_a_gather_of_the_tensor_dialect_is_taken(tmp_path, result):
    text = """
    func.func @main(%x: tensor<10x4xf32>, %rows: tensor<3x1xi64>) -> tensor<3x1x4xf32> {
      %0 = tensor.gather %x[%rows] gather_dims([0]) : (tensor<10x4xf32>, tensor<3x1xi64>) -> tensor<3x1x4xf32>
      return %0 : tensor<3x1x4xf32>
    }"""
    model = from_file(saved(tmp_path, text.replace("3x1x4", result)))
    (x, rows), (answer,) = model.example
    np.testing.assert_array_equal(answer, x[rows].reshape(answer.shape))
    model.verify()


def test_all_missing_ops_are_named_at_once(tmp_path):
    text = """
    func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
      %0 = stablehlo.custom_call @mine(%x) : (tensor<4x4xf32>) -> tensor<4x4xf32>
      %1 = "stablehlo.collective_broadcast"(%0) {replica_groups = dense<0> : tensor<1x1xi64>}
        : (tensor<4x4xf32>) -> tensor<4x4xf32>
      return %1 : tensor<4x4xf32>
    }"""
    with pytest.raises(UnsupportedError) as raised:
        from_file(saved(tmp_path, text)).verify()
    assert (raised.value.missing, raised.value.op) == (
        ("stablehlo.custom_call@mine", "stablehlo.collective_broadcast"),
        1,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAYERS["stablehlo"][:400], "is not valid MLIR: line "),
        ("module {}", "one public function"),
        ("func.func @main(%x: f32) -> f32 { return %x : f32 }", "arg0 has the type f32"),
        ("func.func @main() { return }", "returns no tensor"),
        ("func.func @main() { call @main() : () -> () \n return }", "calls itself"),
        ('func.func @main() { "tf.NoOp"() : () -> () \n return }', "unsupported op tf.NoOp"),
        (LAYERS["linalg"].partition("{-#")[0], "is not in the file"),
    ],
    ids=range(7),
)
def test_what_is_no_model_is_refused(tmp_path, text, message):
    with pytest.raises(StageError, match=message):
        from_file(saved(tmp_path, text))


def test_only_an_import_of_mlir_depends_on_the_code_of_its_reference():
    def reached(kind):
        return code.current().reach(*keys.reach(STAGES["import"], Request({}, options={"kind": kind})))

    assert reached("mlir") >= code.current().reach(UNFUSED)
    assert "targets/common/general.py" not in reached("python")
