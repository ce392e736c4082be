"""An exported program on the fake drivers, which read each parameter's size from the real binary."""

import struct
import sys

import numpy as np
import pytest

from tests.runtime.fake_driver import kernels
from tests.triton_kernels.stored import EXAMPLES

M, N, K = 100, 80, 144


@pytest.fixture
def exported(dawn, gpu, tmp_path):
    dawn(f"compile {EXAMPLES}:descriptor_matmul --target {gpu[1]} --require simulated")
    dawn(f"export descriptor_matmul -o {tmp_path / 'matmul.dawn'}")
    return tmp_path / "matmul.dawn"


def tensor_map(rows, columns, box, swizzle):
    """Float16 is 6. Sizes go from the innermost axis."""
    return struct.pack("<2I3Q2I", 6, swizzle, columns, rows, 2 * columns, *box[::-1]).ljust(112, b"\0")


@pytest.mark.parametrize("gpu", ["cuda:sm_90", "rocm:gfx942"], indirect=True)
def test_a_launch_has_its_grid_its_shared_memory_and_typed_arguments(gpu, exported):
    import dawn_dist

    def run(_binary, machine, device, grid, shared, given):
        assert (grid, shared > 0) == ((2, 2, 1), True)
        assert (given[-3], given[-1]) == (struct.pack("<i", K), bytes(8))
        each, tensors = len(given) // 3 - 1, []
        forms = ((M, K), (64, 32), 2), ((K, N), (32, 64), 3), ((M, N), (64, 64), 3)
        for number, (shape, box, swizzle) in enumerate(forms):
            first, *rest = given[number * each : (number + 1) * each]
            sizes = struct.pack("<2i2q", *shape, shape[1], 1)
            if len(first) == 128:
                assert (first[16:], b"".join(rest)) == (tensor_map(*shape, box, swizzle), sizes)
            else:
                assert b"".join(rest) == struct.pack("<4q2?", *shape, shape[1], 1, False, False) + sizes
            memory = machine.memory(int.from_bytes(first[:8], "little"), 2 * shape[0] * shape[1], device)
            tensors.append(memory.view(np.float16).reshape(shape))
        tensors[2][:] = tensors[0] @ tensors[1]

    gpu.machine.images = kernels.compiled(run, typed=True)
    with dawn_dist.load(exported) as program:
        for seed in range(3):
            a, b = (np.random.default_rng(seed).integers(-3, 4, size).astype(np.float16) for size in ((M, K), (K, N)))
            np.testing.assert_array_equal(program(a, b), a @ b)
    assert "triton" not in sys.modules
