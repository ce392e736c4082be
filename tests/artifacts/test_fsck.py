import os
import random

import pytest

import dawn_dist
from dawn_dist.artifacts import blobs
from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.fsck import check
from dawn_dist.artifacts.records import HubPin, Record, Status
from dawn_dist.artifacts.runs import ModelRequest, RunOptions
from dawn_dist.artifacts.store import Store
from dawn_dist.plan.model import Weights
from tests.artifacts.stores import (
    blob_path,
    blobs_by_stage,
    compile_net,
    compile_stored,
    contents,
    copy,
    open_whole,
    statuses,
)

HARMS = {"deleted": None, "truncated": lambda data: data[:-1], "flipped": lambda data: bytes([data[0] ^ 1]) + data[1:]}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    url = str(tmp_path_factory.mktemp("compiled"))
    return compile_net(url), contents(Store.open(url))


@pytest.fixture
def run(compiled):
    return compiled[0]


@pytest.fixture
def store(compiled, tmp_path):
    return copy(compiled[1], str(tmp_path / "store"))


def harm(store, name, how):
    if HARMS[how]:
        store.files.write(name, HARMS[how](store.files.read(name)))
    else:
        store.files.delete(name)


def fsck(store, **options):
    return check(Store.open(store.files.url), **options)


def paths(findings):
    return {finding.path for finding in findings}


def part(store, run, stage, name):
    return store.pinned(run.snapshot.jobs[0].products.pins[stage], Record).parts[name]


def is_wary(store):
    """Whether a run that began now would upload again a large blob that is there."""
    store, large = Store.open(store.files.url), bytes(2 << 20)
    store.blobs.put(large)
    store.blobs.distrust(store.blobs.marks())
    path = f"{store.files.url}/{blob_path(blobs.digest_of(large))}"
    before = os.stat(path).st_ino  # noqa: PTH116
    store.blobs.put(large)
    return os.stat(path).st_ino != before  # noqa: PTH116


def test_a_sound_store_is_clean_and_stays_as_it_is(store, compiled):
    checked = fsck(store)
    assert (checked.clean, checked.lost, checked.runs) == (True, (), 1)
    assert checked.bytes == sum(len(data) for name, data in compiled[1].items() if name.startswith("blobs/"))
    assert contents(store) == compiled[1]


def test_each_blob_alone_is_found_with_its_run_model_and_stage(compiled, tmp_path):
    run, files = compiled
    groups = blobs_by_stage(files)
    for number, name in enumerate(sorted(set().union(*groups.values()))):
        store, how = copy(files, str(tmp_path / str(number))), list(HARMS)[number % 3]
        harm(store, name, how)
        (found,) = fsck(store, quick=how != "flipped").damage
        assert (found.path, found.problem) == (name, "missing" if how == "deleted" else "damaged")
        assert (found.runs, found.models) == ((run.request.id,), ("net",))
        assert set(found.stages) == {stage for stage, names in groups.items() if name in names}


def test_the_next_run_heals_whichever_blobs_were_hit(compiled, anywhere, tmp_path):
    store, seeded = copy(compiled[1], anywhere), random.Random(0)
    names = sorted(name for name in compiled[1] if name.startswith("blobs/"))
    seeded.shuffle(names)
    rounds = 4 if store.files.local else 2
    for group in (names[start::rounds] for start in range(rounds)):
        present = [name for name in group if store.files.size(name)]
        for name in present:
            harm(store, name, seeded.choice(list(HARMS)))
        checked = fsck(store)
        assert not checked.clean
        # A record that is lost hides which blobs it named, so one of those that is missing too leaves no trace.
        assert paths(checked.damage + checked.lost) >= {name for name in present if store.files.size(name)}
        healed = compile_net(anywhere)
        assert statuses(healed) == [Status.VERIFIED]
        assert open_whole(Store.open(anywhere), healed, tmp_path)
        after = fsck(store)
        assert after.damage == ()
        assert not any(healed.request.id in finding.runs for finding in after.lost)
        assert store.blobs.marks() == []


def test_a_source_is_imported_again_when_all_that_it_left_is_damaged(tmp_path):
    (tmp_path / "net.py").write_text("import torch\n\ndef build():\n    return torch.nn.ReLU(), (torch.randn(5),)\n")
    source, store = f"{tmp_path}/net.py:build", Store.create(str(tmp_path / "store"))
    dawn_dist.compile(source, store=store.files.url)
    imported = blobs_by_stage(contents(store))["import"]
    for name in imported:
        harm(store, name, "flipped")
    assert paths(fsck(store).damage) == imported
    dawn_dist.compile(source, store=store.files.url)
    assert fsck(store).damage == ()
    assert open_whole(store, store.runs.find(None), tmp_path)


def test_what_is_never_written_again_is_lost_to_its_run_alone(store, run):
    report = blob_path(part(store, run, "verify", "report"))
    harm(store, report, "flipped")
    assert [(f.path, f.remedy) for _ in range(2) for f in fsck(store).damage] == [(report, "marked")] * 2
    assert not is_wary(store)
    assert compile_net(store.files.url).snapshot.counts.executed == 1
    for _ in range(2):
        checked = fsck(store)
        assert (checked.clean, [(f.path, f.runs) for f in checked.lost]) == (True, [(report, (run.request.id,))])
    assert compile_net(store.files.url).snapshot.counts.executed == 0


def test_a_readers_mark_makes_one_run_wary(store):
    with pytest.raises(LostBlobError):
        store.blobs.get("0" * 64)
    assert [is_wary(store) for _ in range(2)] == [True, False]


def test_a_blob_with_no_source_is_damage_until_a_run_has_tried(store, run):
    imported = store.pinned(run.snapshot.jobs[0].products.pins["import"], Record)
    weight = blob_path(store.part(imported, "weights", Weights).blobs[0])
    harm(store, weight, "deleted")
    assert [paths(fsck(store).damage) for _ in range(2)] == [{weight}] * 2
    compile_stored(store.files.url, run)
    checked = fsck(store)
    assert (checked.clean, paths(checked.lost)) == (True, {weight})


def test_an_older_version_of_a_model_is_no_hit_once_its_blob_is_lost(compiled, s3_url, tmp_path):
    run, store = compiled[0], copy(compiled[1], s3_url)
    compile_net(s3_url, seed=1)
    program = blob_path(part(store, run, "link", "program"))
    harm(store, program, "flipped")
    assert paths(fsck(store).damage) == {program}
    assert paths(fsck(store).lost) == {program}
    assert compile_net(s3_url).snapshot.counts.executed == 1
    assert open_whole(store, run, tmp_path)
    assert fsck(store).lost == ()


def test_a_record_is_restored_from_the_index(store, run, compiled):
    harm(store, blob_path(run.snapshot.jobs[0].products.pins["link"]), "flipped")
    assert [finding.remedy for finding in fsck(store).damage] == ["restored"]
    assert contents(store) == compiled[1]


def test_damaged_index_entries_are_named_and_removed(store, run):
    store.hub_pins.put("a" * 64, HubPin("commit"))
    entries = {name for name in contents(store) if name.startswith(("stages/", "jobs/", "hub/"))}
    for name in entries:
        harm(store, name, "truncated")
    damage = fsck(store).damage
    assert paths(damage) == entries
    assert {(f.runs, f.models) for f in damage if f.path.startswith("stages/")} == {((run.request.id,), ("net",))}
    assert fsck(store).clean


@pytest.mark.parametrize(
    ("name", "how"),
    [("snapshot", "truncated"), ("snapshot", "deleted"), ("request", "flipped"), ("request", "deleted")],
)
def test_a_runs_own_file_is_damage_until_there_is_a_later_run(store, run, name, how):
    path = f"runs/{run.request.id}/{name}.json"
    harm(store, path, how)
    assert [(f.path, f.models) for f in fsck(store).damage] == [(path, ("net",))]
    compile_net(store.files.url)
    checked = fsck(store)
    assert (checked.clean, paths(checked.lost)) == (True, {path})


@pytest.mark.parametrize(
    ("name", "old", "new"), [("snapshot", b"verified", b"compiled"), ("request", b'"host":"', b'"host":"x')]
)
def test_so_is_one_that_is_still_valid_json(store, run, name, old, new):
    path = f"runs/{run.request.id}/{name}.json"
    store.files.write(path, store.files.read(path).replace(old, new))
    assert [(f.path, f.problem) for f in fsck(store).damage] == [(path, "damaged")]


def test_a_run_that_is_killed_as_it_starts_leaves_no_damage(store, tmp_path, monkeypatch):
    write, states = store.files.write, []
    monkeypatch.setattr(store.files, "write", lambda *file: write(*file) or states.append(contents(store)))
    store.runs.start(RunOptions(), (ModelRequest("net", {}, ("cpu",)),))
    assert len(states) == 3
    for number, files in enumerate((*states, contents(store))):
        checked = fsck(copy(files, str(tmp_path / str(number))), quick=True)
        assert (checked.damage, checked.lost) == ((), ())


def test_a_large_blob_is_hashed_in_chunks(anywhere, monkeypatch):
    monkeypatch.setattr(blobs, "_CHUNK", 1000)
    store, data = Store.create(anywhere), random.Random(0).randbytes(3500)
    name = blob_path(store.blobs.put(data))
    assert fsck(store).clean
    store.files.write(name, data[:-1] + b"?")
    assert fsck(store, quick=True).clean
    assert paths(fsck(store).damage) == {name}


def test_a_store_that_cannot_be_written_is_still_checked(store, run, monkeypatch):
    program = blob_path(part(store, run, "link", "program"))
    harm(store, program, "truncated")
    before = contents(store)

    def refuse(*_):
        raise OSError(30, "Read-only file system")

    # Permissions would not stop the superuser.
    with monkeypatch.context() as read_only:
        for call in ("open", "unlink"):
            read_only.setattr(os, call, refuse)
        checked = fsck(store)
    assert [(finding.path, finding.remedy) for finding in checked.damage] == [(program, None)]
    assert "Read-only" in checked.unwritable
    assert contents(store) == before
