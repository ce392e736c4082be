"""Triton's code is proven on hardware, so a model is right if that code gives numpy's answer in the simulator."""

import math

import numpy as np
import pytest

from tests.simulator import triton_cases as cases
from tests.simulator.triton_launcher import Launch, probe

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


@pytest.mark.parametrize("chip", ["gfx1100", "gfx1201"])
@pytest.mark.parametrize("case", [cases.softmax, cases.matmul, cases.causal_attention])
def test_waves_of_32(case, chip):
    assert (".wmma." in passes(*case(chip, SIZES[case][0]))) == (case is not cases.softmax)


@pytest.mark.parametrize(
    ("chip", "dtype", "tile", "instruction"),
    [
        ("sm_80", "bfloat16", (32, 32, 16), "m16n8k16.row.col.f32.bf16"),
        ("sm_80", "float32", (32, 32, 16), "m16n8k8.row.col.f32.tf32"),
        ("sm_90", "bfloat16", (64, 16, 16), "m64n16k16.f32.bf16"),
        ("sm_90", "float32", (64, 32, 32), "m64n32k8.f32.tf32"),
        ("gfx90a", "float16", (16, 16, 16), "mfma.f32.16x16x16f16"),
        ("gfx90a", "bfloat16", (16, 16, 16), "mfma.f32.16x16x16bf16"),
        ("gfx90a", "float32", (16, 16, 16), "mfma.f32.16x16x4f32"),
        ("gfx90a", "float32", (32, 32, 16), "mfma.f32.32x32x2f32"),
        ("gfx942", "bfloat16", (32, 32, 16), "mfma.f32.32x32x8bf16"),
        ("gfx942", "float32", (16, 16, 16), "mfma.f32.16x16x8.xf32"),
        ("gfx942", "float32", (32, 32, 16), "mfma.f32.32x32x4.xf32"),
        ("gfx1100", "bfloat16", (32, 32, 16), "wmma.f32.16x16x16.bf16"),
        ("gfx1201", "bfloat16", (32, 32, 16), "wmma.f32.16x16x16.bf16"),
    ],
)
def test_every_other_matrix_instruction_on_odd_sizes(chip, dtype, tile, instruction):
    assert instruction in passes(*cases.matmul(chip, (67, 45, 71), dtype, tile))


@pytest.mark.parametrize(("tile", "warps"), [((64, 16, 16), 4), ((128, 128, 128), 8)])
def test_tma_with_narrow_tiles_and_with_tiles_of_several_boxes(tile, warps):
    passes(*cases.descriptor_matmul("sm_90", (130, 136, 520), tile, num_warps=warps))


def test_producer_and_consumer_warps_with_tensor_maps_of_their_own():
    llvm_ir = passes(*cases.specialised_matmul("sm_90", (144, 144, 400)))
    assert all(name in llvm_ir for name in ("setmaxnreg", "mbarrier.arrive.shared", "tensormap.replace"))


@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "gfx1201"])
def test_functions_and_scans(chip):
    x, out = np.linspace(0.01, 5, 256, dtype=np.float32), cases.unwritten(8, 256)
    Launch(probe("functions"), chip, (1,), [x, out]).run()
    exact = (np.log, np.sqrt, np.sqrt, np.reciprocal, np.vectorize(math.erf), np.floor, np.ceil, np.cumsum)
    for got, function in zip(out, exact, strict=True):
        cases.assert_close(got, function(x.astype(float)), 1e-6)


@pytest.mark.parametrize("chip", ["sm_80", "gfx942"])
def test_integer_atomics(chip):
    x, cells = np.random.default_rng(0).integers(-999, 999, (3, 128), np.int32), np.zeros(10, np.int32)
    Launch(probe("atomics"), chip, (3,), [x, cells]).run()
    assert cells[:4].tolist() == [x[:, 0::2].max(), x[:, 1::2].max(), x.min(), np.bitwise_xor.reduce(x, None)]
    assert cells[4:].tolist() == [7, 9, 3, *x.sum(1)]
