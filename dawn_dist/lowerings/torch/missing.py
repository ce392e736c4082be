"""Ops with no lowering are set aside as they are found, so that one refusal names them all."""

import dataclasses
import re
from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.errors import UnsupportedError
from dawn_dist.ir.mlir import calls, modules
from dawn_dist.ir.passes.steps import Step

_KIND, _NAME = "missing", "dawn.op"
_UPSTREAM = ("aten.", "prims.", "onnx.")


def set_aside(module: ir.Module, prefixes: tuple[str, ...]) -> None:
    _hide(module, modules.find(module, lambda name: name.startswith(prefixes)))


def persisting(step: Step) -> Step:
    """A conversion stops at the first op that it cannot convert, and undoes its work. This goes on without that op."""

    def apply(module: ir.Module) -> None:
        while True:
            try:
                return step.apply(module)
            except ir.MLIRError as error:
                if not (culprits := _culprits(module, error)):
                    raise
                _hide(module, culprits)

    return dataclasses.replace(step, apply=apply)


def refuse(module: ir.Module, prefixes: tuple[str, ...]) -> None:
    """Names what was set aside, and what is left. Upstream would print its IR, or name whichever constant it uses."""
    set_aside(module, prefixes)
    missing: dict[str, int | None] = {}
    for call in modules.find(module, "func.call".__eq__):
        if calls.kind(call).startswith(_KIND):
            missing.setdefault(calls.declaration(call, module).attributes[_NAME].value, modules.line(call.location))
    if missing:
        is_custom = not all(name.startswith(_UPSTREAM) for name in missing)
        raise UnsupportedError(missing, "a plugin can give it one" if is_custom else "")


def _culprits(module: ir.Module, error: ir.MLIRError) -> list[ir.Operation]:
    for diagnostic in error.error_diagnostics:
        if named := re.match(r"failed to legalize operation '(torch\.[\w.]+)'", diagnostic.message):
            return [op for op in modules.find(module, named[1].__eq__) if op.location == diagnostic.location]
    return []


def _hide(module: ir.Module, ops: Sequence[ir.Operation]) -> None:
    # Each round numbers its declarations from zero, so each has a kind of its own.
    declarations, kind = calls.Declarations(module), f"{_KIND}{len(module.body.operations)}"
    for op in ops:
        name = op.attributes["name"].value if op.name == "torch.operator" else op.name
        with ir.InsertionPoint(op), op.location:
            named = {_NAME: ir.StringAttr.get(name.removeprefix("torch."))}
            modules.replace(op, *declarations.call(kind, list(op.operands), list(op.results.types), named).results)
