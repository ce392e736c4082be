"""GPU jobs through the real graph and stages, and what the commands say of them."""

import re
from collections import Counter

import pytest
import torch
from msgspec import structs
from rich.console import Console

import dawn_dist
from dawn_dist.api import compiling
from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.runs import RunOptions
from dawn_dist.cli import terminal
from dawn_dist.inspect import jobs as stored_jobs
from dawn_dist.inspect.kernels import kernels
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import host
from dawn_dist.scheduler import driver
from dawn_dist.scheduler.cache import keys
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.targets import registry
from tests.compiling import Function
from tests.scheduler.test_graph import drive

CUDA, ROCM = "cuda:sm_80", "rocm:gfx90a"
without_a_gpu = pytest.mark.skipif(
    any(host.why_not(registry.resolve(name, "", ())) is None for name in (CUDA, ROCM)), reason="a GPU is here"
)


def model(store, function, *inputs, targets, **changes):
    live = compiling._live(store, Function(function), inputs, None, targets[0])
    return structs.replace(live, name="net", targets=targets, **changes)


def product(store, *targets, size=256, dtype=torch.float32, **changes):
    """One contraction, and kernels of other classes."""
    a, b = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).to(dtype)
    return model(store, lambda a, b: (a @ b, a + b), a, b, targets=targets, **changes)


def contraction(store, target=None):
    return next(row for row in kernels(stored_jobs.find(store, "net", target)) if row.kind == "contraction")


def linked_report(store, kernel):
    return stored_jobs.find(store, "net").part("link", "program", Linked).kernels[kernel].report


def test_a_kernel_that_spills_is_scheduled_again_and_every_attempt_is_kept(store, plant, dawn):
    plant(schedule="greedy_schedule")
    net = product(store, ROCM)
    first, executed = drive(store, net, to="link")
    row = contraction(store)
    *spilling, last = row.attempts
    assert (spilling[0].tile, spilling[0].scratch_bytes > 0) == ("256x512x8", True)
    assert all(attempt.spills and not attempt.used for attempt in spilling)
    assert (last.spills, last.used, row.spills, row.tile) == (0, True, 0, last.tile)
    assert linked_report(store, row.id).gpu.tile == last.tile
    assert executed["codegen"] == len(spilling) + first.jobs[0].products.kernels

    again, executed = drive(store, net, to="link")
    assert (again.jobs, executed, again.counts.cached) == (first.jobs, Counter(), first.counts.executed + 1)
    assert not drive(store, net, to="codegen")[1]
    assert dawn("status --json")["results"][0]["warnings"] == []

    assert re.search(r"attempt 1 +spills .* 256x512x8", dawn("kernels net"))
    assert dawn("show net codegen --attempt 1 --part report --json --kernel " + row.id)[0]["text"].count("256x512x8")
    shown = [
        dawn(f"show net codegen --kernel {row.id} {option}")
        for option in ("--attempt 1", f"--attempt {last.attempt}", "")
    ]
    assert shown[0] != shown[1] == shown[2]
    assert [artifact["kernel"] for artifact in dawn("show net llvm --attempt 2 --json")] == [row.id]
    assert f"have at most {last.attempt}" in dawn("show net llvm --attempt 9", status=2)
    assert "runs only once" in dawn("show net linalg --attempt 1", status=2)


def test_if_every_attempt_spills_the_least_is_used_and_warned_of(store, plant, dawn):
    plant(schedule="greedy_schedule", codegen="spilling_codegen")
    drive(store, product(store, CUDA, size=64), to="link")
    row = contraction(store)
    assert [(attempt.spills, attempt.used) for attempt in row.attempts] == [(9, False), (2, True), (5, False)]
    assert linked_report(store, row.id).gpu.tile == row.tile == "64x32x16"
    assert dawn("status --json")["results"][0]["spilling_kernels"] == [row.id]


def test_a_users_tile_is_kept_though_it_spills_and_the_warning_comes_from_the_cache_too(store, dawn):
    net = product(store, ROCM, "cpu", tile="256x512x8")
    for expected in (True, False):
        assert bool(drive(store, net, to="link")[1]) == expected
        row = contraction(store, ROCM)
        assert (row.tile, row.spills > 0, row.attempts) == ("256x512x8", True, ())
        warnings = [result["warnings"] for result in dawn("status --json")["results"]]
        assert warnings == [[f"1 kernel spilling registers: {row.id}"], []]
        assert f"warning: net ({ROCM}) calls 1 kernel spilling" in dawn("status")
    for target in (ROCM, "cpu"):
        stored = stored_jobs.find(store, "net", target)
        tiled = [kernel.id for kernel in stored.plan.kernels if stored.record("schedule", kernel.id).key.options]
        assert tiled == ([row.id] if target == ROCM else [])

    snapshot, executed = drive(store, structs.replace(net, tile=None), to="link")
    assert executed == Counter(schedule=1, llvm=1, codegen=1, link=1)
    assert not snapshot.jobs[0].products.spilling_kernels


def test_a_tile_that_does_not_fit_fails_in_schedule(store):
    (job,) = drive(store, product(store, CUDA, tile="256x256x64"), to="link")[0].jobs
    assert (job.failure.stage, job.failure.op_kind) == ("schedule", "aten.mm.default")
    assert "shared memory" in job.failure.message


def test_real_work_on_one_thread_is_a_warning(store, dawn):
    drive(store, model(store, lambda x: x.cumsum(0), torch.randn(1 << 17), targets=(CUDA,)), to="link")
    (result,) = dawn("status --json")["results"]
    assert (len(result["serial_kernels"]), result["scalar_kernels"]) == (1, [])
    assert "calls 1 kernel doing real work on one thread" in dawn("status")


@pytest.mark.parametrize(
    ("target", "columns", "instruction"),
    [(CUDA, "registers", "mma.sync"), (ROCM, "vgpr +agpr +sgpr", "v_mfma")],
)
def test_kernels_gives_a_gpus_figures(store, dawn, target, columns, instruction):
    drive(store, product(store, target, dtype=torch.float16), to="codegen")
    row = next(row for row in dawn("kernels net --json") if row["class"] == "contraction")
    assert {"id", "class", "launches", "ops", "vectorized", "registers", "spills"} <= set(row)
    assert row["matrix_instruction"] in dawn(f"show net codegen --kernel {row['id']}")
    assert (row["shared_bytes"] > 0, 0 < row["occupancy"] <= 1, row["scratch_bytes"]) == (True, True, 0)
    assert (row["scalar_registers"] is None) == (row["accumulator_registers"] is None) == (target == CUDA)
    table = dawn("kernels net")
    assert re.search(rf"launches +{columns} +spills +scratch +shared +occupancy +tile +matrix", table)
    assert re.search(rf"{row['id']} +contraction +1 +{row['registers']} .* {row['tile']} +{instruction}", table)


def test_a_narrow_terminal_gets_every_figure_unbroken(store, dawn, monkeypatch):
    drive(store, product(store, ROCM, size=64, dtype=torch.float16), to="codegen")
    wide = dawn("kernels net")
    monkeypatch.setattr(terminal, "console", lambda stderr=False: Console(stderr=stderr, width=80))
    narrow = dawn("kernels net")
    assert max(map(len, narrow.splitlines())) <= 80 < len(wide.splitlines()[0])
    assert set(narrow.split()) == set(wide.split())


def test_a_new_assembler_generates_its_own_targets_code_again(store, monkeypatch):
    net = product(store, CUDA, ROCM, size=16)
    drive(store, net, to="link")
    version = keys.version
    for tool, target in (("nvidia-cuda-nvcc-cu12", CUDA), ("ziglang", ROCM)):
        stored = stored_jobs.find(store, "net", target)
        assert stored.record("codegen", stored.plan.kernels[0].id).key.tools[tool] == version(tool)
    monkeypatch.setattr(keys, "version", lambda tool: "99" if tool == "ziglang" else version(tool))
    assert drive(store, net, to="link")[1] == Counter(codegen=len(stored.plan.kernels))


@without_a_gpu
def test_a_simulation_shares_its_node_is_cached_and_is_not_verified(store, dawn):
    alone = {}

    class Watching(InProcess):
        async def run(self, task, needs):
            if task.chains[0].stages[0].name == "verify":
                alone[task.chains[0].request.target.kind] = task.hardware != host.SIMULATOR
            return await super().run(task, needs)

    net = product(store, "cpu", CUDA, size=16)
    driver.drive(store, RunOptions(), (net,), Watching())
    assert alone == {"cpu": True, "cuda": False}
    assert stored_jobs.find(store, "net", CUDA).record("verify").key.hardware == host.SIMULATOR
    results = [(r["status"], r["simulation"], r["dtype"]) for r in dawn("status --json")["results"]]
    assert results == [("verified", None, "f32"), ("simulated", "whole", "f32")]
    assert re.search(rf"{CUDA} +simulated whole +f32", dawn("status"))
    assert "the simulator measures no time" in dawn(f"bench net --target {CUDA}", status=2)

    for required, status in ((Status.SIMULATED, Status.SIMULATED), (Status.VERIFIED, Status.FAILED)):
        snapshot, executed = drive(store, net, require=required)
        assert ([job.status for job in snapshot.jobs], executed) == ([Status.VERIFIED, status], Counter())
    assert "only simulated" in snapshot.jobs[1].failure.message


@without_a_gpu
def test_compile_says_that_a_gpu_program_cannot_run_here(store):
    for kept in (None, store.files.url):
        with pytest.raises(dawn_dist.CompileError, match=r"compiled, but cannot run here: .*NVIDIA"):
            dawn_dist.compile(torch.nn.ReLU(), (torch.randn(8),), target=CUDA, store=kept)
    assert stored_jobs.find(store, "ReLU").job.status is Status.SIMULATED
    with pytest.raises(dawn_dist.UsageError, match="cuda:sm_80, cuda:sm_90, rocm:gfx90a, rocm:gfx942"):
        dawn_dist.compile(torch.nn.ReLU(), (torch.randn(8),), target="cuda:sm_70")
