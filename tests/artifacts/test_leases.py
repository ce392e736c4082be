import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from dawn_dist.artifacts import leases
from dawn_dist.artifacts.files import Files, StoreError
from dawn_dist.artifacts.gc import collect
from dawn_dist.artifacts.leases import BusyError, LapsedError
from dawn_dist.artifacts.retention import Keep
from dawn_dist.artifacts.store import Store
from tests.artifacts.stores import blob_path, contents
from tests.cli.sandbox import eventually

HOLDER = """\
import sys
from dawn_dist.artifacts.store import Store

with Store.open(sys.argv[1]).leases.held() as lease:
    print(lease.name, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(leases, "REFRESH_SECONDS", 0.05)
    monkeypatch.setattr(leases, "_POLL_SECONDS", 0.02)


@pytest.fixture
def store(tmp_path):
    return Store.create(str(tmp_path))


def age(store, name, seconds):
    os.utime(f"{store.files.url}/{name}", (time.time() - seconds,) * 2)


def foreign(store, kind, seconds=0):
    """A lease from another container with this host's name, whose process id means nothing here."""
    with store.leases.held() as lease:
        host = lease.name.split("_")[1]
    name = f"live/{kind}_{host}_999999999_1_{'f' * 16}_{'0' * 16}"
    store.files.write(name, b"")
    age(store, name, seconds)
    return name


@contextmanager
def holder(store):
    command = [sys.executable, "-c", HOLDER, store.files.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def test_gc_leaves_when_a_writer_was_first(anywhere):
    store = Store.create(anywhere)
    with store.leases.held() as lease:
        with store.leases.held():
            blob = store.blobs.put(b"not yet named by any record")
        with pytest.raises(BusyError, match=f"a run is live .process {os.getpid()} "):
            collect(Store.open(anywhere), Keep())
        assert [file.name for file in store.files.listing("live")] == [lease.name]
        assert store.blobs.get(blob)
    assert collect(store, Keep()).removed["blobs"].count == 1
    assert store.files.listing("live") == []


def test_a_writer_waits_when_gc_was_first(anywhere):
    store, waiting, events = Store.create(anywhere), threading.Event(), []

    def write():
        with Store.open(anywhere).leases.held(waiting.set):
            events.append("writing")

    with ThreadPoolExecutor(1) as thread, store.leases.alone() as exclusive:
        writer = thread.submit(write)
        assert waiting.wait(60)
        exclusive.check()
        events.append("deleting")
    writer.result()
    assert events == ["deleting", "writing"]


def test_when_both_announce_before_either_looks_the_writer_goes_on(store, monkeypatch):
    listing, both, met = Files.listing, threading.Barrier(2, timeout=60), set()

    def together(self, folder):
        if threading.get_ident() in met:
            return listing(self, folder)
        met.add(threading.get_ident())
        both.wait()
        found = listing(self, folder)
        both.wait()
        return found

    def write(waits):
        with store.leases.held(lambda: waits.append("waited")):
            return waits

    monkeypatch.setattr(Files, "listing", together)
    with ThreadPoolExecutor(1) as thread:
        writer = thread.submit(write, [])
        with pytest.raises(BusyError):
            collect(store, Keep())
    assert writer.result() == ["waited"]


def test_one_gc_at_a_time(store):
    with store.leases.alone(), pytest.raises(BusyError, match="another gc"):
        collect(store, Keep())


def test_a_lease_is_kept_fresh_through_failures_and_its_removal_never_raises(store, monkeypatch):
    failures = []

    def fail(*_, **__):
        failures.append(1)
        raise StoreError("the store is restarting")

    with store.leases.held() as lease:
        with monkeypatch.context() as outage:
            outage.setattr(store.files, "write", fail)
            eventually(lambda: len(failures) > 2)
            age(store, lease.name, 1000)
        eventually(lambda: store.leases.holders()[0].modified > time.time() - 500)
        monkeypatch.setattr(store.files, "delete", fail)
    assert store.files.size(lease.name) == 0


def test_a_killed_writer_here_is_dropped_at_once_and_a_suspended_one_never(store):
    with holder(store) as (process, name):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        age(store, name, 10 * leases.TERM_SECONDS)
        with pytest.raises(BusyError):
            collect(store, Keep())
        age(store, name, 0)
    assert collect(store, Keep()).removed["leftovers"].count == 1
    assert store.leases.holders() == []


@pytest.mark.parametrize("skew", [-86400, 0, 86400])
def test_a_writer_elsewhere_is_judged_by_the_stores_clock_alone(store, monkeypatch, skew):
    name, now = foreign(store, "writer", seconds=90), time.time
    with monkeypatch.context() as skewed:
        skewed.setattr(time, "time", lambda: now() + skew)
        with pytest.raises(BusyError):
            collect(store, Keep())
    age(store, name, 2 * leases.TERM_SECONDS)
    monkeypatch.setattr(time, "time", lambda: now() + skew)
    assert collect(store, Keep()).removed["leftovers"].count == 1


def test_a_stale_gc_holds_up_no_writer(store):
    foreign(store, "gc", seconds=2 * leases.TERM_SECONDS)
    with store.leases.held(pytest.fail) as lease:
        assert store.files.size(lease.name) == 0


def test_after_a_long_outage_a_writer_gets_time_to_show_that_it_lives(store, monkeypatch):
    name = foreign(store, "writer", seconds=2 * leases.TERM_SECONDS)
    monkeypatch.setattr(time, "sleep", lambda _: store.files.write(name, b""))
    with pytest.raises(BusyError, match="a run is live"):
        collect(store, Keep())


def test_gc_stops_when_a_silent_writer_comes_back(store, monkeypatch):
    name = foreign(store, "writer", seconds=2 * leases.TERM_SECONDS)
    with store.leases.alone() as exclusive:
        monkeypatch.setattr(leases, "REFRESH_SECONDS", 0.001)
        exclusive.check()
        store.files.write(name, b"")
        with pytest.raises(BusyError, match="live again"):
            eventually(exclusive.check, seconds=10)


def suspend(monkeypatch):
    """As if this process had stood still for a lease's whole term."""
    clocks = leases._clocks
    monkeypatch.setattr(leases, "_clocks", lambda: tuple(now + leases.TERM_SECONDS for now in clocks()))


def test_a_writer_whose_lease_has_lapsed_changes_nothing_more(anywhere, monkeypatch):
    store = Store.create(anywhere)
    with store.leases.held():
        name = blob_path(store.blobs.put(b"in time"))
        suspend(monkeypatch)
        for change in (lambda: store.blobs.put(b"too late"), lambda: store.files.delete(name)):
            with pytest.raises(LapsedError, match="dawn resume"):
                change()
        eventually(lambda: not store.leases.holders())
    assert contents(store) == {name: b"in time"}
    with store.leases.held():
        assert store.blobs.get(store.blobs.put(b"under a new lease"))


def test_a_temporary_store_has_no_gc_to_fear(tmp_path, monkeypatch):
    store = Store.create(str(tmp_path), is_private=True)
    with store.leases.held():
        suspend(monkeypatch)
        assert store.blobs.get(store.blobs.put(b"late"))
