"""Whatever a person types gives a value or a `UsageError` of one line."""

import json
import math
import re
import tomllib
from contextlib import suppress
from pathlib import Path

import jsonschema
import pytest
import tomli_w
from hypothesis import example, given
from hypothesis import strategies as st

from dawn_dist import quantities
from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import notation
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.frontends.sources import Input, Source
from dawn_dist.plan import shapes
from dawn_dist.plan.model import DType
from dawn_dist.targets import registry
from tests.fuzz.mutations import raw_texts, retyped, seeded, spoilt, texts

SCHEMA = jsonschema.Draft7Validator(json.loads((Path(__file__).parents[2] / "docs/zoo.schema.json").read_text()))
ZOO = """\
targets = ["cpu", "cuda:sm_90"]
plugins = ["ops.py"]

[defaults]
dtype = { cuda = "f16" }
time_limit = { import = "20m", verify = 90 }
memory_limit = "8GiB"

[models.text]
source = "hf:org/name@v1"
architecture = "BertModel"
inputs = { ids = "2x16xi64", mask = [2, 16, "i64"], scale = { shape = [1], dtype = "f32" } }
dynamic = { ids = ["_", "seq"] }
tile = [64, 64, 32]

[models.mine]
source = "ops.py:build"
examples = "inputs.npz"
tolerance = 1e-3

[models.file]
source = "net.onnx"

[[models.file.custom]]
target = "cuda"
kernel = "contraction"
tile = "64x64x32"
script = "net.onnx"
llvm.after.cse = ["sccp"]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    for name in ("ops.py", "inputs.npz", "net.onnx"):
        (folder / name).write_text("def build(): ...\n")
    return folder


def read_or_refuse(folder, text):
    (folder / "zoo.toml").write_text(text)
    try:
        models = read_models(["zoo.toml"], base=folder)
    except UsageError as error:
        message = str(error)
    else:
        SCHEMA.validate(tomllib.loads(text.replace("\r", "\n")))
        assert all(Source.from_options(model.source.to_options()) == model.source for model in models)
        return
    assert "\n" not in message
    assert re.match(r"zoo\.toml(:\d+: |: there is no model|: not valid TOML: Exceeds)", message)


@seeded
@given(text=retyped(ZOO, texts))
@example(text=ZOO)
@example(text=ZOO.replace("1e-3", "1" + "0" * 400))
@example(text=ZOO.replace("net.onnx", "a" * 300 + ".onnx"))
@example(text=ZOO.replace("net.onnx", "a\\u0000.onnx"))
def test_a_mistyped_zoo_is_refused_with_its_line_or_fits_the_schema(folder, text):
    read_or_refuse(folder, text)


@seeded
@given(tables=spoilt(tomllib.loads(ZOO)))
def test_so_is_a_zoo_with_a_wrong_value(folder, tables):
    read_or_refuse(folder, tomli_w.dumps(tables))


@seeded
@given(
    text=st.sampled_from(["hf:a/b@c", "hf:./x", "hf:a/b/c.onnx", "ops.py:build", "net.onnx", "*.onnx"]).flatmap(retyped)
)
def test_a_source_on_the_command_line_is_refused_or_can_be_stored(folder, text):
    if not re.match(r"[/~]|.*\.\.", text, re.DOTALL):  # Those would search folders that are not the test's.
        with suppress(UsageError):
            for model in read_models([text], base=folder):
                assert "".join([model.name, *model.source.to_options().values()]).encode()


@seeded
@given(st.lists(st.integers(1, 99), max_size=6), st.sampled_from(DType), st.sampled_from(["x", "X", " × ", ", ", "*"]))
@example([1, 3, 224, 224], DType.F32, ",")
def test_an_input_reads_back_however_its_sizes_are_joined(shape, dtype, cross):
    text = cross.join([*map(str, shape), dtype.long_name])
    assert notation.parse_input("x", text) == Input("x", dtype, tuple(shape))


@seeded
@given(retyped("1x128xi64"))
@example("1 128xi64")
def test_a_mistyped_input_is_refused_or_has_the_numbers_that_were_typed(text):
    with suppress(UsageError):
        shape = notation.parse_input("x", text).shape
        assert list(shape) == [int(digits) for digits in re.findall("[0-9]+", text)][: len(shape)]


@seeded
@given(st.sampled_from(registry.NAMES).flatmap(retyped))
def test_a_mistyped_target_is_refused_or_keeps_its_chip(text):
    with suppress(UsageError):
        name = registry.check(text)
        assert name in registry.NAMES
        assert re.findall("[0-9]", name) == re.findall("[0-9]", text)


@seeded
@given(st.sampled_from(["1.5h", "90", "512 MiB", "8gb"]).flatmap(retyped) | raw_texts)
def test_a_mistyped_quantity_is_refused_or_finite(text):
    for parse in (quantities.parse_seconds, quantities.parse_bytes):
        with suppress(UsageError):
            assert 0 <= parse(text) < math.inf


@seeded
@given(retyped("4*b*n - ((n + 1) // 2) + min(b, n % 3)", raw_texts | st.sampled_from(["**", "if", "max", "-", "0x"])))
@example("1if n else 2")
@example("9" * 4000 + "*" + "9" * 4000)
@pytest.mark.filterwarnings("error")
def test_a_mistyped_expression_is_refused_or_has_the_value_that_python_gives_it(text):
    try:
        size = shapes.parse(text)
    except ValueError as error:
        size = str(error)
    if isinstance(size, str):
        assert "is not a shape expression" in size
        return
    assert shapes.parse(str(size)) == size
    values = {name: 3 + len(name) for name in compile(text.strip(), "", "eval").co_names if name not in ("min", "max")}
    with suppress(ZeroDivisionError, TypeError):
        assert eval(text.strip(), values.copy()) == shapes.evaluate(size, values)
