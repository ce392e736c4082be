"""A `.ttir` or `.ttgir` file becomes a model of one launch, which its examples file describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import triton
from torch_mlir import ir
from torch_mlir.dialects import func

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.frontends import examples
from dawn_dist.frontends.imported import Imported, Put, dtype_of, stored
from dawn_dist.frontends.sources import Source
from dawn_dist.frontends.triton import identities, writes
from dawn_dist.ir.mlir import builder, calls, modules
from dawn_dist.lowerings import dialects
from dawn_dist.plan import codec
from dawn_dist.plan.launches import Parameter
from dawn_dist.plan.model import DType, Example, Op, OpTable, Reference, Signature, TensorSpec, Weights
from dawn_dist.plan.triton_calls import TritonCall
from dawn_dist.runtime.tensors import Array
from dawn_dist.targets.gpu.chips import CHIPS
from dawn_dist.targets.triton import texts
from dawn_dist.targets.triton.backend import TritonBackend

_OPTIONS = ("num_warps", "num_stages")
_LAUNCH = 1
"""The id of the op that launches the kernel."""


def import_source(source: Source, put: Put) -> Imported:
    activity.begin("load")
    path, given = Path(source.location), examples.read(source)
    if source.inputs or source.dynamic or "grid" not in given:
        raise StageError(f"{path.name} needs `grid` and an array for each parameter, in {path.stem}.npz beside it")
    for name in _OPTIONS:
        if name in given and (given[name].ndim or given[name].dtype.kind not in "iu"):
            raise StageError(f"{name} must be one integer, not {given[name]}")
    grid, options = given.pop("grid"), {name: int(given.pop(name)) for name in _OPTIONS if name in given}
    if grid.dtype.kind not in "iu" or grid.ndim != 1 or not 1 <= len(grid) <= 3 or grid.min() < 1:
        raise StageError(f"the grid must be a list of one to three positive integers, not {grid}")
    expected = [given.pop(name) for name in [f"output{slot}" for slot in range(len(given))] if name in given]
    header = texts.Header(triton.__version__, options, under_2gb=False)
    name, text, inner, kinds, written = _read(path, header)
    if len(given) != len(kinds):
        raise StageError(f"@{name} has {len(kinds)} parameters, and the examples file has {', '.join(given) or 'none'}")
    names = list(given)
    pointers = [place for place, kind in enumerate(kinds) if kind.startswith("!tt.ptr")]
    views = sorted(pointers, key=written.__contains__)
    parameters = tuple(
        _parameter(names[place], given[names[place]], kind, views.index(place) if place in views else None)
        for place, kind in enumerate(kinds)
    )
    specs = {n: TensorSpec(names[n], dtype_of(given[names[n]]), given[names[n]].shape) for n in pointers}
    if not (outputs := [replace(specs[place], name=f"output{slot}") for slot, place in enumerate(sorted(written))]):
        raise StageError(f"@{name} writes nothing")
    if expected and [(dtype_of(each), each.shape) for each in expected] != [(s.dtype, s.shape) for s in outputs]:
        raise StageError(
            f"the outputs must be like {', '.join(names[n] for n in sorted(written))}, which @{name} writes"
        )
    ops = [Op(_LAUNCH, "triton_launch", "triton.launch", "", "", tuple(spec.shape for spec in outputs), name)]
    ops += identities.as_launched(inner, ops[0], len(ops) + 1, identities.Names())
    x, y, z = (*grid.tolist(), 1, 1)[:3]
    call = TritonCall(name, header.above(text), (x, y, z), parameters, tuple(op.id for op in ops[1:]))
    signature = Signature((), tuple(specs.values()), tuple(outputs))
    sides = ([given[spec.name] for spec in signature.inputs], expected)
    example = Example(*(tuple(stored(array, put) for array in side) for side in sides))  # type: ignore[arg-type]
    dtype = DType.F16 if any(spec.dtype is DType.F16 for spec in outputs) else DType.F32
    reference = Reference((example,) if expected else (), "the examples file", dtype)
    model = _model(signature, call, [pointers.index(place) for place in views])
    return Imported(model, signature, OpTable(tuple(ops)), Weights(()), reference)


def _read(path: Path, header: texts.Header) -> tuple[str, str, Sequence[Op], list[str], set[int]]:
    """The kernel's name, its text, its ops, its parameters' types, and the places of those that it may write."""
    text = path.read_text(errors="replace")
    # Of the target, only its vendor's dialects matter here.
    backend = TritonBackend(CHIPS["rocm:gfx942" if '"hip:' in text else "cuda:sm_90"].target, header)
    try:
        module = backend.parse(text)
    except RuntimeError:
        raise StageError(f"Triton cannot parse {path.name}; the job's output has its error", step="parse") from None
    if not (name := module.get_entry_func_name()) or "ttg.warp_specialize" in text:
        raise StageError(f"{path.name} must have one public function, with no warp specialisation")
    function = module.get_function(name)
    kinds = [str(function.args(place).get_type()) for place in range(function.get_num_args())]
    return name, *identities.identified(module, {"input": str(path)}), kinds, writes.written(module)


def _parameter(name: str, array: Array, kind: str, view: int | None) -> Parameter:
    dtype = dtype_of(array)
    if view is not None and kind == f"!tt.ptr<{_element(dtype)}>" and array.size:
        return Parameter(view=view)
    if kind == _element(dtype) and not array.ndim:
        return Parameter(dtype, int.from_bytes(np.asarray(array, dtype.long_name).tobytes(), "little"))
    raise StageError(f"{name} is {array.dtype}{list(array.shape)}, which cannot be passed as {kind}")


def _element(dtype: DType) -> str:
    return "i1" if dtype is DType.BOOL else dtype.replace("u", "i")


def _model(signature: Signature, call: TritonCall, operands: Sequence[int]) -> str:
    """`operands` are places among the inputs."""
    with modules.context(), modules.op_location(_LAUNCH):
        module = ir.Module.create()
        module.operation.attributes[dialects.ATTRIBUTE] = ir.StringAttr.get("linalg")
        takes, gives = (
            [ir.RankedTensorType.get(spec.shape, builder.type_of(_element(spec.dtype))) for spec in side]
            for side in (signature.inputs, signature.outputs)
        )
        block = func.FuncOp("main", (takes, gives), ip=ir.InsertionPoint(module.body)).add_entry_block()
        stated: Mapping[str, ir.Attribute] = {calls.TRITON_CALL: ir.StringAttr.get(codec.encode(call).decode())}
        with ir.InsertionPoint(block):
            given = [block.arguments[place] for place in operands]
            func.ReturnOp(list(calls.Declarations(module).call(calls.TRITON, given, gives, stated).results))
        return modules.text(module)
