"""The float64 maths functions of the GPUs, in the simulator, against the C library."""

import ctypes
import math

import numpy as np
import pytest

from dawn_dist.ir.passes import float32_maths, float64_maths
from tests.compiling import VENDORS
from tests.linalg import compiled, mapped

LIBM = ctypes.CDLL("libm.so.6")
EDGES = [
    0.0,
    5e-324,
    1e-310,
    1e-20,
    0.5,
    1.0,
    2.0,
    3.0,
    27.0,
    709.7,
    710.4,
    745.0,
    2.0**53,
    1.7e308,
    math.inf,
    math.nan,
]
EDGES += [-edge for edge in EDGES]
BINARY = ["arith.remf", "math.atan2", "math.powf"]
ULPS = {"arith.remf": 0, "math.powf": 16, "math.erfc": 8, "math.tan": 6}


def in_c(op, *operands):
    function = ctypes.CFUNCTYPE(*[ctypes.c_double] * (1 + len(operands)))((float32_maths.LIBM[op], LIBM))
    return np.array([function(*arguments) for arguments in zip(*operands, strict=True)])


def samples(seed):
    chance = np.random.default_rng(seed)
    anywhere = chance.integers(0, 1 << 64, 500, dtype=np.uint64).view(np.float64)
    usual = [chance.uniform(-limit, limit, 500) for limit in (1, 3, 30, 750)]
    return chance.permutation(np.concatenate([np.nan_to_num(anywhere), *usual, np.arange(200) * (math.pi / 2)]))


def test_no_function_is_left_to_a_library():
    assert float64_maths.FUNCTIONS.keys() == float32_maths.LIBM.keys()


@pytest.mark.parametrize(("op", "vendor"), [(op, VENDORS[n % 2]) for n, op in enumerate(float64_maths.FUNCTIONS)])
def test_each_function_is_within_its_bound(op, vendor):
    pairs = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    operands = [np.concatenate([edges, samples(n)]) for n, edges in enumerate(pairs)][: 1 + (op in BINARY)]
    expected = in_c(op, *operands)
    body = f"%r = {op} {', '.join(['%x', '%y'][: len(operands)])} : f64"
    (got,) = compiled(mapped(body, operands, expected), operands, [expected], vendor)(*operands)
    special = ~np.isfinite(expected) | (expected == 0)
    np.testing.assert_array_equal(got[special], expected[special])
    np.testing.assert_array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))
    np.testing.assert_array_max_ulp(got[~special], expected[~special], ULPS.get(op, 4))


def test_whole_powers_are_exact():
    base, exponent = (grid.ravel() for grid in np.meshgrid(np.arange(-20.0, 21), np.arange(12.0)))
    expected = (base.astype(np.int64) ** exponent.astype(np.int64)).astype(np.float64)
    body = mapped("%r = math.powf %x, %y : f64", [base, exponent], expected)
    (got,) = compiled(body, [base, exponent], [expected], VENDORS[0])(base, exponent)
    np.testing.assert_array_equal(got, expected)
