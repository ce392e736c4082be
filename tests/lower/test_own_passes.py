"""The user's passes in a compile: patterns, what they print, LLVM's passes, whole schedules, and bisection."""

from pathlib import Path

import pytest
import torch

from dawn_dist.frontends.config import custom
from tests.scheduler.test_gpus import CUDA, model
from tests.scheduler.test_graph import drive

PLUGIN = """
from torch_mlir.dialects import arith
from dawn_dist import plugins

@plugins.pattern("spoil", "arith.addf")
def subtract_instead(op, rewriter):
    print("spoilt")
    rewriter.replace_op(op, [arith.subf(op.lhs, op.rhs)])
    return True
"""
UPSTREAM = [
    "one-shot-bufferize{bufferize-function-boundaries}",
    "buffer-deallocation-pipeline",
    "convert-linalg-to-loops",
    "convert-scf-to-cf",
    "expand-strided-metadata",
    "lower-affine",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
]


def net(store, function=lambda a, b: (a + b) * b, target="cpu", **overrides):
    a, b = torch.randn(2, 6, 40, generator=torch.Generator().manual_seed(0))
    made = tuple(custom.override(key, value, Path(), None, None) for key, value in overrides.items())
    return model(store, function, a, b, targets=(target,), custom=made)


def llvm_steps(dawn, options=""):
    (replay,) = dawn(f"passes net llvm {options} --json")
    assert replay["matches"]
    return [step["name"].removeprefix("optimise/") for step in replay["steps"] if step["name"].startswith("optimise/")]


def test_llvms_passes_are_listed_removed_and_added_and_leave_no_trace_in_the_process(store, dawn):
    drive(store, net(store))
    plain, assembly = llvm_steps(dawn), dawn("show net codegen")
    assert "instcombine" in plain
    assert llvm_steps(dawn, "--step optimise") == plain
    changes = "--set optimise.first=sroa --set optimise.remove=instcombine --set optimise.last=instnamer"
    assert dawn(f"rerun net --from llvm {changes} --json")["results"][0]["status"] == "verified"
    changed = llvm_steps(dawn)
    assert ("instcombine" in changed, changed[-1], "%arg" in dawn("show net llvm")) == (False, "instnamer", True)
    assert "did you mean 'instcombine'" in dawn("rerun net --from llvm --set optimise.remove=instcombin", status=1)
    (refused,) = dawn("rerun net --from llvm --set optimise.first=xyz --json", status=1)["results"]
    offered = refused["failure"]["message"].partition("choose from ")[2].replace(" ", "")
    assert offered.count(",") == 23
    dawn(f"rerun net --from llvm --set optimise.first={offered} --set optimise.remove= --require verified")
    assert "without options" in dawn("rerun net --from llvm --set optimise.remove=--help=1", status=2)
    dawn("rerun net --from llvm --set optimise.first= --set optimise.remove= --set optimise.last=")
    dawn("rerun net --from codegen")
    assert dawn("show net codegen") == assembly


def test_a_wrong_result_is_bisected_to_the_pattern_whose_words_are_kept(store, dawn):
    drive(store, net(store))
    assert "nothing to bisect" in dawn("bisect net", status=2)
    Path("mine.py").write_text(PLUGIN)
    changes = "--set schedule.last=cse,sccp --set schedule.after.tile-loops=sccp,spoil --set llvm.first=cse"
    failure = dawn(f"rerun net --from schedule --set plugin=mine.py {changes} --json", 1)["results"][0]["failure"]
    assert "spoil: spoilt\n" in dawn("show net schedule --part printed")
    assert "subtract_instead rewrote arith.addf" in (shown := dawn("passes net schedule --trust --step spoil"))
    assert "printed: spoilt" in shown
    assert "arith.subf" in dawn("passes net schedule --trust --rewrite 1")
    assert "add --trust" in dawn("bisect net", status=2)
    runs, found = dawn("runs --json"), dawn("bisect net --trust --json")
    assert (found["stage"], found["change"], found["number"]) == ("schedule", "the pass spoil (after.tile-loops)", 2)
    assert (found["kernel"], found["doubt"], dawn("runs --json")) == (failure["kernel"], None, runs)


def test_a_wrong_result_without_passes_of_the_users_is_bisected_in_llvm(store, dawn, plant):
    plant(schedule="overflowing_schedule")
    x = torch.full((16,), 2**31 - 1, dtype=torch.int32)
    drive(store, model(store, lambda x, y: (x + y > x).int(), x, torch.ones_like(x), targets=("cpu",)))
    found = dawn("bisect net --json")
    assert (found["stage"], found["change"], found["doubt"]) == ("llvm", "LLVM's pass instcombine", None)


@pytest.mark.parametrize("target", ["cpu", pytest.param(CUDA, marks=pytest.mark.slow)])
def test_a_schedule_of_upstream_passes_may_end_in_the_llvm_dialect(store, dawn, target):
    """One kernel reads with strides, which are attributes of its arguments, and one has temporaries."""
    made = net(store, lambda a, b: (a.T[::2] + b.T[1::2], a.softmax(1)), target, **{"schedule.passes": UPSTREAM})
    (job,) = drive(store, made)[0].jobs
    assert (job.failure, job.status in ("verified", "simulated")) == (None, True)
    assert "dawn.strides" in dawn("show net partition")
    assert ("llvm.func @kernel" in (scheduled := dawn("show net schedule")), "malloc" in scheduled) == (True, False)


def test_a_scheduled_kernels_arguments_may_have_attributes_but_must_be_a_kernels(store, dawn):
    drive(store, net(store))
    Path("mine.mlir").write_text(
        dawn("show net schedule").replace("%arg1: memref<?xf32>", "%arg1: memref<?xf32> {a.b}")
    )
    assert "{a.b}" in Path("mine.mlir").read_text()
    assert dawn("rerun net --from schedule --ir mine.mlir --json")["results"][0]["status"] == "verified"
    unnamed = "--set schedule.first=one-shot-bufferize{bufferize-function-boundaries}"
    lowered = dawn(f"rerun net --from schedule {unnamed} --set schedule.passes=convert-linalg-to-loops", status=1)
    assert "start `schedule.passes` with" in lowered
