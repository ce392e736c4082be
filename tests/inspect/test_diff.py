"""`diff`, the search for a wrong kernel and `bench`, each with something planted for it to find."""

import re

import pytest

from dawn_dist.inspect import lines, textdiff
from dawn_dist.inspect.lines import Language
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess
from tests.inspect.net import SECOND, SOURCE, TARGETS

BEFORE = """\
func.func @f(%a: f32, %b: f32) -> f32 {
  %0 = arith.addf %a, %b : f32 loc("op":1:0)
  %1 = arith.mulf %0, %a : f32 loc("op":2:0)
  %2 = arith.subf %1, %0 : f32 loc("op":3:0)
  return %2 : f32 loc(unknown)
} loc(unknown)
"""


def changes(after):
    hunks = textdiff.compare(*(lines.read(text, Language.MLIR) for text in (BEFORE, after)), Language.MLIR)
    return [f"{row.mark} {row.text.strip()}" for hunk in hunks for row in hunk if row.mark != " "]


def test_renumbering_is_no_difference_and_other_operands_are():
    shifted = re.sub(r"(%|:)(\d)(?=[ ,:])", lambda found: f"{found[1]}{int(found[2]) + 1}", BEFORE)
    assert shifted != BEFORE
    assert changes(shifted) == []
    assert changes(shifted.replace("{\n", "{\n  %0 = math.exp %a : f32\n")) == ["+ %0 = math.exp %a : f32"]
    assert changes(BEFORE.replace("%1, %0", "%0, %1")) == [
        "- %2 = arith.subf %1, %0 : f32",
        "+ %2 = arith.subf %0, %1 : f32",
    ]
    assert changes(BEFORE.replace("mulf", "divf")) == [
        "- %1 = arith.mulf %0, %a : f32",
        "+ %1 = arith.divf %0, %a : f32",
    ]


def plant_fault(dawn, tmp_path, stage, target):
    """Turns the model's last factor from 3 into 5."""
    (tmp_path / "edited").write_text(
        dawn(f"show net {stage} --target {target}").replace("3.000000e+00", "5.000000e+00")
    )
    return dawn(f"rerun net --target {target} --from {stage} --ir edited --name mine --json", status=1)["results"][0]


@pytest.mark.parametrize("stage", ["linalg", "partition", "schedule", "llvm"])
def test_diff_finds_a_planted_fault(dawn, tmp_path, stage):
    plant_fault(dawn, tmp_path, stage, "cpu")
    (failing,) = dawn("diff first mine --json", status=1)["newly_failing"]
    assert (failing["model"], failing["target"], failing["first_stage"]) == ("net", "cpu", stage)
    assert failing["error"]["after"] == pytest.approx(2 / 3, rel=1e-3)
    assert [job["target"] for job in dawn("diff mine first --json")["newly_fixed"]] == ["cpu"]
    assert "Newly failing" in dawn("diff first mine", status=1)

    for later in dict.fromkeys([stage, "llvm"]):
        (only,) = dawn(f"diff first mine --model net --target cpu --stage {later} --json")
        rows = [(row["mark"], row["text"]) for hunk in only["hunks"] for row in hunk if row["mark"] != " "]
        assert rows
        assert all(("3.000000e+00" if mark == "-" else "5.000000e+00") in text for mark, text in rows)


def test_equal_runs_do_not_differ(dawn):
    dawn("rerun net --target cuda:sm_80 --from schedule --name again")
    found = dawn("diff first again --json")
    assert (found["unchanged"], [job["after"] for job in found["changed"]]) == (1, [None, None])
    assert dawn("diff first again --model net --target cuda:sm_80 --stage codegen --json") == []
    assert "one language" in dawn("diff first first --model net --target cpu --stage llvm --stage linalg", status=2)


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_result_names_the_first_kernel_that_diverges_and_its_ops(dawn, tmp_path, target):
    failure = plant_fault(dawn, tmp_path, "schedule", target)["failure"]
    last = dawn(f"ops net --target {target} --json")[-1]
    assert ([failure["kernel"]], last["id"] in failure["ops"]) == (last["kernels"], True)
    assert f"the first kernel to diverge is {failure['kernel']}" in failure["message"]
    assert last["source"] in failure["message"]


def test_source_lines_that_have_moved_are_no_difference(dawn, store, tmp_path):
    (tmp_path / "net.py").write_text("\n" + SOURCE)
    order = run_options.make(["net.py"], targets=["cpu"], name="moved", to="link")
    driver.drive(store, order, run_options.read(order), InProcess())
    assert dawn("ops net --run moved --json") != dawn("ops net --run first --target cpu --json")
    (job,) = (job for job in dawn("diff first moved --json")["changed"] if job["target"] == "cpu")
    assert (job["after"], job["first_stage"]) == ("compiled", None)


def test_a_fault_before_the_kernels_is_not_blamed_on_one(dawn, tmp_path):
    failure = plant_fault(dawn, tmp_path, "linalg", "cpu")["failure"]
    assert ("kernel" in failure, "no kernel differs from its own Linalg" in failure["message"]) == (False, True)


def test_bench_counts_each_kernels_and_each_ops_arithmetic_and_bytes(dawn):
    found = dawn("bench net --target cpu --seconds 0.05 --json")
    for shares in (found["by_kernel"], found["by_op"]):
        assert sum(share["share"] for share in shares) == pytest.approx(1)
        assert sum(share["launches"] for share in shares) == 3
    product = next(share for share in found["by_op"] if share["detail"].endswith(SECOND))
    assert product["name"] == "aten.mm.default"
    assert product["gflops"] * product["ms"] * 1e6 == pytest.approx(2 * 64**3)
    plain = next(share for share in found["by_kernel"] if share["detail"] == "elementwise")
    assert (plain["gflops"], plain["gigabytes_per_second"] * plain["ms"] * 1e6) == (None, pytest.approx(8000))
