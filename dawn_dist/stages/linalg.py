"""`linalg`: the imported IR becomes Linalg on tensors, the same for every target."""

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import steps
from dawn_dist.lowerings import dialects
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.custom import customised


def run(request: Request, blobs: Blobs) -> Parts:
    with modules.context():
        module = modules.parse(blobs.get(request.inputs["import.ir"]))
        steps.run(customised(dialects.steps_for(module), request, blobs), module)
        return {"ir": blobs.put(modules.text(module).encode())}
