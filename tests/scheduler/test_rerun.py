"""`dawn rerun`, on a store whose model is no longer anywhere else."""

import re
import shutil

import numpy as np
import pytest
from msgspec import structs

import dawn_dist
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect import jobs as stored_jobs
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.cache import keys
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.stages.pipeline import STAGES

CUDA, ROCM = "cuda:sm_80", "rocm:gfx90a"
SOURCE = """\
import torch

class Net(torch.nn.Module):
    def forward(self, a, b):
        return a * 3.0, a @ b

def build():
    return Net(), (torch.randn(64, 64), torch.randn(64, 64))
"""
A = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
# How each stage spells the model's 3, and a 5.
THREE_AND_FIVE = {
    "import": ("3.000000e+00", "5.000000e+00"),
    "linalg": ("3.000000e+00", "5.000000e+00"),
    "partition": ("3.000000e+00", "5.000000e+00"),
    "schedule": ("3.000000e+00", "5.000000e+00"),
    "llvm": ("3.000000e+00", "5.000000e+00"),
    "codegen": ("0x40400000", "0x40a00000"),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rerun")
    (folder / "net.py").write_text(SOURCE)
    order = run_options.make([f"{folder}/net.py"], targets=["cpu", CUDA, ROCM], name="first")
    run = driver.drive(Store.create(str(folder / "store")), order, run_options.read(order), InProcess())
    assert [job.status.is_success for job in run.snapshot.jobs] == [True] * 3
    (folder / "net.py").unlink()
    return folder / "store"


@pytest.fixture
def store(compiled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Store.open(str(shutil.copytree(compiled, tmp_path / "store")))


def result(report):
    (only,) = report["results"]
    return only


def outputs(store, stage, target, run=None):
    stored = stored_jobs.find(store, "net", target, run)
    owners = [kernel.id for kernel in stored.plan.kernels] if STAGES[stage].scope == "kernel" else [None]
    return [stored.record(stage, owner) for owner in owners]


def kernel_of(dawn, kind, target="cpu"):
    return next(
        row for row in dawn(f"kernels net --target {target} --json") if row["class"] == kind and row["launches"]
    )


def tripled(dawn, tmp_path, run="", options=""):
    dawn(f"export net --target cpu -o {tmp_path}/net.dawn {run and f'--run {run}'} {options}")
    with dawn_dist.load(tmp_path / "net.dawn") as program:
        return program(A, A)[0]


@pytest.mark.parametrize("target", ["cpu", CUDA, ROCM])
def test_each_stage_after_import_reruns_alone_to_the_same_output(store, dawn, target):
    for stage in list(STAGES)[1:]:
        report = dawn(f"rerun net --target {target} --from {stage} --to {stage} --json")
        before, after = outputs(store, stage, target, "first"), outputs(store, stage, target)
        assert (report["stages"]["executed"], result(report)["changed"]) == (len(before), []), stage
        assert {record.run for record in after} == {report["run"]}
        assert stage == "verify" or [record.parts for record in after] == [record.parts for record in before]
    assert result(report)["status"] in ("verified", "simulated")
    assert "cannot be reached" in dawn(f"rerun net --target {target} --from import", status=2)


def test_one_kernel_reruns_onward_and_stops_where_its_output_is_the_same(dawn):
    kernel = kernel_of(dawn, "contraction")["id"]
    report = dawn(f"rerun net --target cpu --from schedule --kernel {kernel[:5]} --json")
    assert (report["stages"]["executed"], result(report)["status"]) == (1, "verified")
    assert dawn("resume --json")["stages"]["executed"] == 0


def test_the_stages_before_come_from_the_run_even_if_their_tools_have_changed(dawn, monkeypatch):
    key = keys.key

    def upgraded(stage, *arguments):
        made = key(stage, *arguments)
        return structs.replace(made, tools={"new": "1"}) if stage.name in ("linalg", "partition", "schedule") else made

    monkeypatch.setattr(keys, "key", upgraded)
    report = dawn("rerun net --target cpu --from llvm --json")
    assert report["stages"]["executed"] == result(report)["kernels"]


@pytest.mark.parametrize("stage", THREE_AND_FIVE)
def test_edited_ir_changes_the_program_and_nothing_else(store, dawn, tmp_path, stage):
    text, (three, five) = dawn(f"show net {stage} --target cpu"), THREE_AND_FIVE[stage]
    assert three in text
    (tmp_path / "edited").write_text(text.replace(three, five), newline="\r\n", encoding="utf-8-sig")
    cache = {path: path.read_bytes() for path in (tmp_path / "store").glob("[sj][to][ab]*/*/*")}
    report = dawn(f"rerun net --target cpu --from {stage} --ir edited --name mine --json", status=1)
    assert (report["edited"], result(report)["failed_stage"]) == (True, "verify")
    assert result(report)["changed"][0].partition("/")[0] == stage
    (tmp_path / "net.dawn").write_text("the last good one")
    assert "failed in verify" in dawn("export net --run mine -o net.dawn", status=2)
    assert (tmp_path / "net.dawn").read_text() == "the last good one"
    np.testing.assert_array_equal(tripled(dawn, tmp_path, "mine", "--force"), A * 5)
    assert five in dawn(f"show net {stage} --run mine")

    assert {path: path.read_bytes() for path in cache} == cache
    np.testing.assert_array_equal(tripled(dawn, tmp_path), A * 3)
    if stage != "import":
        assert not dawn("rerun net --run mine --from linalg --to linalg --json")["edited"]
        assert "has no link" in dawn(f"export net --target cpu -o {tmp_path}/net.dawn", status=2)
    onward = dawn("rerun net --target cpu --from linalg --json")
    assert (onward["edited"], result(onward)["status"], onward["stages"]["executed"]) == (False, "verified", 1)


def test_an_edit_that_keeps_the_answer_is_verified_and_can_be_gone_on_from(dawn, tmp_path):
    kernel = kernel_of(dawn, "elementwise")["id"]
    text = dawn(f"show net schedule --target cpu --kernel {kernel}")
    (tmp_path / "edited").write_text(re.sub(r'dawn\.schedule = "[^"]*"', 'dawn.schedule = "by hand"', text))
    report = dawn(f"rerun net --target cpu --from schedule --kernel {kernel} --ir edited --name mine --json")
    assert (report["edited"], result(report)["status"]) == (True, "verified")
    assert "by hand" in dawn("kernels net --run mine")
    assert dawn("runs --json")[0]["edited"]
    assert dawn("rerun net --run mine --from codegen --name later --json")["edited"]
    assert "by hand" in dawn("kernels net --run later")
    assert not dawn("rerun net --run mine --from linalg --to linalg --json")["edited"]
    assert "has no partition" in dawn("kernels net", status=2)
    assert not dawn("rerun net --run mine --from schedule --json")["edited"]


@pytest.mark.parametrize("target", [CUDA, ROCM])
def test_the_simulator_checks_edited_llvm_ir_and_does_not_vouch_for_edited_assembly(store, dawn, tmp_path, target):
    (tmp_path / "edited").write_text(dawn(f"show net llvm --target {target}").replace(*THREE_AND_FIVE["llvm"]))
    wrong = dawn(f"rerun net --target {target} --from llvm --ir edited --json", status=1)
    assert "in the simulator" in result(wrong)["error"]

    three, five = ("0f40400000", "0f40A00000") if target == CUDA else THREE_AND_FIVE["codegen"]
    (tmp_path / "edited").write_text(dawn(f"show net codegen --target {target}").replace(three, five))
    unchecked = dawn(f"rerun net --target {target} --from codegen --ir edited --name mine --json")
    assert (result(unchecked)["status"], "only a real device" in result(unchecked)["reason"]) == ("compiled", True)
    before, after = ([r.parts["binary"] for r in outputs(store, "codegen", target, run)] for run in ("first", "mine"))
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 1


@pytest.mark.parametrize(
    ("stage", "target"),
    [("linalg", "cpu"), ("schedule", "cpu"), ("llvm", "cpu"), ("codegen", "cpu"), ("codegen", CUDA)],
)
def test_text_that_does_not_parse_is_refused_with_its_line_and_starts_no_run(dawn, tmp_path, stage, target):
    lines = dawn(f"show net {stage} --target {target}").splitlines()
    number = max(n for n, line in enumerate(lines, 1) if re.match(r"\s+(func\.)?(ret|return|retq)\b", line))
    lines[number - 1] = "  nonsense 1, ;"
    (tmp_path / "edited").write_text("\n".join(lines))
    error = dawn(f"rerun net --target {target} --from {stage} --ir edited", status=2)
    assert (error.startswith(f"dawn: edited:{number}: "), error.count("\n")) == (True, 1), error
    assert len(dawn("runs --json")) == 1


@pytest.mark.parametrize(
    ("stage", "edit", "message"),
    [
        ("linalg", lambda text: text.replace("64x64", "32x32"), "must stay"),
        ("llvm", lambda text: text.replace("@kernel", "@other"), "must define the function @kernel"),
        ("schedule", lambda text: re.sub("// kernel .*", "", text), "name the kernel with --kernel"),
        ("schedule", lambda text: text.replace("// kernel ", "// kernel 0", 1), "unknown kernel"),
        ("schedule", lambda text: "", "is empty"),
        ("link", lambda text: text, "no IR to edit"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused(dawn, tmp_path, stage, edit, message):
    (tmp_path / "edited").write_text(edit(dawn(f"show net {stage} --target cpu")))
    assert message in dawn(f"rerun net --target cpu --from {stage} --ir edited", status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--from shedule", "did you mean 'schedule'"),
        ("--from llvm --to linalg", "comes before"),
        ("--from llvm --kernel zz", "unknown kernel"),
        ("--from llvm --ir absent.ll", "no such file"),
        ("--from schedule --set tiles=1", "did you mean 'tile'"),
        ("--from schedule --set tile=3x3", "rows, columns and depth"),
        ("--from schedule --set tolerence=1", "did you mean 'tolerance'"),
        ("--from llvm --set tile=64x64x8", "does not execute"),
        ("--from llvm --time-limit soon", "not a time"),
        ("--from llvm --memory-limit lvm=1GiB", "did you mean 'llvm'"),
    ],
)
def test_bad_usage_is_one_line(dawn, options, message):
    assert message in dawn(f"rerun net --target cpu {options}", status=2)


def test_a_setting_reaches_its_stage(store, dawn):
    kernel = kernel_of(dawn, "contraction", CUDA)
    assert kernel["tile"] != "32x64x16"
    report = dawn(f"rerun net --target {CUDA} --from schedule --kernel {kernel['id']} --set tile=32x64x16 --json")
    assert (result(report)["status"], result(report)["changed"][0]) == ("simulated", f"schedule/{kernel['id']}")
    assert kernel_of(dawn, "contraction", CUDA)["tile"] == "32x64x16"
    assert result(dawn("rerun net --from schedule --json"))["changed"] == []
    dawn("rerun net --target cpu --from verify --set tolerance=1e-3")
    assert outputs(store, "verify", "cpu")[0].key.options == {"tolerance": "0.001"}
