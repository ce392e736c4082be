"""Models with Triton kernels, from their Python to a simulated result."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

from dawn_dist.errors import StageError
from dawn_dist.inspect import jobs
from dawn_dist.stages.pipeline import EDITING, PIPELINE
from tests.manual.pages import PAGES, blocks
from tests.triton_kernels.stored import MODELS, line_of, simulated, text

RANDOM = np.random.default_rng(7)


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
def test_launches_among_pytorchs_ops_keep_their_meaning(dawn, store, target):
    dawn(f"compile {MODELS}:mixed --target {target} --require simulated")
    x, weight = RANDOM.standard_normal((16, 10), np.float32), np.arange(160).reshape(16, 10) / 100
    expected = (1.25 * (np.tanh(x) - 1.5 * weight) * np.tanh(x)).sum(0) + weight.sum(0)
    np.testing.assert_allclose(simulated(store, "mixed", x), expected, rtol=1e-5)
    stored = jobs.find(store, "mixed")
    warps = {row["schedule"].partition(", ")[2] for row in dawn("kernels mixed --json") if row["class"] == "triton"}
    assert warps == {"2 warps", "4 warps"}, "autotune's first configuration, and the default"
    assert [launch.grid for launch in stored.plan.load if launch.grid] == [(10, 1, 1)]
    for kernel in stored.plan.kernels:
        tools = (stored.record(stage, kernel.id).key.tools for stage in ("schedule", "llvm", "codegen"))
        assert {"triton" in each for each in tools} == {kernel.kind == "triton"}


def test_a_kernel_makes_tensor_maps_in_scratch_memory_and_writes_through_a_view(dawn, store):
    dawn(f"compile {MODELS}:tiles --target cuda:sm_90 --require simulated")
    assert "tensormap.replace" in text(jobs.find(store, "tiles"), "codegen")
    x = RANDOM.standard_normal((20, 32)).astype(np.float16)
    expected = np.concatenate([np.ones((4, 32), np.float16), x * np.float16(-1.25)]).T
    np.testing.assert_array_equal(simulated(store, "tiles", x), expected)


def test_a_cpu_refuses_a_kernel_by_name_and_line(dawn):
    said = dawn(f"compile {MODELS}:doubling --target cpu", status=1)
    assert "walk is a Triton kernel" in said
    assert f"models.py:{line_of(MODELS, 'walk[(1,)](x, out, len(x))')}" in said


def test_edited_ir_is_what_runs_and_a_wrong_result_fails(dawn, store, tmp_path):
    dawn(f"compile {MODELS}:doubling --target cuda:sm_80 --require simulated --name first")
    stored, x, file = jobs.find(store, "doubling"), RANDOM.standard_normal(5, np.float32), tmp_path / "edited"
    assert len(stored.plan.signature.outputs) == 1, "a pointer that a loop carries and only reads is not written"
    for stage, factor in (("partition", 3), ("schedule", 4), ("llvm", 5)):
        file.write_text(text(stored, stage).replace("2.000000e+00", f"{factor}.000000e+00"))
        said = dawn(f"rerun doubling --run first --from {stage} --ir {file} --name {stage}", status=1)
        assert "look at the Triton kernels" in " ".join(said.split())
        np.testing.assert_array_equal(simulated(store, "doubling", x, run=stage), factor * x)
    assert "4.0" in dawn("diff first schedule --model doubling --stage schedule --part ttgir")

    file.write_text(text(stored, "codegen").replace("mul.f32", "div.rn.f32").replace("add.f32", "sub.f32"))
    assert "only a real device" in " ".join(dawn(f"rerun doubling --run first --from codegen --ir {file}").split())

    def refusal(stage, edited):
        file.write_text(edited)
        return dawn(f"rerun doubling --run first --from {stage} --ir {file}", status=2)

    ttir = text(stored, "partition")
    assert "TTIR takes the place of --from partition" in refusal("schedule", ttir)
    assert "parameters of @kernel must stay" in refusal("partition", ttir.replace("@kernel(", "@kernel(%new: i32, "))
    line = 1 + ttir[: ttir.index("tt.load")].count("\n")
    assert f"edited:{line}: " in refusal("partition", ttir.replace("tt.load", "tt.lode"))


def test_a_pass_that_rejects_a_kernel_names_its_source_line_and_repro_repeats_it(dawn, store, tmp_path):
    dawn(f"compile {MODELS}:doubling --target cuda:sm_80 --to partition")
    ttir = text(jobs.find(store, "doubling"), "partition")
    (tmp_path / "edited").write_text(ttir.replace("arith.mulf", "math.copysign"))
    dawn(f"rerun doubling --from partition --ir {tmp_path / 'edited'} --name bad", status=1)
    failure = jobs.find(store, "doubling", None, "bad").job.failure
    assert "Triton rejects it" in failure.message
    assert failure.source.endswith(f"models.py:{line_of(MODELS, 'tl.load(x) * 2')}")
    dawn(f"repro doubling --run bad -o {tmp_path / 'bug'}")
    assert "the same way" in dawn(f"repro --replay {tmp_path / 'bug'}", status=1)


def test_dawns_stages_load_no_triton_by_themselves():
    stages = ", ".join(stage.module for stage in (*PIPELINE, EDITING))
    script = f"import sys, dawn_dist.cli, dawn_dist.inspect.trace, {stages}; assert 'triton' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
def test_the_page_runs(sandbox):
    code = blocks(PAGES["triton"])
    (sandbox.folder / "double.py").write_text("".join(block.text for block in code if block.language == "python"))
    start = f'dawn() {{ "{sys.executable}" -P -m dawn_dist "$@"; }}'
    script = "\n".join([start, *(line for block in code for line in block.lines)])
    done = sandbox.finish(sandbox.start("bash", "-exc", script))
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-2500:]


@pytest.fixture(scope="module")
def models():
    pytest.importorskip("triton", reason="Triton is not installed; it is the extra [triton]")
    return runpy.run_path(str(MODELS))


def imported(function, x, dynamic=None):
    from dawn_dist.frontends import registry

    return registry.import_live(function, (x,), dynamic, lambda data: str(hash(bytes(data))))


def test_what_cannot_be_kept_is_refused(models):
    import torch

    x = torch.ones(6)
    for name, words in {
        "rejected": f"odd_range at .*models.py:{line_of(MODELS, 'tl.arange(0, 3)')}: .*power of 2",
        "with_gaps": "one with gaps",
        "overlapping": "overlaps another",
        "clustered": "num_ctas",
        "overrunning": f"walk reaches outside its tensors at .*models.py:{line_of(MODELS, 'tl.load(x) * 2')}, in block",
        "lacking_an_argument": f"walk at .*models.py:{line_of(MODELS, 'walk[(1,)](x, x)')} is wrong: missing .*'steps'",
        "with_a_bare_grid": "must be a tuple of integers, not 1",
    }.items():
        with pytest.raises(StageError, match=words):
            imported(models[name], x)
    with pytest.raises(StageError, match="dynamic size"):
        imported(lambda x: models["sums"](x), torch.ones(6, 4), ({0: torch.export.Dim("rows")},))


def test_bfloat16_needs_a_reference_function(models, monkeypatch):
    import torch

    x = torch.ones(6, dtype=torch.bfloat16)
    with pytest.raises(StageError, match=r"set `walk\.reference`"):
        imported(models["doubled"], x)
    monkeypatch.setattr(models["walk"], "reference", lambda x, out, _: out.copy_(x * 2), raising=False)
    assert imported(models["doubled"], x).reference.framework.endswith("with reference functions")
