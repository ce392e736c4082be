"""`dawn doctor`, on this install and on one that is spoilt."""

import asyncio
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from dawn_dist.artifacts.store import Store
from dawn_dist.inspect import doctor
from dawn_dist.scheduler.cluster.node_probe import Machine
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.targets import registry
from tests.cli.sandbox import FOREIGN, free_ports


def named(checks):
    return {(check["kind"], check["name"]): check for check in checks}


def test_it_tells_what_works_from_what_is_too_old_or_does_not_load(sandbox):
    site = sandbox.folder / "site"
    for name, release in (("torch", "1.9.0"), ("ziglang", "0.9.0")):
        (notes := site / f"{name}-{release}.dist-info").mkdir(parents=True)
        (notes / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
    (notes / "entry_points.txt").write_text("[dawn_dist.targets]\ncpu:lost = absent_module\n")
    (site / "jax.py").write_text("import os\nos.abort()\n")
    sandbox.environment["PYTHONPATH"] = f"{site}:{sandbox.environment.get('PYTHONPATH', '')}".rstrip(":")
    checks = named(sandbox.json("doctor"))

    usable = {key for key, check in checks.items() if check["usable"]}
    assert {("compiler", "dawn"), ("front end", "mlir"), ("target", FOREIGN), ("target", "cuda:sm_90")} <= usable
    assert {("device", "cpu"), ("store", ".dawn"), ("cluster", "local")} <= usable
    assert f"onnxruntime {version('onnxruntime')}" in checks["front end", "onnx"]["detail"]
    assert all(bool(check["fix"]) != check["usable"] for check in checks.values())

    def installs(*key):
        python, *words = shlex.split(checks[key]["fix"])
        assert [python, *words[:3]] == [sys.executable, "-m", "pip", "install"]
        return words[3:]

    assert "torch is 1.9.0" in checks["front end", "torch"]["detail"]
    assert installs("front end", "torch") == installs("front end", "hf") == ["torch>=2.13,<2.14"]
    assert installs("target", "rocm:gfx942") == ["ziglang>=0.17"]
    assert installs("front end", "jax") == ["--force-reinstall", "jax>=0.10,<0.11"]
    assert "absent_module" in checks["target", "cpu:lost"]["detail"]
    assert checks["device", FOREIGN]["detail"].endswith("its jobs end as compiled")
    assert not (sandbox.folder / ".dawn").exists()


def test_an_unreachable_cluster_is_status_1(sandbox):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    # The front ends take seconds to load, and are not the subject here.
    script = "from dawn_dist import cli; from dawn_dist.inspect import doctor; doctor._FRONT_ENDS.clear(); cli.main()"
    done = sandbox.python(script, "doctor", "--address", address)
    assert done.returncode == 1, done.stderr
    assert f"no   cannot connect to Ray at {address}" in done.stdout
    assert "$ ray start --head" in done.stdout


@pytest.mark.parametrize(
    ("place", "usable", "detail"),
    [
        ("new/store", True, "the first compile makes it"),
        ("empty", True, "the first compile makes it"),
        ("current", True, "read and written"),
        ("future", False, "upgrade Dawn"),
        ("file/store", False, "is not a folder"),
        ("file", False, "cannot"),
    ],
)
def test_a_store_is_tried_and_left_as_it_was(tmp_path, place, usable, detail):
    Store.create(str(tmp_path / "current"))
    (tmp_path / "future").mkdir()
    (tmp_path / "future/dawn-store.json").write_text('{"format": 99}')
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    before = set(filter(Path.is_file, tmp_path.rglob("*")))
    check = doctor.examine_store(str(tmp_path / place))
    assert (check.usable, check.fix is None, detail in check.detail) == (usable, usable, True), check
    assert set(filter(Path.is_file, tmp_path.rglob("*"))) == before
    assert not list((tmp_path / "empty").iterdir())


def test_a_store_that_compile_refuses_is_not_usable():
    check = doctor.examine_store("memory://doctor")
    assert (check.usable, "cannot be seen by" in check.detail) == (False, True)


def test_a_cluster_of_two_architectures_is_usable_for_named_targets(tmp_path):
    targets = {name: registry.resolve(name, "", ()) for name in ("cpu:x86-64-v3", "cpu:aarch64")}

    class Mixed(InProcess):
        def machines(self):
            return [Machine(t.triple.partition("-")[0], frozenset(t.features), "a CPU", 1) for t in targets.values()]

    checks = asyncio.run(doctor._probe_cluster(Mixed(), "head", Store(str(tmp_path)), "", targets))
    found = {(check.kind, check.name): check for check in checks}
    assert found["cluster", "head"].usable
    assert (found["device", "cpu"].usable, "is ambiguous" in found["device", "cpu"].detail) == (False, True)
    assert {("device", name) for name in targets} < found.keys()
