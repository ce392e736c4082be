"""Half precision from a zoo file to a program, with the real stages."""

import json
import shutil

import numpy as np
import pytest
import torch
from msgspec import structs

import dawn_dist
from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect import jobs, programs
from dawn_dist.inspect.runs import report
from dawn_dist.plan.model import DType, Signature
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess
from dawn_dist.scheduler.progress import Observer
from tests.frontends.imports import write

NET = """
    import torch
    from torch import nn

    def build():
        return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 16)), torch.randn(8, 32)
"""
ZOO = """
    targets = ["cpu", "cuda:sm_80", "cuda:sm_90"]

    [models.net]
    source = "net.py"
    dtype = { cpu = "bf16", cuda = "f16" }
"""


@pytest.fixture
def zoo(tmp_path):
    write(tmp_path / "sources/net.py", NET)
    return write(tmp_path / "sources/zoo.toml", ZOO)


@pytest.fixture
def store(tmp_path):
    return Store.create(str(tmp_path / "store"))


def compile_zoo(store, zoo, **options):
    order = run_options.make([str(zoo)], **options)
    return driver.drive(store, order, run_options.read(order), InProcess())


def weight_types(store, target):
    return {spec.dtype for spec in jobs.find(store, "net", target).part("import", "signature", Signature).weights}


def test_each_target_follows_the_import_of_its_own_type(store, zoo):
    expected = {"cpu": DType.BF16, "cuda:sm_80": DType.F16, "cuda:sm_90": DType.F16}
    first = compile_zoo(store, zoo, to="import")
    assert first.snapshot.counts.executed == 2
    shutil.rmtree(zoo.parent)
    order = structs.replace(first.request.order, to="linalg")
    resumed = driver.drive(store, order, run_options.read_again(first, Observer()), InProcess())
    assert resumed.snapshot.counts.executed == 2
    assert {result.target: result.dtype for result in report(resumed).results} == expected
    assert all(weight_types(store, target) == {dtype} for target, dtype in expected.items())
    with pytest.raises(dawn_dist.UsageError, match="for cpu, cuda:sm_80, cuda:sm_90; choose one"):
        jobs.find(store, "net")


def test_the_option_replaces_the_zoos_type_and_the_program_keeps_its_border(store, zoo, tmp_path):
    run = compile_zoo(store, zoo, targets=["cpu"], dtype="f16")
    (result,) = report(run).results
    assert (result.status, result.dtype, weight_types(store, "cpu")) == (Status.VERIFIED, DType.F16, {DType.F16})
    assert run_options.read_again(run, Observer()) == run.request.models
    stored = jobs.find(store, "net")
    (example,) = json.loads(store.blobs.get(stored.record("import").parts["reference"]))["examples"]
    assert 1e-4 < result.max_error <= 2 * example["own_errors"][0]
    programs.export(stored, tmp_path / "net.dawn")
    assert dawn_dist.load(tmp_path / "net.dawn")(np.ones((8, 32), np.float32)).dtype == np.float32

    zoo.write_text(zoo.read_text() + "tolerance = 1e-4\n")
    (strict,) = report(compile_zoo(store, zoo, targets=["cpu"], dtype="f16")).results
    assert (strict.failed_stage, "allowed: 0.0001" in strict.error) == ("verify", True)


@pytest.mark.parametrize(("half", "border"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)])
def test_a_live_module_in_half_precision_is_verified(half, border):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 16)).to(half)
    x = torch.randn(8, 32).to(half)
    got = torch.tensor(dawn_dist.compile(module, (x,))(x.to(border).numpy()))
    torch.testing.assert_close(got, module(x).to(border), rtol=0, atol=2 * torch.finfo(half).eps)
