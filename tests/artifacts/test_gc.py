import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import dawn_dist
from dawn_dist.artifacts import leases, records
from dawn_dist.artifacts.backends import Folder
from dawn_dist.artifacts.fsck import check
from dawn_dist.artifacts.gc import UnknownNeedsError, collect, preview
from dawn_dist.artifacts.leases import BusyError
from dawn_dist.artifacts.records import HubPin, Key, Record, Status
from dawn_dist.artifacts.retention import Keep
from dawn_dist.artifacts.runs import ModelRequest, Rerun, RunOptions, Snapshot
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import UsageError
from tests.artifacts.stores import (
    X,
    blob_path,
    compile_net,
    compile_stored,
    contents,
    copy,
    mentioned,
    open_whole,
    statuses,
)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The second shares the first's kernels, and the third has its own."""
    url = str(tmp_path_factory.mktemp("history"))
    runs = compile_net(url, name="nightly"), compile_net(url, seed=1, name="release")
    return (*runs, compile_net(url, width=7, name="nightly")), contents(Store.open(url))


@pytest.fixture
def runs(history):
    return history[0]


@pytest.fixture
def store(history, tmp_path):
    return copy(history[1], str(tmp_path / "store"))


def ids(*runs):
    return tuple(run.request.id for run in runs)


def test_a_kept_run_is_whole_and_nothing_else_is_left(history, anywhere, tmp_path):
    (first, kept, last), files = history
    store = copy(files, anywhere)
    store.hub_pins.put("a" * 64, HubPin("commit"))
    shown, before = open_whole(store, kept, tmp_path), contents(store)
    foreseen = preview(store, Keep(("release",)))
    assert contents(store) == before

    collected, after = collect(store, Keep(("release",))), contents(store)
    assert collected == replace(foreseen, dry_run=False)
    assert (collected.kept_runs, collected.removed_runs) == (ids(kept), ids(first, last))
    assert collected.freed_bytes == sum(len(data) for name, data in before.items() if name not in after)
    reachable = mentioned(files, [name for name in files if kept.request.id in name])
    assert {name for name in after if name.startswith("blobs/")} == reachable
    assert store.hub_pins.get("a" * 64) == HubPin("commit")
    assert open_whole(store, kept, tmp_path) == shown
    assert (check(store).clean, check(store).lost) == (True, ())
    assert compile_net(anywhere, seed=1).snapshot.counts.executed == 0
    assert statuses(compile_net(anywhere, width=7)) == [Status.VERIFIED]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (Keep(), [0, 1, 2]),
        (Keep(("nightly",)), [0, 2]),
        (Keep(("nightly~1",)), [0]),
        (Keep(last=0), []),
        (Keep(last=9), [0, 1, 2]),
        (Keep(within=86400), [1, 2]),
        (Keep(("nightly~1",), last=1), [0, 2]),
    ],
)
def test_runs_are_kept_by_name_count_or_age(store, runs, keep, kept):
    old = replace(runs[0].request, started=time.time() - 2 * 86400)
    store.files.write(f"runs/{old.id}/request.json", records.encode(old))
    collect(store, keep)
    assert store.files.names("runs") == [runs[number].request.id for number in kept]
    assert bool(contents(store)) == bool(kept)


def test_by_default_only_what_no_run_needs_goes(store, history):
    store.blobs.mark(store.blobs.put(b"a source file that was shipped"))
    store.files.write("blobs/ab/.partial-0123456789abcdef", b"half")
    store.files.write(f"stages/ab/{'ab' * 32}", b"{")
    store.files.write("runs/20200101-000000-000abcd/incomplete", b"")
    store.files.write(young := "damaged/.partial-0123456789abcdef", b"")
    collect(store, Keep())
    assert contents(store) == history[1] | {young: b""}
    assert len(store.files.names("runs")) == 3


def test_no_file_goes_that_dawn_would_not_have_named_so(store, runs):
    theirs = {
        "blobs/notes.txt", "blobs/ab/.partial-download", "jobs/mine/.partial-0123456789abcdef", "live/feed",
        "runs/20200101-120000-bert/model.ckpt", "runs/20990101-120000-bert/request.json",
        f"runs/{runs[0].request.id}/notes.txt", f"stages/cd/{'ab' * 32}",
    }  # fmt: skip
    for name in theirs:
        store.files.write(name, b"not Dawn's")
    assert collect(store, Keep(last=1)).kept_runs == ids(runs[2])
    assert check(store).clean
    collect(store, Keep(last=0))
    assert contents(store).keys() == theirs


def test_a_run_that_was_moved_and_linked_is_kept_whole(store, runs, tmp_path):
    shown, folder = open_whole(store, runs[2], tmp_path), tmp_path / "store/runs" / runs[2].request.id
    folder.symlink_to(folder.rename(tmp_path / "archive"))
    assert collect(store, Keep(last=0)).kept_runs == ids(runs[2])
    assert open_whole(store, runs[2], tmp_path) == shown
    (tmp_path / "archive").rename(tmp_path / "away")
    with pytest.raises(UnknownNeedsError):
        collect(store, Keep())


def test_nothing_is_deleted_while_a_kept_run_lacks_its_snapshot(store, runs):
    store.files.delete(f"runs/{runs[1].request.id}/snapshot.json")
    before = contents(store)
    with pytest.raises(UnknownNeedsError, match=r"snapshot\.json"):
        collect(store, Keep())
    assert contents(store) == before


@pytest.mark.parametrize("spelling", ["relaese", "nightly~2", "", "20200101-000000-000abcd"])
def test_a_misspelt_name_deletes_nothing(store, history, spelling):
    with pytest.raises(UsageError):
        collect(store, Keep(("release", spelling)))
    assert contents(store) == history[1]


@pytest.mark.parametrize("lost", ["request", "snapshot", "record", "kernel pins"])
def test_nothing_is_deleted_when_a_kept_runs_needs_are_unknown(store, runs, lost):
    run, products = runs[1].request.id, runs[1].snapshot.jobs[0].products
    blobs = {"record": products.pins["import"], "kernel pins": products.kernel_pins}
    store.files.write(blob_path(blobs[lost]) if lost in blobs else f"runs/{run}/{lost}.json", b"{")
    before = contents(store)
    with pytest.raises(UnknownNeedsError, match=run):
        collect(store, Keep(("nightly",) if lost == "request" else ("release",)))
    assert contents(store) == before
    assert collect(store, Keep(last=1)).kept_runs == ids(runs[2])


def test_a_dead_run_keeps_what_it_had_not_pinned_and_the_hits_before_that(store, runs):
    dead = runs[1]
    store.runs.save(dead.request.id, Snapshot.first(dead.request))
    collect(store, Keep(ids(dead)))
    resumed = compile_stored(store.files.url, dead)
    assert (statuses(resumed), resumed.snapshot.counts.executed) == ([Status.VERIFIED], 0)


def test_a_stage_that_a_removed_run_did_again_is_still_a_hit(store, runs):
    linalg = store.pinned(runs[0].snapshot.jobs[0].products.pins["linalg"], Record)
    again = replace(linalg, run=runs[2].request.id, seconds=9.0)
    store.pin(again)
    store.stages.put(records.identity(linalg.key), again)
    collect(store, Keep(ids(runs[0])))
    assert store.lookup(linalg.key) == again
    assert check(store).clean


def test_a_rerun_keeps_what_it_goes_on_from(store, runs, history):
    text, listing = store.blobs.put(b"edited"), store.blobs.put(b"a listing of source files")
    key = Key("linalg", {records.EDIT: text}, {}, None, listing, {})
    edit = store.pin(Record(key, {"ir": text}, {text: 6}, "host", 0.0, 0.0))
    (job,) = runs[2].snapshot.jobs
    rerun = Rerun(stage="linalg", before=job.products, target=job.resolved, edits={"linalg": edit})
    model = ModelRequest("net", {}, ("cpu",), readable=False, rerun=rerun)
    store.runs.start(RunOptions(edited=True), (model,))
    collect(store, Keep(last=1))
    earlier = mentioned(history[1], [f"runs/{runs[2].request.id}/snapshot.json"])
    assert {name for name in contents(store) if name.startswith("blobs/")} == earlier | set(
        map(blob_path, (text, listing, edit))
    )


def test_a_kill_at_any_deletion_leaves_a_usable_store(store, runs, tmp_path, monkeypatch):
    delete, states = Folder.delete, []

    def noting(self, paths):
        if "/live/" not in paths[0]:
            states.append({name: data for name, data in contents(store).items() if not name.startswith("live/")})
        delete(self, paths)

    with monkeypatch.context() as watched:
        watched.setattr(Folder, "delete", noting)
        collect(store, Keep(("release",)))
    shown, end = open_whole(store, runs[1], tmp_path), contents(store)
    assert len(states) > 30
    for number, files in enumerate(states):
        killed = copy(files, str(tmp_path / str(number)))
        checked = check(killed, quick=True)
        assert (checked.damage, checked.lost) == ((), ())
        assert open_whole(killed, runs[1], tmp_path) == shown
        collect(killed, Keep(("release",)))
        assert contents(killed) == end
    halfway = copy(states[len(states) // 2], str(tmp_path / "halfway"))
    assert statuses(compile_net(halfway.files.url, width=7)) == [Status.VERIFIED]


def test_a_gc_that_was_paused_past_its_lease_deletes_no_more(store, history, monkeypatch):
    delete, clocks = Folder.delete, leases._clocks

    def then_pause(self, paths):
        delete(self, paths)
        monkeypatch.setattr(leases, "_clocks", lambda: tuple(now + leases.TERM_SECONDS for now in clocks()))

    monkeypatch.setattr(Folder, "delete", then_pause)
    with pytest.raises(BusyError, match="stopped early"):
        collect(store, Keep(last=0))
    assert len(history[1].keys() - contents(store).keys()) == 1


def test_gc_started_again_and_again_beside_a_compile_loses_nothing(anywhere, tmp_path):
    store, over, refusals = Store.create(anywhere), threading.Event(), []

    def sweep():
        while not over.wait(0.02):
            try:
                collect(Store.open(anywhere), Keep(last=1))
            except BusyError as error:
                refusals.append(str(error))

    with ThreadPoolExecutor(1) as thread:
        sweeping = thread.submit(sweep)
        try:
            for seed in range(2):
                torch.manual_seed(seed)
                net = torch.nn.Linear(8, 4)
                program = dawn_dist.compile(net, (X,), store=anywhere)
                np.testing.assert_allclose(program(X.numpy()), net(X).detach().numpy(), atol=1e-5)
        finally:
            over.set()
        sweeping.result()
    assert any("a run is live" in refusal for refusal in refusals)
    assert (check(store).clean, check(store).lost) == (True, ())
    assert open_whole(store, store.runs.find(None), tmp_path)
