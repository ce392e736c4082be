"""3x3 convolutions by Winograd's algorithm."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from tests.compiling import Function, assert_matches, check, finish, imported


def takes_winograd(compiled):
    return any(report.schedule.startswith("Winograd") for _, report in compiled.launched)


def second(channels, columns, kernel_size=3, **options):
    torch.manual_seed(0)
    convolution = nn.Conv2d(channels, columns, kernel_size, **{"padding": 1, **options})
    return nn.Sequential(nn.Conv2d(3, channels, 1), convolution, nn.ReLU())


def channels_last(weight, x):
    return F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1)


def test_odd_sizes_and_a_ragged_last_strip(cpu):
    assert takes_winograd(check(second(96, 149), torch.randn(2, 3, 13, 11), chip=cpu))


@pytest.mark.parametrize(
    ("options", "size"),
    [({"groups": 2}, (7, 9)), ({"padding": (2, 0)}, (7, 9)), ({"padding": 0, "groups": 2}, (9, 11)), ({}, (2, 40))],
)
def test_groups_other_paddings_and_two_lines(options, size):
    assert takes_winograd(check(second(64, 64, **options), torch.randn(1, 3, *size)))


@pytest.mark.parametrize(
    ("before", "padding"),
    [(nn.Identity, 1), (lambda: nn.Upsample(scale_factor=2), 1), (lambda: nn.Conv2d(48, 48, 1), 0)],
    ids=["input", "upsampled", "unpadded"],
)
def test_a_window_whose_lines_are_each_one_run(before, padding):
    torch.manual_seed(0)
    model = nn.Sequential(before(), nn.Conv2d(48, 40, 3, padding=padding))
    assert takes_winograd(check(model, torch.randn(1, 48, 9, 11)))


def test_the_epilogue_reads_its_other_operands():
    weights = torch.randn(32, 32, 3, 3), torch.randn(32, 1, 1)
    inputs = torch.randn(1, 9, 8, 32), torch.randn(1, 32, 9, 8)
    assert takes_winograd(check(lambda w, b, x, y: F.gelu(channels_last(w, x) + b) * y, *inputs, weights=weights))


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"kernel_size": (3, 5)}])
def test_other_windows_are_summed_directly(options):
    assert not takes_winograd(check(second(32, 32, **options), torch.randn(1, 3, 20, 20)))


def test_a_chosen_tile_sums_directly():
    assert not takes_winograd(check(second(32, 32), torch.randn(1, 3, 20, 20), tile="6x16x64"))


@pytest.mark.parametrize(
    "model", [second(32, 48), nn.Sequential(nn.Conv2d(32, 48, 3, padding=1))], ids=["second", "first"]
)
def test_dynamic_sizes(model):
    sizes, channels = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC), model[0].in_channels
    compiled = check(model, torch.randn(2, channels, 9, 19), dynamic_shapes=(sizes,))
    assert takes_winograd(compiled)
    for batch, height, width in [(1, 1, 1), (3, 2, 2), (4, 1, 2), (3, 3, 2), (2, 15, 14), (5, 23, 31)]:
        assert_matches(compiled, model, [torch.randn(batch, channels, height, width)])


def test_it_is_within_a_few_roundings():
    """The bound of a direct sum."""
    torch.manual_seed(0)
    weight, x = torch.randn(32, 1024, 3, 3), torch.randn(1, 8, 8, 1024)
    compiled = check(channels_last, x, weights=[weight])
    exact = channels_last(weight.double(), x.double()).numpy()
    assert takes_winograd(compiled)
    assert np.linalg.norm(compiled(x)[0] - exact) < 6 * 2**-24 * np.linalg.norm(exact)


def test_infinities_and_nans_are_where_a_direct_sum_has_them(cpu):
    torch.manual_seed(0)
    weight, x = torch.randn(80, 32, 3, 3) / 64, torch.randn(1, 13, 11, 32)
    weight[5, 0], weight[70, 3, 1, 1] = 0, math.inf
    compiled = check(channels_last, x, weights=[weight], chip=cpu)
    assert takes_winograd(compiled)
    x[0, 0, 0, 0], x[0, 5, 5, 1], x[0, 6, 6, 2], x[0, 12, 10, 7] = math.inf, -math.inf, math.inf, math.nan
    # Their sum overflows, and their products do not.
    x[0, 9, 1, 4] = x[0, 9, 2, 4] = 3e38
    (got,) = compiled(x)
    windows = F.unfold(x.permute(0, 3, 1, 2).double(), 3, padding=1)
    exact = (weight.double().reshape(80, -1, 1) * windows).sum(1).reshape(got.shape).numpy()
    assert all(kind(exact).any() for kind in (np.isnan, np.isposinf, np.isneginf))
    np.testing.assert_allclose(got, exact, rtol=1e-4, atol=1e-5)


def test_a_huge_input_leaves_no_trace_where_its_weight_is_zero():
    torch.manual_seed(0)
    weight, x = torch.randn(48, 32, 3, 3) / 16, torch.randn(1, 12, 12, 32)
    weight[:, :, 2], weight[::3, :, 1, 1:] = 0, 0
    compiled, clean = check(channels_last, x, weights=[weight]), channels_last(weight.double(), x.double())
    assert takes_winograd(compiled)
    for value in (-1e2, -1e4, -1e6, -1e9, -1e30):
        x[0, 7, 7], x[0, 2, 4] = value, value
        is_blind = (channels_last(weight.double(), x.double()) == clean).numpy()
        np.testing.assert_allclose(compiled(x)[0][is_blind], clean.numpy()[is_blind], atol=1e-4)


def test_half_precision_are_summed_in_float32():
    torch.manual_seed(0)
    weight, x = torch.randn(32, 64, 3, 3).half(), torch.randn(1, 8, 9, 64).half()
    compiled = finish(*imported(Function(channels_last, [weight]), [x]))
    assert takes_winograd(compiled)
    np.testing.assert_allclose(compiled(x)[0], channels_last(weight.double(), x.double()), rtol=2**-10, atol=1e-4)
