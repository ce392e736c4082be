"""Dawn as pip installs it, in empty virtual environments outside the checkout. These download its libraries."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests import onnx_models
from tests.manual import pages

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("DAWN_TEST_PYTHON", sys.executable)
X, WEIGHT = onnx_models.random(3, 8), onnx_models.random(8, 5)
GRAPH = "(float[3, 8] x) => (float[3, 5] y) { product = MatMul(x, w)  y = Tanh(product) }"
CALL = "import dawn_dist, numpy as np; np.save('y.npy', dawn_dist.load('model.dawn')(np.load('x.npy')))"


def shell(line, folder, environment=None, status=0):
    """Nothing leads back to the checkout, or to the environment that runs the tests."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "DAWN_", "RAY_", "GIT_"))}
    variables["PIP_COMPILE"] = "false"  # Most of the libraries' modules are never imported.
    if environment:
        variables["PATH"] = f"{environment / 'bin'}:{os.defpath}"
    done = subprocess.run(line, shell=isinstance(line, str), cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout if status == 0 else done.stdout + done.stderr


def empty_environment(path):
    shell([PYTHON, "-m", "venv", path], path.parent)
    return path


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere, so that an edit is tested before it is committed here."""
    if not shutil.which("git"):
        pytest.skip("needs git: apt-get install git")
    copy = tmp_path_factory.mktemp("repository") / "dawn"
    ignored = [line.removesuffix("/") for line in (ROOT / ".gitignore").read_text().split() if line.endswith("/")]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", *ignored))
    shell("git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm all", copy)
    return copy


@pytest.fixture(scope="module")
def dist(repository):
    """`build` makes the wheel from the sdist, so a file that either lacks is missed."""
    tools = empty_environment(repository.parent / "tools")
    shell("pip install build && python -m build", repository, tools)
    return repository / "dist"


def assert_calls_the_model(folder, environment):
    np.save(folder / "x.npy", X)
    (folder / "y.npy").unlink(missing_ok=True)
    shell(["python", "-c", CALL], folder, environment)
    np.testing.assert_allclose(np.load(folder / "y.npy"), np.tanh(X @ WEIGHT), atol=1e-5)


def assert_works(folder, environment):
    onnx_models.save(folder, GRAPH, w=WEIGHT)
    (result,) = json.loads(shell("dawn compile model.onnx --json", folder, environment))["results"]
    assert result["status"] == "verified"
    tanh = next(op for op in json.loads(shell("dawn ops model --json", folder, environment)) if "Tanh" in op["kind"])
    trace = shell(f"dawn trace model {tanh['id']}", folder, environment)
    assert all(word in trace for word in ("onnx.Tanh", "linalg", "codegen")), trace
    shell("dawn export model -o model.dawn", folder, environment)
    assert_calls_the_model(folder, environment)


def test_the_wheel_and_the_sdist_have_every_file_of_the_package(repository, dist):
    wanted = set(shell("git ls-files dawn_dist", repository).splitlines())
    assert {"dawn_dist/py.typed", "dawn_dist/inspect/page/static/index.html"} <= wanted
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel, tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        assert {name.partition("/")[2] for name in sdist.getnames()} >= {*wanted, "constraints.txt", "Makefile"}


def test_the_wheel_is_a_runtime_alone_then_a_compiler_and_names_the_extra_that_it_lacks(dist, tmp_path):
    shutil.copytree(dist, tmp_path / "dist")
    (recipe,) = (block.text for block in pages.blocks(ROOT / "docs/installing.md") if "--no-deps" in block.text)
    runtime = empty_environment(tmp_path / "runtime")
    shell(f"set -e\n{recipe}", tmp_path, runtime)
    installed = {
        each["name"].replace("_", "-") for each in json.loads(shell("pip list --format json", tmp_path, runtime))
    }
    assert installed - {"pip", "setuptools"} == {"dawn-dist", "llvmlite", "numpy"}
    assert "without --no-deps" in shell("dawn --help", tmp_path, runtime, status=2)

    compiler = empty_environment(tmp_path / "compiler")
    shell("pip install dist/*.whl", tmp_path, compiler)
    onnx_models.save(tmp_path, GRAPH, w=WEIGHT)
    (result,) = json.loads(shell("dawn compile model.onnx --json 2>/dev/null", tmp_path, compiler, status=1))["results"]
    command = re.search(r"install the extra \[onnx\] with: (.*')", result["error"])[1]
    checks = json.loads(shell("dawn doctor --json", tmp_path, compiler))
    fixes = {check["name"]: check["fix"] for check in checks if check["kind"] == "front end"}
    assert (fixes["onnx"], fixes["mlir"]) == (command, None)
    shell(command, tmp_path, compiler)
    assert_works(tmp_path, compiler)
    assert_calls_the_model(tmp_path, runtime)

    (tmp_path / "net.py").write_text("import torch\n\ndef build(): ...\n")
    for arguments, extra, status in (
        ("net.py:build", "torch", 1),
        ("hf:org/name", "hf", 1),
        ("model.onnx --target cuda:sm_90", "cuda", 1),
        ("model.onnx --target rocm:gfx942", "rocm", 1),
        ("model.onnx --store s3://bucket/dawn", "s3", 2),
    ):
        said = shell(f"dawn compile {arguments}", tmp_path, compiler, status)
        assert f"install the extra [{extra}] with: {compiler}/bin/python" in said


def test_a_git_url_with_an_extra_and_the_pinned_versions(repository, tmp_path):
    environment = empty_environment(tmp_path / "environment")
    # The pip that comes with Python 3.11 takes no URL without a host.
    wanted = f"dawn-dist[onnx] @ git+file://localhost{repository}"
    shell(["pip", "install", "--constraint", repository / "constraints.txt", wanted], tmp_path, environment)
    assert_works(tmp_path, environment)
