"""`candidates`: the tiles that `tune` should try for a kernel. The option `dims` has the values of its symbols."""

from dawn_dist.ir.linalg.reader import dimension_name
from dawn_dist.ir.mlir import modules
from dawn_dist.plan import codec
from dawn_dist.plan.tuning import Candidates
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.targets import registry
from dawn_dist.targets.backend import Tunable


def run(request: Request, blobs: Blobs) -> Parts:
    backend = registry.backend(request.resolved_target)
    sizes = {dimension_name(number): int(value) for number, value in enumerate(request.options["dims"].split())}
    with modules.context():
        kernel = modules.parse(blobs.get(request.inputs["partition.kernel"]))
        tiles = backend.candidates(kernel, sizes) if isinstance(backend, Tunable) else ()
    return {"tiles": blobs.put(codec.encode(Candidates(tuple(tiles))))}
