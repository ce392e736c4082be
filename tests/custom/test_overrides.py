"""Passes, tiles and scripts, from `rerun --set` and from a zoo file."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from msgspec import structs

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import custom, zoo
from tests.frontends.imports import write
from tests.scheduler.test_gpus import CUDA, ROCM, model
from tests.scheduler.test_graph import drive

EXAMPLES = Path(__file__).parents[2] / "examples" / "custom"
PRODUCT_SCRIPT = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %all = transform.structured.match ops{["linalg.generic"]} in %root : (!transform.any_op) -> !transform.any_op
    %fill, %sum = transform.split_handle %all : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %tile, %forall = transform.structured.tile_using_forall %sum tile_sizes [4, 16]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %own, %around = transform.structured.fuse_into_containing_op %fill into %forall
      : (!transform.any_op, !transform.any_op) -> (!transform.any_op, !transform.any_op)
    %step, %loop = transform.structured.tile_using_for %tile tile_sizes [0, 0, 1]
      : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.structured.vectorize %step : !transform.any_op
    transform.yield
  }
}"""
NEGATING = """
from torch_mlir import ir
from torch_mlir.dialects import arith
from dawn_dist import plugins
from dawn_dist.ir.mlir import modules

@plugins.mlir_pass("negate")
def negate(module):
    for op in modules.find(module, "arith.addf".__eq__):
        with ir.InsertionPoint(op), op.location:
            modules.replace(op, arith.subf(*op.operands))
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "vectorise.mlir", tmp_path)


def net(store, target="cpu", **changes):
    """A contraction, an elementwise kernel, and on most targets one that packs."""
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    return model(store, lambda a, b: (a @ b, (a + b).exp()), a, b, targets=(target,), **changes)


def kernel(dawn, kind):
    return [row for row in dawn("kernels net --json") if row["class"] == kind][-1]


def steps(dawn, stage, kind):
    (replay,) = dawn(f"passes net {stage} --kernel {kernel(dawn, kind)['id']} --trust --json")
    assert replay["matches"]
    return [step["name"] for step in replay["steps"]]


def test_a_pass_is_added_replaced_or_removed_for_one_kernel_alone(store, dawn):
    drive(store, net(store))
    one, before = kernel(dawn, "contraction")["id"], steps(dawn, "schedule", "contraction")
    assert {"cse", "loop-invariant-code-motion"} <= set(before)
    changes = "--set schedule.replace.cse= --set schedule.after.tile-contraction=sccp,canonicalize{top-down=false}"
    report = dawn(f"rerun net --from schedule --kernel {one} {changes} --json")
    assert report["results"][0]["status"] == "verified"
    assert {place.partition("/")[2] for place in report["results"][0]["changed"]} <= {one, ""}
    after = steps(dawn, "schedule", "contraction")
    assert (after[:2], "cse" in after) == (["tile-contraction", "sccp"], False)
    dawn(
        "rerun net --from schedule --set schedule.passes=tile-loops,expand-maths --kernel "
        + kernel(dawn, "elementwise")["id"]
    )
    assert steps(dawn, "schedule", "elementwise") == ["tile-loops", "expand-maths"]


def test_jobs_that_differ_only_in_a_later_stages_passes_do_not_share_it(store, dawn):
    broken = custom.override("llvm.replace.convert-arith-to-llvm", [], Path(), None, None)
    plain = net(store)
    snapshot, _ = drive(store, plain, structs.replace(plain, name="other", custom=(broken,)))
    assert [(job.status, job.stage) for job in snapshot.jobs] == [("verified", "verify"), ("failed", "llvm")]
    assert dawn("repro other -o bug --json")["command"] == "dawn repro --replay ."


def test_a_python_pass_before_the_schedule_reaches_the_program_and_outlives_its_file(store, dawn, tmp_path):
    drive(store, net(store))
    (tmp_path / "mine.py").write_text(NEGATING)
    one = kernel(dawn, "elementwise")["id"]
    wrong = dawn(f"rerun net --from schedule --kernel {one} --set plugin=mine.py --set schedule.first=negate --json", 1)
    assert wrong["results"][0]["failure"]["kernel"] == one
    (tmp_path / "mine.py").unlink()
    dawn("gc --keep-last 1")
    dawn("fsck")
    assert "add --trust" in dawn(f"passes net schedule --kernel {one}", status=2)
    assert steps(dawn, "schedule", "elementwise")[0] == "negate"
    dawn("repro net -o bug")
    assert (tmp_path / "bug" / "mine.py").read_text() == NEGATING
    dawn("repro --replay bug", status=1)
    dawn("rerun net --from schedule --set schedule.first=")


def test_a_plugin_cannot_use_code_that_is_in_no_key(store, dawn, tmp_path):
    drive(store, net(store))
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "mine.py").write_text(f"import sys; sys.path.append({str(tmp_path)!r}); import helper\n{NEGATING}")
    line = "rerun net --from llvm --set plugin=mine.py --set llvm.first=cse"
    assert "list that in `plugins` too" in dawn(line, status=1)
    dawn(f"{line} --set plugin=helper.py")


def test_a_pass_runs_again_when_a_package_below_it_changes_under_one_version(store, dawn, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    write(site / "outer.py", "from inner import NEGATES")
    write(site / "outer-1.0.dist-info/METADATA", "Requires-Dist: Inner>=1\n")
    write(site / "inner.py", "NEGATES = 0")
    for name in ("outer", "inner"):
        write(site / f"{name}-1.0.dist-info/RECORD", f"{name}.py,,\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    write(tmp_path / "mine.py", "import outer" + NEGATING.replace("__eq__):", "__eq__) if outer.NEGATES else ():"))
    negating = custom.override("schedule.first", "negate", tmp_path, None, "elementwise")
    request = net(store, plugins=(custom.plugin("mine.py", tmp_path),), custom=(negating,))
    assert drive(store, request)[0].jobs[0].status == "verified"
    assert drive(store, request)[0].counts.executed == 0
    write(site / "inner.py", "NEGATES = True")
    (job,) = drive(store, request)[0].jobs
    assert (job.status, job.stage) == ("failed", "verify")


@pytest.mark.parametrize("setting", ["pathlib.Path('setting').read_text()", "os.getenv('SETTING')"])
def test_a_pass_that_reads_a_file_or_a_variable_is_never_reused(store, dawn, tmp_path, monkeypatch, setting):
    code = NEGATING.replace("__eq__):", "__eq__) if NEGATES else ():")
    write(tmp_path / "mine.py", f"import os, pathlib\nNEGATES = {setting}{code}")
    negating = custom.override("schedule.first", "negate", tmp_path, None, "elementwise")
    request = net(store, plugins=(custom.plugin("mine.py", tmp_path),), custom=(negating,))
    for value, status in (("", "verified"), ("yes", "failed")):
        write(tmp_path / "setting", value)
        monkeypatch.setenv("SETTING", value)
        assert drive(store, request)[0].jobs[0].status == status


@pytest.mark.parametrize("tile", ["3x32x8", "1x16x4096"])
def test_a_cpu_takes_a_register_tile(store, dawn, tile):
    drive(store, net(store))
    dawn(f"rerun net --from schedule --set tile={tile} --require verified")
    assert kernel(dawn, "contraction")["schedule"].startswith(tile.rpartition("x")[0])


@pytest.mark.parametrize("target", ["cpu", CUDA, ROCM])
def test_a_script_schedules_a_kernel_on_many_threads(store, dawn, tmp_path, target):
    (tmp_path / "product.mlir").write_text(
        PRODUCT_SCRIPT.replace("[4, 16]", "[4, 1]").replace("[0, 0, 1]", "[0, 0, 0, 1]")
        if target == "cpu"
        else PRODUCT_SCRIPT
    )
    drive(store, net(store, target))
    for kind, script in (("elementwise", "vectorise.mlir"), ("contraction", "product.mlir")):
        dawn(f"rerun net --from schedule --kernel {kernel(dawn, kind)['id']} --set script={script} --require simulated")
        assert (kernel(dawn, kind)["schedule"], kernel(dawn, kind)["vectorized"]) == ("vector loops as written", True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("llvm.last=convert-nothing", "MLIR has no such pass"),
        ("llvm.before.cs=cse", "did you mean 'cse'"),
        ("tile=4x10x8", "multiple of 16"),
        ("script=empty.mlir", "@__transform_main"),
        ("script=torn.mlir", "not valid: line 2"),
        ("script=vectorise.mlir", "the script failed"),
    ],
)
def test_what_only_a_stage_can_judge_fails_that_stage(store, dawn, tmp_path, setting, message):
    (tmp_path / "empty.mlir").write_text("")
    (tmp_path / "torn.mlir").write_text("module {\n  nonsense\n}")
    drive(store, net(store))
    assert message in dawn(f"rerun net --from schedule --set {setting} --json", status=1)["results"][0]["error"]


def test_an_id_that_the_model_no_longer_has_is_not_passed_over(store):
    (job,) = drive(store, net(store, custom=(custom.override("tile", "4x16x8", Path(), "cpu", "0000"),)))[0].jobs
    assert "names the kernel 0000, and there is none" in job.failure.message


def read(tmp_path, text):
    (tmp_path / "zoo.toml").write_text(f'{text}\n[models.b]\nsource = "hf:org/b"\n')
    return zoo.read_models(["zoo.toml"])


def test_a_models_overrides_come_after_the_zoos(tmp_path):
    text = '[[custom]]\nllvm.last = "cse"\n[models.a]\nsource = "hf:org/a"\n[[models.a.custom]]\nllvm.last = ["a", "b"]'
    assert [[each.value for each in model.custom] for model in read(tmp_path, text)] == [["cse", "a,b"], ["cse"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[custom]\ntile = "32x32x32"', "in double brackets"),
        ('[[custom]]\ntile = "32x32x32"', 'as in target = "cuda"'),
        ('[[custom]]\ntarget = "cuda"\ntile = "6x16x32"', "powers of two"),
        ('[[custom]]\ntarget = "cdua"\nllvm.last = "cse"', "unknown target"),
        ('[[custom]]\nkernel = "3fa2"\nllvm.last = "cse"', "[[models.NAME.custom]]"),
        ('[[custom]]\nkernel = "matmul"\nllvm.last = "cse"', "unknown class"),
        ('[[custom]]\nkernel = "gather"\nlinalg.last = "cse"', "whole model"),
        ('[[custom]]\nllvm.lst = "cse"', "did you mean 'llvm.last'"),
        ('[[custom]]\nllvm.before = "cse"', "did you mean 'llvm.before.STEP'"),
        ('[[custom]]\ncodegen.last = "cse"', "runs no MLIR passes"),
        ("[[custom]]\nllvm.last = 3", "a list of passes"),
        ('[[custom]]\ntarget = "cpu"', "changes nothing"),
        ('[[custom]]\nscript = "vectorize.mlir"', "did you mean 'vectorise.mlir'"),
        ('plugins = ["json.py"]', "Python's own modules"),
    ],
)
def test_a_mistake_in_the_zoo_file_is_one_line(tmp_path, text, message):
    with pytest.raises(UsageError) as raised:
        read(tmp_path, text)
    assert (message in str(raised.value), "\n" in str(raised.value)) == (True, False), raised.value
