import shutil
import sys

import pytest

from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.cache import code, keys
from dawn_dist.scheduler.executors import InProcess
from tests.cli.sandbox import FOREIGN, Sandbox

SOURCE = """\
import torch

def build():
    torch.manual_seed({seed})
    return torch.nn.Linear(8, 4), (torch.randn(2, 8),)
"""
COMPILE = """\
import sys
sys.path.insert(0, "copy")
from dawn_dist.artifacts.store import Store
from dawn_dist.scheduler import driver, executors, run_options

order = run_options.make(["zoo.toml"])
driver.drive(Store.open("store"), order, run_options.read(order), executors.InProcess())
"""


@pytest.fixture
def why(store, dawn, tmp_path):
    """Compiles, and gives the changes that `why` then names for each stage that was executed."""

    def compile_and_ask(settings="", **options):
        (tmp_path / "zoo.toml").write_text(f'[models.net]\nsource = "net.py"\n{settings}\n')
        order = run_options.make([str(tmp_path / "zoo.toml")], **options)
        driver.drive(store, order, run_options.read(order), InProcess())
        return executed(dawn)

    (tmp_path / "net.py").write_text(SOURCE.format(seed=0))
    assert set(map(tuple, compile_and_ask().values())) == {(("first", "no earlier run of the model finished it"),)}
    return compile_and_ask


def executed(dawn):
    stages = dawn("why net --json")["stages"]
    return {s["stage"]: [(c["kind"], c["name"]) for c in s["changes"]] for s in stages if s["executed"]}


def test_it_names_a_file_and_the_inputs_that_followed_from_it(why, dawn, tmp_path):
    assert why() == {}
    (tmp_path / "net.py").write_text(SOURCE.format(seed=1))
    assert f"would now execute:\n  import: {tmp_path}/net.py changed" in dawn("why net")
    assert why() == {
        "import": [("source", f"{tmp_path}/net.py changed")],
        "link": [("input", "import.weights")],
        "verify": [("input", "import.reference"), ("input", "link.program")],
    }
    assert "would now" not in dawn("why net")


def test_it_names_an_option_the_target_and_the_hardware(why, dawn, monkeypatch):
    assert why("tolerance = 1e-3") == {"verify": [("option", "tolerance")]}
    assert "option tolerance: none -> 0.001" in dawn("why net")
    monkeypatch.setenv("DAWN_THREADS", "7")
    assert why("tolerance = 1e-3") == {"verify": [("hardware", "")]}
    assert why(targets=[FOREIGN])["partition"] == [("target", "")]


def test_it_names_a_tool_with_both_versions(why, dawn, monkeypatch):
    version = keys.version
    monkeypatch.setattr(keys, "version", lambda tool: "99" if tool == "pyelftools" else version(tool))
    assert why() == {"link": [("tool", "pyelftools")]}
    assert f"tool pyelftools: {version('pyelftools')} -> 99" in dawn("why net")


@pytest.mark.usefixtures("why")
def test_it_names_the_file_of_dawn_that_changed(dawn, tmp_path):
    copy = shutil.copytree(code.PACKAGE, tmp_path / "copy/dawn_dist")
    with (copy / "stages/link.py").open("a") as file:
        file.write("# An edit.\n")
    sandbox = Sandbox([], tmp_path)
    done = sandbox.finish(sandbox.start(sys.executable, "-P", "-c", COMPILE))
    assert done.returncode == 0, done.stderr
    assert executed(dawn) == {"link": [("code", "stages/link.py")]}


def test_it_tells_a_rerun_from_a_lost_result(why, dawn, tmp_path):
    dawn("rerun net --from link")
    assert [kind for kind, _ in executed(dawn)["link"]] == ["rerun"]
    for folder in ("stages", "jobs"):
        shutil.rmtree(tmp_path / "store" / folder)
    assert [kind for kind, _ in why()["linalg"]] == ["missing"]
