"""Triton's code is proven on hardware, so a model is right if that code gives numpy's answer in the simulator."""

import pytest

from tests.simulator import triton_cases as cases

CHIPS = ["sm_80", "sm_90", "gfx90a", "gfx942"]
# Each row's sizes compile alike, and no block divides the first.
SIZES = {
    cases.vector_add: [1001, 1],
    cases.softmax: [301, 7],
    cases.layer_norm_backward: [272, 512],
    cases.matmul: [(80, 112, 208), (128, 64, 32)],
    cases.descriptor_matmul: [(71, 88, 200), (1, 8, 8)],
    cases.causal_attention: [150, 1],
}


def passes(launch, check):
    launch.run()
    check()
    return launch.llvm_ir


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("case", SIZES)
def test_a_kernel_gives_numpys_answer(case, chip):
    for size in SIZES[case]:
        llvm_ir = passes(*case(chip, size))
    multiplies = case in (cases.matmul, cases.descriptor_matmul, cases.causal_attention)
    assert ({"sm_80": "mma.sync", "sm_90": "wgmma.mma_async"}.get(chip, ".mfma.") in llvm_ir) == multiplies
    assert ("cp.async.bulk.tensor" in llvm_ir) == (case is cases.descriptor_matmul and chip == "sm_90")
