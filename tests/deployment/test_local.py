"""`cluster/local.py`, as a user runs it."""

import json
import shlex
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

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
# The request with the key shows that the one without it failed for that reason.
INNER_PORTS = """\
import socket, ssl, sys, pytest

folder, *ports = sys.argv[1:]

def answer(port, has_key):
    context = ssl.create_default_context(cafile=f"{folder}/s3.crt")
    context.set_alpn_protocols(["h2"])
    if has_key:
        context.load_cert_chain(f"{folder}/s3.crt", f"{folder}/s3.key")
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60), server_hostname="127.0.0.1") as link:
        link.sendall(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n")
        return link.recv(1)

for port in ports:
    assert answer(port, True), port
    with pytest.raises((ssl.SSLError, ConnectionError)):
        answer(port, False)
"""
PAST_A_PROXY = """\
import os, select, socket, fsspec

with socket.create_server(("127.0.0.1", 0)) as proxy:
    os.environ["http_proxy"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    once = {"retries": {"total_max_attempts": 1}}
    fsspec.filesystem("s3", config_kwargs=once).pipe_file("zoo/direct", b"x")
    assert not select.select([proxy], [], [], 0)[0]
"""
WRONG_TOKEN = """\
import os, pytest

os.environ["RAY_AUTH_TOKEN"] = "mistyped"
import ray

with pytest.raises(ray.exceptions.AuthenticationError):
    ray._raylet.GcsClient(address=os.environ["RAY_ADDRESS"]).internal_kv_keys(b"", None, 30)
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


def listeners(sandbox, cluster, program=None):
    own = (pid for pid in descendants(cluster) if program is None or name_of(pid) == program)
    return {tuple(address) for address in json.loads(succeed(sandbox, LISTENERS, *own))}


def name_of(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).name()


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
        inner = [port for _, port in listeners(sandbox, cluster, "weed") - {s3}]
        sockets = [path for port in inner for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock")]
        assert {stat.S_IMODE(path.stat().st_mode) for path in (cluster.exports.parent, *sockets)} == {0o700}
        assert (len(inner), bool(sockets)) == (7, True)
        succeed(sandbox, INNER_PORTS, cluster.exports.parent, *inner)
        succeed(sandbox, PAST_A_PROXY)
        succeed(sandbox, WRONG_TOKEN)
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
