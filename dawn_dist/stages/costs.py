"""Where a program's time goes: each launch timed in its place in a call, with its arithmetic and its bytes."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dawn_dist.ir.graph import expressions, tensors
from dawn_dist.ir.graph.expressions import Load
from dawn_dist.plan.launches import Argument, KernelClass, Launch
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes
from dawn_dist.stages.verify import host_kernels

_LEAST_CALLS = 3


@dataclass(frozen=True)
class Cost:
    """Of one launch."""

    kernel: str
    op: int | None
    """A fused kernel's time cannot be split, so it goes to the op of its reduction, or else to its last."""
    ms: float
    flops: int
    """Of its matmuls alone."""
    nbytes: int
    """Each element that it reads or writes, counted once."""


def measure(program: Program, linalg: Mapping[str, str], arrays: Sequence[Array], seconds: float) -> tuple[Cost, ...]:
    plan, deadline = program.linked.plan, time.perf_counter() + seconds
    calls: list[list[float]] = []
    while len(calls) < _LEAST_CALLS or time.perf_counter() < deadline:
        calls.append(program.time_launches(*arrays))
    sizes = program.sizes(*arrays)
    return tuple(
        _cost(launch, plan.kernel(launch.kernel).kind, linalg[launch.kernel], sizes, statistics.median(times))
        for launch, times in zip(plan.call, zip(*calls, strict=True), strict=True)
    )


def _cost(launch: Launch, kind: KernelClass, text: str, sizes: Sizes, seconds: float) -> Cost:
    def nbytes(view: Argument) -> int:
        moving = (sizes[size] for size, stride in zip(view.shape, view.strides, strict=True) if sizes[stride])
        return math.prod(moving) * view.dtype.itemsize

    if kind is KernelClass.TRITON:
        return Cost(
            launch.kernel, launch.origins[0][-1], seconds * 1000, 0, sum(map(nbytes, launch.reads + launch.writes))
        )
    kernel, written = host_kernels.read(text), sum(map(nbytes, launch.writes))
    nodes = expressions.walk(kernel.nest.value) if kernel.nest else ()
    tables = {tensors.memory_of(node.tensor).buffer for node in nodes if isinstance(node, Load) and node.operands}
    # A gather is taken to read no more of its table than the kernel writes.
    read = sum(min(nbytes(view), written) if n in tables else nbytes(view) for n, view in enumerate(launch.reads))
    flops = 0
    if sizes.skips(launch):
        read = written = 0
    elif kind is KernelClass.CONTRACTION:
        flops = 2 * kernel.terms([sizes[size] for size in launch.dims])
    elif kind is KernelClass.ATTENTION:
        query, key, value = ([sizes[size] for size in view.shape] for view in launch.reads[:3])
        flops = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    reductions = expressions.reductions(kernel.nest.value) if kernel.nest and kind is not KernelClass.ATTENTION else ()
    positions = [position for node in reductions for position in node.origins]
    candidates = [*(launch.origins[position - 1] for position in positions), *reversed(launch.origins)]
    return Cost(launch.kernel, next((ops[0] for ops in candidates if ops), None), seconds * 1000, flops, read + written)
