"""The steps from any Linalg on tensors to the ops that `partition` reads."""

from collections.abc import Mapping, Sequence

from torch_mlir import ir
from torch_mlir.dialects import transform
from torch_mlir.dialects.transform import interpreter

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.ir.passes.steps import Step, function_passes, module_passes
from dawn_dist.lowerings.linalg import generics, missing, signs, tensors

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


def expand_gathers(module: ir.Module) -> None:
    """Upstream cannot bufferize `tensor.gather`, so the general path, and with it the reference, could not run one."""
    for op in modules.find(module, "tensor.gather".__eq__):
        with ir.InsertionPoint(op), op.location:
            source, places = op.operands
            modules.replace(op, _gathered(source, places, list(op.attributes["gather_dims"]), op.result.type))


def _gathered(source: ir.Value, places: ir.Value, axes: Sequence[int], kind: ir.Type) -> ir.Value:
    """The result has each gathered axis with the size 1, or none of them."""
    batch = generics.sizes_of(places)[:-1]
    keeps_axes = kind.rank == len(batch) + source.type.rank
    inner = {a: 1 if a in axes else n for a, n in enumerate(generics.sizes_of(source)) if keeps_axes or a not in axes}

    def read(index: list[Value]) -> Value:
        positions = dict(zip(inner, index[len(batch) :], strict=True))
        for number, axis in enumerate(axes):
            place = generics.element(places, [*index[: len(batch)], number])
            positions[axis] = place if place.element == "index" else place.cast("index_cast", "index")
        return generics.element(source, [positions[axis] for axis in range(source.type.rank)])

    return generics.tabulated(kind, read, [*batch, *inner.values()])


def locate_bodies(module: ir.Module) -> None:
    """A named op's text leaves its body out, so the parser makes one up, with no location of the model's."""
    for op in modules.find(module, "linalg.generic".__eq__):
        for inner in modules.find(op, bool):
            if not modules.lines(inner.location):
                inner.location = op.location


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
    Step("expand-gathers", expand_gathers),
    *function_passes("convert-elementwise-to-linalg", "linalg-generalize-named-ops", "resolve-shaped-type-result-dims"),
    Step("locate-bodies", locate_bodies),
    *FINISHING,
)
