"""A cluster that the test starts, and a store on a real S3 server."""

import json
import secrets
import shutil
import subprocess
import sys

import numpy as np
import pytest

import dawn_dist
from tests.cli.sandbox import FOREIGN, eventually, free_ports

PLAIN = "import torch\n\ndef build():\n    return torch.nn.ReLU(), (torch.randn(5),)\n"
CLUSTER = """\
import sys
from ray.cluster_utils import Cluster
from dawn_dist.scheduler.cluster.quiet_ray import without_api_server

with without_api_server():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    cluster.add_node(num_cpus=2)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
BUCKET = """\
import time, fsspec

for attempt in range(240):
    try:
        s3 = fsspec.filesystem("s3", use_listings_cache=False)
        s3.makedirs("zoo", exist_ok=True)
        s3.pipe_file("zoo/ready", b"yes")
        break
    except Exception:
        time.sleep(0.5)
else:
    raise SystemExit("the S3 server did not start")
"""
DAMAGE = """\
import fsspec

s3 = fsspec.filesystem("s3")
for path, data in s3.cat(s3.find("zoo/dawn/blobs")).items():
    if data.startswith(b"\\x7fELF"):
        s3.pipe_file(path, data[:-1])
"""
EVERYTHING = "import fsspec; s3 = fsspec.filesystem('s3'); print(s3.cat(s3.find('zoo')))"


@pytest.fixture
def s3(sandbox):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH: micromamba create -p DIR -c conda-forge seaweedfs")
    names = [f"{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    sandbox.environment |= {
        "AWS_ACCESS_KEY_ID": "dawn",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "DAWN_STORE": "s3://zoo/dawn",
    }
    (sandbox.folder / "weed").mkdir()
    options = "-dir=weed -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64"
    options += " -volume.max=50 -s3 -s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    numbered = (f"-{name}={port}" for name, port in zip(names, ports, strict=True))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with sandbox.start("weed", "server", *options.split(), *numbered, **quiet) as server:
        try:
            ready = sandbox.python(BUCKET)
            assert ready.returncode == 0, ready.stderr
            yield
        finally:
            server.kill()


@pytest.fixture
def address(sandbox):
    sandbox.environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with sandbox.start(sys.executable, "-c", CLUSTER, stdin=subprocess.PIPE, stderr=None) as cluster:
        yield cluster.stdout.readline().strip()


def statuses(report):
    return {result["target"]: result["status"] for result in report["results"]}


def test_a_run_uses_the_cluster_at_the_address(sandbox, address):
    (sandbox.folder / "plain.py").write_text(PLAIN)
    line = ("compile", "plain.py:build", "--target", "cpu", "--target", FOREIGN)
    first = sandbox.json(*line, "--address", address)
    assert statuses(first) == {"cpu": "verified", FOREIGN: "compiled"}
    assert "starting Ray" not in {event["event"] for event in sandbox.events}
    # The worker is this machine, so its results hold without the cluster.
    second = sandbox.json(*line)
    assert (second["results"][0], second["stages"]["executed"]) == (first["results"][0], 0)
    eventually(lambda: not sandbox.stage_processes())


@pytest.mark.slow
def test_doctor_asks_the_clusters_nodes(sandbox, address):
    checks = {(check["kind"], check["name"]): check for check in sandbox.json("doctor", "--address", address)}
    assert (checks["cluster", address]["usable"], checks["cluster", address]["detail"]) == (True, "nodes in use: 1")
    assert checks["device", "cpu"]["usable"]
    assert checks["device", "cuda:sm_90"]["detail"].startswith("no node of the cluster has a working sm_90")


def test_an_address_that_nothing_listens_on_is_one_line(sandbox):
    (sandbox.folder / "plain.py").write_text(PLAIN)
    done = sandbox.dawn("compile", "plain.py:build", "--address", f"127.0.0.1:{free_ports(1)[0]}")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert done.stderr.startswith("dawn: cannot connect to Ray at 127.0.0.1")
    assert sandbox.json("runs") == []


@pytest.mark.usefixtures("s3")
@pytest.mark.slow
def test_a_store_on_s3_caches_heals_and_holds_no_credential(sandbox):
    (sandbox.folder / "plain.py").write_text(PLAIN)
    assert statuses(sandbox.json("compile", "plain.py:build")) == {"cpu": "verified"}
    logged = json.dumps(sandbox.events)
    assert sandbox.json("compile", "plain.py:build")["stages"]["executed"] == 0

    assert sandbox.python(DAMAGE).returncode == 0
    assert sandbox.dawn("export", "plain", "-o", "plain.dawn").returncode == 1
    assert sandbox.json("compile", "plain.py:build")["kernels"]["compiled"] > 0
    sandbox.json("export", "plain", "-o", "plain.dawn")
    x = np.arange(-2, 3, dtype=np.float32)
    np.testing.assert_array_equal(dawn_dist.load(sandbox.folder / "plain.dawn")(x), np.maximum(x, 0))

    stored = sandbox.python(EVERYTHING).stdout
    assert "snapshot.json" in stored
    assert sandbox.environment["AWS_SECRET_ACCESS_KEY"] not in stored + logged
    assert not (sandbox.folder / ".dawn").exists()

    sandbox.environment["AWS_SECRET_ACCESS_KEY"] = "mistyped"
    refused = sandbox.dawn("compile", "plain.py:build")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert refused.stderr.startswith("dawn: cannot read the store s3://zoo/dawn")
