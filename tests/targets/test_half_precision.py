import numpy as np
import pytest
import torch
from torch.nn import functional as F  # noqa: N812

from tests.compiling import Function, check, finish, imported

halves = pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)


@halves
def test_conversions_are_pytorchs_for_every_half_and_every_tie(chip, kind):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(kind).float()
    ties = every[:-1] / 2 + every[1:] / 2
    nudged = [torch.nextafter(ties, torch.tensor(towards)) for towards in (-torch.inf, torch.inf)]
    x = torch.cat([every, ties, *nudged, torch.tensor([65520.0, 65519.9, 1e38, 3.4e38])])
    (got,) = finish(*imported(Function(lambda x: x.to(kind).flip(0).float()), [x]), chip)(x)
    np.testing.assert_array_equal(got, x.to(kind).flip(0).float())


@halves
def test_a_product_sums_in_float32(chip, kind):
    """In its own type, this sum would stall at 256 or 2048."""
    weight = torch.ones(19, 4096, dtype=kind)
    compiled = check(lambda w, x: F.linear(x.to(kind), w).float(), torch.ones(9, 4096), weights=[weight], chip=chip)
    assert [" tiles" in report.schedule for each, report in compiled.launched if each == "contraction"] == [True]


@halves
def test_a_running_sum_does_too(kind):
    check(lambda x: x.to(kind).cumsum(0).float(), torch.ones(4096))


@halves
def test_half_precision_pass_through_branches_masks_and_the_general_path(chip, kind):
    def moved(table, at):
        rows = F.embedding(at, table)
        return F.pad(rows, (1, 2, 3, 0), value=1.5).float(), rows.sort(1).values.float()

    check(moved, torch.tensor([3, 0, 9]), weights=[torch.randn(10, 37).to(kind)], chip=chip)


@halves
def test_a_sum_is_not_rounded_on_its_way_through_the_epilogue(kind):
    """2049 is a number in neither type, so PyTorch loses the 1."""
    module = Function(lambda w, x: (F.linear(x.to(kind), w) - 2048).float(), [torch.ones(19, 2049, dtype=kind)])
    x = torch.ones(9, 2049)
    np.testing.assert_array_equal(finish(*imported(module, [x]))(x)[0], np.ones((9, 19)))
