"""Sorts, scans and scatters against numpy."""

import numpy as np
import pytest

from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.lowerings.ops import algorithms
from dawn_dist.runtime.errors import KernelIndexError
from tests.compiling import HERE, VENDORS
from tests.linalg import check, compiled

CASES = [
    *((HERE, *case) for case in [((1,), 0, None), ((37,), 0, None), ((3, 16, 2), 1, None), ((1, 5), -1, None)]),
    *((HERE, *case) for case in [((0, 3), 1, None), ((3, 0), 1, None), ((7, 7, 2), 1, 7), ((7,), 0, 7)]),
    *((vendor, (9, 5), 0, None) for vendor in VENDORS),
]


def numbers(shape):
    return np.random.default_rng(0).integers(0, 6, shape).astype(np.float32)


@pytest.mark.parametrize(("chip", "shape", "axis", "dynamic"), CASES)
def test_a_sort_is_stable(chip, shape, axis, dynamic):
    keys = numbers(shape)
    labels = np.arange(keys.size, dtype=np.int32).reshape(shape)
    order = np.argsort(keys, axis, kind="stable")
    expected = [np.take_along_axis(array, order, axis) for array in (keys, labels)]
    check(lambda *both: algorithms.sort(both, axis, lambda a, b: a[0] < b[0]), [keys, labels], expected, chip, dynamic)


@pytest.mark.parametrize(("chip", "shape", "axis", "dynamic"), CASES)
def test_a_scan_goes_in_order_from_either_end(chip, shape, axis, dynamic):
    def both(x):
        return [algorithms.scan(x, axis, Value.__sub__, reverse=reverse) for reverse in (False, True)]

    x = numbers(shape)
    expected = [np.subtract.accumulate(x, axis), np.flip(np.subtract.accumulate(np.flip(x, axis), axis), axis)]
    check(both, [x], expected, chip, dynamic)


@pytest.mark.parametrize("dynamic", [None, 40])
def test_threads_share_the_rows(dynamic):
    x = numbers((40, 3))
    program = check(lambda x: [algorithms.scan(x, 1, Value.__add__)], [x], [x.cumsum(1)], dynamic=dynamic)
    assert [str(report.tiles) for _, report in program.launched] == ["s0" if dynamic else "40"]


def test_a_long_row_is_sorted_in_time():
    x = np.random.default_rng(0).standard_normal(1 << 19).astype(np.float32)
    check(lambda x: algorithms.sort([x], 0, lambda a, b: a[0] < b[0]), [x], [np.sort(x)])


def into_rows(skip_outside):
    def body(target, rows, updates):
        def place(index):
            return [Value.of(create("tensor.extract", [rows, index[0].raw], [rows.type.element_type]).result), index[1]]

        return [algorithms.scatter(target, updates, place, lambda old, new: old * 2.0 + new, skip_outside=skip_outside)]

    return body


@pytest.mark.parametrize(("chip", "dynamic"), [(HERE, None), (HERE, 5), *((vendor, None) for vendor in VENDORS)])
def test_a_scatter_goes_in_order_and_skips_or_reports_what_is_outside(chip, dynamic):
    inputs = target, rows, updates = numbers((5, 3)), np.array([4, 1, -1, 4, 5, 0], np.int32), numbers((6, 3)) + 1
    expected = target.copy()
    for row, update in zip(rows, updates, strict=True):
        if 0 <= row < 5:
            expected[row] = expected[row] * 2 + update
    check(into_rows(True), inputs, [expected], chip, dynamic)
    with pytest.raises(KernelIndexError):
        compiled(into_rows(False), inputs, [expected], chip, dynamic)(*inputs)
