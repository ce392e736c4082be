"""The hardware check, on the fake driver, whose clock gives a kernel 10 microseconds and the library 8."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Kernel, KernelClass
from dawn_dist.plan.model import DType
from dawn_dist.runtime import archive
from dawn_dist.runtime.check import blas
from dawn_dist.runtime.check.command import main
from dawn_dist.runtime.check.matmuls import Matmul
from dawn_dist.runtime.gpu import vendors
from tests.runtime.fake_driver.machine import ILLEGAL_ADDRESS
from tests.runtime.gpu_programs import linked_for
from tests.runtime.programs import ADD, Builder, embed, embedder, embedder_inputs, floats

X, W = floats(3, 5), floats(4, 5, seed=1)
NAMES = {"cuda": ("cuBLAS", "cublasGemmStridedBatchedEx"), "rocm": ("rocBLAS", "rocblas_gemm_strided_batched_ex")}


def export(target, path, answer=X @ W.T):
    """A product that is launched twice."""
    builder = Builder()
    views = builder.input("x", 3, 5), builder.weight(W), builder.output("y", 3, 4)
    x, w, y = (replace(v, shape=s, strides=(s[1], 1)) for v, s in zip(views, ((3, 5), (4, 5), (3, 4)), strict=True))
    for _ in range(2):
        builder.launch(replace(ADD, name="product"), [x, w], y)
    linked = linked_for(builder, target)
    linked = replace(linked, plan=replace(linked.plan, kernels=(Kernel("product", KernelClass.CONTRACTION),)))
    archive.write(path, linked, builder.reference(([X], [answer])), builder.blobs.get)
    return path


def check(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        status = main([*map(str, arguments), "--seconds", "0.01"])
    return status, json.loads(printed.getvalue()) if "--json" in arguments else printed.getvalue()


def test_a_program_is_compared_timed_and_raced_against_the_library(gpu, tmp_path):
    path = export(gpu.target, tmp_path / "p.dawn")
    status, (report,) = check(path, "--json", "--device", 1)
    assert (status, report["status"], report["library"]) == (0, "verified", NAMES[gpu.target.kind][0]), report
    assert report["hardware"].startswith("Fake 1")
    assert report["error"] < 1e-6
    assert report["latency"]["calls"] >= 1
    (timed,) = report["products"]
    assert Matmul(**timed["product"]) == Matmul(DType.F32, DType.F32, 1, 3, 4, 5, True, True)
    assert (timed["launches"], timed["note"]) == (2, None)
    assert (timed["microseconds"], timed["library_microseconds"]) == pytest.approx((10, 8))
    status, text = check(path)
    assert text.splitlines()[3].split() == ["product", "3x4x5", "f32", "2", "10.0", "0.0", "8.0", "0.0", "80%"]
    assert text.endswith("1 of 1 verified\n")


def test_the_library_is_asked_for_the_same_product_in_every_layout(gpu):
    kind, device = blas.LIBRARIES[gpu.target.kind], vendors.connect(gpu.target, vendors.find(gpu.target))
    library = kind(blas.load(kind), device)
    *addresses, workspace = (device.allocate(nbytes) for nbytes in (240, 320, 192, blas.WORKSPACE))
    library.configure(workspace)
    types = (DType.F16, DType.F16), (DType.F16, DType.F32), (DType.F32, DType.F32), (DType.F64, DType.F64)
    for (dtype, stored), *along in product(types, (False, True), (False, True)):
        left, right = (floats(*shape).astype(dtype.long_name) for shape in ((2, 3, 5), (2, 5, 4)))
        device.upload(addresses[0], (left if along[0] else left.swapaxes(1, 2)).copy())
        device.upload(addresses[1], (right.swapaxes(1, 2) if along[1] else right).copy())
        library.multiply(Matmul(dtype, stored, 2, 3, 4, 5, *along), *addresses)
        device.download(result := np.empty((2, 3, 4), stored.long_name), addresses[2])
        device.synchronize()
        assert_allclose(result, left @ right, atol=1e-2)
    library.close()
    for address in (*addresses, workspace):
        device.free(address)
    device.close()


def test_an_absent_library_is_said_to_be_so(gpu, tmp_path):
    blas.LIBRARIES[gpu.target.kind].candidates = staticmethod(lambda: ["libnothing-of-the-kind.so"])
    status, text = check(export(gpu.target, tmp_path / "p.dawn"))
    assert status == 0
    assert text.splitlines()[3].split()[-5:] == ["10.0", "0.0", "-", "-", "-"]
    assert f"{NAMES[gpu.target.kind][0]} is not installed" in text


@pytest.mark.parametrize("after", [0, 3], ids=["at once", "in the capture"])
def test_an_error_of_the_library_s_is_named_and_fails_no_program(gpu, tmp_path, after):
    gpu.machine.fail(call := NAMES[gpu.target.kind][1], 15, after)
    status, (report,) = check(export(gpu.target, tmp_path / "p.dawn"), "--json")
    assert status == 0
    assert report["products"][0]["note"].lower().startswith(f"{call} failed with {report['library']}_status".lower())


def test_each_kind_of_failure_is_reported_and_the_rest_still_run(gpu, tmp_path):
    wrong = export(gpu.target, tmp_path / "wrong.dawn", X @ W.T * 1.01)
    other = export(replace(gpu.target, chip={"cuda": "sm_90", "rocm": "gfx942"}[gpu.target.kind]), tmp_path / "o.dawn")
    right = export(gpu.target, tmp_path / "right.dawn")
    gpu.machine.fail(gpu.name("GraphLaunch"), ILLEGAL_ADDRESS)
    status, reports = check(right, wrong, other, right, "--json")
    assert (status, [report["status"] for report in reports]) == (1, ["failed", "failed", "compiled", "verified"])
    for report, words in zip(reports, ("GraphLaunch failed", "'y' differs from numpy", "built for"), strict=False):
        assert words in report["reason"]
        assert report["latency"] is None
    assert check(wrong, "--tolerance", "0.02")[0] == 0


def test_the_command_needs_only_the_runtime_and_says_what_it_cannot_run(tmp_path):
    builder, inputs = embedder(), embedder_inputs(5)
    archive.write(
        tmp_path / "cpu.dawn", builder.link(), builder.reference((inputs, [embed(*inputs)])), builder.blobs.get
    )
    export(Target("rocm", "amdgcn-amd-amdhsa", "gfx000"), tmp_path / "gpu.dawn")
    script = """
import runpy, sys

allowed = {"dawn_dist", "llvmlite", "numpy", "rocm", "rocm_sdk", *sys.stdlib_module_names}

class Only:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in allowed:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Only())
runpy.run_module("dawn_dist.runtime.check", run_name="__main__")
"""
    files = [tmp_path / "cpu.dawn", tmp_path / "gpu.dawn", "--seconds", "0"]
    done = subprocess.run([sys.executable, "-c", script, *files], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "): verified on " in done.stdout
    assert "(rocm:gfx000): not run\n" in done.stdout
    assert done.stdout.endswith("1 of 2 verified\n")


def test_bad_files_and_options_are_refused_before_any_work(tmp_path, capsys):
    good = export(Target("cuda", "nvptx64-nvidia-cuda", "sm_80"), tmp_path / "p.dawn")
    (tmp_path / "text.dawn").write_text("hello")
    (tmp_path / "empty").mkdir()
    for name, words in (("absent.dawn", "No such file"), ("text.dawn", "not a Dawn program"), ("empty", "directory")):
        assert check(good, tmp_path / name) == (2, "")
        assert words in capsys.readouterr().err
    for option in (("--device", "-1"), ("--tolerance", "nan"), ("--seconds", "soon")):
        with pytest.raises(SystemExit, match="2"):
            check(good, *option)
