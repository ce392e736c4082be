"""Holds one compiled kernel to its own Linalg, on seeded inputs and with no model around it."""

import numpy as np

from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.binaries import KernelReport
from dawn_dist.runtime import comparison, host
from dawn_dist.runtime.errors import ProgramError
from dawn_dist.simulator.device import Simulator
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.verify import host_kernels, locating
from dawn_dist.stages.verify.sampling import Sample
from dawn_dist.stages.verify.views import SPANS, View

DIFFERS = "the kernel differs from its own Linalg"
_MOST_BLOCKS = 64
"""To simulate them all."""


def run(request: Request, blobs: Blobs) -> Parts:
    """The option `dims` lists the values of the kernel's symbols. A GPU's kernel runs in the simulator."""
    for span in SPANS:
        if what := _difference(request, blobs, span):
            raise StageError(f"{DIFFERS}: {what}", step="compare")
    return {}


def _difference(request: Request, blobs: Blobs, span: tuple[float, float]) -> str | None:
    target, dims = request.resolved_target, tuple(map(int, request.options["dims"].split()))
    kernel = host_kernels.read(blobs.get(request.inputs["partition.kernel"]).decode())
    report = codec.decode(blobs.get(request.inputs["codegen.report"]), KernelReport)
    random = np.random.default_rng(0)
    reads = [View.of(memory, dims).noise(random, span) for memory in kernel.signature.reads]
    what: str | None = None
    if report.gpu is None:
        if refusal := host.why_not(target):
            raise StageError(f"it cannot run here: {refusal}")
        buffers = [*reads, *(np.zeros(View.of(memory, dims).nbytes, np.uint8) for memory in kernel.signature.writes)]
        status = host_kernels.Loaded(report, blobs.get(request.inputs["codegen.binary"])).run(buffers, dims)
        what = None if status else locating.difference(kernel.text, buffers, dims, comparison.TOLERANCE)
    else:
        device = Simulator({"kernel": blobs.get(request.inputs["llvm.ir"]).decode()}, target.chip)
        blocks, scratch = host_kernels.evaluate([report.tiles, report.scratch], dims)
        like = [alignment or 0 for alignment in kernel.signature.alignments] or [0] * len(kernel.views)
        try:
            sample = Sample(device, "kernel", kernel, dims, reads, like, scratch, comparison.TOLERANCE)
            sample.check(blocks, report.gpu.threads, blocks <= _MOST_BLOCKS)
        except ProgramError as error:
            what = str(error)
    return what
