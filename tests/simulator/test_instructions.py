"""Each modelled instruction gives what its manual says. Layouts are spelt here as reshapes, not as formulas."""

import numpy as np
import pytest
import torch

from tests.simulator.handwritten import CUDA, ROCM, G, S, run

vendors = pytest.mark.parametrize("triple", [CUDA, ROCM])
RANDOM = np.random.default_rng(0)


def words(count):
    return np.arange(count, dtype=np.int32)


def narrow(matrix, kind):
    """The bits of small whole numbers in a 16-bit type."""
    return torch.tensor(matrix).to(torch.float16 if kind == "f16" else torch.bfloat16).view(torch.int16).numpy()


@vendors
def test_threads_trade_values_through_shared_memory(triple):
    body = """
        %first = mul i32 %b, 128
        %i = add i32 %first, %t
        %x = load i32, %p0[i32 %i]
        store i32 %x, @s[i32 %t]
        BARRIER
        %mirror = sub i32 127, %t
        %y = load i32, @s[i32 %mirror]
        store i32 %y, %p0[i32 %i]
    """
    (got,) = run(triple, body, words(384), threads=128, blocks=3)
    assert np.array_equal(got, words(384).reshape(3, 128)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("flip", "limits", "source"),
    [
        (5, 31, lambda t: t ^ 5),
        # In segments of 8, a lane may read an earlier segment but not a later one.
        (8, 24 << 8 | 31, lambda t: t & ~8),
    ],
)
def test_butterfly_shuffle(flip, limits, source):
    body = f"""
        %x = load float, %p0[float %t]
        %y = call float @llvm.nvvm.shfl.sync.bfly.f32(i32 -1, float %x, i32 {flip}, i32 {limits})
        store float %y, %p0[float %t]
    """
    assert np.array_equal(run(CUDA, body, words(64).astype(np.float32))[0], source(words(64)))


def test_bpermute_takes_byte_addresses_within_a_wave():
    body = """
        %address = load i32, %p0[i32 %t]
        %y = call i32 @llvm.amdgcn.ds.bpermute(i32 %address, i32 %t)
        store i32 %y, %p0[i32 %t]
    """
    lanes = RANDOM.integers(0, 128, 128, np.int32)
    assert np.array_equal(run(ROCM, body, 4 * lanes, threads=128)[0], lanes % 64 + words(128) // 64 * 64)


@pytest.mark.parametrize(
    "form", ["ca.shared.global.4", "ca.shared.global.8", "ca.shared.global.16", "cg.shared.global.16"]
)
@pytest.mark.parametrize("given", [None, 0, 3])
def test_asynchronous_copy_fills_up_with_zeros(form, given):
    size = int(form.rpartition(".")[2])
    kind = f"<{size} x i8>"
    # With a size of 0 the source is never read, wherever it points.
    source = f"%p0[{kind} {'100000' if given == 0 else '%t'}]"
    body = f"""
        call void @llvm.nvvm.cp.async.{form}{"" if given is None else ".s"}(
            @s[{kind} %t], {source}{"" if given is None else f", i32 {given}"})
        call void @llvm.nvvm.cp.async.commit.group()
        call void @llvm.nvvm.cp.async.wait.group(i32 0)
        %x = load {kind}, @s[{kind} %t]
        store {kind} %x, %p1[{kind} %t]
    """.replace("(\n", "(")
    data = RANDOM.integers(1, 255, (64, size), np.uint8)
    expected = np.where(np.arange(size) < (size if given is None else given), data, 0)
    assert np.array_equal(run(CUDA, body, data, ~data)[1], expected)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(count, transposed):
    kind = "i32" if count == 1 else f"{{ {', '.join(['i32'] * count)} }}"
    name = f"@llvm.nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16.p3"
    body = f"""
        %row = load <8 x i16>, %p0[<8 x i16> %t]
        store <8 x i16> %row, @s[<8 x i16> %t]
        BARRIER
        %backwards = sub i32 31, %t
        %all = call {kind} {name}(@s[<8 x i16> %backwards])
    """
    for m in range(count):
        body += f"""
            %word{m} = {"bitcast i32 %all to i32" if count == 1 else f"extractvalue {kind} %all, {m}"}
            %i{m} = add i32 %t, {32 * m}
            store i32 %word{m}, %p1[i32 %i{m}]
        """
    rows = np.arange(256, dtype=np.int16).reshape(32, 8)
    matrices = rows[::-1].reshape(4, 8, 8)[:count]
    _, got = run(CUDA, body, rows, np.zeros_like(matrices), threads=32)
    # The lanes' registers, end to end, hold a matrix in row-major order.
    assert np.array_equal(got, matrices.transpose(0, 2, 1) if transposed else matrices)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_mma(kind):
    register, name = ("<2 x half>", "f32.f32") if kind == "f16" else ("i32", "bf16")
    body = ""
    for r in range(6):
        body += f"%i{r} = add i32 %t, {32 * r}\n%r{r} = load {register}, %p0[i32 %i{r}]\n"
    body += "%c = load <4 x float>, %p1[<4 x float> %t]\n"
    body += "".join(f"%c{e} = extractelement <4 x float> %c, i32 {e}\n" for e in range(4))
    operands = [*(f"{register} %r{r}" for r in range(6)), *(f"float %c{e}" for e in range(4))]
    body += (
        f"%d = call {{ float, float, float, float }} @llvm.nvvm.mma.m16n8k16.row.col.{name}({', '.join(operands)})\n"
    )
    body += "%first = mul i32 %t, 4\n"
    for e in range(4):
        body += f"%d{e} = extractvalue {{ float, float, float, float }} %d, {e}\n%j{e} = add i32 %first, {e}\n"
        body += f"store float %d{e}, %p1[float %j{e}]\n"

    def by_lane(matrix):
        return matrix.reshape(2, 32, 2).transpose(1, 0, 2).astype(np.float32)

    a, b, c = (RANDOM.integers(-9, 9, shape) for shape in ((16, 16), (16, 8), (16, 8)))
    # Each register of the warp is an 8 by 8 quarter, and B's are column-major.
    registers = np.stack([a[:8, :8], a[8:, :8], a[:8, 8:], a[8:, 8:], b[:8].T, b[8:].T])
    assert np.array_equal(run(CUDA, body, narrow(registers, kind), by_lane(c), threads=32)[1], by_lane(a @ b + c))


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_mfma(kind):
    register, name = ("<4 x half>", "f16") if kind == "f16" else ("<4 x i16>", "bf16.1k")
    body = f"""
        %x = load {register}, %p0[{register} %t]
        %y = load {register}, %p1[{register} %t]
        %c = load <4 x float>, %p2[<4 x float> %t]
        %d = call <4 x float> @llvm.amdgcn.mfma.f32.16x16x16{name}(
            {register} %x, {register} %y, <4 x float> %c, i32 0, i32 0, i32 0)
        store <4 x float> %d, %p2[<4 x float> %t]
    """

    def by_lane(matrix):
        """Sixteen lanes hold four rows, a column each."""
        return matrix.reshape(4, 4, 16).transpose(0, 2, 1).astype(np.float32)

    a, b, c = RANDOM.integers(-9, 9, (3, 16, 16))
    got = run(ROCM, body, narrow(by_lane(a.T), kind), narrow(by_lane(b), kind), by_lane(c))[2]
    assert np.array_equal(got, by_lane(a @ b + c))


@pytest.mark.parametrize(("chip", "kept"), [("gfx90a", 2.0**-14), ("gfx942", 2.0**-14 + 2.0**-15)])
def test_only_the_mi200_reads_a_subnormal_half_as_zero(chip, kept):
    body = """
        %x = load <4 x half>, %p0[i8 0]
        %d = call <4 x float> @llvm.amdgcn.mfma.f32.16x16x16f16(
            <4 x half> %x, <4 x half> splat (half 1.0), <4 x float> zeroinitializer, i32 0, i32 0, i32 0)
        store <4 x float> %d, %p1[<4 x float> %t]
    """
    halves = np.array([2.0**-14, 2.0**-15, 0, 0], np.float16)
    assert set(run(ROCM, body, halves, np.zeros(256, np.float32), chip=chip)[1]) == {4 * kept}


@vendors
def test_masked_accesses_touch_only_their_lanes(triple):
    body = f"""
        %steps = call <4 x i32> @llvm.stepvector.v4i32()
        %mask = icmp ult <4 x i32> %steps, splat (i32 3)
        %x = call <4 x i32> @llvm.masked.load.v4i32.p1({G} align 4 %p0, <4 x i1> %mask, <4 x i32> splat (i32 99))
        %places = getelementptr i32, {G} %p1, <4 x i32> %x
        %y = call <4 x i32> @llvm.masked.gather.v4i32.v4p1(<4 x {G}> align 4 %places, <4 x i1> %mask, <4 x i32> %x)
        call void @llvm.masked.store.v4i32.p1(<4 x i32> %y, {G} align 16 %p0, <4 x i1> %mask)
        call void @llvm.masked.scatter.v4i32.v4p1(<4 x i32> %steps, <4 x {G}> align 4 %places, <4 x i1> %mask)
    """
    picked, table = run(triple, body, np.array([4, 0, 2], np.int32), words(5) + 10, threads=1)
    assert (picked.tolist(), table.tolist()) == ([14, 10, 12], [1, 11, 2, 13, 0])


@vendors
def test_tables_private_arrays_and_bulk_copies(triple):
    private, suffix = ("ptr", "p0") if triple == CUDA else ("ptr addrspace(5)", "p5")
    body = f"""
        %own = alloca [4 x i32], align 4{", addrspace(5)" * (triple == ROCM)}
        call void @llvm.memset.{suffix}.i64({private} align 4 %own, i8 0, i64 16, i1 false)
        call void @llvm.memcpy.{suffix}.p4.i32({private} align 4 %own, ptr addrspace(4) @table, i32 8, i1 false)
        %last = getelementptr i32, {private} %own, i32 3
        store i32 %t, {private} %last
        BARRIER
        %x = load <4 x i32>, {private} %own, align 4
        store <4 x i32> %x, %p0[<4 x i32> %t]
    """
    head = "@table = private unnamed_addr addrspace(4) constant [2 x i32] [i32 7, i32 8], align 4"
    (got,) = run(triple, body, np.ones((64, 4), np.int32), head=head)
    assert got.tolist() == [[7, 8, 0, t] for t in range(64)]


def test_a_generic_pointer_reaches_shared_memory():
    body = f"""
        store i32 5, ptr addrspacecast ({S} getelementptr (i8, {S} @s, i32 8) to ptr)
        %x = load i32, @s[i32 2]
        store i32 %x, {G} %p0
    """
    assert run(CUDA, body, words(1), threads=1)[0] == 5


@pytest.mark.parametrize(("kind", "dtype"), [("half", torch.float16), ("bfloat", torch.bfloat16)])
def test_floats_are_rounded_to_nearest_even(kind, dtype):
    body = f"""
        %x = load <4 x float>, %p0[<4 x float> %t]
        %y = fptrunc <4 x float> %x to <4 x {kind}>
        %z = fpext <4 x {kind}> %y to <4 x float>
        store <4 x float> %z, %p0[<4 x float> %t]
    """
    values = RANDOM.integers(0, 1 << 32, 4096, np.uint32).view(np.float32)
    values[:8] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11, np.inf, 3.4e38, 1e-39, 65520
    (got,) = run(CUDA, body, values, threads=1024)
    assert np.array_equal(got, torch.from_numpy(values).to(dtype).float().numpy(), equal_nan=True)


@pytest.mark.parametrize(("kind", "step"), [("half", 2.0**-10), ("bfloat", 2.0**-7)])
def test_a_double_is_rounded_once(kind, step):
    body = f"""
        %x = load double, %p0[double %t]
        %y = fptrunc double %x to {kind}
        %z = fpext {kind} %y to double
        store double %z, %p0[double %t]
    """
    (got,) = run(ROCM, body, 1 + step / 2 + np.array([-(2.0**-40), 0, 2.0**-40]), threads=3)
    assert got.tolist() == [1, 1, 1 + step]


@pytest.mark.parametrize(
    ("control", "source"),
    [
        (0b00_01_10_11, lambda rows: rows.reshape(16, 4)[:, ::-1]),
        (0x103, lambda rows: np.pad(rows[:, 3:], ((0, 0), (0, 3)), constant_values=-1)),
        (0x113, lambda rows: np.pad(rows[:, :-3], ((0, 0), (3, 0)), constant_values=-1)),
        (0x123, lambda rows: np.roll(rows, 3, 1)),
        (0x140, lambda rows: rows[:, ::-1]),
        (0x141, lambda rows: rows.reshape(8, 8)[:, ::-1]),
        (0x142, lambda _: np.repeat([-1, 15, 31, 47], 16)),
        (0x143, lambda _: np.repeat([-1, 31], 32)),
        (0x155, lambda rows: rows[:, 5].repeat(16)),
    ],
)
def test_dpp(control, source):
    body = f"""
        %y = call i32 @llvm.amdgcn.update.dpp.i32(i32 -1, i32 %t, i32 {control}, i32 15, i32 13, i1 false)
        store i32 %y, %p0[i32 %t]
    """
    expected = source(words(64).reshape(4, 16)).reshape(4, 4, 4).copy()
    expected[:, 1] = -1
    assert np.array_equal(run(ROCM, body, words(64))[0], expected.ravel())


@pytest.mark.parametrize(
    ("triple", "call", "expected"),
    [
        (CUDA, "nvvm.prmt(i32 u0x83828110, i32 u0x17161514, i32 u0x8970)", 0x00FF1710),
        (ROCM, "amdgcn.perm(i32 u0x17161514, i32 u0x83828110, i32 u0x0C0D0700)", 0x00FF1710),
        (ROCM, "amdgcn.perm(i32 u0x17161514, i32 u0x83828110, i32 u0x0B0A0908)", 0x0000FFFF),
    ],
)
def test_byte_permutations(triple, call, expected):
    assert run(triple, f"%y = call i32 @llvm.{call}\nstore i32 %y, {G} %p0", words(1), threads=1)[0] == expected


def test_a_buffer_ends_word_by_word():
    body = f"""
        %r = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1({G} %p0, i16 0, i64 12, i32 u0x27000)
        %x = call <4 x i32> @llvm.amdgcn.raw.ptr.buffer.load.v4i32(ptr addrspace(8) %r, i32 4, i32 0, i32 0)
        store <4 x i32> %x, {G} %p1
        %nines = bitcast i64 u0x900000009 to <2 x i32>
        call void @llvm.amdgcn.raw.ptr.buffer.store.v2i32(<2 x i32> %nines, ptr addrspace(8) %r, i32 8, i32 0, i32 0)
        %y = call i32 @llvm.amdgcn.raw.ptr.buffer.atomic.add.i32(i32 5, ptr addrspace(8) %r, i32 12, i32 0, i32 0)
    """
    buffer, loaded = run(ROCM, body, words(5) + 1, words(4), threads=1)
    assert (buffer.tolist(), loaded.tolist()) == ([1, 2, 9, 4, 5], [2, 3, 0, 0])


def test_nvidias_atomic_addition_flushes_subnormal_numbers():
    body = f'call void asm sideeffect "red.global.add.f32 [$0], 0f00400000;", "l"({G} %p0)'
    assert run(CUDA, body, np.float32([2.0**-126]), threads=1)[0] == 2.0**-126


def test_inline_ptx_packs_registers_and_skips_what_is_predicated_off():
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; @!$2 mov.b32 $0, {b, a}; }"
    body = f"""
        %odd = trunc i32 %t to i1
        %y = call i32 asm "{text}", "=r,r,b,0"(i32 u0x10002, i1 %odd, i32 7)
        store i32 %y, %p0[i32 %t]
    """
    assert run(CUDA, body, words(2), threads=2)[0].tolist() == [0x20001, 7]


@pytest.mark.parametrize(
    ("triple", "call", "source"),
    [
        # In segments of 8.
        (CUDA, f"nvvm.shfl.sync.idx.i32(i32 -1, i32 %t, i32 11, i32 {24 << 8 | 31})", lambda t: t // 8 * 8 + 3),
        (CUDA, f"nvvm.shfl.sync.up.i32(i32 -1, i32 %t, i32 2, i32 {24 << 8})", lambda t: t - 2 * (t % 8 >= 2)),
        (ROCM, f"amdgcn.ds.swizzle(i32 %t, i32 {16 << 10 | 1 << 5 | 29})", lambda t: (t & ~2 | 1) ^ 16),
    ],
)
def test_other_shuffles(triple, call, source):
    got = run(triple, f"%y = call i32 @llvm.{call}\nstore i32 %y, %p0[i32 %t]", words(64))[0]
    assert np.array_equal(got, source(words(64)))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix(count, transposed):
    body = "".join(f"%i{m} = add i32 %t, {32 * m}\n%word{m} = load i32, %p0[i32 %i{m}]\n" for m in range(count))
    name = f"@llvm.nvvm.stmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16.p3"
    body += f"""
        call void {name}(@s[<8 x i16> %t], {", ".join(f"i32 %word{m}" for m in range(count))})
        BARRIER
        call void @llvm.memcpy.p1.p3.i64({G} %p0, {S} @s, i64 {128 * count}, i1 false)
    """
    matrices = np.arange(64 * count, dtype=np.int16).reshape(count, 8, 8)
    assert np.array_equal(run(CUDA, body, matrices, threads=32)[0], matrices.mT if transposed else matrices)


@pytest.mark.parametrize(
    ("name", "kind", "reduce"),
    [
        ("max", np.int32, np.maximum),
        ("umin", np.uint32, np.minimum),
        ("umax", np.uint32, np.maximum),
        ("and", np.int32, np.bitwise_and),
        ("or", np.int32, np.bitwise_or),
    ],
)
def test_warp_reductions(name, kind, reduce):
    body = f"""
        %x = load i32, %p0[i32 %t]
        %y = call i32 @llvm.nvvm.redux.sync.{name}(i32 %x, i32 -1)
        store i32 %y, %p0[i32 %t]
    """
    values = (RANDOM.integers(-99, 99, (2, 32)) << 8 | 5).astype(kind)
    assert np.array_equal(run(CUDA, body, values)[0], reduce.reduce(values, 1, keepdims=True).repeat(32, 1))


def test_a_wave_trades_values_across_its_own_barrier():
    body = """
        store i32 %t, @s[i32 %t]
        call void @llvm.amdgcn.wave.barrier()
        %mirror = xor i32 %t, 63
        %y = load i32, @s[i32 %mirror]
        store i32 %y, %p0[i32 %t]
    """
    assert np.array_equal(run(ROCM, body, words(128), threads=128)[0], words(128) ^ 63)
