"""Real Ray nodes and a real S3 server. No node has a real GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.sandbox import FOREIGN, eventually, read_until
from tests.deployment.local_cluster import local_cluster
from tests.mixed import zoo

pytestmark = pytest.mark.slow

H100 = "gpus=1 label:ray.io/accelerator-type=H100"
PLAIN = "import torch\n\ndef build():\n    return torch.nn.ReLU(), (torch.randn(5),)\n"
EVERYTHING = "import os, fsspec; s3, root = fsspec.url_to_fs(os.environ['DAWN_STORE']); print(s3.cat(s3.find(root)))"
BY_WHOLE_PATH = """\
import os, torch

def path():
    return torch.nn.ReLU(), (torch.ones(24 if os.path.exists("{path}") else 8),)

def variable():
    return torch.nn.ReLU(), (torch.ones(int(os.environ.get("WIDTH", 8))),)
"""
OCCUPY = """\
import sys, ray

@ray.remote(num_gpus=1, num_cpus=0)
class Tenant:
    def ready(self):
        return "ready"

ray.init(log_to_driver=False)
tenant = Tenant.remote()
print(ray.get(tenant.ready.remote()), flush=True)
sys.stdin.read()
"""


def test_a_zoo_compiles_for_three_targets_on_three_nodes_that_share_only_s3(sandbox, undisturbed):
    zoo.write(sandbox.folder)
    with local_cluster(sandbox, hidden=[sandbox.folder]):
        report = sandbox.json("compile", "zoo.toml")
        logged = json.dumps(sandbox.events)
        assert zoo.statuses(report) == zoo.ALL_WELL
        assert (zoo.made(sandbox), zoo.repeats(sandbox)) == (undisturbed, 0)
        records = zoo.records(sandbox)
        assert {record["node"] for record in records.values()} == {"cpu", "nvidia", "mi250"}
        for model in zoo.MODELS:
            timed, *simulated = (records[model, target, "verify", "None"] for target in zoo.TARGETS)
            assert (timed["node"], "thread" in timed["key"]["hardware"]) == ("cpu", True)
            assert {record["key"]["hardware"] for record in simulated} == {"the simulator"}
        _, on_nvidia, on_amd = (result["reason"] for result in report["results"][:3])
        assert "nvidia is labelled H100, but says: this machine has no NVIDIA driver" in on_nvidia
        assert "mi250 is labelled AMD-Instinct-MI250X-MI250" in on_amd
        assert (
            f"{sandbox.folder}/layers.py"
            in sandbox.dawn("show", "wide", "import", "--part=reads", "--target=cpu").stdout
        )

        assert sandbox.json("compile", "zoo.toml")["stages"]["executed"] == 0
        (sandbox.folder / "data/width.txt").write_text("32")
        strict = sandbox.json(
            "compile", "zoo.toml", "--target=cpu", "--target", FOREIGN, "--require=verified", status=1
        )
        assert [result["status"] for result in strict["results"]] == ["verified", "failed"] * 2
        assert "no node of the cluster has a CPU" in strict["results"][1]["error"]
        assert [event["model"] for event in sandbox.events if event["event"] == "importing again"] == ["narrow"]

        timing = sandbox.json("bench", "wide", "--target=cpu", "--seconds=0.2")
        assert (timing["node"], timing["latency"]["calls"] > 1) == ("cpu", True)
        refused = sandbox.dawn("bench", "wide", "--target=cuda:sm_90")
        assert (refused.returncode, "no node of the cluster has a working sm_90" in refused.stderr) == (2, True)
        again = sandbox.json("rerun", "wide", "--target=rocm:gfx90a", "--from=codegen")
        assert (again["stages"]["executed"], again["results"][0]["changed"]) == (again["results"][0]["kernels"], [])

        (sandbox.folder / "whole.py").write_text(BY_WHOLE_PATH.format(path=sandbox.folder / "data/width.txt"))
        sandbox.environment["WIDTH"] = "3"
        by_path, by_variable = sandbox.json("compile", "whole.py:path", "whole.py:variable", "--to=import", status=1)[
            "results"
        ]
        assert "data/width.txt, which the worker does not have as it is here" in by_path["error"]
        assert by_variable["status"] == "compiled"
        assert "variable read WIDTH" in sandbox.json("status", status=1)["notices"][0]

        local = sandbox.dawn("compile", "zoo.toml", "--store=store")
        assert (local.returncode, local.stderr.count("\n")) == (2, 1), local.stderr
        assert f"cannot see the store {sandbox.folder}/store, a folder of the driver's machine" in local.stderr

        stored = sandbox.python(EVERYTHING).stdout
        assert "snapshot.json" in stored
        for secret in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
            assert sandbox.environment[secret] not in stored + logged
    eventually(lambda: not sandbox.processes())


@pytest.fixture
def older_llvm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    (folder / "llvmlite-0.1.dist-info").mkdir()
    (folder / "llvmlite-0.1.dist-info/METADATA").write_text("Name: llvmlite\nVersion: 0.1\n")
    return f"env:PYTHONPATH={folder}"


def test_a_node_with_other_tools_is_refused_by_name_and_a_run_can_wait_for_another(sandbox, older_llvm):
    (sandbox.folder / "plain.py").write_text(PLAIN)
    with local_cluster(sandbox, [f"stale {older_llvm}"], s3=False) as cluster:
        refused = sandbox.dawn("compile", "plain.py")
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1), refused.stderr
        assert "node stale cannot be used: its tools are not the driver's (llvmlite is 0.1, not" in refused.stderr
        assert sandbox.json("runs") == []

        driver = sandbox.start_dawn("compile", "plain.py", "--wait=5m", "--json")
        eventually(lambda: list(sandbox.folder.glob(".dawn/live/*")))
        cluster.tell("add fresh")
        report = json.loads(sandbox.finish(driver).stdout)
        assert report["results"][0]["status"] == "verified"
        assert report["notices"][0].startswith("node refused: stale: its tools")
        assert {record["node"] for record in zoo.records(sandbox).values()} == {"fresh"}

        hopeless = sandbox.json("compile", "plain.py", "--target=cuda:sm_90", "--wait=1s")["results"][0]
        assert (hopeless["status"], hopeless["reason"].endswith("none came in 1 s")) == ("simulated", True)


def test_verify_waits_for_a_device_to_come_and_to_be_free(sandbox, fake_libraries):
    """The device is a fake that computes nothing, so reaching it means failing."""
    (sandbox.folder / "plain.py").write_text(PLAIN)
    planted = f"env:PYTHONPATH={Path(__file__).parent / 'planted'} env:FAKE_LIBRARIES={fake_libraries}"
    sandbox.environment["DAWN_SILENCE"] = "5s"
    with local_cluster(sandbox, ["cpu"], s3=False) as cluster:
        line = ("compile", "plain.py", "--target=cuda:sm_90", "--json")
        driver = sandbox.start_dawn(*line, "--wait=5m")
        read_until(driver, {"event": "run started"})
        cluster.tell(f"add card cpus=0 {H100} {planted}")
        assert sandbox.finish(driver).returncode == 1
        verified = zoo.records(sandbox)["plain", "cuda:sm_90", "verify", "None"]
        assert (verified["node"], "sm_90" in verified["key"]["hardware"]) == ("card", True)

        with sandbox.start(sys.executable, "-c", OCCUPY, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as tenant:
            assert tenant.stdout.readline() == "ready\n"
            driver = sandbox.start_dawn(*line)
            read_until(driver, {"stage": "verify"})
            # For longer than the driver lets a task lie unstarted before it sends it again.
            with pytest.raises(subprocess.TimeoutExpired):
                driver.wait(12)
            assert sandbox.json("status")["results"][0]["status"] == "running"
        assert sandbox.finish(driver).returncode == 1
        assert zoo.records(sandbox)["plain", "cuda:sm_90", "verify", "None"]["node"] == "card"

        with sandbox.start(sys.executable, "-c", OCCUPY, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as tenant:
            assert tenant.stdout.readline() == "ready\n"
            driver = sandbox.start_dawn(*line)
            read_until(driver, {"stage": "verify"})
            cluster.tell("kill card")
            (result,) = json.loads(sandbox.finish(driver).stdout)["results"]
        assert (result["status"], "no node of the cluster has a working sm_90" in result["reason"]) == (
            "simulated",
            True,
        )


def test_tuning_runs_on_the_node_that_has_the_hardware(sandbox, fake_libraries):
    """The fake driver takes as long over every kernel, so there the default stays."""
    (sandbox.folder / "layer.py").write_text(PLAIN.replace("ReLU()", "Linear(64, 32)").replace("(5)", "(16, 64)"))
    planted = f"env:PYTHONPATH={Path(__file__).parent / 'planted'} env:FAKE_LIBRARIES={fake_libraries}"
    with local_cluster(sandbox, ["cpu", f"card cpus=0 {H100} {planted}"], s3=False):
        report = sandbox.json("compile", "layer.py", "--target=cpu", "--target=cuda:sm_90", "--tune", "--to=link")
        on_cpu, on_gpu = (list(result["tuned"]["winners"].values()) for result in report["results"])
        assert (len(on_cpu), on_gpu) == (1, [None])
        records = [record for record in zoo.executions(sandbox) if record["key"]["stage"] == "tune"]
        assert {record["key"]["target"]["kind"]: record["node"] for record in records} == {"cpu": "cpu", "cuda": "card"}
