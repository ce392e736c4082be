"""Faults planted in Triton's LLVM IR are caught. test_triton.py shows that the same kernels pass unedited."""

import re

import pytest

from dawn_dist.simulator.faults import Violation, ViolationError
from tests.simulator import triton_cases as cases

SIZES = {
    cases.softmax: 301,
    cases.matmul: (80, 112, 208),
    cases.descriptor_matmul: (71, 88, 200),
    cases.causal_attention: 150,
    cases.specialised_matmul: (144, 144, 400),
}


def line(text):
    return rf"(?m)^ .*{re.escape(text)}.*$"


COPY_WAIT, WGMMA_WAIT = r"(cp\.async\.wait\.group\(i32) [1-9]", r"wgmma\.wait_group\.sync\.aligned {};".format
PROXY_FENCE, MBARRIER_WAIT = line("fence.proxy.async"), line("mbarrier.try_wait")


def planted(launch, old, new):
    edited, count = re.subn(old, new, launch.llvm_ir)
    assert count
    return edited


@pytest.mark.parametrize(
    ("case", "chip", "old", "new", "violation"),
    [
        # Waits.
        (cases.matmul, "sm_80", line("cp.async.wait.group"), "", Violation.READ_IN_FLIGHT),
        (cases.matmul, "sm_90", COPY_WAIT, r"\1 3", Violation.READ_IN_FLIGHT),
        (cases.causal_attention, "sm_90", COPY_WAIT, r"\1 3", Violation.READ_IN_FLIGHT),
        (cases.matmul, "sm_90", WGMMA_WAIT(1), "", Violation.WRITE_AFTER_READ),
        (cases.matmul, "sm_90", WGMMA_WAIT(0), "", Violation.ACCUMULATOR_IN_FLIGHT),
        (cases.causal_attention, "sm_90", WGMMA_WAIT(0), "", Violation.ACCUMULATOR_IN_FLIGHT),
        (cases.causal_attention, "sm_90", line("wgmma.commit_group"), "", Violation.ACCUMULATOR_IN_FLIGHT),
        (cases.descriptor_matmul, "sm_90", WGMMA_WAIT(1), "", Violation.OPERAND_IN_FLIGHT),
        (cases.descriptor_matmul, "sm_90", MBARRIER_WAIT, "", Violation.NO_MBARRIER_WAIT),
        (cases.descriptor_matmul, "sm_90", line("bulk.wait.group"), "", Violation.UNFINISHED_STORE),
        (cases.specialised_matmul, "sm_90", WGMMA_WAIT(0), "", Violation.WRITE_AFTER_READ),
        # Fences and barriers.
        (cases.matmul, "sm_90", PROXY_FENCE, "", Violation.NO_PROXY_FENCE),
        (cases.causal_attention, "sm_90", PROXY_FENCE, "", Violation.NO_PROXY_FENCE),
        (cases.descriptor_matmul, "sm_90", PROXY_FENCE, "", Violation.NO_PROXY_FENCE),
        (cases.specialised_matmul, "sm_90", PROXY_FENCE, "", Violation.NO_PROXY_FENCE),
        (cases.matmul, "sm_90", line("wgmma.fence"), "", Violation.NO_WGMMA_FENCE),
        (cases.matmul, "gfx90a", line('fence syncscope("workgroup") release'), "", Violation.NO_RELEASE),
        (cases.causal_attention, "gfx942", line('fence syncscope("workgroup") acquire'), "", Violation.NO_ACQUIRE),
        (cases.softmax, "gfx1201", line("s.barrier.wait"), "", Violation.NO_ACQUIRE),
        # An mbarrier that expects too many bytes, or too few, or is never initialised.
        (cases.descriptor_matmul, "sm_90", r"\], 8192;", "], 8208;", Violation.DEADLOCK),
        (cases.descriptor_matmul, "sm_90", r"\], 8192;", "], 4096;", Violation.NO_MBARRIER_WAIT),
        (cases.descriptor_matmul, "sm_90", line("mbarrier.init"), "", Violation.NEVER_WRITTEN),
        (cases.specialised_matmul, "sm_90", line("mbarrier.arrive.shared"), "", Violation.DEADLOCK),
    ],
)
def test_a_missing_wait_or_fence(case, chip, old, new, violation):
    launch, _ = case(chip, SIZES[case])
    with pytest.raises(ViolationError) as error:
        launch.run(planted(launch, old, new))
    assert error.value.violation is violation


@pytest.mark.parametrize("case", [cases.matmul, cases.descriptor_matmul, cases.causal_attention])
def test_a_wrong_swizzle_in_a_matrix_descriptor(case):
    """No rule is broken by reading a tile's bytes in another order, so it is the answer that is wrong."""
    launch, check = case("sm_90", SIZES[case])
    # The top two bits of a descriptor's upper word go from 2 to 3, which is from lines of 64 bytes to lines of 32.
    launch.run(planted(launch, r"(?<=<i32 poison, i32 )-21474\d{5}", lambda word: str(int(word[0]) + 2**30)))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check()


def test_a_wrong_swizzle_in_a_tensor_map():
    launch, check = cases.specialised_matmul("sm_90", SIZES[cases.specialised_matmul])
    launch.run(planted(launch, r"(swizzle_mode[^;]*)0x3;", r"\g<1>0x0;"))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check()
