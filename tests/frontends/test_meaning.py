"""A model's types, roundings, errors and guards hold for inputs other than its example."""

import math

import numpy as np
import pytest
import torch
from torch import linalg
from torch.export import Dim
from torch.nn import functional as F  # noqa: N812

from dawn_dist.runtime.errors import InputShapeError, InputTypeError, KernelError
from dawn_dist.runtime.program import Program
from tests.compiling import HERE, VENDORS, Function, assert_matches, finish, imported


def compiled(function, *example, dynamic=None, chip=HERE):
    return finish(*imported(Function(function), example, dynamic and (dynamic,)), chip)


def assert_equal(program, function, *inputs):
    for got, wanted in zip(program(*inputs), function(*inputs), strict=True):
        np.testing.assert_array_equal(got, wanted.numpy(), strict=True)


@pytest.mark.parametrize("chip", [HERE, *VENDORS])
def test_scalars_and_integers_keep_their_types(chip):
    def function(single, double, half, long, byte):
        floats = single == 0.1, single > 0.3, 0.1 - double, half / 100_000, long.half().float()
        integers = -long, long.abs(), byte @ byte, byte.sum(0, dtype=torch.int8), byte > 127, byte >> 1
        return *floats, *integers, F.pad(byte, (1, 1), value=255)

    tenths = torch.tensor([0.1, 0.3, 0.7], dtype=torch.float64)
    halves, longs = torch.tensor([100, -60000]).half(), torch.tensor([2**24 + 1, -(2**62) - 1, 2049])
    inputs = tenths.float(), tenths, halves, longs, torch.tensor([[255, 128], [3, 200]], dtype=torch.uint8)
    assert_equal(compiled(function, *map(torch.ones_like, inputs), chip=chip), function, *inputs)


def test_a_cast_after_a_sum_really_rounds():
    def function(x, w):
        return (x @ w).bfloat16() + w[0], (x.sum(1) * 37).half().float()

    torch.manual_seed(0)
    x, w = torch.randint(40, (9, 24)).float(), torch.randint(40, (24, 20)).float()
    assert_equal(compiled(function, x, w), function, x, w)


def test_norms_and_running_sums_keep_their_precision():
    def function(x, half, steps):
        return F.rms_norm(x, (8,)), F.rms_norm(half, (8,), eps=1e-5)[0], steps.cumsum(0)

    x, steps = torch.linspace(-1, 1, 8) * torch.tensor([[300.0], [0.0], [1e-4]]), torch.full((1_000_000,), 0.1)
    program = compiled(function, torch.ones_like(x), torch.ones_like(x).half(), steps)
    for got, wanted in zip(program(x, x.half(), steps), function(x, x.half(), steps), strict=True):
        torch.testing.assert_close(torch.from_numpy(got), wanted)


@pytest.mark.parametrize("chip", [HERE, VENDORS[0]])
def test_what_raises_in_pytorch_raises(chip):
    def function(x, labels, a, b):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x.log(), F.one_hot(labels, 4), linalg.inv(a), linalg.cholesky(b)

    good = [torch.ones(3), torch.tensor([0, 3]), torch.eye(2), torch.eye(2)]
    program = compiled(function, *good, chip=chip)
    for slot, bad in [(0, -good[0]), (1, good[1] + 1), (1, good[1] - 1), (2, torch.ones(2, 2)), (3, -good[3])]:
        inputs = [*good[:slot], bad, *good[slot + 1 :]]
        with pytest.raises(RuntimeError):
            function(*inputs)
        with pytest.raises(KernelError, match=r"a check failed in .*compiling\.py:"):
            program(*inputs)
    assert_matches(program, Function(function), good)


def test_movements_at_every_small_size():
    def function(x):
        countdown, row = torch.arange(x.shape[0] - 1, -1, -1), x[None, None]
        return x.roll(4), countdown, F.pad(row, (2, 1), "replicate"), F.interpolate(row, 640), x.shape[0] - x

    program = compiled(function, torch.ones(16), dynamic=({0: Dim.DYNAMIC},))
    for length in (*range(1, 10), 130, 333, 475):
        assert_equal(program, function, torch.arange(float(length)))


def test_resizing_with_both_sides_dynamic():
    def function(x):
        doubled = (F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear"))
        return *doubled, F.interpolate(x, (4, 3), mode="bilinear", antialias=True)

    program = compiled(function, torch.ones(1, 2, 9, 7), dynamic=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))
    for sides in [(2, 3), (17, 5)]:
        assert_matches(program, Function(function), [torch.randn(1, 2, *sides)])


def test_a_guard_holds_where_a_size_is_one():
    def function(x):
        return [x.tensor_split(2)[1]]

    program = compiled(function, torch.ones(6, 2), dynamic=({0: Dim.AUTO},))
    assert_equal(program, function, torch.randn(8, 2))
    with pytest.raises(InputShapeError, match="exported for sizes with"):
        program(torch.ones(3, 2))


def test_antialiasing_keeps_a_nan_local():
    module, x = Function(lambda x: F.interpolate(x, (8, 5), mode="bicubic", antialias=True)), torch.randn(1, 1, 32, 23)
    program = finish(*imported(module, [x]))
    x[0, 0, 3, 20] = math.nan
    assert_matches(program, module, [x])


def test_ops_on_small_constants():
    def function(x):
        one, first = torch.tensor([2.0]), torch.tensor([0])
        made = one.sum(), one.cumsum(0), one.index_select(0, first), F.one_hot(first, 2), one.copysign(-one)
        return *(x + each for each in made), x[torch.tensor([True, False])]

    assert_equal(compiled(function, torch.ones(2)), function, torch.randn(2))


def test_a_negative_index_is_an_error_only_where_it_is_in_pytorch():
    def function(x, selected, filled):
        return x.index_select(0, selected), x.index_fill(0, filled, 7)

    x, first, last = torch.randn(3), torch.tensor([0, 0]), torch.tensor([0, -1])
    program = compiled(function, x, first, first)
    assert_equal(program, function, x, first, last)
    with pytest.raises(IndexError):
        program(x, last, first)


def test_a_lazily_negated_input_is_refused():
    built = compiled(torch.relu, torch.ones(2))
    with Program(built.linked, built.blobs.get) as program, pytest.raises(InputTypeError, match="resolve_neg"):
        program(torch.tensor([1 + 2j, 3 - 4j]).conj().imag)
