"""The pool, seen through programs whose kernels record or wait for what the threads do."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import Dimension, DType
from tests import aarch64
from tests.runtime.programs import (
    AARCH64,
    ADD,
    COPY,
    HOST,
    REVERSE,
    SINE,
    SQUARE,
    Builder,
    N,
    Source,
    adder,
    embed,
    embedder,
    embedder_inputs,
    floats,
)

needs_qemu = pytest.mark.skipif(bool(aarch64.available()), reason=str(aarch64.available()))

WAIT = """
    declare i32 @sched_yield()
    declare i64 @time(ptr)
    ; Waits for *%at to reach %goal, and returns 0, or a failed check after a minute.
    define internal i32 @wait(ptr %at, i64 %goal) {
    entry:
      %start = call i64 @time(ptr null)
      br label %look
    look:
      %value = load atomic i64, ptr %at acquire, align 8
      %reached = icmp sge i64 %value, %goal
      br i1 %reached, label %done, label %rest
    rest:
      call i32 @sched_yield()
      %now = call i64 @time(ptr null)
      %waited = sub i64 %now, %start
      %late = icmp sgt i64 %waited, 60
      br i1 %late, label %done, label %look
    done:
      %status = phi i32 [ 0, %look ], [ 3, %rest ]
      ret i32 %status
    }
"""
CLEAR = Source("clear", 2, "%at = getelementptr i64, ptr %p0, i64 %tile\nstore i64 0, ptr %at\nret i32 0")
COUNT = Source(
    "count", 2, "%at = getelementptr i64, ptr %p0, i64 %tile\natomicrmw add ptr %at, i64 1 monotonic\nret i32 0"
)


@pytest.fixture
def may_wait(monkeypatch):
    """Lets the kernels of a test call what `WAIT` needs."""
    monkeypatch.setattr("dawn_dist.stages.link.KERNEL_IMPORTS", frozenset({"sched_yield", "time"}))


def meeting(threads, each, target=HOST):
    """Each tile takes a ticket, then waits until `threads` are taken. Gives a tile's ticket and its scratch address."""
    meet = Source(
        "meet",
        3,
        f"""
        %ticket = atomicrmw add ptr %p0, i64 1 seq_cst
        %ticket.at = getelementptr [2 x i64], ptr %p1, i64 %tile, i64 0
        store i64 %ticket, ptr %ticket.at
        %scratch.at = getelementptr [2 x i64], ptr %p1, i64 %tile, i64 1
        store ptr %p2, ptr %scratch.at
        %status = call i32 @wait(ptr %p0, i64 {threads})
        ret i32 %status
        """,
        WAIT,
        tiles=threads * each,
        scratch=100,
    )
    builder = Builder(target=target)
    counter = builder.launch(CLEAR, [], builder.buffer(Space.TEMPORARY, 1, dtype=DType.I64))
    builder.launch(meet, [counter], builder.output("seen", threads * each, 2, dtype=DType.I64))
    return builder


def thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def asleep(thread):
    return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0] == "S"


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_every_tile_runs_exactly_once(threads):
    builder = Builder(Dimension("n", 4, minimum=0))
    builder.input("x", N)
    counts = builder.launch(CLEAR, [], builder.output("counts", N, dtype=DType.I64))
    for _ in range(50):
        builder.launch(COUNT, [], counts)
    program = builder.program(threads)
    for n in [*range(20), 97, 1000, 10_007] * 10:
        assert_array_equal(program(floats(n)), np.full(n, 50))


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_a_launch_sees_all_that_the_one_before_wrote(threads):
    builder = Builder(Dimension("n", 4))
    x = value = builder.input("x", N)
    turned, summed = builder.buffer(Space.TEMPORARY, N), builder.buffer(Space.TEMPORARY, N)
    for _ in range(100):
        value = builder.launch(ADD, [builder.launch(REVERSE, [value], turned), x], summed)
    builder.launch(COPY, [value], builder.output("y", N))
    program = builder.program(threads)
    for seed, n in enumerate([2, 3, 17, 64, 1001] * 20):
        x = expected = floats(n, seed=seed)
        for _ in range(100):
            expected = expected[::-1] + x
        assert_array_equal(program(x), expected)


@pytest.mark.usefixtures("may_wait")
@pytest.mark.parametrize("threads", [2, 4])
def test_threads_start_at_the_front_of_their_own_ranges_with_their_own_scratch(threads):
    tickets, scratch = meeting(threads, each=5).program(threads)().T
    firsts = np.flatnonzero(tickets < threads)
    assert firsts.tolist() == list(range(0, 5 * threads, 5))
    assert np.diff(scratch[firsts]).tolist() == [128] * (threads - 1)
    assert not (scratch % 64).any()


@pytest.mark.usefixtures("may_wait")
@pytest.mark.parametrize("stuck", [0, 10])
def test_the_rest_of_a_stuck_threads_range_is_stolen(stuck):
    stall = Source(
        "stall",
        3,
        f"""
        %ticket = atomicrmw add ptr %p0, i64 1 seq_cst
        %at = getelementptr i64, ptr %p1, i64 %tile
        store i64 %ticket, ptr %at
        %stuck = icmp eq i64 %tile, {stuck}
        %goal = select i1 %stuck, i64 %n, i64 0
        %status = call i32 @wait(ptr %p0, i64 %goal)
        ret i32 %status
        """,
        WAIT,
    )
    builder = Builder()
    counter = builder.launch(CLEAR, [], builder.buffer(Space.TEMPORARY, 1, dtype=DType.I64))
    builder.launch(stall, [counter], builder.output("tickets", 20, dtype=DType.I64))
    assert sorted(builder.program(2)()) == list(range(20))


@pytest.mark.usefixtures("may_wait")
def test_idle_workers_sleep_and_are_woken():
    before = thread_ids()
    program = meeting(3, each=1).program(3)
    workers = thread_ids() - before
    assert len(workers) == 2
    for _ in range(3):
        assert eventually(lambda: all(map(asleep, workers)))
        assert len(set(program()[:, 1])) == 3


@pytest.mark.usefixtures("may_wait")
def test_python_runs_during_a_call_and_a_caller_kept_waiting_sleeps():
    # The caller's tile waits for the worker to start the other one, which waits for Python.
    hold = Source(
        "hold",
        3,
        """
        atomicrmw add ptr %p0, i64 1 seq_cst
        %goal = add i64 %tile, 2
        %status = call i32 @wait(ptr %p0, i64 %goal)
        ret i32 %status
        """,
        WAIT,
    )
    builder = Builder()
    builder.launch(hold, [builder.input("flag", 1, dtype=DType.I64)], builder.output("nothing", 2))
    program, flag = builder.program(2), np.zeros(1, np.int64)
    with ThreadPoolExecutor(1) as executor:
        caller = executor.submit(threading.get_native_id).result()
        call = executor.submit(program, flag)
        assert eventually(lambda: flag[0] == 2 and asleep(caller))
        assert not call.done()
        program.close()  # The call in progress keeps what it needs.
        flag[0] = 3
        assert call.result().shape == (2,)


def test_python_threads_share_one_program():
    program = embedder().program(3)

    def work(seed):
        ids, x = embedder_inputs(1 + seed % 5 * 3001, seed)
        if seed % 7:
            return np.array_equal(program(ids, x), embed(ids, x))
        ids[-1] = 10
        with pytest.raises(IndexError):
            program(ids, x)
        return True

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(work, range(600)))


@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_threads_and_code_go_with_the_program(close):
    def executable_bytes():
        ranges = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if " r-xp 0" in line]
        return sum(int(end, 16) - int(start, 16) for start, end in (text.split("-") for text in ranges))

    embedder().program(1).close()
    before = thread_ids()
    program = embedder().program(4)
    workers, loaded = thread_ids() - before, executable_bytes()
    assert len(workers) == 3
    with pytest.raises(IndexError):
        program(np.array([10]), floats(1))
    if close:
        program.close()
    else:
        del program
    assert eventually(lambda: not workers & thread_ids())
    assert executable_bytes() < loaded


@pytest.mark.usefixtures("may_wait")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_workers_and_memory_of_its_own():
    meet, add, x = meeting(2, each=1).program(2), adder(1_000_000).program(2), floats(1_000_000)
    meet()
    result = add(x, x)
    if not (child := os.fork()):
        good = False
        try:
            signal.alarm(120)
            del result  # The child's next output takes this memory.
            good = len(set(meet()[:, 1])) == 2 and not add(x, -x).any()
            meet.close()
        finally:
            os._exit(0 if good else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(result, 2 * x)
    assert len(set(meet()[:, 1])) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_in_the_midst_of_another_threads_call_leaves_a_program_with_state_usable():
    program, inside, release = adder(4).program(2), threading.Event(), threading.Event()

    def held_up(*arguments):
        del program._run
        inside.set()
        release.wait(60)
        return program._run(*arguments)

    program._run = held_up
    program.state = {program.signature.inputs[-1].name: floats(4)}
    with ThreadPoolExecutor(1) as executor:
        call = executor.submit(program, floats(4))
        assert inside.wait(60)
        if not (child := os.fork()):
            good = False
            try:
                signal.alarm(20)
                program(floats(4))
                good = np.array_equal(*program.state.values(), 2 * floats(4))
            finally:
                os._exit(0 if good else 1)
        release.set()
        call.result()
    assert os.waitpid(child, 0)[1] == 0


def test_a_program_takes_as_many_threads_as_its_affinity_and_its_quota_allow(monkeypatch):
    monkeypatch.delenv("DAWN_THREADS", raising=False)
    builder, allowed, x = adder(100_000), os.sched_getaffinity(0), floats(100_000)
    before = thread_ids()
    with monkeypatch.context() as container:
        container.setattr("dawn_dist.runtime.host.cpu_quota", lambda: 1)
        rationed = builder.program(None)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        pinned = builder.program(None)
        assert (rationed.threads, pinned.threads, thread_ids() - before) == (1, 1, set())
        crowded = builder.program(8)
        assert [os.sched_getaffinity(int(worker)) for worker in thread_ids() - before] == [{min(allowed)}] * 7
        for _ in range(100):
            assert_array_equal(crowded(x, x), 2 * x)
    finally:
        os.sched_setaffinity(0, allowed)


def test_subnormal_numbers_are_not_flushed():
    builder = Builder()
    builder.launch(SQUARE, [builder.input("x", 100_000)], builder.output("y", 100_000))
    y = builder.program(2)(np.full(100_000, 2.0**-70, np.float32))
    assert (y.view(np.int32) == 1 << 9).all()


@needs_qemu
def test_an_aarch64_program_runs_and_reports_faults():
    builder, (ids, x) = embedder(AARCH64), embedder_inputs(1001)
    linked = builder.link()
    assert_array_equal(aarch64.run(linked, builder.blobs.get, [ids, x])[0], embed(ids, x))
    ids[700] = 10
    with pytest.raises(IndexError, match=r"aten\.embedding"):
        aarch64.run(linked, builder.blobs.get, [ids, x])


@needs_qemu
def test_aarch64_kernels_call_the_maths_library():
    builder = Builder(target=AARCH64)
    builder.launch(SINE, [builder.input("x", 7)], builder.output("y", 7))
    assert_allclose(aarch64.run(builder.link(), builder.blobs.get, [floats(7)])[0], np.sin(floats(7)), atol=1e-6)


@needs_qemu
@pytest.mark.usefixtures("may_wait")
def test_the_aarch64_pool_uses_both_threads():
    builder = meeting(2, each=3, target=AARCH64)
    (seen,) = aarch64.run(builder.link(), builder.blobs.get, [])
    assert np.flatnonzero(seen[:, 0] < 2).tolist() == [0, 3]
