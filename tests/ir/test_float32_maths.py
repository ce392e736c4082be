"""The vector maths functions, compiled, against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch

from tests.compiling import Function, finish, imported

EDGES = [0.0, 1e-45, 1e-39, 1.2e-38, 0.5, 1.0, 2.0, 3.0, 88.7, 88.8, 103.9, 104.1, 2.0**24, 3.4e38, math.inf, math.nan]
ULPS = {"exp": 1.5, "expm1": 2.5, "exp2": 1.5, "log": 1.5, "log1p": 3, "log2": 1, "log10": 1}
ULPS |= {"erf": 8, "tanh": 8, "sin": 2, "cos": 2, "tan": 4}


def samples(count):
    """Every binade, and more of the range that models use."""
    chance = np.random.default_rng(0)
    anywhere = chance.integers(0, 1 << 32, count, dtype=np.uint32).view(np.float32)
    usual = [chance.uniform(-limit, limit, count) for limit in (1, 10, 110)]
    near_zeros = np.arange(1, 2000) * (math.pi / 2)
    parts = [EDGES, np.negative(EDGES), anywhere[~np.isnan(anywhere)], *usual, near_zeros]
    return torch.from_numpy(np.concatenate([np.asarray(part, np.float32) for part in parts]))


def assert_within(ulps, got, exact):
    with np.errstate(all="ignore"):
        rounded = exact.numpy().astype(np.float32)
        special = ~np.isfinite(rounded) | (exact.numpy() == 0)
        np.testing.assert_array_equal(got[special], rounded[special])
        np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(rounded[exact == 0]))
        errors = np.abs(got - exact.numpy())[~special] / np.spacing(np.minimum(np.abs(rounded[~special]), 3e38))
    assert errors.max() <= ulps


def test_each_function_is_within_its_bound(chip):
    module, x = Function(lambda x: [getattr(torch, name)(x) for name in ULPS]), samples(20_000)
    compiled = finish(*imported(module, [x]), chip)
    assert all(report.vectorized for _, report in compiled.launched)
    failures = {}
    for (name, ulps), got, exact in zip(ULPS.items(), compiled(x), module(x.double()), strict=True):
        try:
            assert_within(ulps, got, exact)
        except AssertionError as error:
            failures[name] = str(error)[:300]
    assert not failures


@pytest.mark.parametrize("kind", ["edges", "ordinary"])
def test_powers(kind):
    edges = torch.tensor(EDGES + [-edge for edge in EDGES])
    chance = torch.Generator().manual_seed(0)
    if kind == "edges":
        base, exponent = edges[:, None], edges[None, :]
    else:
        base, exponent = torch.rand(300, 1, generator=chance) * 4, torch.randn(1, 300, generator=chance) * 30
    (got,) = finish(*imported(Function(torch.pow), [base, exponent]))(base, exponent)
    assert_within(1.5, got, base.double() ** exponent.double())
