"""Times a program at length, for `dawn bench`. It is run like a stage, but is no part of the pipeline."""

import sys
import time
from dataclasses import dataclass

from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.model import Reference
from dawn_dist.plan.program import Linked
from dawn_dist.plan.verdict import Latency
from dawn_dist.runtime import host, timing
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.stages import costs
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.costs import Cost

_WARMUP_CALLS = 3


@dataclass(frozen=True)
class Timing:
    hardware: str
    load_ms: float
    latency: Latency
    launches: tuple[Cost, ...]


def run(request: Request, blobs: Blobs) -> Parts:
    return {"timing": blobs.put(codec.encode(measure(request, blobs)))}


def measure(request: Request, blobs: Blobs) -> Timing:
    """For as many `seconds` as that option says, with `threads` if it is given."""
    linked = codec.decode(blobs.get(request.inputs["link.program"]), Linked)
    reference = codec.decode(blobs.get(request.inputs["import.reference"]), Reference)
    seconds, threads = float(request.options["seconds"]), request.options.get("threads")
    if not reference.examples:
        raise StageError("it has no example to be timed on; put `output0` in its examples file")
    inputs = read_tensors(reference.examples[0].inputs, blobs.get)
    start = time.perf_counter()
    with Program(linked, blobs.get, threads=None if threads is None else int(threads)) as program:
        load_ms = (time.perf_counter() - start) * 1000
        latency = timing.measure(program, inputs, seconds=seconds, calls=sys.maxsize, warmup=_WARMUP_CALLS)
        linalg = {name: blobs.get(request.inputs[f"partition.kernel/{name}"]).decode() for name in linked.kernels}
        launches = costs.measure(program, linalg, inputs, seconds / 3)
    return Timing(host.describe_for(linked.target, program.threads), load_ms, latency, launches)
