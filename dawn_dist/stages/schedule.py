"""`schedule`: a kernel's Linalg becomes tiles, loops and vectors for one target."""

from collections.abc import Sequence
from dataclasses import replace

from torch_mlir import ir

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.ir.linalg import nests, writer
from dawn_dist.ir.linalg.signatures import read_signature
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import scripts, steps
from dawn_dist.ir.passes.steps import Step
from dawn_dist.plan.overrides import SCRIPT, is_passes
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.custom import customised
from dawn_dist.stages.partition import canonicalise
from dawn_dist.stages.partition.launches import whole_view
from dawn_dist.targets import registry


def run(request: Request, blobs: Blobs) -> Parts:
    with modules.kernel_context():
        module = modules.parse(blobs.get(request.inputs["partition.kernel"]))
        activity.begin("choose-schedule")
        steps.run(customised(_own_steps(module, request, blobs), request, blobs), module)
        return {"ir": blobs.put(modules.text(module).encode())}


def _own_steps(kernel: ir.Module, request: Request, blobs: Blobs) -> Sequence[Step]:
    backend, options = registry.backend(request.resolved_target), request.options
    if SCRIPT in request.inputs:
        # The first step spells attention out, so that a script has Linalg to work on.
        first, *rest = backend.schedule(kernel, {**options, "path": "general"})
        return (first, Step("split-panels", _split_panels), scripts.step(blobs.get(request.inputs[SCRIPT])), *rest)
    first, *rest = backend.schedule(kernel, options)

    def chosen_again(changed: ir.Module) -> None:
        """A schedule is made for the kernel as it was read, and the user's passes may have changed it since."""
        if (step := backend.schedule(changed, options)[0]).name != first.name:
            raise StageError(f"after the passes before it, the kernel no longer fits {first.name}")
        step.apply(changed)

    return (Step(first.name, chosen_again) if any(map(is_passes, options)) else first, *rest)


def _split_panels(kernel: ir.Module) -> None:
    """Upstream can tile and vectorise a packed operand only if its panels and their lanes are loops of their own."""
    nest = nests.read_kernel(kernel)
    if not isinstance(nest, nests.Nest) or not nest.contraction:
        return
    split, signature = canonicalise.split(nest)[0], read_signature(kernel)
    if split.loops != nest.loops:
        signature = replace(signature, writes=(whole_view(signature.writes[0], split.address, split.loops),))
        modules.refill(kernel, modules.parse(writer.write_nest(split, signature)))
