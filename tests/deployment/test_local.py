"""`cluster/local.py`, as a user runs it."""

import json
import shlex
import signal
import stat
import subprocess
import sys
from ipaddress import ip_address

import psutil
import pytest

from tests.cli.sandbox import eventually, is_running
from tests.deployment.local_cluster import LOCAL, local_cluster

SURVEY = """\
import json, os, subprocess, sys, ray

ray.init(runtime_env={"py_modules": ["shipped"]})

@ray.remote
def look(folder):
    import shipped
    # An orphan in a session of its own is the hardest process to keep hold of.
    orphan = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
    return {"word": shipped.WORD, "files": os.listdir(folder), "tint": os.environ.get("TINT"), "orphan": int(orphan)}

nodes = {node["Labels"]["dawn/name"]: node for node in ray.nodes()}
for name in sys.argv[1:]:
    nodes[name] |= ray.get(look.options(label_selector={"dawn/name": name}).remote(os.getcwd()), timeout=120)
print(json.dumps(nodes))
"""
REFUSED = """\
import os, fsspec, pytest

fsspec.filesystem("s3").pipe_file("zoo/kept", b"x" * 100_000)
for options in ({"anon": True}, {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": "mistyped"}):
    with pytest.raises(PermissionError):
        fsspec.filesystem("s3", **options).cat_file("zoo/kept")
"""
LISTENERS = """\
import json, psutil, sys

print(json.dumps([s.laddr for s in psutil.net_connections() if s.status == "LISTEN" and str(s.pid) in sys.argv]))
"""
KEPT = "import fsspec; assert fsspec.filesystem('s3').cat_file('zoo/kept') == b'x' * 100_000"


def succeed(sandbox, script, *arguments):
    done = sandbox.python(script, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def descendants(cluster):
    return [process.pid for process in psutil.Process(cluster.process.pid).children(recursive=True)]


def listeners(sandbox, cluster):
    return {tuple(address) for address in json.loads(succeed(sandbox, LISTENERS, *descendants(cluster)))}


@pytest.mark.slow
def test_nodes_and_s3_serve_fail_and_end_on_command(sandbox):
    (sandbox.folder / "shipped").mkdir()
    (sandbox.folder / "shipped" / "__init__.py").write_text("WORD = 'arrived'")
    first = "nvidia gpus=1 memory=1.5G label:ray.io/accelerator-type=H100 'env:TINT=pale green'"
    with local_cluster(sandbox, [first], hidden=[sandbox.folder]) as cluster:
        assert stat.S_IMODE(cluster.exports.stat().st_mode) == 0o600
        cluster.tell("add cpu cpus=2")
        nodes = json.loads(succeed(sandbox, SURVEY, "nvidia", "cpu").splitlines()[-1])
        head, nvidia, cpu = nodes["head"], nodes["nvidia"], nodes["cpu"]
        assert ("CPU" in head["Resources"], cpu["Resources"]["CPU"]) == (False, 2)
        assert (nvidia["Resources"]["GPU"], nvidia["Resources"]["memory"]) == (1, 3 << 29)
        assert nvidia["Labels"]["ray.io/accelerator-type"] == "H100"
        assert (nvidia["tint"], cpu["tint"]) == ("pale green", None)
        assert [(node["word"], node["files"]) for node in (nvidia, cpu)] == [("arrived", [])] * 2

        cluster.tell("freeze cpu")
        eventually(lambda: psutil.Process(cpu["orphan"]).status() == psutil.STATUS_STOPPED, 5)
        assert psutil.Process(nvidia["orphan"]).status() != psutil.STATUS_STOPPED
        cluster.tell("thaw cpu")
        assert psutil.Process(cpu["orphan"]).status() != psutil.STATUS_STOPPED
        cluster.tell("kill cpu")
        assert (is_running(cpu["orphan"]), is_running(nvidia["orphan"])) == (False, True)
        assert cluster.ask("kill cpu") == "error: no node is named 'cpu'; there are head, nvidia"
        assert cluster.ask("add nvidia") == "error: there is already a node named 'nvidia'"
        assert cluster.ask("reboot").startswith("error: the commands are")

        succeed(sandbox, REFUSED)
        s3 = ("127.0.0.1", int(sandbox.environment["AWS_ENDPOINT_URL"].rpartition(":")[2]))
        listening = listeners(sandbox, cluster)
        assert s3 in listening
        assert all(ip_address(host.removeprefix("::ffff:")).is_loopback for host, _ in listening)
        cluster.tell("stop-s3")
        assert s3 not in listeners(sandbox, cluster)
        cluster.tell("start-s3")
        succeed(sandbox, KEPT)
        cluster.tell("freeze nvidia")
        started = descendants(cluster)
    assert (cluster.process.returncode, cluster.exports.parent.exists()) == (0, False)
    assert not any(map(is_running, started))


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_signal_leaves_nothing_behind(sandbox, ending, status):
    with local_cluster(sandbox, [], s3=False) as cluster:
        assert "DAWN_STORE" not in sandbox.environment
        assert cluster.ask("start-s3") == "error: this cluster was started with --no-s3"
        cluster.tell("freeze head")
        started = descendants(cluster)
        cluster.process.send_signal(ending)
        assert cluster.process.wait(30) == status
        eventually(lambda: not any(map(is_running, started)), 10)
        assert not cluster.exports.parent.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("--node 'big cpus=many'", 2, "cannot read 'cpus=many'"),
        ("--node cpus=2", 2, "is not a node's name"),
        ("--node head", 2, "a name of its own"),
        ("", 1, "--channel conda-forge seaweedfs"),
    ],
)
def test_a_mistake_says_what_to_do(sandbox, arguments, status, complaint):
    bare = ["env", f"PATH={sandbox.folder}", sys.executable, LOCAL, *shlex.split(arguments)]
    done = sandbox.finish(sandbox.start(*bare, stdin=subprocess.DEVNULL))
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr
