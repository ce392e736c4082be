import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dawn_dist.errors import StageError
from dawn_dist.frontends.deps.reads import changed
from dawn_dist.plan.model import Dimension
from tests.frontends.imports import import_source, write

ROOT = Path(__file__).parents[2]
MODELS = """
import os, random
import numpy as np, torch
from torch import nn

def noisy():
    print("from Python")
    os.write(1, b"from native code")
    layer = nn.Linear(4, 4)
    layer.bias.data += random.random() + np.random.rand()
    return nn.Sequential(layer, nn.Dropout()), torch.randn(2, 4)

class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 4)
        self.register_buffer("places", torch.randn(40, 4))

    def forward(self, ids, mask):
        return (self.words(ids) + self.places[: ids.shape[1]]) * mask[..., None]

def convolution():
    return nn.Sequential(nn.Conv1d(2, 2, 3, stride=2), nn.Flatten()), torch.randn(1, 2, 20)

def raises():
    return {}["size"]

def exits():
    raise SystemExit(3)

def swapped():
    return torch.ones(1), nn.ReLU()

class Late(nn.Module):
    def forward(self, x):
        return x * torch.from_numpy(np.load("gain.npy"))

def late():
    return Late(), torch.ones(2)
"""


@pytest.fixture
def models(tmp_path):
    return write(tmp_path / "models.py", MODELS)


def zoo(models, function, settings):
    return write(models.with_name("zoo.toml"), f'[models.m]\nsource = "models.py:{function}"\n{settings}')


def test_fresh_processes_store_the_same_bytes_and_keep_standard_output_clean(models):
    code = (
        "import json, sys\n"
        "from dawn_dist.frontends.config.zoo import read_models\n"
        "from tests.frontends.imports import run_stage\n"
        "print(json.dumps(run_stage(read_models(sys.argv[1:])[0].source.to_options()).parts))"
    )
    command = [sys.executable, "-c", code, f"{models}:noisy"]
    first, second = (
        subprocess.run(
            command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, text=True, check=True
        )
        for seed in "12"
    )
    # What was read has a salt of its own each time.
    assert json.loads(first.stdout) | {"reads": None} == json.loads(second.stdout) | {"reads": None}
    assert "from Python\nfrom native code" in first.stderr


def test_inputs_are_generated_and_dynamic_sizes_take_the_models_own_bounds(models):
    settings = 'inputs = { mask = "1x16xbool", ids = "1x16xi32" }\ndynamic = { ids = ["b", "s"], mask = ["b", "s"] }'
    stored = import_source(zoo(models, "Text", settings))
    assert stored.signature.dimensions == (Dimension("b", 1), Dimension("s", 16, maximum=40))
    assert [ids.shape for (ids, _), _ in stored.examples] == [(1, 16), (1, 1), (5, 7), (2, 17)]
    (ids, mask), _ = stored.examples[0]
    assert (ids.dtype, mask.tolist()) == (np.int32, [[True] * 14 + [False] * 2])
    assert len(np.unique(ids)) > 4
    for (ids, mask), (output,) in stored.examples:
        expected = (stored.weights["words.weight"][ids] + stored.weights["places"][: ids.shape[1]]) * mask[..., None]
        np.testing.assert_array_equal(output, expected)


def test_a_convolution_takes_any_length_that_its_window_fits_in(models):
    stored = import_source(zoo(models, "convolution", 'dynamic = { input = ["batch", "_", "time"] }'))
    assert stored.signature.dimensions == (Dimension("batch", 1), Dimension("time", 20, minimum=3))


@pytest.mark.parametrize(
    ("function", "settings", "expected"),
    [
        ("raises", "", r"raises\(\) failed at .*models.py:25: KeyError: 'size'"),
        ("exits", "", r"models.py:28: SystemExit: 3"),
        ("swapped", "", r"returned \(Tensor, ReLU\); return \(module, example_inputs\)"),
        ("Text", 'inputs = { idz = "1x4xi64" }', "unknown input 'idz'; did you mean 'ids'?"),
        ("noisy", 'dynamic = { inptu = ["batch"] }', "unknown input 'inptu'; did you mean 'input'?"),
        ("noisy", 'dynamic = { input = ["batch", "width"] }', "'width' cannot be dynamic"),
    ],
)
def test_a_failure_names_its_cause(models, function, settings, expected):
    with pytest.raises(StageError, match=expected):
        import_source(zoo(models, function, settings))


def test_a_syntax_error_names_its_file_and_line(tmp_path):
    write(tmp_path / "layers.py", "x = 1\ndef broken(:\n")
    with pytest.raises(StageError, match=r"layers.py:2: SyntaxError"):
        import_source(write(tmp_path / "net.py", "import layers\ndef build(): ..."))


def test_a_file_in_a_package_may_import_its_neighbours(tmp_path):
    write(tmp_path / "nets" / "__init__.py", "from .small import build")
    write(tmp_path / "nets" / "sizes.py", "WIDTH = 5")
    code = "import torch\nfrom .sizes import WIDTH\ndef build(): return torch.nn.ReLU(), torch.ones(WIDTH)"
    stored = import_source(write(tmp_path / "nets" / "small.py", code))
    assert stored.signature.inputs[0].shape == (5,)
    assert changed(stored.reads) is None


def test_what_forward_reads_is_recorded_and_found_beside_the_zoo_file(models, tmp_path):
    np.save(tmp_path / "gain.npy", np.float32([2, 3]))
    stored = import_source(zoo(models, "late", ""))
    assert stored.examples[0][1][0].tolist() == [2, 3]
    (tmp_path / ".dawn").mkdir()
    assert changed(stored.reads) is None
    np.save(tmp_path / "gain.npy", np.float32([2, 4]))
    assert changed(stored.reads) == f"{tmp_path / 'gain.npy'} changed"


def test_the_demo_model_gives_probabilities():
    stored = import_source("examples/models.py:build", base=ROOT)
    (output,) = stored.examples[0][1]
    assert output.shape == (1, 12)
    assert output.sum() == pytest.approx(1)
    assert {"torch", "numpy"} <= {package.name for package in stored.reads.packages}
