"""From a Triton op to its lines and back, with the machine code that Triton alone would make."""

import io
import runpy
from collections import deque

import pytest
from elftools.elf.elffile import ELFFile

from dawn_dist.inspect import artifacts, jobs, lines
from dawn_dist.inspect.page.views import VIEWS, Query
from tests.triton_kernels.stored import EXAMPLES, ROOT, line_of, text

KERNELS = ROOT / "examples" / "triton_kernels.py"
NAMES = ("vector_add", "softmax", "layer_norm", "matmul", "descriptor_matmul", "attention")
TARGETS = ("cuda:sm_80", "cuda:sm_90", "rocm:gfx90a", "rocm:gfx942")


def instructions(binary):
    (code,) = (each for each in ELFFile(io.BytesIO(binary)).iter_sections() if each.name.startswith(".text"))
    return code.data()


def kernel_of(stored):
    (kernel,) = (each.id for each in stored.plan.kernels if each.kind == "triton")
    return kernel


@pytest.fixture
def alone(monkeypatch, tmp_path):
    """Compiles an example's kernel as Triton's own launcher would."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton-cache"))
    monkeypatch.syspath_prepend(EXAMPLES.parent)
    return runpy.run_path(str(ROOT / "benchmarks" / "triton_overhead.py"))["compiler_for"]


def test_a_dot_leads_to_its_layout_and_its_instructions_and_back(dawn, store, alone):
    dawn(f"compile {EXAMPLES}:matmul --target cuda:sm_80 --require simulated")
    stored, place = jobs.find(store, "matmul"), f"triton_kernels.py:{line_of(KERNELS, 'tl.dot(left, right')}"
    found = dawn("trace matmul tt.dot --json")
    assert found["ops"][0]["source"].endswith(place)
    assert (found["notes"], found) == ([], dawn(f"trace matmul {place} --json"))
    own = {section["part"]: section["lines"] for section in found["sections"]}
    assert any("#ttg.nvidia_mma" in line["text"] for line in own["ttgir"])
    every = [number for number, line in enumerate(text(stored, "codegen").splitlines(), 1) if "mma.sync" in line]
    assert [line["number"] for line in own["assembly"] if "mma.sync" in line["text"]] == every != []
    assert not any("cp.async" in line["text"] for line in own["assembly"])
    back = dawn(f"trace matmul codegen:{every[0]} --kernel {kernel_of(stored)} --json")
    assert [op["kind"] for op in back["origins"][0]["ops"]] == ["triton.launch", "tt.dot"]

    (replay,) = dawn("passes matmul schedule --op tt.dot --json")
    assert replay["matches"]
    assert "tritongpu-accelerate-matmul" in [step["name"] for step in replay["steps"]]
    (replay,) = dawn("passes matmul llvm --op tt.dot --json")
    assert replay["matches"]
    assert {"convert-triton-gpu-to-llvm", "optimise"} <= {step["name"] for step in replay["steps"]}

    asked = {"run": stored.run.request.id, "model": "matmul", "target": "cuda:sm_80", "kernel": kernel_of(stored)}
    pane = VIEWS["/api/text"](Query(store, {**asked, "stage": "schedule", "part": "ir"}, deque()))
    assert {bool(places) for line, places in pane.lines if "= tt.dot " in line} == {True}

    (binary,) = artifacts.read(stored, "codegen", part="binary")
    assert instructions(binary.content) == instructions(alone("matmul", "cuda:sm_80")().kernel)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_examples_are_simulated_and_traced_with_tritons_own_machine_code(dawn, store, alone, target):
    traced, changed = [], []
    for name in NAMES:
        dawn(f"compile {EXAMPLES}:{name} --target {target} --require simulated")
        stored = jobs.find(store, name)
        assembly, binary = (
            artifacts.read(stored, "codegen", kernel=kernel_of(stored), part=part)[0].content
            for part in ("assembly", "binary")
        )
        traced += [bool(line.places) for line in lines.read(assembly.decode(), lines.Language.ASSEMBLY) if line.is_code]
        changed += [name] * (instructions(binary) != instructions(alone(name, target)().kernel))
    assert (changed, sum(traced) / len(traced) >= 0.97) == ([], True), sum(traced) / len(traced)
