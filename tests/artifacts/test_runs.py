import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from dawn_dist.artifacts import inventory
from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.runs import ModelRequest, Run, RunOptions, Snapshot, State
from dawn_dist.artifacts.store import Store
from dawn_dist.cli import main
from dawn_dist.errors import UsageError
from dawn_dist.inspect.runs import report

MODELS = (ModelRequest("net", {}, ("cpu",)),)


@pytest.fixture
def runs(tmp_path):
    return Store.create(str(tmp_path)).runs


def start(runs, name=None):
    time.sleep(0.002)  # Ids count milliseconds.
    return runs.start(RunOptions(name=name), MODELS)


def test_a_run_is_found_by_id_name_and_age(runs):
    first, other, second = (start(runs, name) for name in ("nightly", None, "nightly"))
    found = {spelling: runs.find(spelling).request for spelling in (None, other.id, "nightly", "nightly~1", "~1")}
    assert found == {None: second, other.id: other, "nightly": second, "nightly~1": first, "~1": other}


def test_the_default_is_this_users_latest(runs, monkeypatch):
    monkeypatch.setenv("LOGNAME", "me")
    mine = start(runs)
    monkeypatch.setenv("LOGNAME", "colleague")
    theirs = start(runs)
    monkeypatch.setenv("LOGNAME", "me")
    assert runs.find(None).request == mine
    monkeypatch.setenv("LOGNAME", "newcomer")
    assert runs.find(None).request == theirs


@pytest.mark.parametrize(
    ("spelling", "message"),
    [("nihgtly", "did you mean 'nightly'"), ("nightly~3", "the oldest"), ("nightly~x", "NAME~1"), ("../x", "unknown")],
)
def test_a_run_that_does_not_exist_is_explained(runs, spelling, message):
    start(runs, "nightly")
    with pytest.raises(UsageError, match=message):
        runs.find(spelling)


@pytest.mark.parametrize("name", ["", "a~1", "two\nlines", "20260101-000000-000abcd"])
def test_a_name_that_could_not_be_found_again_is_refused(runs, name):
    with pytest.raises(UsageError, match="cannot name a run"):
        start(runs, name)


def test_a_live_run_is_told_from_a_dead_one(runs):
    request = start(runs)
    fresh = Snapshot.first(request)
    stale = replace(fresh, heartbeat=time.time() - 600)
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    assert Run(request, fresh).state is State.LIVE
    gone = request.process._replace(pid=ended.pid)
    assert Run(replace(request, process=gone), fresh).state is State.DEAD
    # Another container may have the same host name.
    assert Run(replace(request, process=gone._replace(place="elsewhere")), fresh).state is State.LIVE
    assert Run(replace(request, process=gone._replace(place="elsewhere")), stale).state is State.DEAD
    assert Run(request, replace(stale, state=State.FINISHED)).state is State.FINISHED
    assert [result.status for result in report(Run(request, stale)).results] == [Status.BLOCKED]


def test_damaged_files_hide_no_other_run(runs, tmp_path):
    good, bad = start(runs), start(runs)
    (tmp_path / "runs" / bad.id / "request.json").write_text("{")
    (tmp_path / "runs" / good.id / "snapshot.json").write_bytes(b"\xff")
    assert runs.find(None) == Run(good, Snapshot.first(good))


def test_a_heartbeat_that_lands_late_does_not_undo_a_runs_end(tmp_path):
    store = Store.create(f"memory://{tmp_path}")
    request = start(store.runs)
    beat = Snapshot.first(request)
    last = replace(beat, state=State.FINISHED, jobs=(replace(beat.jobs[0], status=Status.COMPILED),))
    store.runs.save(request.id, last)
    store.runs.save(request.id, beat)
    assert store.runs.find(None).snapshot == last
    assert [run.finished for run in inventory.read_runs(store.files, store.files.listing("runs"))] == [True]


def test_status_takes_as_many_requests_for_two_thousand_jobs_as_for_two(tmp_path, monkeypatch, capfd):
    def status(jobs):
        store = Store.create(str(tmp_path / str(jobs)))
        request = store.runs.start(
            RunOptions(), tuple(ModelRequest(f"[bold]net{n}", {}, ("cpu",)) for n in range(jobs))
        )
        first = Snapshot.first(request)
        done = tuple(replace(job, status=Status.COMPILED, reason="as asked") for job in first.jobs)
        store.runs.save(request.id, replace(first, state=State.FINISHED, jobs=done))
        with monkeypatch.context() as patched, pytest.raises(SystemExit, match="0"):  # noqa: PT012
            opened = Store.open(store.files.url)
            patched.setattr(Store, "open", lambda _: opened)
            main(["status"])
        return opened.files.requests, capfd.readouterr().out.splitlines()

    (few, short), (many, long) = status(2), status(2000)
    assert few == many
    assert [line.split() for line in long[:3]] == [line.split() for line in short[:3]]
    assert (long[2000].split(), long[4000]) == (
        ["[bold]net1999", "cpu", "compiled"],
        "[bold]net1999 (cpu) is compiled: as asked",
    )
