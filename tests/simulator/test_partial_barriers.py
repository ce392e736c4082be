"""A barrier for part of a block orders the threads that take part, and no others."""

import numpy as np
import pytest

from dawn_dist.simulator.faults import Violation, ViolationError
from tests.simulator.handwritten import CUDA, S, run

FULL, EMPTY = "@s[i64 100]", "@s[i64 101]"


def ptx(text, *operands):
    return f'call void asm sideeffect "{text}", "{",".join("r" * len(operands))}"({", ".join(operands)})\n'


def init(mbarrier, count=32):
    return ptx(f"mbarrier.init.shared.b64 [$0], {count};", mbarrier)


def arrive(mbarrier):
    return ptx("mbarrier.arrive.shared.b64 _, [$0];", mbarrier)


def wait(mbarrier, parity=0):
    loop = f"{{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$0], {parity}; @!p bra again; }}"
    return ptx(loop, mbarrier)


def named(threads):
    return f"call void @llvm.nvvm.barrier.cta.sync.aligned.count(i32 1, i32 {threads})\n"


def write(value):
    return f"store i32 {value}, @s[i32 %lane]\n"


READ = "%x = load i32, @s[i32 %other]\nstore i32 %x, %p0[i32 %lane]\n"
WARP_SYNC = "call void @llvm.nvvm.bar.warp.sync(i32 -1)\n"


def launch(*warps):
    """Each warp runs its own code, after the mbarriers are set up."""
    body = "%lane = and i32 %t, 31\n%other = xor i32 %lane, 1\n%warp = lshr i32 %t, 5\n"
    body += f"{init(FULL)}{init(EMPTY)}{write(0)}BARRIER\n"
    body += f"switch i32 %warp, label %end [ {' '.join(f'i32 {n}, label %w{n}' for n in range(len(warps)))} ]\n"
    body += "".join(f"w{n}:\n{code}br label %end\n" for n, code in enumerate(warps)) + "end:"
    return run(CUDA, body, np.zeros(32, np.int32), threads=32 * len(warps))[0]


either_first = pytest.mark.parametrize("order", [1, -1])


@either_first
@pytest.mark.parametrize(
    "warps",
    [
        (write("%lane") + arrive(FULL) + wait(EMPTY) + write(-1), wait(FULL) + READ + arrive(EMPTY)),
        (write("%lane") + named(64), named(64) + READ, ""),
        (write("%lane") + named(64), named(64) + arrive(FULL), wait(FULL) + READ),
        (write("%lane") + WARP_SYNC + READ + WARP_SYNC + write(-1), ""),
    ],
    ids=["mbarriers", "named", "through a third warp", "one warp"],
)
def test_ordered_accesses_do_not_race(warps, order):
    assert np.array_equal(launch(*warps[::order]), np.arange(32) ^ 1)


@either_first
@pytest.mark.parametrize(
    "warps",
    [
        (arrive(FULL) + write(1), wait(FULL) + READ),
        (write(1) + arrive(FULL), READ + wait(FULL)),
        (write(1) + arrive(FULL) + wait(EMPTY) + write(2), wait(FULL) + arrive(EMPTY) + READ),
        (write(1) + named(64), named(64), READ),
        (write(1) + WARP_SYNC, WARP_SYNC + READ),
        (wait(EMPTY) + write(1), "%y = load i32, @s[i32 %lane]\n" + arrive(EMPTY), READ),
    ],
    ids=["late write", "early read", "early release", "outsider", "other warp", "one of two readers"],
)
def test_other_accesses_do(warps, order):
    with pytest.raises(ViolationError, match="a race on shared memory"):
        launch(*warps[::order])


@pytest.mark.parametrize(
    ("warps", "violation"),
    [
        ((wait(FULL), ""), Violation.DEADLOCK),
        ((arrive(FULL), wait(FULL) + wait(FULL, 1)), Violation.DEADLOCK),
        ((named(96), named(96), ""), Violation.DEADLOCK),
        ((named(64), named(96), ""), Violation.BARRIER_COUNTS_DIFFER),
        ((arrive(f"{S} @s"),), Violation.NOT_AN_MBARRIER),
        ((ptx("mbarrier.arrive.shared.b64 _, [$0], 33;", FULL),), Violation.TOO_MANY_ARRIVALS),
    ],
)
def test_a_misused_barrier(warps, violation):
    with pytest.raises(ViolationError) as error:
        launch(*warps)
    assert error.value.violation is violation


def test_a_shuffle_outlasts_one_lanes_wait():
    shuffle = "%{} = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %t, i32 1, i32 31)\n".format
    last_waits = (
        f"%last = icmp eq i32 %lane, 31\nbr i1 %last, label %wait, label %on\nwait:\n{wait(FULL)}br label %on\non:\n"
    )
    got = launch(last_waits + shuffle("x") + "store i32 %x, %p0[i32 %lane]\n", shuffle("y") + arrive(FULL))
    assert np.array_equal(got, np.arange(32) ^ 1)
