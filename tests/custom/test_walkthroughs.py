"""The examples, and every command of the walk-throughs with the output that the page shows."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.lower.tools import mlir_opt

ROOT = Path(__file__).parents[2]
MARK = "<<next>>"


@pytest.fixture(autouse=True)
def examples(sandbox):
    shutil.copytree(ROOT / "examples", sandbox.folder / "examples")


def tool_of(section):
    return next((tool for tool in ("mlir-opt", "triton") if tool in section), None)


def session(page, tool):
    """Each command with the lines after it, from the sections that need this tool, or that need none."""
    sections = (section for section in page.read_text().split("\n## ") if tool_of(section) == tool)
    text = "".join(re.findall(r"```console\n(.*?)```", "".join(sections), re.DOTALL))
    return [(command, lines) for command, *lines in (step.splitlines() for step in f"\n{text}".split("\n$ ")[1:])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tool"), [*(("walkthroughs", tool) for tool in (None, "mlir-opt", "triton")), ("matmul", None)]
)
def test_the_walkthroughs_print_what_they_show(sandbox, name, tool):
    if tool == "mlir-opt":
        mlir_opt()
    if tool == "triton":
        pytest.importorskip("triton", reason="Triton is not installed; it is the extra [triton]")
    page = ROOT / "docs" / f"{name}.md"
    (sandbox.folder / f"{name}.py").write_text("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    steps = session(page, tool)
    assert steps
    script = "".join(f"{command}\necho '{MARK}'\n" for command, _ in steps)
    start = f'set -e; dawn() {{ "{sys.executable}" -P -m dawn_dist "$@"; }}\n'
    done = sandbox.finish(sandbox.start("bash", "-c", start + script))
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    for (command, shown), output in zip(steps, done.stdout.split(MARK)[:-1], strict=True):
        printed = iter(" ".join(line.split()) for line in output.splitlines())
        for line in shown:
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("…"))
            assert any(re.fullmatch(pattern, each) for each in printed), f"{command}: no {line!r} in\n{output[:3000]}"


@pytest.mark.slow
def test_each_kind_of_customising_takes_effect_and_an_edit_to_a_plugin_reruns_only_what_uses_it(sandbox):
    line = ("compile", "examples/custom/zoo.toml", "--require", "simulated")
    sandbox.json(*line)

    def schedules(model):
        return " ".join(row["schedule"] for row in sandbox.json("kernels", model, "--target", "cpu"))

    assert ("4x16 register tiles" in schedules("gated"), schedules("scripted")) == (True, "vector loops as written")
    assert "arith.divf" not in sandbox.dawn("show", "clipped", "linalg", "--target", "cpu").stdout
    assert sandbox.json(*line)["stages"]["executed"] == 0
    passes = sandbox.folder / "examples" / "custom" / "passes.py"
    passes.write_text(passes.read_text().replace("1 / divisor", "2 / divisor"))
    results = sandbox.json(*line, "--target", "cpu", status=1)["results"]
    assert [result["status"] for result in results] == ["verified", "failed", "verified"]
    stages = sandbox.json("why", "gated")["stages"]
    assert [(s["stage"], s["changes"][0]["name"]) for s in stages if s["executed"]] == [("import", "plugin/passes.py")]
