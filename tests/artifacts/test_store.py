import hashlib
import json
import os
import uuid

import pytest

from dawn_dist.artifacts import records
from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.files import Files, StoreError, redact
from dawn_dist.artifacts.records import Key, Record
from dawn_dist.artifacts.store import Store

KEY = Key("linalg", {"import.ir": "0" * 64}, {}, None, "1" * 64, {"torch-mlir": "1"})
LARGE = bytes(range(256)) * 8192


@pytest.fixture(params=["folder", "memory"])
def url(request, tmp_path):
    return str(tmp_path / "store") if request.param == "folder" else f"memory://{uuid.uuid4().hex}"


def blob_name(digest):
    return f"blobs/{digest[:2]}/{digest}"


def save(store, data):
    digest = store.blobs.put(data)
    record = Record(KEY, {"ir": digest}, {digest: len(data)}, "host", 0.0, 0.0)
    store.pin(record)
    store.stages.put(records.identity(KEY), record)
    return record


def next_run(url):
    store = Store.open(url)
    store.blobs.begin_run()
    return store


@pytest.mark.parametrize("data", [b"", b"abc", memoryview(LARGE).cast("f")], ids=["empty", "small", "floats"])
def test_a_blob_is_named_by_its_sha256(url, data):
    digest = Store.create(url).blobs.put(data)
    assert digest == hashlib.sha256(data).hexdigest()
    assert Store.open(url).blobs.get(digest) == bytes(data)


@pytest.mark.parametrize("data", [b"module {}", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("damage", ["deleted", "truncated", "flipped"])
def test_a_lost_blob_is_a_miss_until_it_is_written_again(url, data, damage):
    store = Store.create(url)
    record = save(store, data)
    digest = record.parts["ir"]
    assert next_run(url).lookup(KEY) == record
    if damage == "deleted":
        store.files.delete(blob_name(digest))
    else:
        store.files.write(blob_name(digest), data[:-1] + (b"?" if damage == "flipped" else b""))
    with pytest.raises(LostBlobError):
        Store.open(url).blobs.get(digest)
    healer = next_run(url)
    assert healer.lookup(KEY) is None
    healer.blobs.put(data)
    assert next_run(url).lookup(KEY) == record
    assert next_run(url).blobs.get(digest) == data


@pytest.mark.parametrize("left", [None, b"tex"], ids=["deleted", "truncated"])
def test_a_lost_blob_is_a_miss_though_nobody_has_read_it(anywhere, left):
    store = Store.create(anywhere)
    name = blob_name(save(store, b"text").parts["ir"])
    store.blobs.begin_run()
    assert store.lookup(KEY)
    store.files.write(name, left) if left else store.files.delete(name)
    store.blobs.begin_run()
    assert store.lookup(KEY) is None


def test_a_run_asks_a_remote_store_about_each_blob_once(tmp_path):
    store = Store.create(f"memory://{tmp_path}")
    sizes = {store.blobs.put(bytes(size)): size for size in range(50)}
    store.blobs.begin_run()
    before = store.files.requests
    assert [store.blobs.intact(sizes) for _ in range(3)] == [True] * 3
    assert store.files.requests - before == 50


@pytest.mark.parametrize("name", ["", " ", "file://"])
def test_an_empty_name_is_not_the_working_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="name is empty"):
        Store.create(name)
    assert not list(tmp_path.iterdir())


def test_a_lost_pin_is_restored_from_the_index(tmp_path):
    store = Store.create(str(tmp_path))
    record = save(store, b"text")
    (tmp_path / blob_name(records.identity(record))).unlink()
    assert store.lookup(KEY) == record
    assert store.pinned(records.identity(record), Record) == record


def test_no_damage_to_an_index_entry_yields_another_record(tmp_path):
    store = Store.create(str(tmp_path))
    save(store, b"text")
    (entry,) = (tmp_path / "stages").glob("*/*")
    good = entry.read_bytes()
    for position in range(len(good)):
        entry.write_bytes(good[:position] + bytes([good[position] ^ 1]) + good[position + 1 :])
        assert store.stages.get(entry.name) is None


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    files = Files(str(tmp_path))
    files.write("file", b"old")

    write = os.write

    def full_disk(descriptor, data):
        if os.fstat(descriptor).st_size:
            raise OSError(28, "No space left on device")
        return write(descriptor, data[:1])

    with monkeypatch.context() as full, pytest.raises(StoreError, match=r"No space left.*dawn gc"):  # noqa: PT012
        full.setattr(os, "write", full_disk)
        files.write("file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("opener", [Store.open, Store.create])
def test_a_newer_format_is_refused_untouched(tmp_path, opener):
    marker = tmp_path / "dawn-store.json"
    marker.write_text('{"format": 2, "novelty": true}')
    with pytest.raises(StoreError, match=r"format 2.*upgrade Dawn"):
        opener(str(tmp_path))
    assert list(tmp_path.iterdir()) == [marker]
    assert json.loads(marker.read_text())["format"] == 2


def test_opening_creates_nothing(tmp_path):
    with pytest.raises(StoreError, match="there is no store"):
        Store.open(str(tmp_path / "absent"))
    assert not list(tmp_path.iterdir())


def test_a_digest_cannot_name_another_file(tmp_path):
    with pytest.raises(StoreError, match="not a digest"):
        Store.create(str(tmp_path)).blobs.get("../dawn-store.json")


def test_a_relative_folder_is_the_same_from_any_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Store.create("here").files.url == os.path.realpath(tmp_path / "here")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://key:se/cr@et@bucket/dawn", "s3://bucket/dawn"),
        ("az://token@container/dawn?sig=secret", "az://container/dawn"),
        ("s3://bucket/team@night", "s3://bucket/team@night"),
        ("folder/a:b@c?d", "folder/a:b@c?d"),
    ],
)
def test_credentials_are_not_shown(given, shown):
    assert redact(given) == shown


def test_credentials_do_not_reach_an_error(monkeypatch):
    files = Files("memory://someone:hunter2@bucket/dawn?token=opensesame")

    def refuse(path):
        raise PermissionError(f"denied: {path}")

    monkeypatch.setattr(files._backend._fs, "cat_file", refuse)
    with pytest.raises(StoreError, match="denied") as raised:
        files.read("file")
    assert "hunter2" not in str(raised.value)
    assert "opensesame" not in str(raised.value)
