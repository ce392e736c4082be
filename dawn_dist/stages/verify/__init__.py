"""The `verify` stage: runs the program on the reference's examples, compares, and times it.

A GPU's program runs in the simulator where there is no such GPU. The option `simulation`, `whole` or `sampled`,
then overrides the choice that its size makes. With `device = "simulator"` it does not look for a GPU. `threads` is for
a CPU.
"""

import math
from dataclasses import replace

from dawn_dist import activity
from dawn_dist.errors import StageError, unknown
from dawn_dist.plan import codec
from dawn_dist.plan.model import Reference
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Simulation, Status, Verdict
from dawn_dist.runtime import comparison, host, loading, timing
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.stages.contract import Blobs, Parts, Request, expect

# Enough for a figure in a run's table. `dawn bench` measures at length.
CALLS, SECONDS = 10, 0.7


def run(request: Request, blobs: Blobs) -> Parts:
    linked = codec.decode(blobs.get(request.inputs["link.program"]), Linked)
    reference = codec.decode(blobs.get(request.inputs["import.reference"]), Reference)
    tolerance = _tolerance(request.options["tolerance"]) if "tolerance" in request.options else comparison.TOLERANCE
    extent = _extent(request.options["simulation"]) if "simulation" in request.options else None
    threads = int(request.options["threads"]) if "threads" in request.options else None
    reason = "no GPU was chosen" if request.options.get("device") == "simulator" else host.why_not(linked.target)
    expect(blobs, loading.weight_order(linked))
    # Only a file of Triton's IR may come without answers. Any other source without them is a fault.
    if not reference.examples and linked.plan.has_triton_kernels:
        verdict = Verdict(Status.COMPILED, "nothing says what it should give; put `output0` in its examples file")
    elif not reason:
        verdict, is_wrong = _judge(linked, reference, blobs, tolerance, threads)
        if is_wrong:
            from dawn_dist.stages.verify import blame

            verdict = blame.located(verdict, request, blobs, linked, reference, tolerance, whole=False)
    elif linked.target.kind == "cpu":
        verdict = Verdict(Status.COMPILED, reason)
    else:
        # This loads MLIR, which a right result on a device does not need.
        from dawn_dist.stages.verify import simulation

        activity.begin("simulate")
        verdict = simulation.judge(request, blobs, linked, reference, tolerance, extent)
    return {"report": blobs.put(codec.encode(replace(verdict, reference=reference.framework)))}


def _judge(
    linked: Linked, reference: Reference, blobs: Blobs, tolerance: float, threads: int | None
) -> tuple[Verdict, bool]:
    """Also whether it ran and gave a wrong result."""
    hardware = host.describe_for(linked.target, threads)
    try:
        activity.begin("load")
        with Program(linked, blobs.get, threads=threads) as program:
            activity.begin("run")
            found = comparison.check(program, reference, blobs.get, tolerance)
            error = found.error if math.isfinite(found.error) else None
            if found.mismatch:
                return Verdict(Status.FAILED, found.mismatch, error, hardware=hardware), True
            inputs = read_tensors(reference.examples[0].inputs, blobs.get)
            latency = timing.measure(program, inputs, seconds=SECONDS, calls=CALLS, warmup=0)
            kernel_ms = timing.by_kernel(program, inputs)
    except ProgramError as failure:
        return Verdict(Status.FAILED, str(failure), hardware=hardware), False
    status = Status.COMPILED if found.unchecked else Status.VERIFIED
    return Verdict(status, found.unchecked, error, latency, hardware, kernel_ms=kernel_ms), False


def _extent(text: str) -> Simulation:
    if text not in tuple(Simulation):
        raise StageError(unknown("simulation", text, map(str, Simulation)))
    return Simulation(text)


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise StageError(f"the tolerance must be a finite number that is not negative, not {text!r}")
