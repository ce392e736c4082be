"""What is past a limit is refused in words that give the limit."""

from pathlib import Path

import onnx
import pytest

import dawn_dist
from dawn_dist.errors import StageError, UsageError
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.ir.mlir import modules, user_ir
from dawn_dist.plan import limits, shapes
from tests import onnx_models

MODEL = '[models.{name}]\nsource = "hf:a/b"\n'
ONE = MODEL.format(name="one")


def models(count):
    return "".join(MODEL.format(name=number) for number in range(count))


ZOOS = {
    "bytes": (lambda: ONE + "#" * limits.ZOO_BYTES, "limit of 8 MiB"),
    "models": (lambda: models(limits.MODELS + 1), "limit for one run is 50,000"),
    "name": (lambda: MODEL.format(name="n" * 256), r"zoo.toml:1: .* 1 to 255"),
    "lists": (lambda: f"{ONE}targets = {'[' * 40}{']' * 40}", "zoo.toml:3: .* more than 32 deep"),
    "endless lists": (lambda: f"{ONE}targets = {'[' * 100_000}", "more than 32 deep"),
    "dots": (lambda: f"{ONE}{'a.' * 1_000_000}a = 1", "zoo.toml:3: .* more than 32 deep"),
    "axes": (lambda: f'{ONE}inputs.x = "{"1x" * 33}f32"', "zoo.toml:3: .* 33 axes, and the limit is 32"),
    "elements": (lambda: f'{ONE}inputs.x = "{2**40}x2xf32"', "zoo.toml:3: .* limit is 1,099,511,627,776 elements"),
}


@pytest.mark.parametrize("name", ZOOS)
def test_a_zoo_past_a_limit(tmp_path, name):
    text, message = ZOOS[name]
    (tmp_path / "zoo.toml").write_text(text())
    with pytest.raises(UsageError, match=message):
        read_models(["zoo.toml"], base=tmp_path)


def test_a_zoo_at_the_limits_is_read(tmp_path):
    largest = MODEL.format(name="n" * 255) + f'inputs.x = "{"1x" * 31}{2**40}xf32"\n'
    (tmp_path / "zoo.toml").write_text(models(limits.MODELS - 1) + largest)
    assert len(read_models(["zoo.toml"], base=tmp_path)) == limits.MODELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("module {" * 100_000 + "}" * 100_000, "nested 100,000 deep, and the limit is 1,000"),
        (f"module attributes {{a.b = {'[' * 1_000}{']' * 1_000}}} {{}}", "nested 1,001 deep"),
        (f"func.func @f(%x: tensor<{2**40}x2xf32>) {{ return }}", "line 1 has the shape"),
        (f"func.func @f(%x: tensor<{'1x' * 33}f32>) {{ return }}", "33 axes"),
    ],
    ids=["regions", "attributes", "elements", "axes"],
)
def test_ir_past_a_limit(text, message):
    with modules.context(), pytest.raises(StageError, match=message):
        user_ir.parse(text)


def test_brackets_in_strings_and_comments_are_no_nesting():
    with modules.context():
        module = user_ir.parse(f'// {"(" * 2_000}\nmodule attributes {{a.b = "{"[" * 2_000}"}} {{}}')
        assert len(module.operation.attributes["a.b"].value) == 2_000


def test_a_file_of_mlir_is_refused_by_its_size(tmp_path):
    with (tmp_path / "vast.mlir").open("wb") as file:
        file.write(b"module {}\n" * 1_000)
        file.truncate(limits.MLIR_FILE_BYTES + 1)
    with pytest.raises(dawn_dist.CompileError, match="limit of 8,192 MiB"):
        dawn_dist.compile(tmp_path / "vast.mlir")


def test_functions_that_expand_past_the_limit_are_refused_unexpanded(tmp_path):
    opsets = 'opset_import: ["": 20, "own": 1]'
    text = f"<ir_version: 9, {opsets}> g (float[3] x) => (float[3] y) {{ y = own.f12(x) }}"
    for level in range(13):
        op = f"own.f{level - 1}" if level else "Sin"
        text += f'<domain: "own", {opsets}> f{level} (x) => (y) {{ a = {op}(x) b = {op}(a) y = {op}(b) }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "nested.onnx")
    with pytest.raises(dawn_dist.CompileError, match=f"{sum(3**n for n in range(14)):,} nodes, and the limit is"):
        dawn_dist.compile(tmp_path / "nested.onnx")


@pytest.mark.parametrize(("size", "message"), [(2**41, "the limit is"), (2**39, "too large for this machine")])
def test_an_input_that_a_file_declares_is_refused_before_it_is_made(tmp_path, size, message):
    onnx_models.save(tmp_path, f"(float[{size}] x) => (float[{size}] y) {{ y = Relu(x) }}")
    with pytest.raises(dawn_dist.CompileError, match=message):
        dawn_dist.compile(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "text",
    ["*".join(f"(a{n} + b{n})" for n in range(40)), "*".join(["9999999999"] * 40), "n" + " " * 1_000_000],
    ids=["terms", "bits", "characters"],
)
def test_a_shape_expression_past_a_limit(text):
    with pytest.raises(ValueError, match="within the limits"):
        shapes.parse(text)


def test_the_manual_gives_each_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    for name in filter(str.isupper, vars(limits)):
        value = getattr(limits, name)
        assert (f"{value >> 20:,} MiB" if name.endswith("BYTES") else f"{value:,}") in page, name
