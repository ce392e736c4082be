"""Every form of convolution takes a tuned kernel."""

import pytest
import torch
from torch import nn

from tests.compiling import HERE, VENDORS, assert_matches, check, finish, imported

DEPTHWISE = {
    "plain": (nn.Conv2d, 19, {"kernel_size": 3, "padding": 1}, (9, 19)),
    "strided": (nn.Conv2d, 16, {"kernel_size": 5, "stride": 2, "padding": 2}, (12, 37)),
    "dilated": (nn.Conv2d, 8, {"kernel_size": (2, 3), "dilation": 2}, (13, 11)),
    "narrow": (nn.Conv2d, 8, {"kernel_size": 3, "padding": 1}, (5, 1)),
    "1-d": (nn.Conv1d, 24, {"kernel_size": 4, "padding": 3}, (35,)),
    "1-d-long": (nn.Conv1d, 9, {"kernel_size": 31, "stride": 2, "padding": 15}, (70,)),
}
OTHERS = {
    "grouped": (lambda: nn.Conv2d(16, 32, 3, padding=1, groups=2), (16, 7, 9)),
    "grouped-strided": (lambda: nn.Conv2d(64, 64, 3, 2, 2, 2, groups=4), (64, 9, 9)),
    "1-d": (lambda: nn.Conv1d(10, 24, 3, padding=1), (10, 41)),
    "1-d-strided": (lambda: nn.Conv1d(1, 16, 10, stride=5), (1, 200)),
    "1-d-dilated": (lambda: nn.Conv1d(9, 16, 3, padding=4, dilation=4), (9, 41)),
    "1-d-grouped": (lambda: nn.Conv1d(32, 32, 16, padding=8, groups=2), (32, 21)),
}


def schedules(model, x, chips=None):
    """Of the last contraction on each chip. The input's size picks one of the vendors."""
    parts, blobs = imported(model, [x])
    for chip in chips or (HERE, VENDORS[x.shape[1] % 2]):
        assert_matches(compiled := finish(parts, blobs, chip), model, [x])
        assert all(report.vectorized and kind in ("contraction", "elementwise") for kind, report in compiled.launched)
        yield [report.schedule for kind, report in compiled.launched if kind == "contraction"][-1]


@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise(name, layout):
    torch.manual_seed(0)
    kind, channels, options, size = DEPTHWISE[name]
    before = [kind(channels, channels, 1)] if layout == "channels-last" else []
    model = nn.Sequential(*before, kind(channels, channels, groups=channels, **options), nn.ReLU6())
    assert all(each.startswith("depthwise") for each in schedules(model, torch.randn(2, channels, *size)))


@pytest.mark.parametrize(("inputs", "outputs"), [(8, 16), (16, 8)])
def test_groups_that_are_too_narrow_for_a_product(inputs, outputs):
    model = nn.Sequential(nn.Conv2d(3, inputs, 1), nn.Conv2d(inputs, outputs, 3, padding=1, groups=8))
    assert all(each.startswith("depthwise") for each in schedules(model, torch.randn(1, 3, 7, 10)))


@pytest.mark.parametrize("name", OTHERS)
def test_the_rest_are_tiled_matmuls(name):
    torch.manual_seed(0)
    make, shape = OTHERS[name]
    for schedule in schedules(make(), torch.randn(2, *shape)):
        assert "tiles" in schedule
        assert not schedule.startswith("depthwise")


def test_a_separable_block_stays_channels_last_and_in_registers(cpu):
    layers = nn.Conv2d(8, 48, 1), nn.Conv2d(48, 48, 3, padding=1, groups=48), nn.ReLU(), nn.Conv2d(48, 16, 1)
    compiled = check(nn.Sequential(*layers), torch.randn(1, 8, 14, 14), chip=cpu)
    assert [kind for kind, _ in compiled.launched][:3] == ["contraction"] * 3
    assert compiled.launched[1][1].schedule.startswith("depthwise, in 7x")
    assert compiled.launched[1][1].spills <= 1
    assert "gather" not in compiled.text(f"codegen.assembly/{compiled.linked.plan.call[1].kernel}")


def test_a_thread_takes_a_strip_once_the_chip_is_full():
    model = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1, groups=2))
    (schedule,) = schedules(model, torch.randn(1, 2, 28001), VENDORS[:1])
    assert schedule == "depthwise, with 2x1 outputs to a thread"


@pytest.mark.parametrize("chip", [HERE, VENDORS[1]])
def test_dynamic_sizes(chip):
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.Conv2d(12, 12, 3, padding=1, groups=12))
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    compiled = check(model, torch.randn(2, 3, 9, 19), chip=chip, dynamic_shapes=(sizes,))
    assert compiled.launched[1][1].schedule.startswith("depthwise")
    assert_matches(compiled, model, [torch.randn(3, 3, 4, 3)])
