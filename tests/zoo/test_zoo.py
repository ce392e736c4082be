"""The six real models, through the command line. They are 1.8 GB of downloads."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from dawn_dist.stages.pipeline import STAGES
from tests.runtime.test_gpu_compiled import audit
from tests.zoo.extent import VENDORS, WHOLE, share

pytestmark = pytest.mark.slow

ZOO = Path(__file__).parents[2] / "examples/zoo.toml"
MODELS = ["minilm", "bert", "distilgpt2", "smollm2", "resnet50", "vit"]
NEWER = ["cuda:sm_90", "rocm:gfx942"]
GPUS = [*product(VENDORS + NEWER * WHOLE, ["f32"]), *product(NEWER + VENDORS * WHOLE, ["f16"])]
CALL_ONCE = """
import sys
import dawn_dist
from dawn_dist.runtime import archive
from dawn_dist.runtime.reference import read_tensors
program = dawn_dist.load(sys.argv[1], threads=2)
with archive.opened(sys.argv[1]) as file:
    program(*read_tensors(file.reference().examples[0].inputs, file.read))
    print(sum(spec.nbytes for spec in file.linked().plan.signature.weights))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.fixture(scope="module")
def on_cpu(dawn):
    dawn("compile", ZOO)


@pytest.mark.usefixtures("on_cpu")
def test_all_are_verified_and_then_cached(dawn):
    again = json.loads(dawn("compile", ZOO, "--json"))
    assert {result["model"]: result["status"] for result in again["results"]} == dict.fromkeys(MODELS, "verified")
    assert again["stages"]["executed"] == 0


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("model", MODELS)
def test_ir_is_small_and_the_heavy_kernels_are_tuned(dawn, model):
    for stage in list(STAGES)[:5]:
        assert 0 < len(dawn("show", model, stage, "--target=cpu").encode()) < 2_000_000
    kernels = json.loads(dawn("kernels", model, "--target=cpu", "--json"))
    ops = json.loads(dawn("show", model, "import", "--part", "ops"))["ops"]
    for kernel in kernels:
        kinds = {ops[number - 1]["kind"] for number in kernel["ops"]}
        assert kernel["vectorized"] or kinds == {"aten.cumsum.default"}
        assert kernel["class"] != "contraction" or "register tiles" in kernel["schedule"]
    assert model != "bert" or len(kernels) <= 40


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("model", MODELS)
def test_a_program_needs_little_more_memory_than_its_weights(dawn, model, tmp_path):
    dawn("export", model, "--target=cpu", "-o", path := tmp_path / "model.dawn")
    done = subprocess.run([sys.executable, "-c", CALL_ONCE, path], capture_output=True, text=True, check=True)
    path.unlink()
    weights, peak_kib = map(int, done.stdout.split())
    assert peak_kib * 1024 <= 1.2 * weights + 150e6


@pytest.mark.parametrize(("target", "dtype"), GPUS)
def test_all_match_on_a_gpu_with_no_warning(dawn, dtype, target):
    models = [model for model in share(MODELS, target, dtype) if dtype == "f32" or model != "resnet50"]
    options = [f"--target={target}", f"--dtype={dtype}", *(f"--only={model}" for model in models)]
    results = json.loads(dawn("compile", ZOO, *options, "--json", statuses=(0, 1)))["results"]
    assert {result["model"]: result["warnings"] for result in results} == {model: [] for model in models}
    for model in models if dtype == "f16" else []:
        kernels = json.loads(dawn("kernels", model, f"--target={target}", "--json"))
        plan = json.loads(dawn("show", model, "partition", f"--target={target}", "--part=plan"))
        written = {launch["kernel"]: launch["writes"][0]["shape"] for launch in plan["call"]}
        products = [k for k in kernels if k["class"] in ("contraction", "attention") and k["id"] in written]
        # Only a classifier, which takes a single row, is too thin.
        large = [kernel for kernel in products if len(written[kernel["id"]]) > 1]
        assert len(large) >= 5
        assert all(kernel["matrix_instruction"] for kernel in large)
    missed = [result for result in results if result["status"] not in ("simulated", "verified")]
    assert not missed, [result["error"] or result["reason"] for result in missed]


@pytest.fixture
def exported(request, dawn, gpu, tmp_path):
    dawn("compile", ZOO, "--only", request.param, "--target", gpu[1], "--to=link")
    dawn("export", request.param, "--target", gpu[1], "-o", path := tmp_path / "model.dawn")
    yield path
    path.unlink()


@pytest.mark.parametrize(
    ("gpu", "exported"), [(target, model) for target in VENDORS for model in share(MODELS, target)], indirect=True
)
def test_every_plan_is_launched_as_it_says(gpu, exported):
    timed = audit(gpu, exported)
    assert any(each.library_microseconds for each in timed)
