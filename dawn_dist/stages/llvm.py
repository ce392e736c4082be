"""`llvm`: a scheduled kernel becomes the LLVM dialect, and then optimised LLVM IR."""

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import steps
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.custom import customised
from dawn_dist.targets import registry


def run(request: Request, blobs: Blobs) -> Parts:
    backend = registry.backend(request.resolved_target)
    with modules.kernel_context():
        module = modules.parse(blobs.get(request.inputs["schedule.ir"]))
        steps.run(customised(backend.to_llvm_dialect(), request, blobs), module)
        dialect = modules.text(module)
        return {"ir": blobs.put(backend.to_llvm_ir(module).encode()), "dialect": blobs.put(dialect.encode())}
