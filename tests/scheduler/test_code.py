import json
import re
import shutil
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from dawn_dist.artifacts.store import Store
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.cache import code
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.scheduler.process.isolation import Child, ProcessEnvironment
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import PIPELINE, STAGES, Scope
from dawn_dist.targets import registry

TREE = {
    "__init__.py": "def compile():\n    from dawn_dist import unrelated\n",
    "unrelated.py": "",
    "stages/__init__.py": "",
    "stages/one.py": (
        "from dawn_dist.ir import (  # the helpers (all of them)\n    first,\n    second as other,\n)\n"
        "def run():\n    import dawn_dist.lazy\n    importlib.import_module('dawn_dist.named')\n"
    ),
    "stages/two.py": "",
    "ir/__init__.py": "",
    "ir/first.py": "from dawn_dist.deep.inner import thing\n",
    "ir/second.py": "",
    "ir/third.py": "",
    "ir/tables/ops.txt": "",
    "deep/__init__.py": "",
    "deep/inner.py": "",
    "deep/pool.ll": "",
    "lazy.py": "",
    "named.py": "",
    "cpu/__init__.py": "",
    "cpu/gemm.py": "",
    "cpu_other/__init__.py": "",
    "cpu_other/data.bin": "",
}
TARGETS = ("cpu", "cuda:sm_80", "rocm:gfx90a")
DISTRIBUTIONS = {"torch_mlir": "torch-mlir", "elftools": "pyelftools"}
UNREACHED = {"unrelated.py", "stages/two.py", "ir/third.py", "cpu_other/__init__.py", "cpu_other/data.bin"}


def test_a_digest_changes_with_exactly_the_files_in_reach(tmp_path):
    for name, text in TREE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def matters(name):
        before = code.current(tmp_path).digest("dawn_dist.stages.one", "dawn_dist.cpu")
        (tmp_path / name).write_text(TREE[name] + "\n# edited\n")
        return code.current(tmp_path).digest("dawn_dist.stages.one", "dawn_dist.cpu") != before

    assert {name for name in TREE if not matters(name)} == UNREACHED


def test_no_stage_depends_on_the_driver():
    reached = set().union(*(code.current().reach(stage.module) for stage in PIPELINE))
    assert not {name.partition("/")[0] for name in reached} & {"cli", "inspect", "api", "scheduler", "artifacts"}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reach")
    (folder / "net.py").write_text(
        "import torch\n"
        "def build():\n"
        "    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(-1)), (torch.randn(2, 8),)\n"
    )
    store, order = Store.create(str(folder / "store")), run_options.make([f"{folder}/net.py:build"], targets=TARGETS)
    assert all(
        job.status.is_success for job in driver.drive(store, order, run_options.read(order), InProcess()).snapshot.jobs
    )
    return store, [store.stages.get(path.name).key for path in (folder / "store/stages").glob("*/*")]


def libraries(files):
    text = "\n".join((code.PACKAGE / file).read_text() for file in files)
    imported = set(re.findall(r"^(?:import|from) (\w+)", text, re.M)) - {"dawn_dist", *sys.stdlib_module_names}
    return {DISTRIBUTIONS.get(name, name) for name in imported}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(s.name, kind) for s in PIPELINE for kind in ((None,) if s.scope is Scope.MODEL else ("cpu", "cuda", "rocm"))],
)
def test_a_key_covers_every_file_and_library_that_its_stage_really_loads(recorded, name, kind):
    store, keys = recorded
    spy, source = replace(STAGES[name], module="tests.scheduler.spying"), code.current()
    with closing(Child(ProcessEnvironment())) as child:
        for key in (key for key in keys if (key.stage, key.target and key.target.kind) == (name, kind)):
            request = Request(key.inputs, key.target, key.options | {"module": STAGES[name].module})
            files = json.loads(child.run(spy, request, store.blobs, Limits(), threading.Event())["files"])
    loaded = {str(Path(file).relative_to(code.PACKAGE)) for file in files}
    covered = source.reach(STAGES[name].module, key.target and registry.backend_package(key.target))
    own = loaded - source.reach("dawn_dist.scheduler.process.child")
    assert own
    assert own <= covered
    # An import records its libraries as it runs.
    if name != "import":
        # A backend loads the readers of its binaries along with the rest, but only `codegen` calls them.
        idle = registry.tools(key.target.kind) if name in ("partition", "schedule", "llvm") else ()
        assert libraries(own) <= {*key.tools, *idle}


def test_only_an_edit_within_reach_outdates_a_stages_code(tmp_path):
    package = shutil.copytree(code.PACKAGE, tmp_path / "dawn_dist")
    source = code.current(package)
    (package / "cli/live.py").write_text("")
    assert source.is_current("dawn_dist.stages.link")
    (package / "plan/program.py").write_text("")
    assert not source.is_current("dawn_dist.stages.link")
