"""Checks a text that the user wrote in place of a stage's own, and makes of it what that stage would have left.

Its inputs are `edit`, the text; `original`, the text that it replaces; and the stage's own inputs.
"""

import re

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import modules, user_ir
from dawn_dist.plan.binaries import ENTRY, Target
from dawn_dist.stages import triton_kernels
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.targets import registry
from dawn_dist.targets.common import facts, machine
from dawn_dist.targets.triton import texts

_PLACE = re.compile(r"(?:<string>|input|\"-\"):(\d+):\d+:?\s*(?:error:\s*)?([^\n]*)")
"""How MLIR, LLVM and the assemblers point at a line."""
_PTX_PLACE = re.compile(r"input, line (\d+); \w+\s*:\s*([^\n]*)")
_LIKE_THE_ORIGINAL = "as in what `dawn show` prints for the stage that --from names"


def run(request: Request, blobs: Blobs) -> Parts:
    """A `StageError`'s `op` is a line of the text."""
    text, original = (blobs.get(request.inputs[name]).decode() for name in ("edit", "original"))
    if texts.is_tritons(original):
        return triton_kernels.edit(request, blobs, text, original)
    try:
        match request.options["stage"]:
            case "codegen":
                llvm_ir = blobs.get(request.inputs["llvm.ir"]).decode()
                code = registry.backend(request.resolved_target).assemble(text, llvm_ir)
                return code.stored(blobs.put) | {"assembly": request.inputs["edit"]}
            case "llvm":
                _check_llvm(text, original, request.resolved_target)
            case _:
                _check_mlir(text, original)
    except StageError as error:
        if found := _PLACE.search(str(error)) or _PTX_PLACE.search(str(error)):
            raise StageError(found[2], op=int(found[1])) from None
        raise StageError(str(error)) from None
    return {"ir": request.inputs["edit"]}


def _check_mlir(text: str, original: str) -> None:
    with modules.context():
        try:
            module = user_ir.parse(text)
        except ir.MLIRError as error:
            # An op that fails to verify is reported at its own location, which is not a place in the text.
            first = error.error_diagnostics[0]
            place = str(first.location).removeprefix("loc(").removesuffix(")")
            raise StageError(f"{place}: {first.message}") from None
        _check_kept(_functions(modules.parse(original)), _functions(module))


def _functions(module: ir.Module) -> dict[str, str]:
    defined = modules.defined_functions(module)
    return {op.attributes["sym_name"].value: str(op.attributes["function_type"]) for op in defined}


def _check_llvm(text: str, original: str, target: Target) -> None:
    def entry(source: str) -> dict[str, str]:
        with machine.parsed(source, target) as module:
            return {
                f.name: str(f.global_value_type) for f in module.functions if f.name == ENTRY and not f.is_declaration
            }

    _check_kept(entry(original), entry(text))
    facts.report(text, 0, 0)


def _check_kept(before: dict[str, str], after: dict[str, str]) -> None:
    """The plan and the signature say how the function is called, and an edit cannot change those."""
    for name, kind in before.items():
        if name not in after:
            raise StageError(f"it must define the function @{name}, {_LIKE_THE_ORIGINAL}")
        if after[name] != kind:
            shown = kind if len(kind) < 300 else "the same"
            raise StageError(f"the type of @{name} must stay {shown}, {_LIKE_THE_ORIGINAL}")
