"""Sizes that a compiled model cannot take are refused by name, on every device, and leave the program usable."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.export import Dim

from dawn_dist.runtime import capacity
from dawn_dist.runtime.errors import InputShapeError, OutOfMemoryError
from dawn_dist.runtime.program import Program
from dawn_dist.simulator.device import Simulator
from tests.compiling import HERE, VENDORS, Function, finish, imported

GIB = 1 << 30


def outer(x, y, z):
    table = x[:, None] * y[None]
    return table + z, table - z


@pytest.fixture(scope="module")
def model():
    rows, columns = Dim("rows"), Dim("columns", max=1 << 20)
    example = torch.ones(3), torch.ones(4), torch.ones(4)
    return imported(Function(outer), example, (({0: rows}, {0: columns}, {0: columns}),))


@pytest.fixture(scope="module", params=[HERE, *VENDORS])
def program(request, model):
    compiled = finish(*model, request.param)
    kernels = {name: compiled.text(f"llvm.ir/{name}") for name in compiled.linked.kernels}
    driver = Simulator(kernels, compiled.linked.target.chip) if request.param in VENDORS else None
    with Program(compiled.linked, compiled.blobs.get, driver=driver) as loaded:
        yield loaded


def refused(program, lengths, kind, message):
    with pytest.raises(kind, match=message):
        program(*(np.broadcast_to(np.float32(1), length) for length in lengths))
    inputs = [np.arange(length, dtype=np.float32) for length in (5, 7, 7)]
    assert_allclose(program(*inputs), outer(*inputs))


@pytest.mark.parametrize(
    ("lengths", "kind", "message"),
    [
        ((3, 4, 5), InputShapeError, "has size 5, but must be columns, which is 4"),
        ((3, 1 << 21, 1 << 21), InputShapeError, "dimension 'columns' is 2097152 .*at most 1048576"),
        ((1 << 40, 1 << 20, 1 << 20), OutOfMemoryError, f"rows = {1 << 40}, columns = {1 << 20} is too large"),
    ],
)
def test_wrong_sizes(program, lengths, kind, message):
    refused(program, lengths, kind, message)


def test_buffers_that_each_fit_a_cgroup_but_not_together(program, monkeypatch):
    """The system would grant each of these 64 MiB."""
    monkeypatch.setattr(capacity, "limit", lambda: 100 << 20)
    refused(program, (4096, 4096, 4096), OutOfMemoryError, "rows = 4096, columns = 4096 is too large: it needs")


@pytest.mark.parametrize(("quota", "expected"), [("max", 9 * GIB), (2 * GIB, 3 * GIB), (64 * GIB, 9 * GIB)])
def test_the_limit_is_the_machine_s_or_the_cgroup_s_with_swap(tmp_path, quota, expected):
    for name, text in {
        "proc/meminfo": f"MemTotal: {8 << 20} kB\nMemFree: 5 kB\nSwapTotal: {1 << 20} kB\n",
        "proc/self/cgroup": "0::/jobs/one\n",
        "sys/fs/cgroup/jobs/memory.max": f"{quota}\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert capacity.limit(tmp_path) == expected
