"""One kernel on numpy arrays: its grid, its dynamic shared memory, its typed arguments and its tensor maps."""

import numpy as np
import pytest

from dawn_dist.simulator.faults import SimulatorError, Violation, ViolationError
from dawn_dist.simulator.kernels import Geometry
from dawn_dist.simulator.launch import launch
from dawn_dist.simulator.tensor_maps import TensorMap
from tests.simulator.handwritten import G, S

MAP = "ptr byval([128 x i8]) align 64 %map"


def run(parameters, body, *arguments, grid=(1, 1, 1), shared=0):
    text = f"""
        @s = external addrspace(3) global [0 x i8], align 16
        define ptx_kernel void @any_name({parameters}) {{
          {body}
          ret void
        }}
    """
    launch("k", text, "sm_90", Geometry(grid, 1, shared), arguments)


def test_blocks_know_their_place_and_scalars_keep_their_types():
    body = "".join(f"%{axis} = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.{axis}()\n" for axis in "xyz")
    body += f"""
        %depth = call i32 @llvm.nvvm.read.ptx.sreg.nctaid.z()
        %sum = add i32 %depth, %shift
        %wide = sitofp i32 %sum to float
        %value = fmul float %wide, %scale
        %place = getelementptr [3 x [2 x float]], {G} %out, i32 %z, i32 %y, i32 %x
        %old = atomicrmw fadd {G} %place, float %value monotonic
    """
    out = np.ones((5, 3, 2), np.float32)
    run(f"{G} %out, i32 %shift, float %scale", body, out, np.int32(-8), np.float32(0.5), grid=(2, 3, 5))
    assert set(out.flat) == {1 + (5 - 8) * 0.5}


def test_the_launch_sizes_shared_memory():
    body = f"store i32 0, {S} getelementptr (i8, {S} @s, i32 96)"
    run("", body, shared=100)
    with pytest.raises(ViolationError, match="offset 96 of @s, which has 99"):
        run("", body, shared=99)


def test_arrays_alias_as_they_do_on_the_host_and_stay_read_only():
    body = f"store i32 7, {G} %b\n%p = getelementptr i32, {G} %a, i32 2\n%x = load i32, {G} %p\nstore i32 %x, {G} %a"
    array = np.zeros(4, np.int32)
    run(f"{G} %a, {G} %b", body, array, array[2:])
    assert array.tolist() == [7, 0, 7, 0]
    array.flags.writeable = False
    with pytest.raises(ViolationError, match="may only read: 4 bytes at offset 8 of argument 0"):
        run(f"{G} %a, {G} %b", body, array, array[2:])


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ("i32 %n", [], "takes 1 arguments, not 0"),
        ("i32 %n", [np.int64(1)], "must be i32, not i64"),
        ("float %x", [1.0], "must be float, not a Python float"),
        (MAP, [np.zeros(128, np.uint8)], "must be a tensor map, not ptr"),
        (f"{G} %p", [np.zeros(4)[::-1]], "negative stride"),
        (MAP, [TensorMap(np.zeros((4, 9), np.float16), (4, 8))], "aligned to 16 bytes"),
        (MAP, [TensorMap(np.zeros((4, 8), np.float16), (4, 4))], "rows of 16 bytes"),
        (MAP, [TensorMap(np.zeros((4, 8), np.float16), (8,))], "the same 1 to 5 axes"),
        (MAP, [TensorMap(np.zeros((4, 8), np.float16), (4, 8), 64)], "a swizzle of 64 bytes on rows of 16"),
    ],
)
def test_wrong_arguments_are_refused(parameters, arguments, message):
    with pytest.raises(SimulatorError, match=message):
        run(parameters, "", *arguments)


@pytest.mark.parametrize("geometry", [((1, 0, 1), 1, 0), ((1, 1), 1, 0), ((1, 1, 1), 1025, 0), ((1, 1, 1), 1, 1 << 18)])
def test_a_launch_that_no_gpu_takes_is_refused(geometry):
    with pytest.raises(SimulatorError):
        Geometry(*geometry)


def box_load(corner, nbytes):
    """It copies shared memory as it lies to %out."""
    text = (
        f"mbarrier.init.shared.b64 [$0+{nbytes}], 1; mbarrier.arrive.expect_tx.shared.b64 _, [$0+{nbytes}], {nbytes};"
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cta.global.mbarrier::complete_tx::bytes"
        f" [$0], [$1, {{{', '.join(map(str, corner[::-1]))}}}], [$0+{nbytes}];"
        f".reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [$0+{nbytes}], 0;"
    )
    copy = f"call void @llvm.memcpy.p1.p3.i64({G} %out, {S} @s, i64 {nbytes}, i1 false)"
    return f'call void asm sideeffect "{text}", "r,l"({S} @s, ptr %map)\n{copy}'


def test_tma_fills_with_zeros_on_every_side():
    tensor, out = np.arange(1, 121, dtype=np.int32).reshape(3, 5, 8)[..., :6], np.ones((4, 3, 12), np.int32)
    body = box_load((-1, 3, -4), out.nbytes)
    run(f"{MAP}, {G} %out", body, TensorMap(tensor, out.shape), out, shared=out.nbytes + 8)
    assert np.array_equal(out, np.pad(tensor, 9)[8:12, 12:15, 5:17])


@pytest.mark.parametrize(("corner", "violation"), [((0, 1), Violation.MISALIGNED), ((0,), Violation.WRONG_TENSOR_MAP)])
def test_a_box_starts_on_16_bytes_and_has_its_maps_rank(corner, violation):
    tensor = np.zeros((2, 8), np.int32)
    with pytest.raises(ViolationError) as error:
        run(f"{MAP}, {G} %out", box_load(corner, 64), TensorMap(tensor, (2, 8)), tensor.copy(), shared=72)
    assert error.value.violation is violation


@pytest.mark.parametrize(("pending", "violation"), [(0, None), (1, Violation.SOURCE_IN_FLIGHT)])
def test_a_tma_stores_source_is_free_only_after_the_wait(pending, violation):
    body = f"""
        store <4 x i32> splat (i32 5), {S} @s
        call void @llvm.nvvm.fence.proxy.async.shared_cta()
        call void asm sideeffect "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [$1, {{4}}], [$0];", "r,l"(
            {S} @s, ptr %map)
        call void @llvm.nvvm.cp.async.bulk.commit.group()
        call void @llvm.nvvm.cp.async.bulk.wait.group.read(i32 {pending})
        store i32 6, {S} @s
    """
    array = np.zeros(8, np.int32)
    if violation:
        with pytest.raises(ViolationError) as error:
            run(MAP, body, TensorMap(array[:7], (4,)), shared=16)
        assert error.value.violation is violation
    else:
        run(MAP, body, TensorMap(array[:7], (4,)), shared=16)
        assert array.tolist() == [0, 0, 0, 0, 5, 5, 5, 0]


@pytest.mark.parametrize(
    ("kind", "literal", "bits"),
    [
        ("float", "f0x3FB8AA3B", 0x3FB8AA3B),
        ("float", "1.000000e-01", 0x3DCCCCCD),
        ("float", "-inf", 0xFF800000),
        ("float", "+qnan", 0x7FC00000),
        ("float", "-nan(0x3FFFFF)", 0xFFFFFFFF),
        ("half", "6.550400e+04", 0x7BFF),
        ("half", "+snan(0x1)", 0x7C01),
        ("bfloat", "1.000980e-01", 0x3DCD),
        ("double", "+inf", 0x7FF << 52),
    ],
)
def test_the_literals_of_a_newer_llvm(kind, literal, bits):
    out = np.zeros(1, np.uint64)
    run(f"{G} %out", f"store {kind} {literal}, {G} %out", out)
    assert out[0] == bits
