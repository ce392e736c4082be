import re
import subprocess
import sys
from pathlib import Path

import pytest

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config.zoo import Model, read_models
from dawn_dist.frontends.sources import DynamicAxis, Input, Kind, Source
from dawn_dist.plan.model import DType

EXAMPLES = Path(__file__).parents[2] / "examples"
ZOO = """\
targets = ["cpu:aarch64"]

[defaults]
tolerance = 1e-3
dtype = "f32"

[models.text]
source = "hf:org/name@v1"
architecture = "BertForMaskedLM"
inputs = { input_ids = "2x16xi64", scale = "f32" }
dynamic = { input_ids = ["_", "seq"] }

[models.mine]
source = "models.py:build"
targets = "cpu"
tolerance = 0.5

[models.local]
source = "hf:./checkpoint"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text("def build(): ...\ndef build_wide(): ...\n")
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "config.json").write_text("{}")
    (tmp_path / "zoo.toml").write_text(ZOO)
    return tmp_path


def refusal(*arguments, **options):
    with pytest.raises(UsageError) as caught:
        read_models(arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_zoo_file_gives_its_models_in_order_with_paths_that_start_at_it(folder, monkeypatch):
    monkeypatch.chdir(folder / "checkpoint")
    text = Source(
        Kind.HUB,
        "org/name",
        revision="v1",
        architecture="BertForMaskedLM",
        inputs=(Input("input_ids", DType.I64, (2, 16)), Input("scale", DType.F32, ())),
        dynamic=(DynamicAxis("input_ids", 1, "seq"),),
    )
    mine = Source(Kind.PYTHON, str(folder / "models.py"), function="build", folder=str(folder))
    assert read_models(["../zoo.toml"]) == (
        Model("text", text, ("cpu:aarch64",), 1e-3),
        Model("mine", mine, ("cpu",), 0.5),
        Model("local", Source(Kind.CHECKPOINT, str(folder / "checkpoint")), ("cpu:aarch64",), 1e-3),
    )


@pytest.mark.parametrize(
    ("written", "option", "expected"),
    [
        ('"bfloat16"', None, {DType.BF16: ("cpu", "cuda:sm_80", "rocm:mi250", "cuda:sm_90")}),
        ('{ cuda = "f16", cpu = "f32" }', None, {None: ("cpu", "rocm:mi250"), DType.F16: ("cuda:sm_80", "cuda:sm_90")}),
        ('{ cuda = "f16" }', "f32", {None: ("cpu", "cuda:sm_80", "rocm:mi250", "cuda:sm_90")}),
    ],
)
def test_a_model_has_one_import_for_each_type_of_its_targets(folder, written, option, expected):
    (folder / "zoo.toml").write_text(ZOO.replace('dtype = "f32"', f"dtype = {written}"))
    targets = ["cpu", "cuda:sm_80", "rocm:mi250", "cuda:sm_90"]
    imports = read_models(["zoo.toml"], targets=targets, dtype=option)[0].imports()
    assert {source.dtype: its_targets for source, its_targets in imports.items()} == expected
    assert [Source.from_options(source.to_options()) for source in imports] == list(imports)


def test_a_source_survives_its_options_and_ignores_others(folder):
    for model in read_models(["zoo.toml"]):
        options = model.source.to_options()
        assert {type(value) for value in options.values()} == {str}
        assert Source.from_options(options | {"pinned_commit": "abc"}) == model.source


@pytest.mark.parametrize(
    "data",
    [ZOO.encode("utf-8-sig"), ZOO.encode("utf-16"), ZOO.replace("\n", "\r\n").encode(), ZOO.encode().rstrip()],
    ids=["bom", "utf-16", "crlf", "no-last-newline"],
)
def test_the_way_a_file_was_saved_does_not_matter(folder, data):
    (folder / "saved.toml").write_bytes(data)
    assert read_models(["saved.toml"]) == read_models(["zoo.toml"])


def test_sources_on_the_command_line_get_names(folder):
    arguments = ["hf:org/name@main", "hf:./checkpoint/", "models.py:build", "models.py:build_wide", "models.py"]
    assert [model.name for model in read_models(arguments)] == ["name", "checkpoint", "models", "build_wide"]


def test_targets_override_and_only_selects(folder):
    models = read_models(["zoo.toml"], targets=["cpu:x86-64-v3", "cpu:x86-64-v3"], only=["l*", "text"])
    assert [(model.name, model.targets) for model in models] == [
        ("text", ("cpu:x86-64-v3",)),
        ("local", ("cpu:x86-64-v3",)),
    ]


def test_a_model_that_is_not_selected_need_not_have_its_files(folder):
    (folder / "models.py").unlink()
    assert len(read_models(["zoo.toml"], only=["text"])) == 1
    assert "models.mine: no such file 'models.py'" in refusal("zoo.toml")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("targets = [", "target = [", "unknown key 'target'; did you mean 'targets'?"),
        ("[models.mine]", "[model.mine]", "unknown key 'model'; did you mean 'models'?"),
        ("[models.mine]", "[models.mine.v2]", "needs quotes"),
        ("tolerance = 0.5", "tolerence = 0.5", ":16: models.mine: unknown key 'tolerence'; did you mean 'tolerance'?"),
        ("dtype =", "dtyp =", "defaults: unknown key 'dtyp'; did you mean 'dtype'?"),
        ("cpu:aarch64", "cpu:arch64", "targets: unknown target 'cpu:arch64'; did you mean 'cpu:aarch64'?"),
        ('targets = "cpu"', "targets = []", "models.mine.targets: the list is empty"),
        ('targets = "cpu"', "targets = [1]", "found 1"),
        ("models.py:build", "models.py:biuld", "unknown function 'biuld'; did you mean 'build'?"),
        ("models.py:build", "modles.py:build", "no such file 'modles.py'; did you mean 'models.py'?"),
        ("models.py:build", "models:build", "did you mean 'models.py:build'?"),
        ("models.py:build", "net.onnx", "no such file"),
        ("models.py:build", "a\\nb\\u0000.py:build", "not a usable path"),
        ("./checkpoint", "./chekpoint", "no such folder 'chekpoint'; did you mean 'checkpoint'?"),
        ("./checkpoint", "./checkpoint/config.json", "is a file"),
        ("./checkpoint", "./", "has no config.json"),
        ("hf:./checkpoint", "checkpoint", "did you mean 'hf:./checkpoint'?"),
        ("hf:org/name@v1", "org/name", "did you mean 'hf:org/name'?"),
        ("hf:org/name@v1", "hf:org/name@", "is not hf:org/name"),
        ('source = "hf:./checkpoint"', "", "models.local: the key `source` is missing"),
        ('source = "hf:./checkpoint"', "source = 3", "models.local.source: expected a string"),
        ('source = "models.py:build"', 'source = "models.py:build', ":14: not valid TOML: Illegal character"),
        ("= 0.5", "=\u00a00.5", "'tolerance =\\xa00.5'"),
        ("[models.local]", "[models.mine]", ":18: not valid TOML: Cannot declare"),
        ("0.5", "true", "expected a number above 0"),
        ("0.5", "nan", "expected a number above 0"),
        ("0.5", '0.5\narchitecture = "X"', "only for hf: sources"),
        ('"cpu:aarch64"', '"rocm:gfx1100"', "cuda:sm_80, cuda:sm_90, rocm:gfx90a, rocm:gfx942"),
        ('dtype = "f32"', 'dtype = "float"', ":5: defaults.dtype: unknown type 'float'"),
        ('targets = "cpu"', 'targets = "gpu"', "which chip; write cuda:sm_80 or cuda:sm_90 or rocm:gfx90a"),
        ('targets = "cpu"', 'targets = "CUDA"', ":15: models.mine.targets: 'CUDA' does not say which chip"),
        ('"2x16xi64"', "[2, 16]", ":10: models.text.inputs: input_ids: the shape has no element type"),
        ("[models.local]", "[models.modèle]", "quote a name with spaces or accents"),
        ('"hf:./checkpoint"', "“hf:./checkpoint”", "use straight quotes"),
        ("hf:./checkpoint", "nets\\resnet.onnx", "write paths with /"),
        ('dtype = "f32"', 'dtype = { cuda = "i8" }', "defaults.dtype: unknown type 'i8'"),
        ('dtype = "f32"', 'dtype = { "cuda:sm_80" = "f16" }', "unknown kind of target 'cuda:sm_80'"),
        ('dtype = "f32"', "dtype = 16", "expected a type"),
        ('dtype = "f32"', 'tile = "128x128"', "defaults.tile: '128x128' is not a tile's rows, columns and depth"),
        ('dtype = "f32"', 'tile = "128x0x32"', "is not a tile's"),
        ('dtype = "f32"', 'tile = "96x128x32"', "in powers of two"),
        ('dtype = "f32"', "tile = 128", 'expected a string such as "128x128x32"'),
        ("[defaults]", 'plugins = ["ops.py"]\n[defaults]', "plugins: no such file"),
        ("[defaults]", "", "'tolerance' belongs under [defaults]"),
        ("2x16xi64", "2x16", "input_ids: '2x16' is not a shape and a type"),
        ("2x16xi64", "?x16xi64", "name those that vary in `dynamic`"),
        ("2x16xi64", "2x50,257xi64", "may separate sizes or thousands"),
        ("2x16xi64", "2, 16,384, i64", "may separate sizes or thousands"),
        ("2x16xi64", "2,1,024,i64", "may separate sizes or thousands"),
        ("2x16xi64", "2x0xi64", "a size of 0"),
        ("2x16xi64", "2x16xint46", "unknown element type 'int46'; did you mean 'int"),
        ("dynamic = { input_ids", "dynamic = { input_id", "unknown input 'input_id'; did you mean 'input_ids'?"),
        ('["_", "seq"]', '["n", "n"]', "'n' is 2 in input_ids but 16 in input_ids"),
        ('["_", "seq"]', '["_", "_", "n"]', "whose rank is 2"),
        ('["_", "seq"]', '[1, "seq"]', 'write "_" for a fixed size'),
    ],
)
def test_a_mistake_in_a_zoo_file_is_named_in_one_line(folder, old, new, expected):
    assert old in ZOO
    (folder / "zoo.toml").write_text(ZOO.replace(old, new))
    message = refusal("zoo.toml")
    assert re.match(r"zoo\.toml:\d+: ", message)
    assert expected in message


def test_a_mistake_on_the_command_line_is_named_in_one_line(folder):
    assert refusal("zo.toml") == "no such file 'zo.toml'; did you mean 'zoo.toml'?"
    assert refusal("checkpiont/config.toml").startswith("no such file")
    assert "did you mean 'hf:org/name'?" in refusal("org/name")
    assert "unknown model 'mien'; did you mean 'mine'?" in refusal("zoo.toml", only=["text", "mien"])
    assert "unknown target 'cpy'; did you mean 'cpu'?" in refusal("zoo.toml", targets=["cpy"])
    assert "two models are named 'text' (zoo.toml: models.text and hf:a/text)" in refusal("zoo.toml", "hf:a/text")


@pytest.mark.parametrize(("data", "expected"), [(b"", "there is no model"), (b"# a\n\x89PNG", "line 2 is not UTF-8")])
def test_a_file_that_is_no_zoo_is_refused(folder, data, expected):
    (folder / "zoo.toml").write_bytes(data)
    assert expected in refusal("zoo.toml")


@pytest.mark.parametrize(
    ("name", "advice"), [("net.PT", "file.py:function"), ("net.gguf", ".onnx"), ("net.dawn", "dawn_dist.load")]
)
def test_a_model_file_that_is_no_source_says_what_to_give(folder, name, advice):
    (folder / name).write_bytes(b"PK\x03\x04\x80")
    assert advice in refusal(name)


@pytest.mark.parametrize(
    "code", ["from nets import *", "from nets import make", "if True:\n    make = print", "def broken(:"]
)
def test_a_function_that_might_exist_is_left_to_the_import(folder, code):
    (folder / "models.py").write_text(code)
    assert read_models(["models.py:make"])[0].source.function == "make"


def test_the_examples_are_valid_and_set_no_tolerance():
    zoo, demo = (read_models([name], base=EXAMPLES) for name in ("zoo.toml", "demo.toml"))
    assert [model.name for model in zoo] == ["minilm", "bert", "distilgpt2", "smollm2", "resnet50", "vit"]
    assert [model.source.kind for model in demo] == [Kind.HUB, Kind.PYTHON]
    assert {model.tolerance for model in zoo + demo} == {None}


def test_the_driver_can_read_zoos_and_check_reads_without_any_framework():
    code = (
        "import sys, dawn_dist.frontends.config.zoo, dawn_dist.frontends.deps.reads\n"
        "print('numpy' in sys.modules)\n"
        "import dawn_dist.stages.import_\n"
        "print(sorted({'torch', 'transformers', 'torch_mlir', 'onnx', 'jax'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n[]\n"
