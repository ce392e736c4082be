"""The real stages through the real graph, without Ray. Live modules keep the imports quick."""

import asyncio
import inspect
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs

import dawn_dist
from dawn_dist.api import compiling
from dawn_dist.artifacts.ownership import OWNER
from dawn_dist.artifacts.records import Record, Status
from dawn_dist.artifacts.runs import RunOptions, State
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect import jobs as stored_jobs
from dawn_dist.plan.model import Weights
from dawn_dist.scheduler import driver, jobs
from dawn_dist.scheduler.cache import keys
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.stages.pipeline import STAGES
from tests.cli.sandbox import FOREIGN

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def mlp(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))


class Waves(torch.nn.Module):
    def __init__(self, wave):
        super().__init__()
        self.inner, self.wave = mlp(), wave

    def forward(self, x):
        shifted = x + 1
        return self.inner(x), self.wave(shifted)


def model(store, module, name="net", target="cpu", **changes):
    return structs.replace(compiling._live(store, module, (X,), None, target), name=name, **changes)


class Counting(InProcess):
    def __init__(self):
        super().__init__()
        self.executed = Counter()

    async def run(self, task, needs):
        trails = await super().run(task, needs)
        self.executed.update(o.record.key.stage for trail in trails for o in trail if getattr(o, "executed", False))
        return trails


def drive(store, *models, **order):
    executor = Counting()
    run = driver.drive(Store.open(store.files.url), RunOptions(**order), models, executor)
    return run.snapshot, executor.executed


def statuses(snapshot):
    return {job.model: job.status for job in snapshot.jobs}


def blob_path(digest):
    return f"blobs/{digest[:2]}/{digest}"


def test_equal_kernels_compile_once_and_a_second_run_does_nothing(store):
    models = [model(store, mlp(seed), f"net{seed}") for seed in range(3)]
    first, executed = drive(store, *models)
    kernels = first.jobs[0].products.kernels
    assert set(statuses(first).values()) == {Status.VERIFIED}
    assert executed == Counter(linalg=1, partition=1, schedule=kernels, llvm=kernels, codegen=kernels, link=3, verify=3)
    assert (first.counts.executed, first.counts.unique_kernels) == (executed.total(), kernels)
    second, executed = drive(store, *models)
    assert not executed
    assert second.jobs == first.jobs
    assert second.counts.cached == first.counts.executed + len(models)


def test_an_unchanged_job_is_one_lookup(store, monkeypatch):
    net = model(store, mlp())
    drive(store, net)
    read, names = type(store.files).read, []
    monkeypatch.setattr(type(store.files), "read", lambda self, name: names.append(name) or read(self, name))
    drive(store, net)
    folders = [name.partition("/")[0] for name in names if not name.endswith(OWNER)]
    # The last three say which blobs the program needs, since a live module's import was no lookup.
    assert folders == ["dawn-store.json", "blobs", "jobs", "blobs", "blobs", "blobs"]


def test_a_rerun_to_the_same_output_stops_there(store, monkeypatch):
    net = model(store, mlp())
    first, _ = drive(store, net)
    key = keys.key

    def upgraded(stage, *arguments):
        return key(replace(stage, tools=("pytest",)) if stage.name in ("linalg", "schedule") else stage, *arguments)

    monkeypatch.setattr(keys, "key", upgraded)
    second, executed = drive(store, net)
    assert executed == Counter(linalg=1, schedule=first.jobs[0].products.kernels)
    assert second.counts.compiled_kernels == 0


def test_other_hardware_or_another_tolerance_verifies_again(store, monkeypatch):
    drive(store, model(store, mlp()))
    assert drive(store, model(store, mlp(), tolerance=1e-5))[1] == Counter(verify=1)
    monkeypatch.setattr("dawn_dist.runtime.host.processor", lambda: "another machine")
    assert drive(store, model(store, mlp()))[1] == Counter(verify=1)


def test_a_mismatch_fails_and_is_never_a_hit(store):
    wide = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.GELU(), torch.nn.Linear(512, 64))
    net = model(store, wide, tolerance=1e-30)
    for _ in range(2):
        snapshot, executed = drive(store, net)
        assert (snapshot.jobs[0].failure.stage, executed["verify"]) == ("verify", 1)


def test_a_foreign_cpu_is_compiled_without_a_task_for_verify(store):
    net = model(store, mlp(), target=FOREIGN)
    first, executed = drive(store, net)
    assert (first.jobs[0].status, executed["link"], executed["verify"]) == (Status.COMPILED, 1, 0)
    assert "this machine" in first.jobs[0].reason
    required, executed = drive(store, net, require=Status.VERIFIED)
    assert (required.jobs[0].status, executed.total()) == (Status.FAILED, 0)


def test_a_run_that_stopped_early_is_taken_up_there(store):
    net = model(store, mlp())
    assert set(drive(store, net, to="llvm")[1]) == {"linalg", "partition", "schedule", "llvm"}
    assert set(drive(store, net)[1]) == {"codegen", "link", "verify"}


@pytest.mark.parametrize("where", ["folder", "memory"])
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[::-1]], ids=["truncated", "scrambled"])
def test_a_run_heals_a_blob_that_it_finds_damaged(tmp_path, where, damage):
    store = Store.create(str(tmp_path) if where == "folder" else f"memory://{tmp_path}")
    drive(store, model(store, mlp(0)))
    stored = stored_jobs.find(store, "net")
    digest = stored.record("codegen", stored.plan.kernels[0].id).parts["binary"]
    good = store.blobs.get(digest)
    store.files.write(blob_path(digest), damage(good))
    snapshot, executed = drive(store, model(store, mlp(1)))
    assert statuses(snapshot) == {"net": Status.VERIFIED}
    assert executed == Counter(codegen=1, link=1, verify=1)
    assert store.blobs.get(digest) == good
    assert not store.blobs.marks()


def test_a_blob_that_nothing_can_make_again_blocks_its_job_alone(store):
    lost, other = model(store, mlp(0), "lost"), model(store, mlp(1), "other")
    weight = store.part(store.pinned(lost.imported, Record), "weights", Weights).blobs[0]
    store.files.delete(blob_path(weight))
    assert statuses(drive(store, lost, other)[0]) == {"lost": Status.BLOCKED, "other": Status.VERIFIED}


@pytest.mark.parametrize("where", ["folder", "memory"])
def test_a_cached_verdict_does_not_outlive_the_programs_weights(tmp_path, where):
    store = Store.create(str(tmp_path) if where == "folder" else f"memory://{tmp_path}")
    net = model(store, mlp())
    assert statuses(drive(store, net)[0]) == {"net": Status.VERIFIED}
    stored = stored_jobs.find(store, "net")
    store.files.delete(blob_path(stored.record("codegen", stored.plan.kernels[0].id).parts["binary"]))
    snapshot, executed = drive(store, net)
    assert (statuses(snapshot), executed) == ({"net": Status.VERIFIED}, Counter(codegen=1))
    store.files.delete(blob_path(stored.part("import", "weights", Weights).blobs[0]))
    assert statuses(drive(store, net)[0]) == {"net": Status.BLOCKED}


def test_records_list_every_blob_of_the_store(store, tmp_path):
    (job,) = drive(store, model(store, mlp()))[0].jobs
    stored = stored_jobs.find(store, "net")
    kernel_pins = [stored.pin(stage, k.id) for k in stored.plan.kernels for stage in ("schedule", "llvm", "codegen")]
    pins = {*job.products.pins.values(), *kernel_pins}
    needed = {job.products.kernel_pins, *pins}.union(*(store.pinned(pin, Record).blobs for pin in pins))
    needed |= {store.pinned(pin, Record).key.code for stage, pin in job.products.pins.items() if stage != "import"}
    needed |= {store.pinned(pin, Record).key.code for pin in kernel_pins}
    assert needed == {path.name for path in (tmp_path / "store/blobs").glob("*/*")}


def test_a_bad_kernel_fails_only_its_jobs_and_names_the_op(store, monkeypatch):
    models = [model(store, Waves(wave), wave.__name__) for wave in (torch.sin, torch.cos, torch.abs)]
    with monkeypatch.context() as planted:
        planted.setitem(STAGES, "schedule", replace(STAGES["schedule"], module="tests.scheduler.faulty_schedule"))
        planted.setattr(jobs, "PIPELINE", tuple(STAGES.values()))
        snapshot, _ = drive(store, *models)
        again, _ = drive(store, *models)
    assert statuses(snapshot) == {"sin": Status.FAILED, "cos": Status.FAILED, "abs": Status.VERIFIED}
    assert (statuses(again), again.counts.executed) == (statuses(snapshot), 2)
    refused, crashed = (job.failure for job in snapshot.jobs[:2])
    lines, first = inspect.getsourcelines(Waves.forward)
    assert (refused.stage, refused.step, refused.op_kind) == ("schedule", "vectorize", "aten.sin.default")
    assert refused.source.endswith(f"test_graph.py:{first + len(lines) - 1}")
    assert (crashed.stage, crashed.signal) == ("schedule", "SIGSEGV")
    stored = stored_jobs.find(store, "cos")
    assert [k.id for k in stored.plan.kernels if not stored.pin("codegen", k.id)] == [crashed.kernel]


def test_compile_returns_a_program_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    net = mlp()
    program = dawn_dist.compile(net, (X,))
    assert not list(tmp_path.iterdir())
    np.testing.assert_allclose(program(X.numpy()), net(X).detach().numpy(), atol=1e-5)


def test_compile_works_inside_a_running_event_loop(store):
    async def cell():
        return dawn_dist.compile(mlp(), (X,), store=store.files.url, verify=False)

    np.testing.assert_allclose(asyncio.run(cell())(X.numpy()), mlp()(X).detach().numpy(), atol=1e-5)
    run = store.runs.find(None)
    assert (run.state, statuses(run.snapshot)) == (State.FINISHED, {"Sequential": Status.COMPILED})


def test_compile_raises_for_a_model_that_cannot_be_compiled():
    with pytest.raises(dawn_dist.CompileError) as raised:
        dawn_dist.compile(Waves(lambda x: x if x.sum() > 0 else -x), (X,))
    assert raised.value.stage == "import"
    with pytest.raises(dawn_dist.CompileError, match="cannot run here"):
        dawn_dist.compile(mlp(), (X,), target=FOREIGN)
    with pytest.raises(dawn_dist.UsageError, match="did you mean 'cpu'"):
        dawn_dist.compile(mlp(), (X,), target="cup")


def test_a_script_needs_no_main_guard_and_loads_no_ray(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, dawn_dist\n"
        "print(sorted({'numpy', 'fsspec', 'msgspec', 'torch'} & set(sys.modules)))\n"
        "import torch\n"
        "print(dawn_dist.compile(torch.nn.ReLU(), (torch.randn(2),))(torch.tensor([-1.0, 2.0]).numpy()))\n"
        "print('ray' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n[0. 2.]\nFalse\n", "")
