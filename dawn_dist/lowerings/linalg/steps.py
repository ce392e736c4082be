"""The steps from any Linalg on tensors to the ops that `partition` reads."""

from collections.abc import Mapping, Sequence

from torch_mlir import ir
from torch_mlir.dialects import transform
from torch_mlir.dialects.transform import interpreter

from dawn_dist.ir import modules
from dawn_dist.ir.builder import create
from dawn_dist.ir.steps import Step, function_passes, module_passes
from dawn_dist.lowerings.linalg import missing, signs, tensors

_DECOMPOSITIONS: Mapping[str, tuple[str, Sequence[str | None]]] = {
    "linalg.softmax": ("transform.structured.decompose_interface", [None]),
    "linalg.pack": ("transform.structured.lower_pack", ["tensor.pad", "tensor.expand_shape", "linalg.transpose"]),
    "linalg.unpack": (
        "transform.structured.lower_unpack",
        ["tensor.empty", "linalg.transpose", "tensor.collapse_shape", "tensor.extract_slice", "linalg.copy"],
    ),
}
"""Linalg's ops that have no body, each with the transform op that expands it and the ops which that returns."""


def decompose(module: ir.Module) -> None:
    """Upstream has no pass for these."""
    for op in modules.find(module, _DECOMPOSITIONS.__contains__):
        name, made = _DECOMPOSITIONS[op.name]
        if op.name == "linalg.softmax":
            # The expansion takes its input and its output to have one type.
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = tensors.cast(op.operands[0], op.result.type.shape)
        script = ir.Module.create()
        script.operation.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
        with ir.InsertionPoint(script.body):
            consumed = [{"transform.consumed": ir.UnitAttr.get()}]
            sequence = transform.NamedSequenceOp("decompose", [_handle(op.name)], [], arg_attrs=consumed)
        with ir.InsertionPoint(sequence.body):
            create(name, [sequence.bodyTarget], list(map(_handle, made)))
            transform.YieldOp([])
        interpreter.apply_named_sequence(op, sequence, script)


def _handle(op: str | None) -> ir.Type:
    return transform.OperationType.get(op) if op else transform.AnyOpType.get()


FINISHING = (
    Step("drop-signs", signs.drop),
    *module_passes("canonicalize"),
    Step("refuse-missing-ops", missing.refuse),
    *module_passes("cse", "symbol-dce"),
)
"""The end of every lowering that goes through upstream's conversions to Linalg."""

STEPS = (
    *module_passes("canonicalize"),
    Step("decompose", decompose),
    *function_passes("convert-elementwise-to-linalg", "linalg-generalize-named-ops", "resolve-shaped-type-result-dims"),
    *FINISHING,
)
