import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from tests.compiling import Function, assert_matches, check


def assert_register_tiled(compiled, count=1):
    reports = [report for kind, report in compiled.launched if kind == "contraction"]
    assert len(reports) == count
    assert all("register tiles" in report.schedule and report.vectorized for report in reports)
    return reports


def assert_multiplies_in_registers(compiled):
    """With 16 registers, the constants of a ragged epilogue do wait on the stack."""
    assembly = compiled.text(f"codegen.assembly/{compiled.linked.plan.call[0].kernel}")
    blocks = [block for block in re.split(r"^(?:\.LBB|# %bb)", assembly, flags=re.M) if "vfmadd" in block]
    assert blocks
    assert not [line for block in blocks for line in re.findall(r".*[xyz]mm.*(?:Spill|Reload)", block)]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 7, 5), (37, 4099, 101), (301, 64, 96)])
def test_a_product_with_its_epilogue(cpu, rows, depth, columns):
    torch.manual_seed(0)
    weights = torch.randn(columns, depth) / depth**0.5, torch.randn(columns)
    inputs = torch.randn(rows, depth), torch.randn(rows, columns)
    compiled = check(lambda w, b, x, y: F.gelu(F.linear(x, w, b)) + y, *inputs, weights=weights, chip=cpu)
    assert_register_tiled(compiled)
    assert len(compiled.launched) == 1


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (3, {"kernel_size": 7, "stride": 2, "padding": 3}),
        (19, {"kernel_size": (3, 2), "dilation": 2, "padding": (2, 1)}),
        (331, {"kernel_size": 3, "padding": 1}),
        (16, {"kernel_size": 1, "stride": 2}),
    ],
)
def test_two_convolutions(cpu, channels, options):
    """The second reads what the first wrote, which is channels-last."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(5, channels, 1), nn.ReLU(), nn.Conv2d(channels, 37, **options))
    compiled = check(model, torch.randn(2, 5, 9, 11), chip=cpu)
    assert_register_tiled(compiled, 2)


def test_the_sums_stay_in_registers_and_use_the_chips_vectors(cpu):
    compiled = check(nn.Linear(256, 192, bias=False), torch.randn(96, 256), chip=cpu)
    (report,) = assert_register_tiled(compiled)
    assembly = compiled.text(f"codegen.assembly/{compiled.linked.plan.call[0].kernel}")
    multiply = {
        "x86-64-v4": "vfmadd231ps\t%zmm",
        "x86-64-v3": "vfmadd231ps\t%ymm",
        "x86-64-v2": "mulps",
        "aarch64": "fmla",
    }
    assert multiply[cpu] in assembly
    assert report.spills == 0
    assert report.registers >= 10


def test_a_padded_convolution_spills_nothing(cpu):
    compiled = check(nn.Conv2d(64, 64, 3, 2, padding=1), torch.randn(1, 13, 13, 64).permute(0, 3, 1, 2), chip=cpu)
    assert [report.spills for report in assert_register_tiled(compiled)] == [0]


def _error(got, exact):
    return ((torch.as_tensor(got) - exact).square().mean() / exact.square().mean()).sqrt().item()


@pytest.mark.parametrize("rows", [1, 13])
def test_a_long_sum_of_products_is_within_a_few_roundings(cpu, rows):
    """One running sum of so many terms is off by about 25 roundings."""
    torch.manual_seed(0)
    weight, x = torch.randn(64, 8192), torch.randn(rows, 8192)
    (got,) = check(lambda w, x: F.linear(x, w), x, weights=[weight], chip=cpu)(x)
    assert _error(got, F.linear(x.double(), weight.double())) < 6 * 2**-24


def test_a_convolution_over_many_windows_is_within_a_few_roundings(cpu):
    torch.manual_seed(0)
    weight, x = torch.randn(32, 8192 // 64, 8, 8), torch.randn(1, 8192 // 64, 10, 10)
    (got,) = check(lambda w, x: F.conv2d(x, w), x, weights=[weight], chip=cpu)(x)
    assert _error(got, F.conv2d(x.double(), weight.double())) < 6 * 2**-24


@pytest.mark.parametrize(("rows", "depth"), [(11, 20), (49, 1100), (128, 260), (259, 1100)])
def test_register_tiles_of_two_heights_cover_the_rows(cpu, rows, depth):
    torch.manual_seed(0)
    compiled = check(nn.Linear(depth, 40), torch.randn(rows, depth), chip=cpu, tile="6x16x256")
    (report,) = assert_register_tiled(compiled)
    assert report.schedule.startswith("6x16 and 5x16 register tiles")


def test_dynamic_rows_at_every_edge_of_a_tile_and_a_block():
    torch.manual_seed(0)
    weights, function = [torch.randn(101, 1500) / 40], lambda w, x: F.linear(x, w).relu()
    compiled = check(function, torch.randn(3, 1500), weights=weights, dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert_register_tiled(compiled)
    assert_multiplies_in_registers(compiled)
    for rows in (*range(1, 18), 63, 64, 65, 129, 256, 257, 2100):
        assert_matches(compiled, Function(function, weights), [torch.randn(rows, 1500)])


def test_narrow_register_tiles_go_abreast_up_to_a_ragged_last_strip():
    """With 700 rows the left operand is too large to keep, which turns the order of the tiles."""
    torch.manual_seed(0)
    weights, function = [torch.randn(1601, 1601) / 40, torch.randn(1601)], lambda w, b, x: F.linear(x, w, b).relu()
    rows = ({0: torch.export.Dim("rows")},)
    compiled = check(function, torch.randn(3, 1601), weights=weights, dynamic_shapes=rows, chip="x86-64-v3")
    (report,) = assert_register_tiled(compiled)
    assert report.schedule.endswith("4 abreast")
    assert_multiplies_in_registers(compiled)
    for count in (1, 7, 257, 700):
        assert_matches(compiled, Function(function, weights), [torch.randn(count, 1601)])


def test_a_batched_operand_is_packed_once_for_each_batch():
    compiled = check(torch.bmm, torch.randn(3, 24, 20), torch.randn(3, 20, 32))
    assert_register_tiled(compiled)
    assert compiled.linked.plan.call[-1].reads[1].shape == (3, 2, 20, 16)
