"""Whole runs on the private Ray. Each test is a story, because every start of Ray and every import costs seconds."""

import json
import os
import pty
import re
import signal
import subprocess

import numpy as np
import onnx
import pytest
import torch
from onnx import parser

import dawn_dist
from dawn_dist.scheduler.cache.code import PACKAGE
from tests.cli.sandbox import FOREIGN, eventually
from tests.scheduler.checkpoints import save_bert

SCALED = """\
from pathlib import Path
import torch
import layers

def build():
    net = layers.make()
    net.weight.data *= float(Path("scale.txt").read_text())
    return net, (torch.randn(2, 8),)
"""
LAYERS = "import torch\n\ndef make():\n    return torch.nn.Linear(8, 4)\n"
PLAIN = "import torch\n\ndef build():\n    return torch.nn.ReLU(), (torch.randn(5),)\n"
BROKEN = "def build():\n    raise RuntimeError('no checkpoint')\n"
UNSUPPORTED = """\
import torch

class Spectrum(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.eigh(x + 1)[1]

def build():
    return Spectrum(), (torch.eye(3),)
"""
RELU = '<ir_version: 10, opset_import: ["" : 20]> net (float[5] x) => (float[5] y) { y = Relu(x) }'
STUCK = """\
import os, pathlib, time

def build():
    pathlib.Path("stuck.pid").write_text(str(os.getpid()))
    time.sleep(600)
"""
# Sockets can be seen only from inside their network namespace.
LISTENING = """\
import sys, psutil

print(*(c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and str(c.pid) in sys.argv))
"""
WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from dawn_dist.cli import main; main()"
ON_RAY = "--address=local"
# Ray looks for the outward address in this function, which is taken away so that no socket is ever aimed outward.
RAY_FIRST = """\
import ray, ray._private.services as services
from dawn_dist import UsageError
from dawn_dist.scheduler.cluster import ray_client

services.node_ip_address_from_perspective = None
ray_client.start_private()
try:
    ray_client.start_private()
except UsageError as error:
    print(error)
print(*(node["NodeManagerAddress"] for node in ray.nodes()))
ray_client.disconnect()
try:
    ray.nodes()
except ray.exceptions.RaySystemError:
    print("no other Ray starts")
"""


def write(sandbox, **files):
    for name, text in files.items():
        (sandbox.folder / ".".join(name.rsplit("_", 1))).write_text(text)


def zoo(*names):
    return "".join(f'[models.{name}]\nsource = "{name}.py:build"\n' for name in names)


def statuses(report):
    return {result["model"]: result["status"] for result in report["results"]}


def imported_again(sandbox):
    return {event["model"]: event["cause"] for event in sandbox.events if event["event"] == "importing again"}


def test_a_failure_stays_alone_and_only_what_changed_runs_again(sandbox):
    write(sandbox, zoo_toml=zoo("scaled", "late"), scaled_py=SCALED, layers_py=LAYERS, scale_txt="1", late_py=BROKEN)
    first = sandbox.json("compile", "zoo.toml", "--name", "nightly", status=1)
    assert statuses(first) == {"scaled": "verified", "late": "failed"}
    assert first["results"][1]["failed_stage"] == "import"
    assert "late.py:2: RuntimeError: no checkpoint" in first["results"][1]["error"]
    assert sandbox.json("status", status=1)["results"] == first["results"]

    write(sandbox, late_py=PLAIN)
    resumed = sandbox.json("resume")
    assert (resumed["parent"], statuses(resumed)) == (first["run"], {"scaled": "verified", "late": "verified"})
    assert resumed["stages"] == {
        "executed": 5 + 3 * resumed["results"][1]["kernels"],
        "cached": first["stages"]["executed"] - 1,
    }
    assert sandbox.json("status", "nightly~1", status=1)["run"] == first["run"]

    idle = sandbox.python(WITHOUT_RAY, "compile", "zoo.toml")
    assert (idle.returncode, "Stages: 0 executed" in idle.stdout) == (0, True), idle.stderr

    write(sandbox, scale_txt="2")
    edited = sandbox.json("compile", "zoo.toml")
    assert imported_again(sandbox) == {"scaled": f"{sandbox.folder}/scale.txt changed"}
    assert (edited["stages"]["executed"], edited["kernels"]["compiled"]) == (3, 0)

    for source in sandbox.folder.glob("*.*"):
        if source.is_file():
            source.unlink()
    assert sandbox.json("resume")["results"] == edited["results"]
    assert not sandbox.processes()


def test_an_unsupported_op_fails_alone_with_its_line(sandbox):
    write(sandbox, zoo_toml=zoo("odd", "plain"), odd_py=UNSUPPORTED, plain_py=PLAIN)
    done = sandbox.dawn("compile", "zoo.toml")
    assert done.returncode == 1
    assert re.search(r"plain +cpu +verified", done.stdout)
    assert re.search(r"odd \(cpu\) failed in (import|linalg): .*linalg_eigh.*odd\.py:5", done.stdout)
    assert "Traceback" not in done.stdout + done.stderr


@pytest.mark.slow
def test_other_weights_compile_no_kernel_and_reach_the_program(sandbox):
    save_bert(sandbox.folder / "base", 0)
    save_bert(sandbox.folder / "tuned", 1)
    write(sandbox, zoo_toml='[models.base]\nsource = "hf:./base"\n[models.tuned]\nsource = "hf:./tuned"\n')
    assert sandbox.json("compile", "zoo.toml", "--only", "base")["kernels"]["compiled"] > 0
    second = sandbox.json("compile", "zoo.toml", "--require", "verified")
    assert (second["stages"]["executed"], second["kernels"]["compiled"]) == (3, 0)

    model = save_bert(sandbox.folder / "tuned", 2)
    edited = sandbox.json("compile", "zoo.toml", "--require", "verified")
    assert imported_again(sandbox) == {"tuned": f"{sandbox.folder}/tuned/model.safetensors changed"}
    assert (edited["stages"]["executed"], edited["kernels"]["compiled"]) == (3, 0)

    sandbox.json("export", "tuned", "-o", "tuned.dawn")
    ids, mask = torch.randint(50, (1, 128)), torch.ones(1, 128, dtype=torch.int64)
    hidden, _ = dawn_dist.load(sandbox.folder / "tuned.dawn")(ids, mask)
    np.testing.assert_allclose(hidden, model(ids, mask).last_hidden_state.detach(), atol=1e-5)


@pytest.mark.slow
def test_an_edit_to_a_model_or_its_helper_reruns_that_model_alone(sandbox):
    write(sandbox, zoo_toml=zoo("scaled", "plain"), scaled_py=SCALED, layers_py=LAYERS, scale_txt="1", plain_py=PLAIN)
    first = sandbox.json("compile", "zoo.toml", "--target", "cpu", "--target", FOREIGN)
    assert [result["status"] for result in first["results"]] == ["verified", "compiled"] * 2
    assert sandbox.python(WITHOUT_RAY, "compile", "zoo.toml", "--target", FOREIGN).returncode == 0

    write(sandbox, plain_py=PLAIN + "# Only a comment.\n")
    assert sandbox.json("compile", "zoo.toml")["stages"]["executed"] == 1
    assert set(imported_again(sandbox)) == {"plain"}

    write(sandbox, layers_py=LAYERS.replace("4", "6"))
    assert sandbox.json("compile", "zoo.toml")["kernels"]["compiled"] > 0
    assert set(imported_again(sandbox)) == {"scaled"}
    assert "2x6xf32" in sandbox.dawn("show", "scaled", "linalg").stdout

    assert sandbox.json("compile", "zoo.toml", "--only", "plain", "--refresh")["stages"]["executed"] == 1

    write(sandbox, zoo_toml=zoo("plain").replace("source", "sorce"))
    assert sandbox.dawn("resume").returncode == 2


def start_stuck(sandbox, *arguments, **options):
    write(sandbox, stuck_py=STUCK)
    driver = sandbox.start_dawn("compile", "stuck.py:build", *arguments, start_new_session=True, **options)
    eventually(lambda: (sandbox.folder / "stuck.pid").exists() or driver.poll() is not None)
    return driver


def test_ctrl_c_on_a_terminal_leaves_a_usable_store_and_no_process(sandbox):
    screen, terminal = pty.openpty()
    sandbox.environment["TERM"] = "xterm"
    driver = start_stuck(sandbox, ON_RAY, stderr=terminal)
    os.close(terminal)
    try:
        assert sandbox.json("status")["state"] == "live"
        listening = set(sandbox.python(LISTENING, *(process.pid for process in sandbox.processes())).stdout.split())
        assert listening
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    finally:
        os.killpg(driver.pid, signal.SIGINT)
        shown = subprocess.run(["cat"], stdin=screen, capture_output=True).stdout.decode()
        os.close(screen)
    assert sandbox.finish(driver).returncode == 130
    assert "0 of 1 job done" in shown
    assert "dawn resume" in shown
    assert "Traceback" not in shown
    eventually(lambda: not sandbox.processes())
    report = sandbox.json("status", status=1)
    assert (report["state"], statuses(report)) == ("interrupted", {"stuck": "blocked"})


@pytest.mark.parametrize("arguments", [(ON_RAY,), ()], ids=["on Ray", "alone"])
def test_sigterm_stops_a_run_as_ctrl_c_does(sandbox, arguments):
    driver = start_stuck(sandbox, *arguments)
    driver.terminate()
    done = sandbox.finish(driver)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)
    eventually(lambda: not sandbox.processes())
    assert sandbox.json("status", status=1)["state"] == "interrupted"


@pytest.mark.slow
def test_a_killed_driver_leaves_a_dead_run_that_resume_finishes(sandbox):
    driver = start_stuck(sandbox, ON_RAY)
    driver.kill()
    sandbox.finish(driver)
    eventually(lambda: not sandbox.processes())
    assert sandbox.json("status", status=1)["state"] == "dead"
    write(sandbox, stuck_py=PLAIN)
    assert statuses(sandbox.json("resume")) == {"stuck": "verified"}


def test_one_model_needs_no_ray_and_leaves_no_process(sandbox):
    onnx.save(parser.parse_model(RELU), sandbox.folder / "relu.onnx")
    done = sandbox.python(WITHOUT_RAY, "compile", "relu.onnx", "--target", "cpu", "--target", FOREIGN, "--json")
    assert done.returncode == 0, done.stderr
    assert [result["status"] for result in json.loads(done.stdout)["results"]] == ["verified", "compiled"]
    assert not sandbox.processes()


def test_ray_stays_on_loopback_though_it_was_imported_first(sandbox):
    if not sandbox.prefix:
        pytest.skip("this machine allows no network namespace")
    del sandbox.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    done = sandbox.python(RAY_FIRST)
    assert done.stdout.splitlines()[1:] == ["127.0.0.1", "no other Ray starts"], done.stderr
    assert done.stdout.startswith("this process is connected to a Ray already")


def test_only_the_ray_client_and_its_patch_import_ray():
    importers = [
        path.name for path in PACKAGE.rglob("*.py") if re.search(r"^\s*(import|from) ray\b", path.read_text(), re.M)
    ]
    assert sorted(importers) == ["quiet_ray.py", "ray_client.py"]


@pytest.mark.slow
def test_a_long_temporary_folder_is_passed_over_unless_ray_was_told_to_use_it(sandbox):
    (long := sandbox.folder / ("scratch" * 10)).mkdir()
    for name in ("a", "b"):
        onnx.save(parser.parse_model(RELU), sandbox.folder / f"{name}.onnx")
    sandbox.environment |= {"TMPDIR": str(long), "RAY_TMPDIR": str(long)}
    refused = sandbox.dawn("compile", "a.onnx", "b.onnx", "--to", "import")
    assert (refused.returncode, "RAY_TMPDIR" in refused.stderr, "Traceback" in refused.stderr) == (2, True, False)
    del sandbox.environment["RAY_TMPDIR"]
    assert sandbox.json("resume")["stages"]["executed"] == 2
