import os
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from dawn_dist.artifacts.blobs import LostBlobError
from dawn_dist.artifacts.store import Store
from dawn_dist.scheduler.cache import code
from dawn_dist.scheduler.process import process_pool
from dawn_dist.scheduler.process.isolation import Child, ProcessEnvironment
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import Scope, Stage
from tests.cli.sandbox import eventually, is_running

STAGE = Stage("trial", Scope.MODEL, "tests.scheduler.misbehaving", (), (), ())


class Announcing:
    def get(self, digest):
        raise LookupError(digest)

    def put(self, data):
        print(bytes(data).decode(), flush=True)


def act(child, what, *, blobs=None, inputs=None, limits=None, stop=None):
    request = Request(inputs or {}, None, {"act": what})
    return child.run(STAGE, request, blobs or Announcing(), limits or Limits(), stop or threading.Event())


@pytest.fixture
def child():
    with closing(Child(ProcessEnvironment())) as started:
        yield started


def test_blobs_pass_through_the_parent(child, tmp_path):
    blobs, data = Store.create(str(tmp_path)).blobs, os.urandom(5 << 20)
    parts = act(child, "echo", blobs=blobs, inputs={"data": blobs.put(data)})
    assert blobs.get(parts["copy"]) == data[::-1]


def test_a_lost_input_is_not_the_stages_failure(child, tmp_path):
    with pytest.raises(LostBlobError):
        act(child, "echo", blobs=Store.create(str(tmp_path)).blobs, inputs={"data": "0" * 64})


def test_an_error_keeps_its_details_and_the_child(child):
    refused, raised = act(child, "refuse"), act(child, "raise")
    assert (refused.stage, refused.message, refused.step, refused.op) == ("trial", "no such layout", "tile", 3)
    assert raised.message == "KeyError: 'surprise'"
    assert "misbehaving.py" in raised.output
    assert "no such layout" not in raised.output
    assert child.alive


def test_a_crash_has_its_signal_and_output(child):
    failure = act(child, "crash")
    assert failure.signal == "SIGSEGV"
    assert "last words" in failure.output


def test_an_exit_has_its_status(child):
    assert "status 7" in act(child, "exit").message


def test_a_hang_ends_at_the_time_limit_with_all_that_it_started(child, capsys):
    act(child, "describe")
    assert "time limit" in act(child, "hang", blobs=Announcing(), limits=Limits(seconds=2)).message
    pids = [int(pid) for pid in capsys.readouterr().out.split()]
    assert len(pids) == 2
    eventually(lambda: not any(map(is_running, pids)))


def test_a_leak_ends_at_the_memory_limit(child):
    assert "memory limit of 200 MiB" in act(child, "eat", limits=Limits(seconds=60, memory=200 << 20)).message


def test_a_child_dies_with_its_parent():
    script = f"from {__name__} import *; act(Child(ProcessEnvironment()), 'hang', blobs=Announcing())"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        assert [is_running(pid) for pid in pids] == [True, True]
        parent.kill()
    eventually(lambda: not any(map(is_running, pids)))


def test_a_child_has_the_users_surroundings_and_a_fixed_hash_seed(tmp_path):
    seen = []
    for seed in ("1", "2"):
        environment = {**os.environ, "VALUE": "theirs", "PYTHONHASHSEED": seed}
        with closing(Child(ProcessEnvironment(str(tmp_path), environment))) as child:
            seen.append(act(child, "describe"))
    assert (seen[0]["folder"], seen[0]["value"]) == (str(tmp_path), "theirs")
    assert seen[0]["hash"] == seen[1]["hash"]


def test_a_warm_child_is_reused_until_it_dies_or_the_code_changes(tmp_path):
    def pid(source, what="describe"):
        with process_pool.lent("trial", source) as child:
            found = act(child, "describe")["pid"]
            act(child, what)
            return found

    source = code.current()
    first, second, third, fourth = pid(source), pid(source, "crash"), pid(source), pid(code.current(tmp_path))
    assert first == second
    assert len({second, third, fourth}) == 3
    assert not is_running(third)
