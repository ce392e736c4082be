import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dawn_dist.artifacts import retry, s3
from dawn_dist.artifacts.files import Files, StoreError
from dawn_dist.artifacts.gc import collect
from dawn_dist.artifacts.leases import BusyError
from dawn_dist.artifacts.retention import Keep
from dawn_dist.artifacts.store import Store
from tests.cli.sandbox import eventually, free_ports


def tries(files, monkeypatch, operation="read", error=None):
    """A list that grows with each try at `operation`, which fails with `error` if there is one."""
    made, real = [], getattr(files._backend, operation)

    def noted(*arguments):
        made.append(arguments)
        if error:
            raise error
        return real(*arguments)

    monkeypatch.setattr(files._backend, operation, noted)
    return made


@pytest.fixture
def remote(tmp_path):
    files = Files(f"memory://{tmp_path}")
    files.write("file", b"data")
    return files


def test_a_restart_is_survived_and_the_runs_lease_with_it(seaweed, s3_url, monkeypatch):
    monkeypatch.setattr(retry, "SECONDS", 300)  # For a busy machine.
    store, worker = Store.create(s3_url), Store(s3_url, retry_at_once=True)
    blob, reads = store.blobs.put(b"before"), tries(worker.files, monkeypatch)
    with store.leases.held(), ThreadPoolExecutor(2) as threads:
        seaweed.kill()
        try:
            read, written = threads.submit(worker.blobs.get, blob), threads.submit(store.blobs.put, b"during")
            eventually(lambda: len(reads) > 1)
        finally:
            seaweed.start()
        assert (read.result(), store.blobs.get(written.result())) == (b"before", b"during")
        with pytest.raises(BusyError):
            collect(Store.open(s3_url), Keep())
    assert worker.files.requests == 1


def test_a_frozen_server_times_out(seaweed, s3_url, monkeypatch):
    with monkeypatch.context() as brief:
        brief.setattr(s3, "SILENCE_SECONDS", 0.2)
        brief.setattr(s3, "_SLOWEST_BYTES_A_SECOND", 1e9)
        with seaweed.frozen():
            with pytest.raises(StoreError, match=r"cannot read.*timeout"):
                Files(s3_url).read("file")
            with pytest.raises(StoreError, match="cannot write"):
                Files(s3_url).write("file", bytes(30 << 20))
    monkeypatch.setattr(s3, "_HURRIED_SECONDS", 0)
    files = Files(s3_url, retry_at_once=True)
    with seaweed.frozen(), ThreadPoolExecutor(1) as thread:
        pending = thread.submit(files.read, "file")
        files.give_up()
        assert "no answer" in str(pending.exception())


@pytest.mark.parametrize("wrong", ["address", "key", "bucket"])
def test_a_store_that_was_never_reached_is_tried_once(s3_url, monkeypatch, wrong):
    if wrong == "address":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    elif wrong == "key":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    files = Files("s3://no-such-bucket/dawn" if wrong == "bucket" else s3_url)
    reads = tries(files, monkeypatch)
    with pytest.raises(StoreError, match="there is no bucket" if wrong == "bucket" else "cannot read the store"):
        files.read("file")
    assert len(reads) == 1


def test_s3_lists_by_pages_and_deletes_in_batches(s3_url, monkeypatch):
    files, names = Files(s3_url), [f"folder/{number % 3}/{number:02}" for number in range(12)]
    for name in names:
        files.write(name, name.encode())
    monkeypatch.setattr(files._backend._fs, "req_kw", {"MaxKeys": 5})
    assert [(file.name, file.size) for file in files.listing("folder")] == [(name, 11) for name in sorted(names)]
    assert files.names("folder") == ["0", "1", "2"]
    before = files.requests
    files.delete_all([*names[1:], "folder/absent"])
    assert files.requests == before + 1
    assert [file.name for file in files.listing("folder")] == names[:1]


def test_a_dead_store_is_waited_for_once(remote, monkeypatch):
    monkeypatch.setattr(retry, "SECONDS", 0.3)
    for _ in range(2):
        with monkeypatch.context() as dead:
            reads, counts = tries(remote, dead, error=ConnectionError("refused")), []
            for _ in range(3):
                with pytest.raises(StoreError, match="refused"):
                    remote.read("file")
                counts.append(len(reads))
        assert counts[0] > 1
        assert counts[1:] == [counts[0] + 1, counts[0] + 2]
        assert remote.read("file") == b"data"


def test_so_is_one_that_can_be_read_but_not_written(remote, monkeypatch):
    monkeypatch.setattr(retry, "SECONDS", 0.3)
    writes, counts = tries(remote, monkeypatch, "write", OSError("no free volumes")), []
    for _ in range(2):
        with pytest.raises(StoreError):
            remote.write("file", b"new")
        counts.append(len(writes))
        assert remote.read("file") == b"data"
    assert counts[1] == counts[0] + 1 > 2


def test_a_refusal_is_not_tried_again(remote, monkeypatch):
    writes = tries(remote, monkeypatch, "write", PermissionError("Access Denied"))
    with pytest.raises(StoreError, match="Access Denied"):
        remote.write("file", b"new")
    assert len(writes) == 1


def test_giving_up_ends_pending_and_later_retries(remote, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 50)
    reads = tries(remote, monkeypatch, error=ConnectionError("refused"))
    threading.Thread(target=lambda: eventually(lambda: reads) and remote.give_up()).start()
    for expected in (1, 2):
        with pytest.raises(StoreError):
            remote.read("file")
        assert len(reads) == expected
    remote.write("snapshot", b"still written")
    assert remote.size("snapshot") == 13
