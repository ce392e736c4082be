"""Whatever happens to a run, it or `resume` ends with an undisturbed run's IR and binaries, and leaves no process."""

import json
import os
import random
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.cli.sandbox import eventually, read_until
from tests.deployment.local_cluster import local_cluster
from tests.mixed import zoo
from tests.required_tools import HARDWARE

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("DAWN_UPSET_SEEDS", "1")))
ELSEWHERE = "import socket; socket.gethostname = lambda: 'elsewhere'; from dawn_dist.cli import main; main()"
STUCK_ONCE = """
def stuck_once():
    import os, time
    if os.environ.get("DOOMED"):
        pathlib.Path("stuck").touch()
        time.sleep(600)
"""


@pytest.fixture(autouse=True)
def project(sandbox):
    zoo.write(sandbox.folder)


@pytest.fixture
def ends_well(sandbox, undisturbed):
    def check(report, repeats=0, after=None):
        """A kill between the writing of a record and of its entry in the index costs that one stage."""
        assert zoo.statuses(report) == zoo.ALL_WELL
        assert zoo.made(sandbox) == undisturbed
        assert zoo.repeats(sandbox, after) <= repeats

    yield check
    eventually(lambda: not sandbox.processes())


def finished(sandbox, driver):
    done = sandbox.finish(driver)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def stages_done(folder):
    return len(list(folder.glob("stages/*/[!.]*")))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_driver_is_killed_at_random_moments(sandbox, ends_well, seed):
    """A moment is a number of finished stages, so that it falls inside the run on a machine of any speed."""
    moments, line = sorted(random.Random(seed).sample(range(50), 3)), ("compile", "zoo.toml")
    for moment in moments:
        driver = sandbox.start_dawn(*line)
        read_until(driver, {"event": "run started"})
        eventually(lambda moment=moment: stages_done(sandbox.folder / ".dawn") >= moment)
        driver.kill()
        sandbox.finish(driver)
        eventually(lambda: not sandbox.processes())
        assert sandbox.json("status", status=1)["state"] == "dead"
        line = ("resume",)
    kept = stages_done(sandbox.folder / ".dawn")
    report = sandbox.json("resume")
    assert report["stages"]["cached"] == kept
    ends_well(report, repeats=2 * len(moments))


def test_ctrl_c_on_a_cluster_and_then_two_runs_at_once(sandbox, ends_well):
    with local_cluster(sandbox):
        driver = sandbox.start_dawn("compile", "zoo.toml", start_new_session=True)
        read_until(driver, {"stage": "schedule"})
        driver.send_signal(signal.SIGSTOP)
        live = json.loads(sandbox.python(ELSEWHERE, "status", "--json").stdout)
        assert (live["state"], live["results"][0]["status"] in ("waiting", "running")) == ("live", True)
        driver.send_signal(signal.SIGCONT)
        os.killpg(driver.pid, signal.SIGINT)
        assert sandbox.finish(driver).returncode == 130
        eventually(lambda: not sandbox.stage_processes())
        assert sandbox.json("status", status=1)["state"] == "interrupted"

        drivers = [sandbox.start_dawn("resume", "--json"), sandbox.start_dawn("compile", "zoo.toml", "--json")]
        first, second = (finished(sandbox, driver) for driver in drivers)
        assert zoo.statuses(first) == zoo.ALL_WELL
        # With no lock, a stage that both are in at once is done by both. One that is finished is not done again.
        ends_well(second, after=5)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_node_is_lost_with_a_task_on_it(sandbox, ends_well, fault):
    nets = sandbox.folder / "nets.py"
    nets.write_text(nets.read_text().replace("    return layers", "    stuck_once(); return layers") + STUCK_ONCE)
    sandbox.environment["DAWN_SILENCE"] = "8s"
    with local_cluster(sandbox, ["doomed env:DOOMED=1", "sound"], s3=False) as cluster:
        driver = sandbox.start_dawn("compile", "zoo.toml", "--json")
        eventually((sandbox.folder / "stuck").exists)
        cluster.tell(f"{fault} doomed")
        report = finished(sandbox, driver)
        assert report["retries"] > 0
        assert "doomed" in report["notices"][0]
        ends_well(report)


def test_every_node_is_lost_and_resume_finishes_on_a_new_one(sandbox, ends_well):
    sandbox.environment["DAWN_SILENCE"] = "5s"
    with local_cluster(sandbox, ["only"], s3=False) as cluster:
        driver = sandbox.start_dawn("compile", "zoo.toml", "--json")
        read_until(driver, {"stage": "schedule"})
        cluster.tell("kill only")
        done = sandbox.finish(driver)
        assert (done.returncode, "no usable node left" in done.stdout) == (1, True), done.stderr
        cluster.tell("add new cpus=2")
        del sandbox.environment["DAWN_SILENCE"]
        ends_well(sandbox.json("resume"), repeats=1)


def test_a_node_that_fails_every_task_costs_no_job(sandbox, ends_well, tmp_path_factory):
    planted = tmp_path_factory.mktemp("sick")
    (planted / "sitecustomize.py").write_text("import os\nos.memfd_create = lambda name: os.close(-1)\n")
    with local_cluster(sandbox, [f"sick env:PYTHONPATH={planted}", "sound"], s3=False):
        report = sandbox.json("compile", "zoo.toml")
        assert any(event["event"] == "trying again" and event["cause"].endswith("on sick") for event in sandbox.events)
        ends_well(report)


def test_s3_restarts(sandbox, ends_well):
    with local_cluster(sandbox, ["cpu cpus=2"]) as cluster:
        driver = sandbox.start_dawn("compile", "zoo.toml", "--json")
        read_until(driver, {"stage": "schedule"})
        cluster.tell("stop-s3")
        with pytest.raises(subprocess.TimeoutExpired):
            driver.wait(3)
        cluster.tell("start-s3")
        ends_well(finished(sandbox, driver))


@contextmanager
def small_disk(folder, size):
    """Yields the words that put a command where `folder` is a disk of that size."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip(f"{HARDWARE} allows no mount namespace")
    folder.mkdir()
    script = f'mount -t tmpfs -o size={size} small "$0" && echo ready && exec cat'
    command = ["unshare", "-m", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield ["nsenter", "-t", str(holder.pid), "-m", f"--wdns={folder.parent}"]


def test_the_disk_fills_and_then_a_blob_is_truncated(sandbox, ends_well):
    with small_disk(sandbox.folder / ".dawn", "400k") as inside:
        sandbox.prefix = [*sandbox.prefix, *inside]
        full = sandbox.json("compile", "zoo.toml", status=1)
        errors = [result["error"] for result in full["results"] if result["error"]]
        assert errors
        assert all("No space left on device" in error or "disk is full" in error for error in errors), errors
        assert sandbox.finish(sandbox.start("mount", "-o", "remount,size=64m", ".dawn")).returncode == 0
        report = sandbox.json("resume")
        assert report["stages"]["cached"] > 0
        ends_well(report, repeats=8)

        digest = next(digest for place, digest in zoo.made(sandbox).items() if place[-1] == "binary")
        sandbox.finish(sandbox.start("truncate", "-s", "100", f".dawn/blobs/{digest[:2]}/{digest}"))
        report = sandbox.json("resume")
        assert report["kernels"]["compiled"] == 1
        ends_well(report, repeats=9)
