import pytest
import torch

from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess
from tests.inspect.net import EXP, SQRT, TARGETS
from tests.scheduler.test_graph import Waves, drive, model

SPELT = """\
import torch

class Spelt(torch.nn.Module):
    def forward(self, x, weight):
        x, positions = x.float() @ weight.float(), torch.arange(600)
        scores = (x @ x.T).masked_fill(positions > positions[:, None], -torch.inf)
        return (scores.softmax(-1) @ x).cumsum(0)

def build():
    return Spelt(), (torch.randn(600, 16).half(), torch.randn(16, 16).half())
"""


def rows(step, mark):
    return "\n".join(row["text"] for hunk in step["hunks"] for row in hunk if row["mark"] == mark)


@pytest.mark.parametrize("target", TARGETS)
def test_one_ops_conversion_to_llvm_is_shown_alone(dawn, target):
    (replay,) = dawn(f"passes net llvm --op {SQRT} --target {target} --json")
    conversion = next(step for step in replay["steps"] if "math.sqrt" in rows(step, "-"))
    assert (conversion["name"].startswith("convert-"), "llvm.intr.sqrt" in rows(conversion, "+")) == (True, True)
    assert "@llvm.sqrt" in rows(next(step for step in replay["steps"] if step["name"] == "translate"), "+")
    assert not any("fma" in rows(step, mark) for step in replay["steps"] for mark in "-+ ")
    assert (replay["matches"], replay["idle_steps"] > 5) == (True, True)


def test_a_rewrite_is_named_by_its_pattern(dawn):
    (replay,) = dawn("passes net linalg --op mm --target cpu --json")
    step = next(step for step in replay["steps"] if "linalg.matmul" in rows(step, "+"))
    assert "torch.aten.mm" in rows(step, "-")
    assert (step["name"], [r["pattern"] for r in step["rewrites"]]) == ("convert-torch-to-linalg", ["ConvertAtenMmOp"])


def test_one_of_dawns_own_steps_shows_what_an_op_became(dawn):
    (replay,) = dawn(f"passes net linalg --op {EXP} --target cpu --json")
    step = next(step for step in replay["steps"] if "torch.aten.exp" in rows(step, "-"))
    assert (step["name"], "math.exp" in rows(step, "+")) == ("lower-elementwise", True)


def test_the_rewrites_of_partition_are_steps(store, dawn, tmp_path):
    (tmp_path / "spelt.py").write_text(SPELT)
    order = run_options.make(["spelt.py"], to="partition")
    driver.drive(store, order, run_options.read(order), InProcess())
    (replay,) = dawn("passes spelt partition --json")
    steps = {step["name"]: step for step in replay["steps"]}
    rewrites = ["absorb-widening", "match-attention", "fuse-masks", "tabulate-masks"]
    assert (list(steps), replay["matches"]) == (["read-linalg", *rewrites, "fuse", "make-kernels"], True)
    assert "= attention " not in rows(steps["read-linalg"], "+")
    assert "= attention " in rows(steps["match-attention"], "+")
    assert "math.exp" in rows(steps["fuse"], "-")
    assert "= opaque " in rows(steps["read-linalg"], "+")
    (replay,) = dawn("passes spelt partition --op spelt.py:7 --step match-attention --json")
    assert "= attention " in rows(replay["steps"][0], "+")


@pytest.mark.parametrize("stage", ["linalg", "partition", "schedule", "llvm", "codegen"])
def test_every_stage_replays_to_its_stored_output_and_writes_nothing(dawn, tmp_path, stage):
    before = sorted((tmp_path / "store").rglob("*"))
    replays = dawn(f"passes net {stage} --target rocm:gfx90a --json")
    assert all(replay["matches"] and replay["steps"] for replay in replays)
    assert len(dawn(f"passes net {stage} --target rocm:gfx90a").splitlines()) <= 205
    assert sorted((tmp_path / "store").rglob("*")) == before


def test_a_replay_that_misses_the_stored_output_says_so(dawn, tmp_path):
    text = dawn("show net schedule --target cpu")
    (tmp_path / "edited").write_text(text.replace('dawn.schedule = "', 'dawn.schedule = "edited '))
    dawn("rerun net --target cpu --from schedule --ir edited --name mine")
    assert "is not the stored one" in dawn(f"passes net schedule --op {EXP} --run mine")
    assert "is not the stored one" not in dawn(f"passes net llvm --op {EXP} --run mine")


def test_a_failed_stage_shows_what_the_failing_pass_was_given(store, dawn, plant):
    plant(schedule="wayward_schedule")
    drive(store, model(store, Waves(torch.cos), "broken"))
    (replay,) = dawn("passes broken schedule --json")
    assert (replay["failure"]["step"], replay["failure"]["signal"]) == ("wayward", "SIGSEGV")
    assert "math.cos" in replay["given"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("link", "has no passes"), ("lvm", "did you mean 'llvm'"), ("llvm --step translat", "did you mean 'translate'")],
)
def test_bad_usage_is_one_line(dawn, line, message):
    assert message in dawn(f"passes net {line} --op {EXP} --target cpu", status=2)
