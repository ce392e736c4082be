"""`--tune` through the real graph and stages. Where it matters which tile wins, the clock is made up."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs

import dawn_dist
from dawn_dist.api import compiling
from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.runs import RunOptions
from dawn_dist.inspect import jobs as stored_jobs
from dawn_dist.inspect.kernels import kernels
from dawn_dist.plan.overrides import Override
from dawn_dist.plan.program import Linked
from dawn_dist.scheduler import driver, jobs
from dawn_dist.scheduler.cluster.placement import Site
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.scheduler.tuning import search
from dawn_dist.stages.pipeline import CANDIDATES, TUNE
from tests.cli.sandbox import FOREIGN
from tests.compiling import Function
from tests.scheduler.test_gpus import CUDA, contraction, without_a_gpu
from tests.scheduler.test_graph import drive


def layer(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(8, 16)


def model(store, module, name="net", **changes):
    """With eight rows, on every CPU the candidates include tiles of three, five and six."""
    return structs.replace(compiling._live(store, module, (torch.randn(8, 8),), None, "cpu"), name=name, **changes)


@pytest.fixture
def rigged(monkeypatch):
    stage = replace(TUNE, module="tests.scheduler.rigged_tune")
    monkeypatch.setattr(search, "TUNE", stage)
    monkeypatch.setattr(jobs, "TUNING", (CANDIDATES, stage))


def linked_schedule(store, name="net"):
    program = stored_jobs.find(store, name).part("link", "program", Linked)
    return program.kernels[contraction(store).id].report.schedule


def test_the_python_call_tunes_a_dynamic_kernel_at_the_examples_size(store):
    net, x, dynamic = layer(), torch.randn(5, 8), ({0: torch.export.Dim("rows")},)
    program = dawn_dist.compile(net, (x,), store=store.files.url, dynamic_shapes=dynamic, tune=True)
    for other in (x, torch.randn(1, 8), torch.randn(37, 8)):
        np.testing.assert_allclose(program(other), net(other).detach(), atol=1e-5)
    stored = stored_jobs.find(store, "Linear")
    ((kernel, tile),) = stored.job.products.tuned.winners.items()
    found = stored.part("tune", "report", search.Tuning, kernel)
    assert (found.dims, found.hardware) == ((5,), stored.record("verify").key.hardware)
    assert found.trials
    assert all(trial.ms is not None and not trial.dropped for trial in found.trials)
    assert stored.record("schedule", kernel).key.options.get("tile") == tile


@pytest.mark.usefixtures("rigged")
def test_a_winner_is_used_shared_and_kept_but_only_on_request(store, dawn):
    net = model(store, layer())
    drive(store, net)
    default = linked_schedule(store)
    assert "it had no --tune" in dawn("show net tune", status=2)

    first, executed = drive(store, net, tune=True, name="tuned")
    row = contraction(store)
    tile = min(trial.tile for trial in row.tuning.trials)
    assert (first.jobs[0].status, row.tuning.winner.tile, row.tuning.default) == (Status.VERIFIED, tile, default)
    assert linked_schedule(store).startswith(tile.rpartition("x")[0])
    assert (executed["tune"], executed["codegen"], executed["partition"]) == (1, len(row.tuning.trials), 0)

    assert dawn("status --json")["results"][0]["tuned"]["winners"] == {row.id: tile}
    assert "beat the default for 1 of 1 kernel" in dawn("status")
    assert re.search(rf"{row.id} .* {tile}, \d\.\d\dx", dawn("kernels net"))
    assert tile in dawn(f"show net tune --kernel {row.id}")
    assert {"candidates", "tune"} < {entry["stage"] for entry in dawn("show net --json")}
    number = next(attempt.attempt for attempt in row.attempts if attempt.asked == tile)
    assert dawn(f"show net codegen --kernel {row.id} --attempt {number}") == dawn(f"show net codegen --kernel {row.id}")
    reasons = {stage["stage"]: stage for stage in dawn("why net --json")["stages"]}
    assert reasons["tune"]["executed"] == 1
    assert [(change["name"], change["after"]) for change in reasons["schedule"]["changes"]] == [("tile", tile)]

    again = dawn("rerun net --from schedule --json")["results"][0]
    assert (again["changed"], again["tuned"]["winners"]) == ([], {row.id: tile})
    resumed = dawn("resume tuned --json")
    assert (resumed["stages"]["executed"], resumed["results"][0]["tuned"]["winners"]) == (0, {row.id: tile})

    dawn("gc --keep-last 1")
    assert dawn("fsck --json")["clean"]
    assert drive(store, net, tune=True)[1] == Counter()
    other = model(store, torch.nn.Sequential(layer(1), torch.nn.Softmax(0)), "other")
    assert not {"candidates", "tune"} & drive(store, other, tune=True)[1].keys()
    assert linked_schedule(store, "other") == linked_schedule(store) != default

    assert drive(store, net)[0].jobs[0].products.tuned is None
    assert linked_schedule(store) == default


@pytest.mark.usefixtures("rigged")
def test_other_hardware_or_a_lost_report_is_timed_again(store, dawn):
    class Elsewhere(InProcess):
        async def site(self, target):
            return Site("another CPU", threads=1)

    net = model(store, layer())
    drive(store, net, to="link", tune=True)
    run = driver.drive(store, RunOptions(to="link", tune=True), (net,), Elsewhere())
    assert run.snapshot.counts.executed == 1
    assert re.search(r"tune .* hardware: .* -> another CPU", " ".join(dawn("why net").split()))

    assert drive(store, net, to="link", tune=True)[1] == Counter()
    report = stored_jobs.find(store, "net").record("tune", contraction(store).id).parts["report"]
    store.files.write(f"blobs/{report[:2]}/{report}", b"damaged")
    assert [finding["stages"] for finding in dawn("fsck --json", status=1)["damage"]] == [["tune"]]
    assert drive(store, net, to="link", tune=True)[1] == Counter(tune=1)


@pytest.mark.usefixtures("rigged")
def test_candidates_that_fail_are_wrong_or_crash_are_recorded_and_dropped(store, plant):
    plant(schedule="treacherous_schedule")
    (job,) = drive(store, model(store, layer()), tune=True)[0].jobs
    found = contraction(store).tuning
    dropped = {trial.tile[0]: trial.dropped for trial in found.trials if trial.dropped}
    assert dropped.pop("3") == "it failed in schedule: planted fault"
    assert dropped.pop("5").startswith("it differs from the default: element")
    assert dropped.pop("6").startswith("it failed in tune: its process was killed by SIG")
    assert (job.status, dropped) == (Status.VERIFIED, {})
    assert found.winner.tile == min(trial.tile for trial in found.trials if not trial.dropped)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_candidate_of_a_convolution_and_of_a_batched_product_matches_the_default(store, dtype):
    def function(filters, x):
        maps = torch.conv2d(x.to(dtype), filters, padding=1).relu().flatten(2)
        return (maps @ maps.mT).float()

    net = Function(function, [torch.randn(20, 5, 3, 3).to(dtype)])
    dawn_dist.compile(net, (torch.randn(2, 5, 7, 6),), store=store.files.url, tune=True)
    found = [row.tuning for row in kernels(stored_jobs.find(store, "Function")) if row.tuning]
    assert (len(found), [trial for each in found for trial in each.trials if trial.dropped]) == (2, [])


@pytest.mark.slow
def test_winograds_convolution_is_timed_beside_direct_ones(store):
    torch.manual_seed(0)
    dawn_dist.compile(
        torch.nn.Conv2d(32, 32, 3, padding=1), (torch.randn(1, 32, 8, 8),), store=store.files.url, tune=True
    )
    (found,) = (row.tuning for row in kernels(stored_jobs.find(store, "Conv2d")) if row.tuning)
    assert found.default.startswith("Winograd")
    assert found.trials
    assert not any(trial.dropped for trial in found.trials)


def test_a_product_whose_size_depends_on_data_keeps_the_default(store):
    net = Function(lambda weight, x: x[x[:, 0] > 0] @ weight, [torch.randn(8, 16)])
    (job,) = drive(store, model(store, net), to="codegen", tune=True)[0].jobs
    assert list(job.products.tuned.skipped.values()) == ["it is empty in the example, or its sizes depend on data"]


def test_the_users_own_tile_stays(store, dawn):
    net = model(store, layer(), custom=(Override("schedule", "tile", "2x16x8"),))
    assert not {"candidates", "tune"} & drive(store, net, to="link", tune=True)[1].keys()
    assert linked_schedule(store).startswith("2x16")
    assert "1 more was not timed: its schedule is set by an override" in dawn("status")


@without_a_gpu
def test_without_the_hardware_it_says_so_and_keeps_the_default(store, dawn):
    net = structs.replace(model(store, layer()), targets=(FOREIGN, CUDA))
    drive(store, net, to="link")
    snapshot, executed = drive(store, net, to="link", tune=True)
    reasons = [job.products.tuned.reason for job in snapshot.jobs]
    assert (executed, "it is built for" in reasons[0], "the simulator" in reasons[1]) == (Counter(), True, True)
    assert dawn("status").count("is not tuned, and keeps the default tiles") == 2
    assert "cannot stop after llvm" in dawn("compile net.onnx --tune --to llvm", status=2)
