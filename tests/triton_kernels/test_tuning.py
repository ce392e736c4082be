"""`--tune` among the configurations of `@triton.autotune`, on the simulator and the fake driver. Clocks are made up."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dawn_dist.inspect import jobs
from dawn_dist.plan import codec
from dawn_dist.plan.program import Linked
from dawn_dist.plan.tuning import Tuning
from dawn_dist.scheduler import jobs as runner
from dawn_dist.scheduler.tuning import search
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import CANDIDATES, TUNE
from tests.runtime.fake_driver import kernels
from tests.runtime.test_gpu_tuning import Blobs
from tests.triton_kernels.stored import simulated, text

MODELS = Path(__file__).with_name("autotuned.py")


def name(block, step=1):
    return f"BLOCK={block},STEP={step},num_warps=1,num_stages=3"


def time_on_the_simulator(monkeypatch):
    stage, machine_code = replace(TUNE, module="tests.triton_kernels.simulated_tune"), search._machine_code

    def with_llvm(attempt, prefix, suffix=""):
        return machine_code(attempt, prefix, suffix) | {f"{prefix}llvm{suffix}": attempt.trail[1].record.parts["ir"]}

    monkeypatch.setattr(search, "TUNE", stage)
    monkeypatch.setattr(runner, "TUNING", (CANDIDATES, stage))
    monkeypatch.setattr(search, "_machine_code", with_llvm)
    monkeypatch.setattr(search, "obstacle", lambda _: None)


def launched(store, model, run=None):
    linked = jobs.find(store, model, None, run).part("link", "program", Linked)
    (launch,) = (each for each in linked.plan.call if each.grid)
    return launch, linked.kernels[launch.kernel].report


@pytest.fixture
def tuned(dawn, store, monkeypatch):
    """The request of `tune` and every blob of the job, after checking what the commands make of its result."""
    command = f"compile {MODELS}:gather --target cuda:sm_80 --require simulated --tune"
    assert "the simulator measures no time" in dawn(f"{command} --json")["results"][0]["tuned"]["reason"]
    assert launched(store, "gather")[0].grid == (7, 1, 1)

    time_on_the_simulator(monkeypatch)
    dawn(command)
    (launch, report), stored = launched(store, "gather"), jobs.find(store, "gather")
    assert (launch.grid, report.configuration) == ((2, 1, 1), name(128))
    x, places = np.random.default_rng(1).standard_normal(200, np.float32), np.arange(200)[::-1]
    np.testing.assert_allclose(simulated(store, "gather", x, places), np.cos(x) + x[places], atol=1e-5)

    found = stored.part("tune", "report", Tuning, launch.kernel)
    dropped = {trial.tile: trial.dropped for trial in found.trials}
    assert name(32) in found.default
    assert "differs from the default" in dropped[name(256, step=2)]
    assert "power of 2" in dropped[name(48)]
    assert "pre_hook calls zero_" in dropped[name(64)]
    assert name(128) in dawn("show gather tune")
    assert f"{name(128)}, 3.50x" in dawn("kernels gather")
    assert "atom.global" in dawn("show gather codegen --op tt.atomic_rmw")
    replayed = dawn("passes gather schedule --op tt.atomic_rmw")
    assert ("tensor<128x" in replayed, "tensor<32x" in replayed) == (True, False)

    key, sizes = stored.record("tune", launch.kernel).key, stored.record("import").blobs
    blobs = Blobs({digest: store.blobs.get(digest) for digest in (*key.inputs.values(), *sizes)})
    assert dawn("rerun gather --from schedule --json")["results"][0]["changed"] == []
    return Request(key.inputs, key.target, key.options), blobs


@pytest.mark.parametrize("gpu", ["cuda:sm_80"], indirect=True)
def test_a_later_configuration_wins_with_its_grid_and_each_timed_launch_has_fresh_operands(gpu, tuned):
    from dawn_dist.stages import tune
    from dawn_dist.stages.tune import configurations, selection

    request, blobs = tuned
    configurations._FLUSH_BYTES, selection._FIRST, selection._FINAL = 256, (3, 3, 0), (9, 9, 0)
    tritons = {digest for part, digest in request.inputs.items() if part == "codegen.binary" or "BLOCK" in part}
    firsts = []

    def launch(binary, machine, device, grid, _shared, given):
        if binary not in tritons:
            return
        out = machine.memory(int.from_bytes(given[2], "little"), 4 * 200, device).view(np.float32)
        firsts.append(hashlib.sha256(out).hexdigest())
        out += 2 if grid == (1, 1, 1) else 1
        machine.clock += grid[0] / 10

    gpu.machine.images = kernels.compiled(launch, typed=True)
    found = codec.decode(blobs[tune.run(request, blobs)["report"]], Tuning)
    assert (found.winner.tile, found.winner.speedup) == (name(128), pytest.approx(3.5, rel=1e-3))
    assert len(firsts) > 30
    assert len(set(firsts[1:])) == 2, "after the example's own launch, only the two seeded values"


def test_a_winner_brings_its_own_boxes_and_gives_way_to_an_edit(dawn, store, monkeypatch, tmp_path):
    time_on_the_simulator(monkeypatch)
    dawn(f"compile {MODELS}:boxes --target cuda:sm_90 --require simulated --tune")
    launch, report = launched(store, "boxes")
    assert (launch.grid, {box.shape for box in report.gpu.tensor_maps}) == ((2, 1, 1), {(16, 64)})
    assert "bytes of shared memory, and sm_90 has" in dawn("show boxes tune")

    (edited := tmp_path / "edited.ttir").write_text(text(jobs.find(store, "boxes"), "partition") + "// edited\n")
    again = dawn(f"rerun boxes --from partition --kernel {launch.kernel} --ir {edited} --name edited --json")[
        "results"
    ][0]
    assert (again["status"], again["tuned"]["winners"]) == ("simulated", {})
    assert launched(store, "boxes", "edited")[0].grid == (4, 1, 1)
