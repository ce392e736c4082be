"""A job's program, timed. This is the one thing here that executes what a store holds."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from dawn_dist.errors import UsageError
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Latency
from dawn_dist.runtime import host
from dawn_dist.scheduler.executors import Executor
from dawn_dist.scheduler.tuning import timing
from dawn_dist.stages.bench import measure
from dawn_dist.stages.contract import Request
from dawn_dist.stages.costs import Cost


class Share(Struct, frozen=True):
    """The part of a call's time that some of its launches take."""

    name: str
    """A kernel's id, or the kind of an op."""
    detail: str
    """The kernel's class, or the op's source line."""
    launches: int
    ops: tuple[int, ...]
    ms: float
    share: float
    gflops: float | None
    gigabytes_per_second: float | None
    """None if they took no time: on a GPU, a launch over an empty tensor is left out."""


class Benchmark(Struct, frozen=True):
    run: str
    model: str
    target: str
    hardware: str
    load_ms: float
    latency: Latency
    node: str | None
    by_kernel: tuple[Share, ...]
    """The slowest first."""
    by_op: tuple[Share, ...]


def bench(stored: StoredJob, *, seconds: float, threads: int | None, cluster: Executor | None = None) -> Benchmark:
    job, node, target = stored.job, None, stored.part("link", "program", Linked).target
    stages = ("import", "partition", "link")
    inputs = {f"{stage}.{part}": digest for stage in stages for part, digest in stored.record(stage).parts.items()}
    if cluster:
        timed, node = timing.on_node(stored.store, cluster, inputs, target, seconds, threads)
    elif refusal := host.why_not(target):
        simulated = "" if target.kind == "cpu" else "the simulator measures no time, so "
        advice = f"{simulated}give --address for a cluster that has the device, or take `dawn export` there"
        raise UsageError(f"{job.model} for {job.target} cannot run here: {refusal}; {advice}")
    else:
        options = {"seconds": str(seconds), "threads": str(host.threads(threads))}
        timed = measure(Request(inputs, target, options), stored.store.blobs)
    by_kernel = _shares(timed.launches, lambda cost: (cost.kernel, stored.plan.kernel(cost.kernel).kind))
    by_op = _shares(timed.launches, lambda c: (stored.ops[c.op].kind, stored.ops[c.op].source) if c.op else ("", ""))
    run = stored.run.request.id
    return Benchmark(run, job.model, job.target, timed.hardware, timed.load_ms, timed.latency, node, by_kernel, by_op)


def _shares(costs: Sequence[Cost], group: Callable[[Cost], tuple[str, str]]) -> tuple[Share, ...]:
    groups: defaultdict[tuple[str, str], list[Cost]] = defaultdict(list)
    for cost in costs:
        groups[group(cost)].append(cost)
    total, shares = sum(cost.ms for cost in costs), []
    for names, members in groups.items():
        ms, flops, nbytes = (sum(getattr(cost, name) for cost in members) for name in ("ms", "flops", "nbytes"))
        ops = tuple(sorted({cost.op for cost in members if cost.op}))
        rates = (flops / ms / 1e6 or None, nbytes / ms / 1e6) if ms else (None, None)
        shares.append(Share(*names, len(members), ops, ms, ms and ms / total, *rates))
    return tuple(sorted(shares, key=lambda share: -share.ms))
