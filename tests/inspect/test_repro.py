import re
import shlex
import shutil

import pytest
import torch

from dawn_dist.cli import main
from dawn_dist.inspect import cases, jobs, repro
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import STAGES
from tests.inspect.test_diff import plant_fault
from tests.scheduler.test_graph import Waves, drive, model


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def weight(store):
    return max(path for path in store.glob("blobs/*/*") if path.stat().st_size == 64 * 64 * 4).read_bytes()


def test_an_unsupported_op_is_cut_out_of_its_model(store, dawn, tmp_path):
    drive(store, model(store, Waves(lambda x: torch.special.airy_ai(x.relu()).tanh()), "odd"))
    written = dawn("repro odd -o bug --json")
    text = (tmp_path / "bug/torch.mlir").read_text()
    assert (written["has_weights"], written["lines"] <= 6 < written["lines_before"]) == (False, True)
    assert ("airy_ai" in text, text.count("torch.aten")) == (True, 1)
    shutil.rmtree(tmp_path / "store")
    assert dawn("repro --replay bug --json", status=1)["same"]
    (tmp_path / "bug/torch.mlir").write_text("func.func @main(%x: f32) -> f32 {\n  return %x : f32\n}\n")
    assert "no longer fails" in dawn("repro --replay bug")


def test_linalg_is_cut_down_with_a_signature_that_fits(store):
    stored = jobs.find(store, "net", "cpu")
    given = {"ir": store.blobs.get(stored.input("linalg.ir", None)), "signature": b""}
    count = int(cases.apply(repro._CUT, given, Request({}), Limits())["count"])
    cut = cases.apply(repro._CUT, given, Request({}, None, {"first": str(count - 2), "last": str(count - 2)}), Limits())
    assert re.findall(r"math\.\w+|linalg\.matmul", cut["ir"].decode()) == ["math.exp"]
    texts = {"linalg.ir": cut["ir"], "import.signature": cut["signature"]}
    made = cases.apply(STAGES["partition"], texts, Request({}, stored.job.resolved), Limits())
    assert sorted(name.partition("/")[0] for name in made) == ["kernel", "plan"]


def test_a_crash_in_one_kernel_is_that_kernel_alone(store, dawn, plant, tmp_path, monkeypatch):
    plant(schedule="wayward_schedule")
    for module in (cases, repro):
        monkeypatch.setattr(module, "PIPELINE", tuple(STAGES.values()))
    drive(store, model(store, Waves(torch.cos), "broken"))
    assert dawn("repro broken -o bug --json")["files"] == ["README", "kernel.mlir", "repro.json"]
    assert "math.cos" in (tmp_path / "bug/kernel.mlir").read_text()
    assert "torch-mlir 2" in (tmp_path / "bug/README").read_text()
    found = dawn("repro --replay bug --json", status=1)
    assert (found["same"], found["failure"]["signal"]) == (True, "SIGSEGV")


@pytest.mark.parametrize("target", ["cpu", "rocm:gfx90a"])
def test_a_wrong_kernel_needs_no_weights(dawn, tmp_path, target):
    plant_fault(dawn, tmp_path, "schedule", target)
    written = dawn("repro net --run mine -o bug --json")
    assert (written["has_weights"], written["files"]) == (
        False,
        ["README", "kernel.mlir", "repro.json", "scheduled.mlir"],
    )
    assert dawn("repro --replay bug --json", status=1)["same"]
    scheduled = tmp_path / "bug/scheduled.mlir"
    scheduled.write_text(scheduled.read_text().replace("5.000000e+00", "3.000000e+00"))
    assert dawn("repro --replay bug --json") == {"failure": None, "same": False}


def test_a_fault_that_no_kernel_shows_comes_with_its_job(dawn, tmp_path, monkeypatch, capfd):
    plant_fault(dawn, tmp_path, "linalg", "cpu")
    written = dawn("repro net --run mine -o bug --json")
    assert (written["has_weights"], weight(tmp_path / "store") in contents(tmp_path / "bug")) == (True, True)
    shutil.rmtree(tmp_path / "store")
    monkeypatch.chdir(tmp_path / "bug")
    with pytest.raises(SystemExit, match="1"):
        main(shlex.split(written["command"])[1:])
    assert "failed in verify: output 'output1' differs" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("repro net --target cpu -o bug", "no failure to repeat"),
        ("repro net", "either MODEL and -o DIR"),
        ("repro --replay store", "no such file"),
    ],
)
def test_bad_usage_is_one_line(dawn, line, message):
    assert message in dawn(line, status=2)
