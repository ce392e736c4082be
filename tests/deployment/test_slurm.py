"""The batch script, under a real Slurm with a real Ray, and under fakes for the cases that those make slow."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.cli.sandbox import eventually
from tests.deployment.commands import CLUSTER, check_dawn
from tests.deployment.slurm import slurm

SCRIPT = CLUSTER / "slurm.sbatch"
# Ray's own command, for the workers.
RAY_ON_LOOPBACK = """\
import types
from ray.scripts import scripts

# The setting that keeps Ray on loopback also makes the command refuse to start a worker.
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""
SURVEYING_DAWN = """\
import json, os, pathlib, sys, psutil, ray

ray.init(sys.argv[-1])
lines = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
seen = {"arguments": sys.argv[1:], "nodes": ray.nodes(), "token": os.environ["RAY_AUTH_TOKEN"], "lines": lines}
pathlib.Path("seen.json").write_text(json.dumps(seen))
sys.exit(3)
"""
ALLOCATION = {"SLURM_JOB_ID": "7", "HEAD_IP": "127.0.0.1", "DAWN_STORE": "store"} | {
    f"SLURM_{name}_HET_GROUP_{group}": "1"
    for name in ("JOB_NUM_NODES", "CPUS_PER_TASK", "MEM_PER_NODE")
    for group in (1, 2, 3)
}


def install(sandbox, interpreter, **programs):
    folder = sandbox.folder / "bin"
    folder.mkdir()
    for name, text in programs.items():
        (folder / name).write_text(f"#!{interpreter}\n{text}")
        (folder / name).chmod(0o755)
    paths = [str(folder), str(Path(sys.executable).parent), os.environ["PATH"]]
    sandbox.environment["PATH"] = os.pathsep.join(paths)


def fake_commands(sandbox, dawn, joins=True):
    """Nodes that only wait, and a `dawn` that notes its arguments and then runs these lines of shell."""
    wait = "exec sleep 100 >/dev/null 2>&1"
    joining = f"exit {0 if joins else 124}"
    python = f'[ "$3" != start ] || {wait}\nexec {shlex.quote(sys.executable)} "$@"'
    install(sandbox, "/bin/sh", python=python, srun=wait, timeout=joining, dawn=f'echo "$@" >>calls\n{dawn}')
    sandbox.environment |= ALLOCATION
    return sandbox.folder / "calls"


def offer(node):
    amounts = (node["Resources"].get(name, 0) for name in ("CPU", "GPU", "memory"))
    return node["Labels"].get("ray.io/accelerator-type", ""), *amounts


def test_slurm_starts_each_group_with_its_share_and_labels(sandbox):
    install(sandbox, sys.executable, ray=RAY_ON_LOOPBACK, dawn=SURVEYING_DAWN)
    # The nodes claim 48 CPUs, and Ray would start a process for each.
    sandbox.environment |= {"DAWN_STORE": "store", "RAY_enable_worker_prestart": "0", "JOIN_SECONDS": "120"}
    sandbox.environment["RAY_prestart_worker_first_driver"] = "0"
    # The sandbox's folder has too long a path for Ray's sockets.
    with TemporaryDirectory() as scratch, slurm(sandbox):
        sandbox.environment["RAY_TMPDIR"] = scratch
        sandbox.finish(sandbox.start("sbatch", "--output=job.log", SCRIPT, "my zoo.toml", "--require", "verified"))
        eventually(lambda: not sandbox.finish(sandbox.start("squeue", "--noheader")).stdout, 180)
        job = sandbox.finish(sandbox.start("scontrol", "show", "job", "1+0")).stdout
    log = (sandbox.folder / "job.log").read_text()
    assert re.search(r"\bExitCode=(\S+)", job)[1] == "3:0", log
    assert eventually(lambda: not sandbox.processes(), 10)

    seen = json.loads((sandbox.folder / "seen.json").read_text())
    assert shlex.join(seen["arguments"][:-1]) == "compile 'my zoo.toml' --require verified --name slurm-1 --address"
    check_dawn(["dawn", *seen["arguments"]])
    head, *workers = sorted(map(offer, seen["nodes"]))
    assert head[:3] == ("", 0, 0)
    assert workers == [
        ("", 16, 0, 64 << 30),
        ("", 16, 0, 64 << 30),
        ("AMD-Instinct-MI250X-MI250", 8, 1, 64 << 30),
        ("H100", 8, 1, 64 << 30),
    ]
    own = " ".join(line for line in seen["lines"] if scratch in line)
    assert ("gcs_server" in own, "dashboard/dashboard.py" in own) == (True, False)
    assert len(seen["token"]) == 64
    assert seen["token"] not in log + "".join(seen["lines"])


@pytest.mark.parametrize(
    ("restarts", "status", "expected"),
    [(0, 0, "compile zoo.toml --name"), (1, 0, "resume"), (1, 1, "resume"), (1, 2, "compile zoo.toml --name")],
)
def test_a_requeued_job_resumes_its_run_if_that_began(sandbox, restarts, status, expected):
    calls = fake_commands(sandbox, f'[ "$1" != status ] || exit {status}')
    sandbox.environment["SLURM_RESTART_COUNT"] = str(restarts)
    done = sandbox.finish(sandbox.start("bash", SCRIPT, "zoo.toml"))
    assert done.returncode == 0, done.stderr
    assert calls.read_text().splitlines()[-1].startswith(f"{expected} slurm-7 --address 127.0.0.1:")
    for call in calls.read_text().splitlines():
        check_dawn(["dawn", *call.split()])
    assert sandbox.processes() == []


def test_sigterm_ends_the_driver_and_the_nodes(sandbox):
    calls = fake_commands(sandbox, "exec sleep 100")
    job = sandbox.start("bash", SCRIPT, "zoo.toml")
    eventually(calls.exists)
    job.send_signal(signal.SIGTERM)
    assert job.wait(20) == 130
    assert sandbox.processes() == []
    job.communicate()


def test_nodes_that_never_join_fail_the_job(sandbox):
    calls = fake_commands(sandbox, "", joins=False)
    done = sandbox.finish(sandbox.start("bash", SCRIPT, "zoo.toml"))
    assert done.returncode == 1
    assert "did not reach 1 of its nodes" in done.stderr
    assert not calls.exists()
    assert sandbox.processes() == []
