"""The most floating-point operations that this machine's cores do in a second, with one instruction set."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dawn_dist.runtime.cpu.code import Code
from dawn_dist.targets.common import machine
from dawn_dist.targets.cpu.chips import Chip

_CHAINS = 12
"""Independent sums: more than any core has multiply-adds in flight, and no more than AVX2 has registers for."""
_TRIPS, _BURSTS = 400_000, 600
"""A burst lasts about a millisecond."""
_WINDOW = 0.005
"""Seconds. A busy host slows every longer stretch, and a peak that reads low would flatter each share of it."""


def gflops(chip: Chip, threads: int) -> float:
    """What the threads do together in their best window, with nothing but float32 multiply-adds on registers."""
    code, lanes = Code(), chip.lanes("f32")
    (address,) = code.load("the peak", machine.emit(_loop(lanes), chip.target)[1], "spin")
    spin = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(address)

    def burst_ends(_: int) -> list[float]:
        data, ends = (ctypes.c_float * (lanes * (_CHAINS + 1)))(), [time.perf_counter()]
        for _ in range(_BURSTS):
            spin(_TRIPS, data)
            ends.append(time.perf_counter())
        return ends

    with ThreadPoolExecutor(threads) as pool:
        clocks = list(pool.map(burst_ends, range(threads)))
    starts, done = np.concatenate(clocks), np.arange(_BURSTS + 1)
    bursts = np.sum([np.interp(starts + _WINDOW, ends, done) - np.interp(starts, ends, done) for ends in clocks], 0)
    return 2 * lanes * _CHAINS * _TRIPS * float(bursts.max()) / _WINDOW / 1e9


def _loop(lanes: int) -> str:
    vector, chains = f"<{lanes} x float>", range(_CHAINS)
    lines = [
        "define void @spin(i64 %trips, ptr %data) {",
        "entry:",
        *(f"%place{n} = getelementptr {vector}, ptr %data, i64 {n + 1}" for n in chains),
        *(f"%first{n} = load {vector}, ptr %place{n}, align 4" for n in chains),
        f"%factor = load {vector}, ptr %data, align 4",
        "br label %loop",
        "loop:",
        "%left = phi i64 [%trips, %entry], [%rest, %loop]",
        *(f"%sum{n} = phi {vector} [%first{n}, %entry], [%next{n}, %loop]" for n in chains),
        *(
            f"%next{n} = call {vector} @llvm.fmuladd({vector} %factor, {vector} %sum{n}, {vector} %factor)"
            for n in chains
        ),
        "%rest = sub i64 %left, 1",
        "%more = icmp ne i64 %rest, 0",
        "br i1 %more, label %loop, label %done",
        "done:",
        *(f"store {vector} %next{n}, ptr %place{n}, align 4" for n in chains),
        "ret void",
        "}",
    ]
    return "\n".join(lines)
