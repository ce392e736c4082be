"""`schedule`: a kernel's Linalg becomes tiles, loops and vectors for one target."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch_mlir import ir

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.ir.linalg import nests, writer
from dawn_dist.ir.linalg.signatures import read_signature
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import scripts
from dawn_dist.ir.passes.steps import Step
from dawn_dist.plan.overrides import SCRIPT, is_passes
from dawn_dist.plan.triton_calls import COMPILER
from dawn_dist.stages import triton_kernels
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.custom import Customised
from dawn_dist.stages.partition import canonicalise
from dawn_dist.stages.partition.launches import whole_view
from dawn_dist.targets import registry

_BUFFERIZE = "one-shot-bufferize"


def run(request: Request, blobs: Blobs) -> Parts:
    if COMPILER in request.options:
        return triton_kernels.schedule(request, blobs)
    with modules.kernel_context():
        module = modules.parse(blobs.get(request.inputs["partition.kernel"]))
        activity.begin("choose-schedule")
        customised = Customised(request, blobs)
        customised.run(_own_steps(module, request, blobs), module, partial(_completed, module, request))
        return {"ir": blobs.put(modules.text(module).encode()), **customised.parts()}


def _completed(kernel: ir.Module, request: Request, listed: list[Step]) -> list[Step]:
    """Upstream's passes alone leave a function that allocates its results, which is no kernel.

    So they run within the general path, which gives it its arguments before them, and its scratch memory and checks
    before any of them leaves structured loops behind.
    """
    names = [step.name for step in listed]
    if _BUFFERIZE not in names or any(step.name.startswith("tile") and not step.pipeline for step in listed):
        return listed
    general = registry.backend(request.resolved_target).schedule(kernel, {**request.options, "path": "general"})
    start = next((n for n, step in enumerate(general) if step.name == _BUFFERIZE), len(general))
    end = next((n for n, name in enumerate(names) if name.endswith(("-to-cf", "-to-llvm"))), len(listed))
    keep = Step("erase-deallocations", _erase_deallocations)
    return [*general[:start], *listed[:end], keep, *general[start:], *listed[end:]]


def _erase_deallocations(kernel: ir.Module) -> None:
    """Temporaries will lie in scratch memory."""
    for op in modules.find(kernel, "memref.dealloc".__eq__):
        op.erase()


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
