"""`codegen`: LLVM IR becomes assembly, a binary, and a report on both."""

from dawn_dist.plan.triton_calls import COMPILER
from dawn_dist.stages import triton_kernels
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.targets import registry


def run(request: Request, blobs: Blobs) -> Parts:
    if COMPILER in request.options:
        return triton_kernels.codegen(request, blobs)
    code = registry.backend(request.resolved_target).generate(blobs.get(request.inputs["llvm.ir"]).decode())
    return code.stored(blobs.put)
