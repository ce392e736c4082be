"""The reference where there is no framework to ask: the whole model as one kernel of scalar loops.

It shares the lowering to Linalg with the program, and none of its fusion, layouts or schedules.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.frontends.mlir import entry, half_precision, types
from dawn_dist.frontends.mlir.dimensions import settle
from dawn_dist.frontends.mlir.graph import ImportedFunction
from dawn_dist.ir.linalg.reader import read_graph
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.builder import create
from dawn_dist.ir.passes import steps
from dawn_dist.lowerings import dialects
from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import ENTRY, FAULTS, Fault
from dawn_dist.runtime import host
from dawn_dist.runtime.cpu.code import Code
from dawn_dist.runtime.cpu.memory import Block
from dawn_dist.runtime.tensors import Array
from dawn_dist.targets.backend import MachineCode
from dawn_dist.targets.cpu import chips
from dawn_dist.targets.cpu.backend import CpuBackend

__all__ = ["answer", "settle"]
"""`settle` lowers the model too, so the importer reaches it through this module."""

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_ADVICE = "give its inputs and expected outputs in an examples file"


def answer(graph: ImportedFunction, inputs: Sequence[Array], *, wide: bool = False) -> list[Array]:
    """Empty if the model has no lowering: `linalg` will say why, and name the op. `wide` widens its floats."""
    arguments = graph.arguments(inputs, wide=wide)
    with modules.context():
        module = modules.parse(graph.ir)
        try:
            _lower(module, [argument.shape for argument in arguments])
        except StageError:
            if all(kind.is_static for _, kind in graph.outputs):
                return []
            raise
        if wide and not half_precision.widen(module, graph.dtype):
            return []
        dtypes = [half_precision.wider(dtype, graph.dtype) if wide else dtype for dtype, _ in graph.outputs]
        outputs = [np.zeros(shape, dtype.long_name) for shape, dtype in zip(_fix_shapes(module), dtypes, strict=True)]
        try:
            code = _compile(module)
        except StageError as error:
            raise StageError(
                f"the general path has no reference for it ({error}); {_ADVICE}", step="reference"
            ) from None
    activity.begin("reference")
    if status := _run(code, [*(np.asarray(array, order="C") for array in arguments), *outputs]):
        op_id, fault = divmod(status, FAULTS)
        where = f" in {graph.ops[op_id].describe()}" if op_id else ""
        what = Fault(fault).name.lower().replace("_", " ")
        raise StageError(f"the example inputs fail{where}: {what}; give others with `examples`", step="reference")
    return outputs


def _lower(module: ir.Module, sizes: Sequence[tuple[int, ...]]) -> None:
    """A dynamic model is answered with its sizes fixed, so it shares none of the program's reasoning about them.

    Only StableHLO's passes carry fixed sizes through all of a function, so the other dialects get theirs as Linalg.
    """
    entry.forget_shapes(module)
    if module.operation.attributes[dialects.ATTRIBUTE].value == "stablehlo":
        entry.specialise(module, "stablehlo", sizes)
    for step in dialects.steps_for(module):
        steps.run(_SPELL_ATTENTION if step.name == "keep-attention" else [step], module)
    if any(not argument.type.has_static_shape for argument in entry.body(module).arguments):
        entry.specialise(module, "linalg", sizes)
        steps.run(steps.module_passes("canonicalize"), module)


def _refine_attention(module: ir.Module) -> None:
    """Upstream spells it out, and crashes where the result's type has fewer sizes than the operands'."""
    for op in modules.find(module, "torch.aten.scaled_dot_product_attention".__eq__):
        stated = op.result.type
        query, value, result = (types.read(kind) for kind in (op.operands[0].type, op.operands[2].type, stated))
        if query and value and result and not result.is_static and len(query.shape) == len(result.shape):
            known = zip(result.shape, (*query.shape[:-1], value.shape[-1]), strict=True)
            op.result.set_type(replace(result, shape=tuple(own or derived for own, derived in known)).built())
            with ir.InsertionPoint.after(op), op.location:
                loosened = create("torch.tensor_static_info_cast", [op.result], [stated])
            op.result.replace_all_uses_except(loosened.result, loosened)


_SPELL_ATTENTION = (*steps.function_passes("canonicalize"), steps.Step("refine-attention", _refine_attention))


def _fix_shapes(module: ir.Module) -> list[tuple[int, ...]]:
    """Makes the results' shapes static, and gives them. They follow from the inputs' where a type has a `?`."""
    results = entry.results(module)
    if not all(result.type.has_static_shape for result in results):
        with ir.InsertionPoint(entry.body(module).operations[-1]):
            for slot, tensor in enumerate(read_graph(module).results):
                sizes = [shapes.evaluate(size, {}) for size in tensor.shape]
                kind = ir.RankedTensorType.get(sizes, results[slot].type.element_type)
                results[slot] = create("tensor.cast", [results[slot]], [kind]).result
        entry.set_results(module, results)
    return [tuple(result.type.shape) for result in results]


def _compile(module: ir.Module) -> MachineCode:
    # An import's key does not name the host's CPU, so nearly all take the same code.
    features = {name for name in host.features() if not name.startswith("avx512")}
    backend = CpuBackend(chips.best(host.architecture(), features))
    steps.run((*backend.schedule(module, {"path": "general"}), *backend.to_llvm_dialect()), module)
    return backend.generate(backend.to_llvm_ir(module))


def _run(generated: MachineCode, buffers: Sequence[Array]) -> int:
    code, scratch = Code(), Block(shapes.evaluate(generated.report.scratch, {}))
    kernel = _KERNEL(code.load("the reference", generated.binary, ENTRY)[0])
    pointers = np.array([*(buffer.ctypes.data for buffer in buffers), scratch.address], np.uint64)
    tiles = range(shapes.evaluate(generated.report.tiles, {}))
    return next((int(status) for tile in tiles if (status := kernel(pointers.ctypes.data, None, tile))), 0)
