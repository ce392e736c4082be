"""Finds all of a module's ops that have no lowering, where upstream stops at the first."""

import dataclasses
import re

from torch_mlir import ir

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import create, integer_attribute
from dawn_dist.ir.passes.steps import Step

_PLACEHOLDER = "builtin.unrealized_conversion_cast"
_MISSING = "dawn.missing"
"""On the module: the name and the first id of each op that a pass gave up on."""
_ILLEGAL = re.compile(r"failed to legalize operation '([\w.]+)'")
_KNOWN = ("builtin.module", "func.", "arith.", "math.", "tensor.", "linalg.", "scf.", "affine.", "cf.assert")
_ALSO_KNOWN = ("tm_tensor.scan", "tm_tensor.sort", "tm_tensor.scatter", "vector.", "ub.poison")
_UNKNOWN = ("linalg.winograd", "tensor.scatter")
HOW_TO_PIN = "to pin a dimension, give its size in the example inputs and leave it out of `dynamic` or `dynamic_shapes`"


def persisting(step: Step) -> Step:
    """A conversion that notes each op that it cannot convert, takes it out and goes on. A refusal must follow."""

    def apply(module: ir.Module) -> None:
        while True:
            try:
                return step.apply(module)
            except ir.MLIRError as error:
                illegal = _ILLEGAL.search(str(error))
                place = error.error_diagnostics[0].location if error.error_diagnostics else None
                same = modules.find(module, illegal[1].__eq__) if illegal else []
                if not (culprits := [op for op in same if op.location == place] or same):
                    raise
            take_out(module, culprits)

    return dataclasses.replace(step, apply=apply)


def take_out(module: ir.Module, culprits: list[ir.Operation]) -> None:
    if noted := {name_of(op): modules.line(op.location) for op in reversed(culprits)} | taken_out(module):
        ids = {name: integer_attribute(op_id or 0) for name, op_id in noted.items()}
        module.operation.attributes[_MISSING] = ir.DictAttr.get(ids)
    for op in culprits:
        with ir.InsertionPoint(op), op.location:
            kinds = [result.type for result in op.results]
            modules.replace(op, *(create(_PLACEHOLDER, list(op.operands), kinds).results if kinds else ()))


def taken_out(module: ir.Module) -> dict[str, int | None]:
    """Each name with the id of its first use."""
    noted = module.operation.attributes.get(_MISSING) or ()
    return _in_order({entry.name: entry.attr.value or None for entry in noted})


def _in_order(missing: dict[str, int | None]) -> dict[str, int | None]:
    return dict(sorted(missing.items(), key=lambda entry: entry[1] or 0))


def refuse(module: ir.Module) -> None:
    missing = taken_out(module)
    for op in modules.find(module, lambda name: name != _PLACEHOLDER):
        if op.name.startswith(_UNKNOWN) or not op.name.startswith(_KNOWN + _ALSO_KNOWN):
            if not op.name.endswith((".return", ".yield")):
                missing.setdefault(name_of(op), modules.line(op.location))
            continue
        for kind in (result.type for result in op.results if isinstance(result.type, ir.RankedTensorType)):
            if not elements.is_known(element := str(kind.element_type)):
                missing.setdefault(f"arithmetic@{element}", modules.line(op.location))
    if missing:
        raise UnsupportedError(_in_order(missing))


def static_only(op: ir.Operation) -> StageError:
    return StageError(f"{name_of(op)} can be lowered only at a static size; {HOW_TO_PIN}", op=modules.line(op.location))


def name_of(op: ir.Operation) -> str:
    """An op that stands for any other is named with that one."""
    if op.name.startswith("torch."):
        return str(op.attributes["name"].value if op.name == "torch.operator" else op.name).removeprefix("torch.")
    inner = op.attributes.get("call_target_name") or op.attributes.get("operator_name")
    return op.name if inner is None else f"{op.name}@{inner.value}"
