"""The engine that Dawn brings: MLIR's Python bindings, with the passes of plugins."""

import re
from contextlib import ExitStack
from functools import cache

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import modules, user_ir
from dawn_dist.ir.passes import pipelines, rewriting
from dawn_dist.stages import custom
from dawn_dist.stages.contract import Blobs, Request
from dawn_dist.stages.lower import generic
from dawn_dist.stages.lower.engine import Applied, nested
from dawn_dist.stages.printed import Printed

_PLACE = re.compile(r"^.*?error: ")


@cache
def context() -> ir.Context:
    with modules.context() as made:
        made.allow_unregistered_dialects = True
        return made


class Bindings:
    def __init__(self, request: Request, blobs: Blobs) -> None:
        self._request, self._blobs = request, blobs

    def print(self, source: bytes, *, is_generic: bool) -> str:
        with context():
            try:
                return _text(user_ir.parse(source), is_generic)
            except ir.MLIRError as error:
                raise StageError(modules.in_text(error) if error.error_diagnostics else str(error)) from None

    def apply(self, one: str, text: str) -> Applied:
        with context(), ir.Location.unknown(), ExitStack() as stack:
            is_logged = "patterns" in self._request.options
            rewrites = stack.enter_context(rewriting.logged(self._blobs.put)) if is_logged else []
            custom.load_plugins(self._request, self._blobs)
            module, name, printed = modules.parse(text), pipelines.name(one), Printed()
            try:
                if step := custom.plugin_step(name):
                    if one != name:
                        raise StageError("a plugin's pass is given the whole module, and has no options")
                    step.apply(module)
                else:
                    _run(one, module)
            except ir.MLIRError as error:
                raise modules.failure(error, name) from None
            except StageError as error:
                error.step = name
                raise
            return Applied(_text(module, True), _text(module, False), printed.take(), tuple(rewrites))


def _run(one: str, module: ir.Module) -> None:
    try:
        PassManager.parse(f"{pipelines.MODULE}({one})").run(module.operation)
    except (ValueError, ir.MLIRError) as error:
        if inner := nested(one, str(error)):
            return _run(inner, module)
        if isinstance(error, ir.MLIRError):
            raise
        raise StageError(_PLACE.sub("", str(error).strip().partition("\n")[0])) from None
    return None


def _text(module: ir.Module, is_generic: bool) -> str:
    return generic.inlined(module.operation.get_asm(enable_debug_info=True, print_generic_op_form=is_generic))
