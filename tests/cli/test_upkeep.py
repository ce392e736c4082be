"""`gc` and `fsck` as a user sees them."""

import json
import shutil

import pytest

from dawn_dist.artifacts.records import JobOutputs, Key, Record, Status
from dawn_dist.artifacts.runs import Counts, Job, ModelRequest, RunOptions, Snapshot, State
from dawn_dist.artifacts.store import Store
from dawn_dist.cli import main


def add_run(store, name, text):
    ir = store.blobs.put(text)
    pin = store.pin(Record(Key("import", {}, {}, None, "0" * 64, {}), {"ir": ir}, {ir: len(text)}, "host", 0.0, 0.0))
    request = store.runs.start(RunOptions(name=name), (ModelRequest("net", {}, ("cpu",)),))
    job = Job("net", "cpu", Status.COMPILED, products=JobOutputs({"import": pin}))
    store.runs.save(request.id, Snapshot(State.FINISHED, 0.0, Counts(), (job,)))
    return request.id, f"blobs/{ir[:2]}/{ir}"


@pytest.fixture
def store(tmp_path):
    return Store.create(str(tmp_path))


@pytest.fixture
def dawn(store, capfd):
    def call(line, status=0):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), "--store", store.files.url])
        out, err = capfd.readouterr()
        assert ended.value.code == status, err
        return json.loads(out) if "--json" in line else out + err

    return call


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_gc_says_what_it_would_remove_and_what_it_did(dawn, store, tmp_path):
    (old, _), (new, _) = add_run(store, "old", b"one"), add_run(store, "new", b"two")
    before = tree(tmp_path)
    assert f"Would remove run {old}" in dawn("gc --keep new --dry-run")
    assert tree(tmp_path) == before
    assert "Removed nothing, and kept 2 runs" in dawn("gc --keep-within 1h")
    result = dawn("gc --keep new --json")
    assert (result["kept_runs"], result["removed_runs"], result["removed"]["blobs"]["count"]) == ([new], [old], 2)


def test_gc_beside_a_live_run_deletes_nothing_and_fails(dawn, store):
    _, blob = add_run(store, "old", b"one")
    with store.leases.held():
        assert dawn("gc --keep-last 0", 1).startswith("dawn: nothing was deleted, since a run is live")
        assert "gc deletes nothing" in dawn("gc --keep-last 0 --dry-run")
    assert store.files.read(blob) == b"one"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--keep nihgtly", "did you mean 'nightly'"),
        ("--keep-last -1", "--keep-last"),
        ("--keep-within soon", "is not a time"),
        ("--keep-within 30", "as in 30d"),
    ],
)
def test_bad_input_is_one_line(dawn, store, options, message):
    run, _ = add_run(store, "nightly", b"one")
    (line,) = dawn(f"gc {options}", 2).splitlines()
    assert message in line
    assert store.files.names("runs") == [run]


def test_fsck_fails_on_damage_and_not_on_what_a_past_run_lost(dawn, store):
    run, blob = add_run(store, "nightly", b"one")
    assert dawn("fsck").endswith("clean.\n")
    store.files.write(blob, b"0ne")
    assert dawn("fsck --quick --json")["clean"]
    assert [blob[:21], "damaged", "marked", "import", "net", run] in map(str.split, dawn("fsck", 1).splitlines())
    assert dawn("fsck --quick --json", 1)["damage"][0]["path"] == blob
    add_run(store, "nightly", b"two")
    assert "Lost to these runs" in dawn("fsck")


@pytest.mark.parametrize("command", ["gc", "fsck"])
def test_a_newer_format_is_refused_untouched(dawn, store, tmp_path, command):
    store.blobs.put(b"garbage, to this version")
    store.files.write("dawn-store.json", b'{"format": 2}')
    before = tree(tmp_path)
    assert "upgrade Dawn" in dawn(command, 2)
    assert tree(tmp_path) == before


def test_gc_leaves_a_store_whose_runs_are_gone_until_it_is_adopted(dawn, store, tmp_path):
    _, blob = add_run(store, "nightly", b"one")
    shutil.rmtree(tmp_path / "runs")
    assert dawn("gc", 1).startswith("dawn: nothing was deleted: runs/")
    assert store.files.read(blob) == b"one"
    dawn("fsck --adopt")
    dawn("gc")
    assert store.files.read(blob) is None
