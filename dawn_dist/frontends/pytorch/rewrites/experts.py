"""The grouped matmul of a mixture of experts, in sizes that do not depend on how the rows were routed."""

from collections.abc import Callable
from typing import Any

import torch

_BLOCK = 32
"""Rows that share one copy of an expert's weights. Each expert wastes less than a block on padding."""


def grouped_matmul(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Expert `e` takes the rows from `ends[e - 1]` to `ends[e]`, and any rows after the last give zeros.

    Each group is padded to whole blocks, which makes the work one batched matmul.
    """
    count, experts = rows.shape[0], weights.shape[0]
    ends = ends.long()
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    lengths = (ends - starts + _BLOCK - 1) // _BLOCK
    block_ends = lengths.cumsum(0)
    padding = (block_ends - lengths) * _BLOCK - starts

    def group(places: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
        return (places[:, None] >= limits).sum(1).clamp(max=experts - 1)

    blocks, places = torch.arange(count // _BLOCK + experts), torch.arange(count)
    owners = group(blocks, block_ends)
    taken = (blocks * _BLOCK - padding[owners])[:, None] + torch.arange(_BLOCK)
    results = torch.bmm(rows[taken.clamp(max=count - 1)], weights[owners]).flatten(0, 1)
    padded = (places + padding[group(places, ends)]).clamp(max=results.shape[0] - 1)
    return torch.where((places < ends[-1])[:, None], results[padded], 0)


def _grouped_mm(
    rows: torch.Tensor, weights: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if (rows.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None or out_dtype not in (None, rows.dtype):
        return NotImplemented
    return grouped_matmul(rows, weights, offs)


RULES: dict[str, Callable[..., Any]] = {
    "aten._grouped_mm": _grouped_mm,
    "transformers.grouped_mm_fallback": grouped_matmul,
}
"""By name, since a library defines its op only when a model uses it."""
