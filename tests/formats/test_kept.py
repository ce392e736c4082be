"""What was stored in each released format opens whole."""

import json

import numpy as np
import pytest

import dawn_dist
from dawn_dist.artifacts import store
from dawn_dist.plan import program
from dawn_dist.runtime import archive, comparison, host
from dawn_dist.stages.pipeline import STAGES
from dawn_dist.targets.cpu.chips import CHIPS
from tests.cli.sandbox import Sandbox
from tests.formats import files, models
from tests.required_tools import HARDWARE

REASON = host.why_not(CHIPS["x86-64-v3"].target)
runs_here = pytest.mark.skipif(REASON is not None, reason=f"{HARDWARE}: {REASON}")
X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


@pytest.fixture
def sandbox(tmp_path):
    files.unpacked("store-1.tar.xz", tmp_path).rename(tmp_path / ".dawn")
    return Sandbox([], tmp_path)


def test_every_version_of_each_format_is_kept():
    assert {path.name for path in files.KEPT.glob("store-*")} == {f"store-{n + 1}.tar.xz" for n in range(store.FORMAT)}
    versions = set()
    for path in files.KEPT.glob("*.dawn"):
        with archive.opened(path) as file:
            versions.add(file.linked().version)
    assert versions == set(range(1, program.VERSION + 1))


@runs_here
def test_a_program_of_version_1_gives_numpys_answer_and_its_own_reference():
    with dawn_dist.load(files.KEPT / "net-1.dawn") as loaded, archive.opened(files.KEPT / "net-1.dawn") as file:
        np.testing.assert_allclose(loaded(X), models.net(X), atol=1e-6)
        assert comparison.check(loaded, file.reference(), file.read).mismatch is None


@runs_here
def test_a_program_of_version_2_grows_its_cache():
    ours = theirs = np.ones((2, 1, 4), np.float32)
    with dawn_dist.load(files.KEPT / "cache-2.dawn") as loaded:
        for token in X.reshape(3, 2, 1, 4):
            (total, ours), (expected, theirs) = loaded(ours, token), models.cache(theirs, token)
            np.testing.assert_allclose(total, expected, atol=1e-6)
            np.testing.assert_array_equal(ours, theirs)


def test_a_store_of_version_1_shows_its_runs_and_every_stage(sandbox):
    assert [run["name"] for run in sandbox.json("runs")] == ["nightly", "again", "nightly"]
    assert [result["status"] for result in sandbox.json("status", "nightly~1")["results"]] == ["verified"]
    assert "own.Unheard" in sandbox.json("status", "nightly", status=1)["results"][0]["error"]
    assert [op["name"] for op in sandbox.json("ops", "net")] == ["product", "shift", "clip"]
    words = ("onnx.MatMul", "linalg.generic", "func.func", "vector.", "define ", "vfmadd", "x86-64-v3", "verified")
    for stage, word in zip(STAGES, words, strict=True):
        assert word in sandbox.dawn("show", "net", stage).stdout
    assert "── codegen" in sandbox.dawn("trace", "net", "clip").stdout
    assert "clean" in sandbox.dawn("fsck").stdout


@runs_here
def test_a_store_of_version_1_survives_gc_exports_and_is_rerun_from(sandbox):
    sandbox.json("gc", "--keep-last", "3")
    for line in ("export net -o old.dawn", "rerun net --run nightly~1 --from linalg", "export net -o new.dawn"):
        sandbox.json(*line.split())
    for name in ("old.dawn", "new.dawn"):
        with dawn_dist.load(sandbox.folder / name) as loaded:
            np.testing.assert_allclose(loaded(X), models.net(X), atol=1e-6)
    assert json.loads((sandbox.folder / ".dawn/dawn-store.json").read_text()) == {"format": 1}
