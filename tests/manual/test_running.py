"""Runs each page's commands and code in order, as a reader would after `make demo`. It downloads three models."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from dawn_dist.frontends import registry
from dawn_dist.frontends.config.zoo import read_models
from tests import onnx_models
from tests.cli.sandbox import Sandbox
from tests.manual.pages import PAGES, ROOT, blocks

pytestmark = pytest.mark.slow

OTHER_PAGES = {
    "walkthroughs": "tests/custom, with their output",
    "matmul": "tests/custom, with their output",
    "installing": "tests/release",
    "deploying": "tests/deployment, as far as one machine can",
    "benchmarks": "they time things",
    "conformance": "tests/suites",
    "triton": "tests/triton_kernels, which needs no download",
}
OTHER_LINES = {
    r"^(make|source|pip|export) ": "they set up the environment that the tests already run in",
    r"s3://": "tests/mixed",
    r"^dawn serve": "tests/inspect/test_page.py",
    r"^dawn repro": "tests/inspect/test_repro.py, which has a failure to report",
    r"^dawn why scaled": "tests/scheduler/test_why.py",
    r"cpu:zen3": "tests/custom/test_package.py",
    r"^python examples/generate\.py": "tests/zoo/test_dynamic_zoo.py, with its output",
    r"^python -m conformance": "tests/suites",
    r"^python gpu-kit": "tests/runtime/test_kit.py",
    r"products\.toml|product\.dawn": "tests/runtime/test_hardware.py, on a GPU",
}
NEEDS_A_GPU = {"gpus"}
ONNX_IN_THE_HUB = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

_IDS = "ids = np.arange(128).reshape(1, 128); mask = np.ones_like(ids)"
GIVEN = {
    "programs": _IDS,
    "attention": """
from tests.stages.test_generation import HERE, compiled_llama, load
program, ids, layers, heads, depth = load(compiled_llama(HERE)), np.array([[1, 2, 3]]), 1, 2, 16
""",
    "jax-and-mlir": f"""
import jax
{_IDS}
ids, mask, example = ids.astype(np.int32), mask.astype(np.int32), np.ones((2, 4), np.float32)
load_my_weights, model, function = lambda: jax.numpy.ones((4, 3)), lambda w, x: x @ w, jax.jit(lambda a, b: a * b)
""",
    "onnx": """
from dawn_dist.lowerings.onnx.nodes import Node, rule
from dawn_dist.lowerings.ops.tensors import Tensor, combine
""",
    "python": """
import torch
from dawn_dist.frontends.pytorch.rules.table import aten, rule
class Counter(torch.nn.Module):
    def forward(self, x):
        self.count += 1
        return x * self.count
counter, x = Counter(), torch.ones(3)
counter.register_buffer("count", torch.tensor(0))
""",
    "simulator": """
import torch
from tests.compiling import finish, imported
made = finish(*imported(torch.nn.Linear(4, 3), [torch.ones(2, 4)]), "cuda:sm_80")
linked, read, arrays = made.linked, made.blobs.get, [np.ones((2, 4), np.float32)]
llvm_ir = {name: made.text(f"llvm.ir/{name}") for name in linked.kernels}
from tests.simulator.triton_cases import vector_add
text = vector_add("sm_90", 1000)[0].llvm_ir
""",
}
"""The names that a page's code takes for granted."""
MLIR = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.tanh %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""


def steps(page):
    """The page's shell script and its Python script, in the order in which they begin."""
    scripts = {}
    for block in blocks(PAGES[page]):
        if block.language == "python" and page not in NEEDS_A_GPU:
            scripts.setdefault("python", []).append(block.text)
        for line in block.lines:
            if not any(re.search(pattern, line) for pattern in OTHER_LINES):
                scripts.setdefault("shell", []).append(line)
    return {language: "\n".join(parts) for language, parts in scripts.items()}


@pytest.fixture(scope="module")
def demo(network, tmp_path_factory):
    for model in read_models(["examples/demo.toml", "hf:microsoft/resnet-50", ONNX_IN_THE_HUB], base=ROOT):
        registry.fetch(model.source)
    sandbox = Sandbox(network, tmp_path_factory.mktemp("demo"))
    (sandbox.folder / "examples").symlink_to(ROOT / "examples")
    for _ in range(2):
        sandbox.json("compile", "examples/demo.toml", "--name", "nightly")
    kernels = sandbox.json("kernels", "minilm")
    return sandbox.folder, next(kernel["id"] for kernel in kernels if kernel["class"] == "reduction")


@pytest.mark.parametrize("page", [page for page in PAGES if page not in OTHER_PAGES and steps(page)])
def test_a_page_runs(demo, sandbox, page):
    (earlier, kernel), folder = demo, sandbox.folder
    shutil.copytree(earlier, folder, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
    for name in ("models", "more"):
        (folder / name).mkdir()
    graph = "(float[8, 32] x) => (float[8, 48] y) { y = MatMul(x, w) }"
    small = onnx_models.save(folder / "models", graph, w=np.ones((32, 48), np.float32))
    for name in ("resnet.onnx", "more/other.onnx"):
        shutil.copy(small, folder / name)
    (folder / "model.mlir").write_text(MLIR)
    (folder / "zoo.toml").write_text('[models.minilm]\nsource = "resnet.onnx"\n')
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    sandbox.environment |= {"PATH": path, "PYTHONPATH": str(ROOT), "EDITOR": "touch", "TRITON_HOME": str(folder)}

    for language, script in steps(page).items():
        if language == "python":
            done = sandbox.python(f"import numpy as np, dawn_dist\n{GIVEN.get(page, '')}\n{script}")
        else:
            done = sandbox.finish(sandbox.start("bash", "-exc", script.replace("3fa2", kernel)))
        assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-2500:]
