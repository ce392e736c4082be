"""Sizes that depend on data."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F  # noqa: N812

from tests.compiling import Function, assert_matches, check

ROWS = ({0: Dim.DYNAMIC},)


def table(rows, kept):
    """Its first column is positive in `kept` rows. With none kept, nothing in it is."""
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows + kept))
    x[:, 0] = torch.where(torch.randperm(rows) < kept, 1.0, -1.0) * (x[:, 0].abs() + 0.1)
    return x if kept else -x.abs()


TABLES = [table(*sizes) for sizes in [(6, 0), (1, 1), (1, 0), (9, 9), (300, 131), (7, 2), (40, 1)]]


def rows(x):
    return x[x[:, 0] > 0]


def updated(x):
    x, mask = x.clone(), x > 0
    x[mask] = x[mask].cumsum(0)
    return x


def count(x):
    return (x[:, 0] > 0).sum().item()


FUNCTIONS = {
    "nonzero": lambda x: (x.relu().nonzero(), (x > 1).reshape(-1, 2, 4).nonzero()),
    "where": lambda x: torch.where(x > 0),
    "masks": lambda x: (x[x > 0], x[:, x[0] > 0], x.masked_select(x[:1] > 0)),
    "a mask beside an index": lambda x: x[x[:, 0] > 0, torch.tensor([3])],
    "one mask twice": lambda x: (lambda mask: x[mask] * x.exp()[mask])(x[:, 0] > 0),
    "a selection of a selection": lambda x: (lambda y: y[y[:, 1] > 0] * 2)(rows(x)),
    "reductions": lambda x: (rows(x).sum(0), rows(x).mean(), rows(x).sum(1), (rows(x) > 1).any()),
    "softmax": lambda x: (rows(x).softmax(0), rows(x).softmax(1)),
    "a sum of products over it": lambda x: (lambda y: y.mT @ y + x[0])(rows(x)),
    "a product as wide as it": lambda x: x @ rows(x).mT,
    "concatenation": lambda x: (lambda y: (torch.cat([x, y, x]), torch.cat([y, y * y]).sum(0)))(rows(x)),
    "slices": lambda x: (lambda y: (y[:3], y[1:], y[::2], y[1:].mT @ y[1:]))(rows(x)),
    "the size as a value": lambda x: (lambda y: (x * y.shape[0], x + y[:1].shape[0]))(rows(x)),
    "reshape": lambda x: (lambda y: (y.reshape(-1), y.mT.flatten(), y.reshape(-1, 2) + 1))(rows(x)),
    "padding": lambda x: F.pad(rows(x), (0, 0, 1, 2), value=3.0),
    "sort": lambda x: x[x > 0].sort(),
    "attention to it": lambda x: (lambda y: F.scaled_dot_product_attention(x[None], y, y))(rows(x)[None]),
    "attention from it": lambda x: F.scaled_dot_product_attention(rows(x)[None], x[None], x[None]),
    "assignment": updated,
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x[x > 0] * 2),
    "index_add": lambda x: (lambda at: x.index_add(0, at, x[at].exp()))(torch.where(x[:, 0] > 0)[0]),
    "unique": lambda x: (x * 2).long().unique(return_inverse=True, return_counts=True),
    "unique of a selection": lambda x: x[x > 0].round().unique(),
    "unique_consecutive": lambda x: (x > 0).int().unique_consecutive(return_inverse=True, return_counts=True),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] * 3).relu().long(), 0),
    "bincount": lambda x: (x[x > 0] * 3).long().bincount(),
    "item": lambda x: (lambda n: (torch.arange(n), x.new_ones(n + 1, 2) * n))(count(x)),
    "item in a slice": lambda x: (lambda n: (x[:n], x[n:] * 2, x[: 2 * n], x[-n:]))(count(x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_count_matches_pytorch(name):
    compiled = check(FUNCTIONS[name], table(5, 3), dynamic_shapes=ROWS)
    for x in TABLES:
        assert_matches(compiled, Function(FUNCTIONS[name]), [x])
