"""The grouped product of a mixture of experts, beside the loop that `transformers` runs."""

import pytest
import torch
import transformers.integrations.moe  # noqa: F401

from dawn_dist.frontends.pytorch.rewrites.experts import grouped_matmul
from tests.compiling import HERE, VENDORS, check

LOOP = torch.ops.transformers.grouped_mm_fallback


@pytest.mark.parametrize("seed", range(20))
def test_any_routing_with_idle_experts_and_rows_left_over(seed):
    torch.manual_seed(seed)
    count, experts = int(torch.randint(1, 150, ())), int(torch.randint(1, 9, ()))
    ends = (torch.randint(0, count + 40, (experts,)) - 20).clamp(0, count).sort().values.int()
    rows, weights = torch.randn(count, 5), torch.randn(experts, 5, 3)
    torch.testing.assert_close(grouped_matmul(rows, weights, ends), LOOP(rows, weights, ends))


def test_it_is_one_contraction():
    inputs = torch.randn(70, 24), torch.randn(4, 24, 40), torch.tensor([33, 33, 34, 68], dtype=torch.int32)
    compiled = check(lambda *given: LOOP(*given), *inputs, chip=[*VENDORS, HERE])
    assert [kind for kind, _ in compiled.launched].count("contraction") == 1
