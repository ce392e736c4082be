"""What a crash, a limit or a setback costs, through the real graph and stages."""

import asyncio
from collections import Counter

import pytest
import torch

from dawn_dist.artifacts.leases import LapsedError
from dawn_dist.artifacts.records import Record, Status
from dawn_dist.artifacts.runs import RunOptions, State
from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import settings
from dawn_dist.inspect import jobs as stored_jobs
from dawn_dist.scheduler import driver, graph, run_options
from dawn_dist.scheduler.executors import Executor, InProcess
from dawn_dist.scheduler.process import limits, worker
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.scheduler.tasks import TransientFailure
from dawn_dist.stages.pipeline import STAGES
from tests.artifacts.test_leases import suspend
from tests.scheduler.test_graph import Waves, drive, mlp, model, statuses

WAYWARD = """\
import ctypes, os, subprocess, sys, time, torch

def fine():
    return torch.nn.ReLU(), (torch.ones(3),)

def crashes():
    print("about to go, with", os.environ["STORE_SECRET_KEY"], file=sys.stderr)
    ctypes.string_at(0)

def hangs():
    time.sleep(600)

def eats_in_a_child():
    subprocess.run([sys.executable, "-c", "import time; hoard = b'x' * (1 << 30); time.sleep(600)"])

def leaves():
    os._exit(0)

def is_killed():
    os.kill(os.getpid(), 9)

def quotes_latin1():
    raise ValueError(os.fsdecode(b"caf\\xe9") + "!" * 10**7)

def spoils():
    torch.nn.ReLU = None
    return fine()
"""


def test_a_crash_a_hang_and_a_leak_in_a_pass_fail_only_their_own_jobs(store, plant):
    plant(schedule="wayward_schedule")
    models = [model(store, Waves(wave), wave.__name__) for wave in (torch.cos, torch.sin, torch.log, torch.abs)]
    snapshot, _ = drive(store, *models, time_limits={"schedule": 5}, memory_limits={"schedule": 600 << 20})
    crash, hang, leak, fine = (job.failure for job in snapshot.jobs)
    assert (fine, statuses(snapshot)["abs"]) == (None, Status.VERIFIED)
    assert [(f.stage, f.step, f.signal, f.limit) for f in (crash, hang, leak)] == [
        ("schedule", "wayward", "SIGSEGV", None),
        ("schedule", "wayward", "SIGKILL", "time"),
        ("schedule", "wayward", "SIGKILL", "memory"),
    ]
    assert "line 14 in wayward" in crash.output
    assert "line 16 in wayward" in hang.output
    for job in snapshot.jobs[:3]:
        stored = stored_jobs.find(store, job.model)
        assert [k.id for k in stored.plan.kernels if not stored.pin("codegen", k.id)] == [job.failure.kernel]


def test_so_do_they_in_an_import_and_no_secret_is_recorded(store, tmp_path, monkeypatch):
    monkeypatch.setenv("STORE_SECRET_KEY", "correct-horse")
    monkeypatch.setenv("DAWN_THREADS", "1")
    (tmp_path / "wayward.py").write_text(WAYWARD)
    names = ["spoils", "crashes", "hangs", "eats_in_a_child", "leaves", "is_killed", "fine"]
    own = {"hangs": 'time_limit = "1s"', "eats_in_a_child": 'memory_limit = { import = "900MiB" }'}
    tables = (f'[models.{name}]\nsource = "wayward.py:{name}"\n{own.get(name, "")}\n' for name in names)
    (tmp_path / "zoo.toml").write_text("".join(tables))
    order = run_options.make([str(tmp_path / "zoo.toml")], to="import")
    jobs = driver.drive(store, order, run_options.read(order), InProcess()).snapshot.jobs
    assert [(job.failure.step, job.failure.signal, job.failure.limit) for job in jobs[:-1]] == [
        ("build", None, None),
        ("build", "SIGSEGV", None),
        ("build", "SIGKILL", "time"),
        ("build", "SIGKILL", "memory"),
        ("build", None, None),
        ("build", "SIGKILL", None),
    ]
    assert jobs[-1].status is Status.COMPILED
    assert "about to go, with ***" in jobs[1].failure.output
    assert "exited with status 0" in jobs[4].failure.message
    assert "runs out of memory" in jobs[5].failure.message
    assert not any(b"correct-horse" in path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())


def test_one_models_limit_does_not_fail_another_that_shares_its_kernel(store, plant):
    plant(schedule="wayward_schedule")
    tight = model(store, Waves(torch.log), "tight", memory_limits={"schedule": 500 << 20})
    snapshot, _ = drive(store, tight, model(store, Waves(torch.log), "roomy"), to="schedule")
    assert statuses(snapshot)["roomy"] is Status.COMPILED


class Unlucky(InProcess):
    """Loses each task of a stage some times over, after its work is done if `late`."""

    batch = Executor.batch

    def __init__(self, stage, times, *, late=False):
        super().__init__()
        self.stage, self.times, self.late, self.sizes, self.executed = stage, times, late, [], Counter()

    async def run(self, task, needs):
        if is_hit := task.chains[0].stages[0].name == self.stage:
            self.sizes.append(len(task.chains))
        is_lost = is_hit and len(self.sizes) <= self.times
        trails = await super().run(task, needs) if self.late or not is_lost else []
        self.executed.update(o.record.key.stage for trail in trails for o in trail if getattr(o, "executed", False))
        return [(TransientFailure("the node is gone"),) for _ in task.chains] if is_lost else trails


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(graph, "_PAUSES", (0, 0, 0))


@pytest.mark.usefixtures("hasty")
@pytest.mark.parametrize("late", [False, True])
def test_a_lost_batch_is_sent_again_kernel_by_kernel_and_nothing_is_done_twice(store, late):
    executor = Unlucky("schedule", 1, late=late)
    snapshot = driver.drive(store, RunOptions(), (model(store, mlp()),), executor).snapshot
    kernels = snapshot.jobs[0].products.kernels
    assert (snapshot.jobs[0].status, snapshot.counts.retries) == (Status.VERIFIED, 1)
    assert executor.sizes == [kernels] + [1] * (0 if late else kernels)
    assert (executor.executed["codegen"], snapshot.counts.executed) == (kernels, executor.executed.total())


@pytest.mark.usefixtures("hasty")
def test_setbacks_are_tried_a_bounded_number_of_times_and_a_compiler_error_once(store, plant):
    executor = Unlucky("link", 99)
    (job,) = driver.drive(store, RunOptions(), (model(store, mlp()),), executor).snapshot.jobs
    assert (job.failure.stage, job.failure.message) == ("link", "the node is gone; it was tried 4 times")
    assert len(executor.sizes) == 4

    plant(schedule="faulty_schedule")
    executor = Unlucky("schedule", 0)
    snapshot = driver.drive(store, RunOptions(), (model(store, Waves(torch.sin)),), executor).snapshot
    assert (snapshot.jobs[0].failure.message, len(executor.sizes), snapshot.counts.retries) == ("planted fault", 1, 0)


def test_an_error_that_json_cannot_hold_is_stored_and_printed(store, dawn, tmp_path):
    (tmp_path / "wayward.py").write_text(WAYWARD)
    for line in (f"compile {tmp_path}/wayward.py:quotes_latin1", "status"):
        (result,) = dawn(f"{line} --json", status=1)["results"]
        assert r"caf\udce9!" in result["error"]
        assert len(result["error"]) < 100_000
    assert r"caf\udce9!" in dawn("resume", status=1)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(graph.TaskGraph, "_hit"), (InProcess, "_start_compilers"), (worker._Worker, "_step")],
    ids=["lookup", "executor", "worker"],
)
def test_a_fault_around_a_stage_fails_only_the_jobs_that_wait_for_it(store, monkeypatch, owner, name):
    models = [model(store, Waves(torch.sin), name) for name in ("first", "twin")] + [model(store, mlp(), "other")]
    real, ir = getattr(owner, name), store.pinned(models[0].imported, Record).parts["ir"]

    def faulty(self, chain, *rest):
        if ir in chain.request.inputs.values():
            raise KeyError("surprise")
        return real(self, chain, *rest)

    monkeypatch.setattr(owner, name, faulty)
    *hit, other = drive(store, *models, to="linalg")[0].jobs
    assert other.status is Status.COMPILED
    assert {(job.failure.stage, job.failure.message, job.failure.unexpected) for job in hit} == {
        ("linalg", "KeyError: 'surprise'", True)
    }


def test_a_run_whose_lease_lapses_stops_and_leaves_no_verdict(store, monkeypatch):
    class Suspended(Unlucky):
        async def run(self, task, needs):
            if task.chains[0].stages[0].name == "partition":
                suspend(monkeypatch)
                await asyncio.Event().wait()
            return await super().run(task, needs)

    with pytest.raises(LapsedError):
        driver.drive(store, RunOptions(), (model(store, mlp()),), Suspended("", 0))
    run = store.runs.find(None)
    assert (run.snapshot.state, run.snapshot.jobs[0].status.is_final) == (State.LIVE, False)
    snapshot, executed = drive(store, model(store, mlp()), to="partition")
    assert (statuses(snapshot), executed) == ({"net": Status.COMPILED}, Counter(partition=1))


def limits_of(tmp_path, defaults, own, **flags):
    (tmp_path / "zoo.toml").write_text(f'[defaults]\n{defaults}\n[models.net]\nsource = "hf:org/net"\n{own}\n')
    order = run_options.make([str(tmp_path / "zoo.toml")], **flags)
    return limits.by_stage(order, run_options.read(order)[0])


def test_a_flag_goes_before_a_model_and_a_model_before_the_defaults(tmp_path):
    found = limits_of(
        tmp_path,
        'time_limit = "2m"\nmemory_limit = { import = "8 GiB" }',
        "time_limit = { llvm = 30, link = '1h' }",
        time_limits=["link=5s"],
        memory_limits=["verify=1GB", "512M"],
    )
    assert [found[stage] for stage in ("import", "llvm", "link", "verify")] == [
        Limits(120, 512 << 20),
        Limits(30, 512 << 20),
        Limits(5, 512 << 20),
        Limits(120, 10**9),
    ]
    assert tuple(STAGES) == settings.STAGE_NAMES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("time_limit = 0", "above 0"),
        ("time_limit = -3", "not a time"),
        ("time_limit = true", "not a time"),
        ("memory_limit = 512", "not a size such as"),
        ("memory_limit = { imprt = '1GiB' }", "did you mean 'import'"),
    ],
)
def test_a_bad_limit_is_refused(tmp_path, line, message):
    with pytest.raises(UsageError, match=message):
        limits_of(tmp_path, "", line)
