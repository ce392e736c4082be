"""`linalg`: the imported IR becomes Linalg on tensors, the same for every target."""

from dawn_dist.ir.mlir import modules
from dawn_dist.lowerings import dialects
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.custom import Customised


def run(request: Request, blobs: Blobs) -> Parts:
    with modules.context():
        module = modules.parse(blobs.get(request.inputs["import.ir"]))
        customised = Customised(request, blobs)
        customised.run(dialects.steps_for(module), module)
        return {"ir": blobs.put(modules.text(module).encode()), **customised.parts()}
