"""Faults planted in really compiled kernels fail `verify`, whole and sampled. Unedited, the same kernels pass."""

import re
from functools import cache

import pytest
import torch

from tests.simulator.verifying import CUDA, ROCM, compile_for, random, replacing, verify

pytestmark = pytest.mark.parametrize("simulation", ["whole", "sampled"])
vendors = pytest.mark.parametrize("target", [CUDA, ROCM])

# No tile divides these.
ROWS, DEPTH, COLUMNS, ELEMENTS = 70, 200, 100, 2001


@cache
def product(target, dtype=torch.float16):
    weights = [random(COLUMNS, DEPTH, dtype=dtype)]
    return compile_for(target, lambda w, x: x @ w.T, random(ROWS, DEPTH, dtype=dtype), weights=weights)


@cache
def elementwise(target):
    return compile_for(target, lambda x: x * 2 + 1, random(ELEMENTS))


def failure(compiled, edit, simulation):
    control = verify(compiled, simulation=simulation)
    assert (control.status, control.simulation) == ("simulated", simulation), control.reason
    verdict = verify(compiled, edit, simulation=simulation)
    assert verdict.status == "failed"
    return verdict.reason


@vendors
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_dropped_barrier(target, dtype, simulation):
    edit = replacing(r"^.*call void @llvm\.(nvvm\.barrier|amdgcn\.s\.barrier).*", "", count=1)
    reason = failure(product(target, dtype), edit, simulation)
    assert re.search(r"^kernel \w+, block 0, thread \d+: .*(a race on|never written|before the wait)", reason)
    assert re.search(r"at position \d+, `.*`; first launched for aten\.", reason)


@pytest.mark.parametrize(
    "edit",
    [
        replacing(r"^.*call void @llvm\.nvvm\.cp\.async\.wait\.group.*", "", count=1),
        replacing(r"(?<=cp\.async\.wait\.group\(i32 )\d+", lambda pending: str(int(pending[0]) + 1), count=1),
    ],
    ids=["dropped", "one group short"],
)
def test_a_missing_wait_for_an_asynchronous_copy(edit, simulation):
    assert "asynchronous copy before the wait" in failure(product(CUDA), edit, simulation)


@vendors
@pytest.mark.parametrize("change", [-1, 1])
def test_an_index_off_by_one_at_a_ragged_edge(target, change, simulation):
    edit = replacing(rf"(icmp (?:samesign )?[su]lt i\d+ %\w+), {ROWS}\b", rf"\1, {ROWS + change}")
    reason = failure(product(target), edit, simulation)
    if change > 0:
        offset = re.search(r"out of bounds: \d+ bytes at offset (\d+) ", reason)[1]
        # NVIDIA's copies are guarded and not clamped, so there a read strays before any write does.
        assert int(offset) // (2 * (DEPTH if target == CUDA else COLUMNS)) == ROWS
    elif simulation == "whole":
        assert f"element [{ROWS - 1}, 0] is nan" in reason
    else:
        assert f"no block writes element [{ROWS - 1}, {COLUMNS - 1}]" in reason


def test_a_clamp_off_by_one_at_a_ragged_edge(simulation):
    edit = replacing(rf"(@llvm\.[su]min\.i\d+\(i\d+ %\w+, i\d+) {ROWS - 1}\)", rf"\1 {ROWS - 2})")
    assert f"element [{ROWS - 1}, " in failure(product(ROCM), edit, simulation)


def test_a_clamp_off_by_one_vector_in_the_epilogue(simulation):
    edit = replacing(rf"(@llvm\.[su]min\.i\d+\(i\d+ %\w+, i\d+) {COLUMNS - 4}\)", rf"\1 {COLUMNS - 8})")
    assert "out of bounds: 16 bytes at offset -16 of @" in failure(product(CUDA), edit, simulation)


@vendors
def test_a_transposed_matrix_fragment(target, simulation):
    # With its operands swapped, an mfma gives the transpose of its product.
    edit = {
        CUDA: replacing(r"(ldmatrix\.sync\.aligned\.m8n8\.x4)\.b16", r"\1.trans.b16", count=1),
        ROCM: replacing(r"(16x16x16f16\()(<4 x half> %\w+), (<4 x half> %\w+)", r"\1\3, \2"),
    }[target]
    reason = failure(product(target), edit, simulation)
    assert re.search("output .* differs from torch" if simulation == "whole" else "differs from the CPU's gen", reason)


@vendors
@pytest.mark.parametrize("access", ["load float", r"store float %\w+"])
def test_a_global_access_out_of_bounds(target, access, simulation):
    moved = r"%moved = getelementptr float, \2, i64 1\n\1, ptr addrspace(1) %moved"
    edit = replacing(rf"^ *((?:%\w+ = )?{access}), (ptr addrspace\(1\) %\w+)", moved, count=1)
    reason = failure(elementwise(target), edit, simulation)
    assert f"out of bounds: 4 bytes at offset {4 * ELEMENTS} " in reason


@vendors
def test_a_shared_access_out_of_bounds(target, simulation):
    edit = replacing(r"(addrspace\(3\) global \[)(\d+)", lambda found: f"{found[1]}{int(found[2]) // 4}")
    assert re.search(r"out of bounds: \d+ bytes at offset \d+ of @", failure(product(target), edit, simulation))
