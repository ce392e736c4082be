"""Compiled programs on the fake driver, which reads their real binaries and audits each launch against the plan.

Only the fixtures import the compiler, since a child process imports this module too.
"""

from dataclasses import replace

import pytest

from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import DType
from dawn_dist.runtime import archive, errors, inputs
from dawn_dist.runtime.check import matmuls
from dawn_dist.runtime.check.benchmark import time_matmuls
from dawn_dist.runtime.check.examination import examine
from dawn_dist.runtime.check.matmuls import Matmul
from dawn_dist.runtime.gpu import vendors
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.validation import Sizes
from tests.formats import files
from tests.runtime.fake_driver import kernels


def audit(gpu, path):
    """Runs every example twice, and then the timing of the matmuls, whose results it returns."""
    with archive.opened(path) as file:
        linked = file.linked()
        books = kernels.Audit(linked)
        gpu.machine.images, gpu.machine.reorders = kernels.compiled(books), False
        with Program(linked, file.read) as program:
            for example in file.reference().examples * 2:
                arrays = read_tensors(example.inputs, file.read)
                dimensions = inputs.bind(program.signature, tuple(array.shape for array in arrays))
                books.expect_call(arrays, dimensions)
                outputs = program(*arrays)
                books.check_outputs(outputs if isinstance(outputs, tuple) else [outputs])
        gpu.machine.images = kernels.compiled(lambda *_: kernels.KERNEL_MS)
        return time_matmuls(
            linked, file.read, Sizes(dimensions), vendors.connect(linked.target, vendors.find(linked.target))
        )


@pytest.fixture
def small(gpu, tmp_path):
    import torch

    from dawn_dist.plan import codec
    from dawn_dist.plan.model import Reference
    from tests.compiling import finish, imported

    layers = torch.nn.Embedding(50, 24), torch.nn.Linear(24, 40), torch.nn.GELU(), torch.nn.LayerNorm(40)
    dynamic = ({1: torch.export.Dim("seq", max=99)},)
    compiled = finish(*imported(torch.nn.Sequential(*layers), [torch.randint(50, (2, 7))], dynamic), gpu[1])
    reference = codec.decode(compiled.blobs[compiled.parts["import.reference"]], Reference)
    archive.write(tmp_path / "small.dawn", compiled.linked, reference, compiled.blobs.get)
    return tmp_path / "small.dawn"


def test_a_small_model_is_launched_as_its_plan_and_its_binaries_say(gpu, small):
    (timed,) = audit(gpu, small)
    assert (timed.product.columns, timed.product.depth, timed.note) == (40, 24, None)
    # The fake driver ran no kernel, and the check must not be fooled.
    assert examine(small).status == "failed"


@pytest.mark.parametrize("gpu", ["cuda:sm_90"], indirect=True)
def test_the_kept_program_of_format_3_is_launched_with_its_dynamic_shared_memory(gpu):
    (timed,) = audit(gpu, files.KEPT / "product-3.dawn")
    assert (timed.product.rows, timed.product.columns, timed.product.depth) == (8, 8, 128)
    assert set(gpu.machine.shared_limits.values()) == {96 << 10}


def test_the_audit_sees_a_launch_that_is_given_the_wrong_buffer(gpu, small):
    with archive.opened(small) as file:
        linked = file.linked()
        plan = linked.plan
        first, second, *_ = (n for n, buffer in enumerate(plan.buffers) if buffer.space is Space.WEIGHT)
        buffers = list(plan.buffers)
        buffers[first] = replace(buffers[first], slot=buffers[second].slot)
        books = kernels.Audit(replace(linked, plan=replace(plan, buffers=tuple(buffers))))
        gpu.machine.images = kernels.compiled(books)
        arrays = read_tensors(file.reference().examples[0].inputs, file.read)
        with pytest.raises(errors.DriverError), Program(linked, file.read) as program:  # noqa: PT012
            books.expect_call(arrays, {"seq": arrays[0].shape[1]})
            program(*arrays)
    assert f"buffer {first} is not as it was left" in gpu.machine.breaches.pop()


@pytest.fixture
def stored_layer(gpu, tmp_path):
    from dawn_dist.artifacts.store import Store
    from dawn_dist.scheduler import driver, run_options
    from dawn_dist.scheduler.executors import InProcess

    (tmp_path / "layer.py").write_text(
        "from torch import nn, randn\n"
        "def build(): return nn.Sequential(nn.Linear(24, 40), nn.LayerNorm(40)), (randn(8, 24),)\n"
    )
    order = run_options.make([f"{tmp_path}/layer.py"], targets=[gpu[1]], to="link")
    driver.drive(Store.create(str(tmp_path / "store")), order, run_options.read(order), InProcess())
    return str(tmp_path / "store")


def test_bench_breaks_a_gpu_s_time_down_by_kernel_and_by_op(gpu, stored_layer):
    from dawn_dist.artifacts.store import Store
    from dawn_dist.inspect import bench, jobs

    gpu.machine.images = kernels.compiled(lambda *_: kernels.KERNEL_MS)
    found = bench.bench(jobs.find(Store.open(stored_layer), "layer"), seconds=0, threads=None)
    for shares in (found.by_kernel, found.by_op):
        assert [share.ms for share in shares] == pytest.approx([kernels.KERNEL_MS] * 2)
    (product,) = (share for share in found.by_op if share.gflops)
    assert product.name == "aten.mm.default"
    assert product.gflops == pytest.approx(2 * 8 * 24 * 40 / kernels.KERNEL_MS / 1e6)


def _cases():
    import torch
    from torch.nn import functional

    r = torch.randn
    return {
        "linear": (lambda w, x: x @ w.T, [r(48, 20)], [r(2, 5, 20)], (1, 10, 48, 20)),
        "square with a bias and a residual": (
            lambda w, b, x, y: x @ w + b + y,
            [r(32, 32), r(32)],
            [r(32, 32), r(32, 32)],
            (1, 32, 32, 32),
        ),
        "residuals that look like factors": (
            lambda w, x, y, z: (x @ w + y) * z,
            [r(8, 32)],
            [r(32, 8), r(32, 32), r(32, 32)],
            (1, 32, 32, 8),
        ),
        "batched": (lambda x, y: x.transpose(0, 1) @ y, [], [r(16, 16, 9), r(16, 9, 16)], (16, 16, 16, 9)),
        "one row": (lambda w, x: x @ w, [r(20, 48)], [r(1, 20)], (1, 1, 48, 20)),
        "patches": (lambda w, x: functional.conv2d(x, w, stride=4), [r(16, 3, 4, 4)], [r(1, 3, 8, 12)], (1, 6, 16, 48)),
        "padded": (
            lambda w, x: functional.conv2d(x, w, padding=1),
            [r(16, 3, 3, 3)],
            [r(1, 3, 8, 12)],
            (1, 96, 16, 27),
        ),
    }


def test_matmuls_are_recognised_in_real_plans():
    from dawn_dist.plan import codec
    from dawn_dist.plan.launches import Plan
    from dawn_dist.targets.gpu.chips import CHIPS
    from tests.compiling import Function, imported, run_stage

    found, expected = {}, {}
    for name, (function, weights, arguments, sizes) in _cases().items():
        parts, blobs = imported(Function(function, weights), arguments)
        parts |= run_stage("linalg", parts, blobs)
        plan = codec.decode(
            blobs[run_stage("partition", parts, blobs, CHIPS["cuda:sm_80"].target)["partition.plan"]], Plan
        )
        (launch,) = matmuls.contractions(plan)
        found[name], expected[name] = (
            matmuls.recognise(launch, Sizes({})),
            Matmul(DType.F32, DType.F32, *sizes, True, True),
        )
    assert found == expected
