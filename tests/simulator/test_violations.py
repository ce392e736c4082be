"""What a GPU leaves undefined ends the launch with an error that says what happened, and where."""

import numpy as np
import pytest

from dawn_dist.runtime.gpu.driver import Node
from dawn_dist.simulator.device import Simulator
from dawn_dist.simulator.faults import SimulatorError, Violation, ViolationError
from tests.simulator.handwritten import CUDA, ROCM, G, S, module, run

vendors = pytest.mark.parametrize("triple", [CUDA, ROCM])

OWN, NEXT, BEFORE = "@s[i32 %t]", "@s[i32 %next]", "@s[i32 %before]"
NEIGHBOURS = "%up = add i32 %t, 1\n%next = urem i32 %up, 128\n%down = add i32 %t, 127\n%before = urem i32 %down, 128\n"
COPY = "call void @llvm.nvvm.cp.async.ca.shared.global.4({}, %p0[i32 %t])\n".format
COMMIT = "call void @llvm.nvvm.cp.async.commit.group()\n"
WAIT = "call void @llvm.nvvm.cp.async.wait.group(i32 {})\n".format
SHUFFLES = {
    CUDA: "%y = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %t, i32 1, i32 31)",
    ROCM: "%y = call i32 @llvm.amdgcn.ds.bpermute(i32 0, i32 %t)",
}


def launch(triple, body, threads=128, **options):
    return run(triple, NEIGHBOURS + body, np.arange(128, dtype=np.int32), threads=threads, **options)[0]


def caught(triple, body, **options):
    with pytest.raises(ViolationError) as error:
        launch(triple, body, **options)
    return error.value


def only_if(condition, code):
    return f"%if = {condition}\nbr i1 %if, label %then, label %after\nthen:\n{code}\nbr label %after\nafter:\n"


@vendors
def test_an_error_names_the_kernel_block_thread_and_position(triple):
    error = caught(triple, "%i = add i32 %t, %b\n%x = load i32, %p0[i32 %i], align 4, !dbg !7", blocks=3)
    assert (error.violation, error.block, error.thread, error.position) == (Violation.OUT_OF_BOUNDS, 1, 127, 7)
    assert str(error).startswith(
        "kernel k, block 1, thread 127: an access is out of bounds: 4 bytes at offset 512 of an allocation,"
        " which has 512; at position 7, `%x = load i32, "
    )


@vendors
@pytest.mark.parametrize(
    ("body", "violation"),
    [
        ("store i32 0, %p0[i32 -1]", Violation.OUT_OF_BOUNDS),
        ("store i32 0, %p0[i32 2000000000]", Violation.OUT_OF_BOUNDS),
        (f"store i32 0, {G} null", Violation.OUT_OF_BOUNDS),
        (f"store i32 0, {G} inttoptr (i64 -8 to {G})", Violation.OUT_OF_BOUNDS),
        ("%x = load <2 x i32>, %p0[i32 127], align 4", Violation.OUT_OF_BOUNDS),
        ("store i32 0, @s[i32 256]", Violation.OUT_OF_BOUNDS),
        ("%x = load i32, @s[i32 -1]", Violation.OUT_OF_BOUNDS),
        ("call void @llvm.memset.p1.i64(%p0[i32 0], i8 0, i64 513, i1 false)", Violation.OUT_OF_BOUNDS),
        (
            "call void @llvm.masked.store.v2i32.p1(<2 x i32> splat (i32 1), %p0[i32 127], <2 x i1> <i1 0, i1 1>)",
            Violation.OUT_OF_BOUNDS,
        ),
        ("%x = load <4 x i32>, %p0[i32 2], align 16", Violation.MISALIGNED),
        # @s is declared with an alignment of 16.
        (f"store <8 x i32> zeroinitializer, {S} @s, align 32", Violation.MISALIGNED),
        (
            f"%q = getelementptr i32, {G} %p0, i32 1\n"
            f"%x = call <2 x i32> @llvm.masked.load.v2i32.p1({G} align 8 %q, <2 x i1> <i1 0, i1 1>, <2 x i32> poison)",
            Violation.MISALIGNED,
        ),
        (f"store i32 0, {G} addrspacecast ({S} @s to {G})", Violation.WRONG_SPACE),
        (f"%x = load i32, {OWN}", Violation.NEVER_WRITTEN),
        (f"store i16 0, {OWN}\nBARRIER\n%x = load i32, {OWN}", Violation.NEVER_WRITTEN),
        ("%x = udiv i32 1, %t", Violation.UNDEFINED_DIVISION),
        ("%x = srem <2 x i8> <i8 1, i8 -128>, splat (i8 -1)", Violation.UNDEFINED_DIVISION),
        ("call void @llvm.trap()", Violation.TRAP),
    ],
)
def test_a_wrong_instruction(triple, body, violation):
    assert caught(triple, body).violation is violation


def test_a_constant_cannot_be_written():
    head = "@table = private addrspace(4) constant [2 x i32] [i32 7, i32 8]"
    assert caught(ROCM, "store i32 0, ptr addrspace(4) @table", head=head).violation is Violation.READ_ONLY


def test_a_block_inherits_no_shared_memory():
    error = caught(CUDA, only_if("icmp eq i32 %b, 0", f"store i32 0, {OWN}") + f"%x = load i32, {OWN}", blocks=2)
    assert (error.violation, error.block) == (Violation.NEVER_WRITTEN, 1)


@vendors
@pytest.mark.parametrize("theirs", [NEXT, BEFORE])
@pytest.mark.parametrize(
    "steps",
    [
        ("store i32 1, {own}", "%x = load i32, {theirs}"),
        ("%x = load i32, {theirs}", "store i32 1, {own}"),
        ("store i32 1, {own}", "store i32 2, {theirs}"),
    ],
)
def test_a_race_is_caught_whichever_thread_runs_first(triple, theirs, steps):
    first, second = (step.format(own=OWN, theirs=theirs) for step in steps)
    launch(triple, f"store i32 0, {OWN}\nBARRIER\n{first}\nBARRIER\n{second}")
    assert "a race on shared memory" in str(caught(triple, f"store i32 0, {OWN}\nBARRIER\n{first}\n{second}"))


@vendors
def test_the_last_of_several_readers_may_not_write(triple):
    body = "store i32 0, @s[i32 0]\nBARRIER\n%x = load i32, @s[i32 0]\n"
    error = caught(triple, body + only_if("icmp eq i32 %t, 127", "store i32 1, @s[i32 0]"))
    assert error.violation is Violation.WRITE_AFTER_READ


@vendors
def test_neighbouring_bytes_and_equal_writes_do_not_race(triple):
    body = """
        store i8 3, @s[i8 %t]
        %own = load i8, @s[i8 %t]
        store i32 9, @s[i32 200]
        BARRIER
        %x = load i32, @s[i32 200]
        store i32 %x, %p0[i32 %t]
    """
    assert set(launch(triple, body)) == {9}


@pytest.mark.parametrize(
    ("dropped", "violation"), [("release", Violation.NO_RELEASE), ("acquire", Violation.NO_ACQUIRE)]
)
def test_amds_barrier_needs_its_fences(dropped, violation):
    fence = {
        side: f'fence syncscope("{"wavefront" if side == dropped else "workgroup"}") {side}'
        for side in ("release", "acquire")
    }
    body = f"store i32 0, {OWN}\n{fence['release']}\ncall void @llvm.amdgcn.s.barrier()\n{fence['acquire']}\n"
    assert caught(ROCM, body + f"%x = load i32, {NEXT}").violation is violation


@pytest.mark.parametrize(
    ("between", "violation"),
    [
        (COMMIT + "BARRIER\n", Violation.READ_IN_FLIGHT),
        (WAIT(0) + "BARRIER\n", Violation.READ_IN_FLIGHT),
        (COMMIT + WAIT(1) + "BARRIER\n", Violation.READ_IN_FLIGHT),
        (COMMIT + "BARRIER\n" + WAIT(0), Violation.READ_IN_FLIGHT),
        (COPY(OWN), Violation.WRITE_IN_FLIGHT),
        (COMMIT + WAIT(0) + "BARRIER\n", None),
        (COMMIT + COMMIT + WAIT(1) + "BARRIER\n", None),
        ("call void @llvm.nvvm.cp.async.wait.all()\nBARRIER\n", None),
    ],
)
def test_a_copy_needs_a_commit_a_wait_and_then_a_barrier(between, violation):
    body = f"{COPY(OWN)}{between}%x = load i32, {NEXT}\nstore i32 %x, %p0[i32 %t]"
    if violation:
        assert caught(CUDA, body).violation is violation
    else:
        assert np.array_equal(launch(CUDA, body), np.roll(np.arange(128), -1))


def test_a_wait_shows_a_copy_only_to_its_own_thread():
    body = COPY(OWN) + COMMIT + WAIT(0) + only_if("icmp eq i32 %t, 127", f"%x = load i32, {BEFORE}")
    error = caught(CUDA, body)
    assert error.violation is Violation.READ_AFTER_WRITE
    assert "what thread 126 wrote" in str(error)


@vendors
@pytest.mark.parametrize("limit", [3, 64])
def test_every_thread_must_reach_a_barrier(triple, limit):
    error = caught(triple, only_if(f"icmp uge i32 %t, {limit}", "BARRIER"))
    assert (error.violation, error.thread) == (Violation.DIVERGENCE, limit)
    assert "thread 0 has ended" in str(error)


@vendors
def test_threads_must_reach_the_same_barrier(triple):
    body = "%if = icmp ult i32 %t, 64\nbr i1 %if, label %one, label %two\none:\nBARRIER\nret void\ntwo:\nBARRIER"
    assert "thread 64 waits at" in str(caught(triple, body))


@vendors
def test_a_warp_wide_instruction_needs_its_whole_warp(triple):
    launch(triple, only_if("icmp ult i32 %t, 64", SHUFFLES[triple]))
    assert caught(triple, only_if("icmp ult i32 %t, 65", SHUFFLES[triple])).violation is Violation.DIVERGENCE
    assert caught(triple, SHUFFLES[triple], threads=80).violation is Violation.PARTIAL_WARP


@pytest.mark.parametrize(
    ("triple", "body", "named"),
    [
        (CUDA, "%x = call i32 @llvm.nvvm.read.ptx.sreg.tid.y()", "@llvm.nvvm.read.ptx.sreg.tid.y"),
        (ROCM, "%x = call float @llvm.amdgcn.rcp.f32(float 1.0)", "@llvm.amdgcn.rcp.f32"),
        (CUDA, "%x = call float @__nv_expf(float 1.0)", "@__nv_expf"),
        (CUDA, 'call void asm sideeffect "exit;", ""()', "the PTX instruction exit"),
        (CUDA, '%x = call i32 asm "mov.u32 $0, %clock;", "=r"()', "the PTX operand `%clock`"),
        (CUDA, 'call void asm sideeffect "bra on; on:", ""()', "a forward branch"),
        (ROCM, 'call void asm sideeffect "s_nop 0", ""()', "inline assembly other than PTX"),
        (CUDA, f"%x = atomicrmw add {S} @s, i32 1 monotonic", "an atomic outside global memory"),
        (CUDA, "%x = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 3, i32 0, i32 1, i32 31)", "this value of operand 1"),
    ],
)
def test_what_is_not_modelled_is_refused(triple, body, named):
    error = caught(triple, body + ", !dbg !7", head="declare float @__nv_expf(float)")
    assert f"does not model {named}" in str(error)
    assert error.position == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [("nonsense", "is not valid"), (module(CUDA, "", 0).replace(CUDA, "x86_64-linux"), "runs NVPTX and AMDGCN")],
)
def test_only_a_gpus_llvm_ir_is_taken(text, message):
    with pytest.raises(SimulatorError, match=message):
        Simulator({"k": text}).load("k", b"")


def test_memory_is_poison_when_fresh_and_gone_when_freed():
    device = Simulator({"k": module(CUDA, "store i32 0, %p0[i32 0]", 1)})
    address, got = device.allocate(8), np.zeros(2, np.float32)
    device.download(got, address)
    assert address % 256 == 0
    assert np.isnan(got).all()
    with pytest.raises(SimulatorError, match="8 bytes at offset 4"):
        device.upload(address + 4, got)
    device.free(address)
    device.allocate(8)
    with pytest.raises(ViolationError, match="nothing is allocated"):
        device.launch(device.load("k", b""), 1, 1, [address])


def test_a_graph_runs_only_when_replayed():
    device = Simulator(
        {"k": module(CUDA, "%x = load i32, %p0[i32 0]\n%y = add i32 %x, 1\nstore i32 %y, %p0[i32 0]", 1)}
    )
    counter, function, got = device.allocate(4), device.load("k", b""), np.zeros(1, np.int32)
    device.zero(counter, 4)
    graph = device.build_graph([Node(function, 1, 1, [counter])])
    for _ in range(3):
        device.replay(graph)
    device.download(got, counter)
    assert got == 3


def test_only_a_whole_launch_knows_its_size():
    sizes = "%n = call i32 @llvm.nvvm.read.ptx.sreg.nctaid.x()\n%m = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()\n"
    body = sizes + "%all = mul i32 %n, %m\nstore i32 %all, %p0[i32 0]"
    assert launch(CUDA, body, blocks=3)[0] == 3 * 128
    device = Simulator({"k": module(CUDA, body, 1)})
    with pytest.raises(SimulatorError, match="can only be launched whole"):
        device.launch_blocks(device.load("k", b""), [0], 1, [device.allocate(4)])
