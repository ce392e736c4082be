"""Tensors of more than 2³¹ elements. Inputs are zeros but for their last rows, and untouched pages cost no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.export import Dim

from dawn_dist.plan.launches import KernelClass, Space
from dawn_dist.runtime import inputs, layout
from dawn_dist.runtime.gpu.launches import Launches
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.validation import Sizes
from dawn_dist.simulator.device import Simulator
from tests import linalg
from tests.compiling import HERE, VENDORS, Function, finish, imported

WIDTH = 64
ROWS = (1 << 31) // WIDTH + 300
TAIL = 200
"""These last rows all lie beyond element 2³¹."""


def small_numbers(dtype, *shape):
    return torch.randint(1, 4, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@dataclass(frozen=True)
class Case:
    function: Callable
    dtype: torch.dtype
    kind: KernelClass
    others: tuple = ()
    """Small inputs, after the large one."""

    @property
    def tail(self):
        return small_numbers(self.dtype, TAIL, WIDTH)

    def expected(self):
        """The corner of the result that the tail decides. All its sums are exact."""
        return self.function(self.tail, *self.others).numpy()


CASES = {
    "elementwise": Case(lambda x: x * 3, torch.int8, KernelClass.ELEMENTWISE),
    "transpose": Case(lambda x: x.mT.contiguous(), torch.int8, KernelClass.ELEMENTWISE),
    "reduction": Case(lambda x: x.sum(1, dtype=torch.int32), torch.int8, KernelClass.REDUCTION),
    "gather": Case(lambda x, at: x[at], torch.int8, KernelClass.GATHER, (-torch.arange(1, TAIL, 7),)),
    "contraction": Case(
        torch.matmul, torch.float16, KernelClass.CONTRACTION, (small_numbers(torch.half, WIDTH, WIDTH),)
    ),
}


@cache
def _imported(name):
    case = CASES[name]
    dynamic = ({0: Dim.DYNAMIC}, *[None] * len(case.others))
    return imported(Function(case.function), (case.tail, *case.others), (dynamic,))


def compiled_for(name, chip):
    compiled = finish(*_imported(name), chip)
    assert CASES[name].kind in [kind for kind, _ in compiled.launched]
    return compiled


def corner(array, shape):
    return array[tuple(slice(-size, None) for size in shape)]


def large(tail):
    array = np.zeros((ROWS, WIDTH), tail.dtype)
    array[-TAIL:] = tail
    return array


def run(compiled, *arrays):
    with Program(compiled.linked, compiled.blobs.get) as program:
        return program(*arrays)


@pytest.mark.parametrize(
    "name", [name if name in ("reduction", "gather") else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_on_the_cpu(name):
    case = CASES[name]
    result = run(compiled_for(name, HERE), large(case.tail.numpy()), *(other.numpy() for other in case.others))
    expected = case.expected()
    assert_array_equal(corner(result, expected.shape), expected)
    assert np.count_nonzero(result.view(f"u{result.itemsize}")) == expected.size


@pytest.mark.slow
def test_one_axis_that_long():
    def places(x):
        return x.argmax(), x.nonzero(), x[x != 0]

    x = np.zeros((1 << 31) + 100, np.int8)
    x[[5, (1 << 31) + 7, -1]] = 1, 9, 2
    example = (torch.ones(5, dtype=torch.int8),)
    highest, found, values = run(finish(*imported(Function(places), example, (({0: Dim.DYNAMIC},),))), x)
    assert (highest, found[:, 0].tolist(), values.tolist()) == (
        (1 << 31) + 7,
        [5, (1 << 31) + 7, len(x) - 1],
        [1, 9, 2],
    )


def test_a_static_stride_that_long():
    """Sixteen lanes of this stride do not fit the 32-bit offsets of a gather instruction."""
    x, column = np.zeros((17, 1 << 27), np.int8), np.arange(1, 18, dtype=np.int8)
    x[:, -1] = column
    body = f"""
      %r = tensor.extract_slice %a[0, {x.shape[1] - 1}] [17, 1] [1, 1] : {linalg.type_of(x)} to tensor<17xi8>
      return %r : tensor<17xi8>
    """
    assert_array_equal(run(linalg.compiled(body, [x], [column]), x), column)


class LastBlocks(Simulator):
    def launch(self, function, blocks, threads, arguments):
        self.launch_blocks(function, range(blocks)[-2 if blocks > 100 else 0 :], threads, arguments)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("chip", VENDORS)
def test_the_last_blocks_on_a_gpu(name, chip):
    case, compiled = CASES[name], compiled_for(name, chip)
    plan = compiled.linked.plan
    device = LastBlocks({k.id: compiled.text(f"llvm.ir/{k.id}") for k in plan.kernels}, compiled.linked.target.chip)
    sizes = Sizes(inputs.bind(plan.signature, ((ROWS, WIDTH), *(tuple(other.shape) for other in case.others))))
    launches = Launches(compiled.linked, plan.call, sizes)
    nbytes = {number: sizes[buffer.nbytes] for number, buffer in enumerate(plan.buffers)} | launches.nbytes
    addresses = {n: device.allocate_view(size, 0, f"buffer {n}", poisoned=False) for n, size in nbytes.items()}
    for (_, buffer), data in zip(layout.slots(plan, Space.INPUT), (case.tail, *case.others), strict=True):
        device.upload(addresses[buffer] + nbytes[buffer] - data.nbytes, data.numpy())

    launches.issue(device, {kernel.id: device.load(kernel.id) for kernel in plan.kernels}, addresses)
    launches.finish(device, addresses)

    ((_, output),), (form,) = layout.slots(plan, Space.OUTPUT), layout.output_forms(plan, sizes)
    expected = case.expected()
    got, written = (
        corner(of(addresses[output], form.nbytes).view(form.dtype).reshape(form.shape), expected.shape)
        for of in (device.contents, device.written)
    )
    chosen = written != 0
    assert chosen.flat[-1]
    assert_array_equal(got[chosen], expected[chosen])
