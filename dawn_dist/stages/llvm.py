"""`llvm`: a scheduled kernel becomes the LLVM dialect, and then optimised LLVM IR."""

import json
from collections.abc import Mapping

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import pipelines
from dawn_dist.plan.overrides import CHANGES, LIMIT, OPTIMISE, OPTIMISER_KEYS
from dawn_dist.plan.triton_calls import COMPILER
from dawn_dist.stages import triton_kernels
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.custom import Customised
from dawn_dist.targets import registry
from dawn_dist.targets.common import optimiser


def run(request: Request, blobs: Blobs) -> Parts:
    """With the option `optimise.limit`, only so many of LLVM's passes run, and the part `changes` names them."""
    if COMPILER in request.options:
        return triton_kernels.llvm(request, blobs)
    backend, customised = registry.backend(request.resolved_target), Customised(request, blobs)
    with modules.kernel_context():
        module = modules.parse(blobs.get(request.inputs["schedule.ir"]))
        customised.run(backend.to_llvm_dialect(), module)
        dialect, changes = modules.text(module), _changes(request.options, customised)
        with optimiser.changed(changes):
            text = backend.to_llvm_ir(module)
    if changes.ran is None and changes != optimiser.Changes():
        raise StageError("this target has an optimiser of its own, whose passes cannot be changed", step=OPTIMISE)
    parts = {"ir": blobs.put(text.encode()), "dialect": blobs.put(dialect.encode()), **customised.parts()}
    if changes.limit is not None:
        parts[CHANGES] = blobs.put(json.dumps([f"LLVM's pass {name}" for name in changes.ran or ()]).encode())
    return parts


def _changes(options: Mapping[str, str], customised: Customised) -> optimiser.Changes:
    first, removed, last = (
        [name for name in pipelines.split(options.get(key, "")) if customised.makes(f"LLVM's pass {name} ({key})")]
        for key in OPTIMISER_KEYS
    )
    limit = options.get(f"{OPTIMISE}.{LIMIT}")
    return optimiser.Changes(first, removed, last, None if limit is None else int(limit))
