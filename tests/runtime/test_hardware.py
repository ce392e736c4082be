"""`pytest -m gpu`: the hardware check on a real device, for each target that one here can run."""

import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest

import dawn_dist
from dawn_dist.runtime import archive, comparison, host
from dawn_dist.runtime.check.command import main
from dawn_dist.targets.gpu.chips import CHIPS
from tests.required_tools import HARDWARE

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[2] / "examples"


def models(zoo, *marks):
    return [pytest.param(zoo, name, marks=marks) for name in tomllib.loads((EXAMPLES / zoo).read_text())["models"]]


@pytest.fixture(scope="module", params=["cuda:sm_80", "cuda:sm_90", "rocm:gfx90a", "rocm:gfx942"])
def target(request):
    if reason := host.why_not(CHIPS[request.param].target):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.mark.parametrize(
    ("zoo", "model"), [*models("products.toml"), *models("operators.toml"), *models("zoo.toml", pytest.mark.slow)]
)
def test_the_hardware_check_passes(target, zoo, model, store, tmp_path):
    """`-s` shows the times."""
    path = tmp_path / f"{model}.dawn"
    for command in (("compile", EXAMPLES / zoo, "--only", model, "--to", "link"), ("export", model, "-o", path)):
        subprocess.run([sys.executable, "-m", "dawn_dist", *command, "--target", target, "--store", store], check=True)
    assert main([str(path)]) == 0


@pytest.fixture(scope="module")
def small(target, tmp_path_factory):
    import torch

    from dawn_dist.plan.model import Reference
    from tests.compiling import finish, imported

    module = torch.nn.Sequential(torch.nn.Embedding(50, 24), torch.nn.Linear(24, 40), torch.nn.LayerNorm(40))
    compiled = finish(*imported(module, [torch.randint(50, (2, 7))], ({1: torch.export.Dim("seq")},)), target)
    path = tmp_path_factory.mktemp("small") / "small.dawn"
    archive.write(path, compiled.linked, Reference((), "torch"), compiled.blobs.get)
    return path, lambda ids: module(torch.as_tensor(ids)).detach().numpy()


def test_sizes_change_and_a_fault_is_survived(small):
    path, expected = small
    with dawn_dist.load(path) as program:
        for length in (7, 300, 2, 7):
            ids = np.random.default_rng(length).integers(0, 50, (2, length))
            with pytest.raises(IndexError, match="embedding"):
                program(ids + 50)
            assert comparison.compare(program(ids), expected(ids)).mismatch is None


def test_each_launch_is_timed_and_more_work_takes_longer(small):
    path, _ = small
    with dawn_dist.load(path) as program:
        totals = []
        for length in (2, 500_000):
            ids = np.random.default_rng(length).integers(0, 50, (2, length))
            program(ids)
            start = time.perf_counter()
            seconds = program.time_launches(ids)
            assert sum(seconds) < time.perf_counter() - start
            assert len(seconds) == len(program.linked.plan.call)
            assert min(seconds) > 0
            totals.append(sum(seconds))
    assert totals[1] > 2 * totals[0]


def test_pytorch_s_tensors_stay_on_the_device(small):
    import torch

    if not torch.cuda.is_available():
        pytest.skip(f"the PyTorch of {HARDWARE} has no GPU")
    path, expected = small
    with dawn_dist.load(path, outputs_on_device=True, device=0) as program, torch.cuda.stream(torch.cuda.Stream()):
        ids = torch.randint(50, (2, 9), device="cuda")
        output = torch.from_dlpack(program(ids))
    assert output.is_cuda
    assert comparison.compare(output.cpu().numpy(), expected(ids.cpu())).mismatch is None
