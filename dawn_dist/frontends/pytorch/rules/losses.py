"""Losses whose decompositions in PyTorch lose an error, or differ from its kernels."""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from dawn_dist.frontends.pytorch.rules.shared import require
from dawn_dist.frontends.pytorch.rules.table import aten, rule

_MEAN, _SUM = 1, 2


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _hinge(margins: Tensor) -> Tensor:
    """NaN counts as 0."""
    return torch.where(margins > 0, margins, 0)


@rule(aten.binary_cross_entropy.default)
def _binary_cross_entropy(x: Tensor, target: Tensor, *options: Any) -> Any:
    require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *options)


@rule(aten.multi_margin_loss.default)
def _margin(
    x: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    rows, classes = torch.atleast_2d(x), target.reshape(-1, 1)  # type: ignore[no-untyped-call]
    terms = _hinge(margin - rows.gather(1, classes) + rows) ** int(p)
    terms = terms if weight is None else terms * weight[classes]
    losses = torch.where(torch.arange(rows.shape[1]) == classes, 0, terms).mean(1)
    return _reduced(losses.reshape(target.shape), reduction)


@rule(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1."""
    rows, labels = torch.atleast_2d(x, target)  # type: ignore[no-untyped-call]
    require((labels >= -1) & (labels < rows.shape[1]))
    is_listed = ((labels < 0).cumsum(1) == 0).unsqueeze(2)
    is_label = (is_listed & (labels.unsqueeze(2) == torch.arange(rows.shape[1]))).any(1)
    terms = _hinge(1 - rows.gather(1, labels.clamp(min=0)).unsqueeze(2) + rows.unsqueeze(1))
    losses = torch.where(is_listed & ~is_label.unsqueeze(1), terms, 0).sum(1).mean(1)
    return _reduced(losses.reshape(x.shape[:-1]), reduction), is_label.to(x.dtype).reshape(target.shape)
