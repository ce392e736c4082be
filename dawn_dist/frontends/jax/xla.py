"""XLA's answers for StableHLO, which share no lowering with a program."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jaxlib.cpu import _lapack
from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.frontends.mlir import entry, half_precision
from dawn_dist.frontends.mlir.graph import ImportedFunction
from dawn_dist.ir.mlir import modules
from dawn_dist.plan.model import DType
from dawn_dist.runtime.tensors import Array

NAME = f"the XLA of jax {jax.__version__}"


def answer(graph: ImportedFunction, inputs: Sequence[Array], *, wide: bool = False) -> list[Array]:
    """`wide` widens its floats, as `half_precision.widen` does. Raises `StageError` if XLA has no answer."""
    arguments = graph.arguments(inputs, wide=wide)
    if not wide:
        kinds = (spec.dtype for spec in (*graph.signature.weights, *graph.inputs))
        arguments = [
            a.view(jax.numpy.bfloat16) if k is DType.BF16 else a for a, k in zip(arguments, kinds, strict=True)
        ]
    device = jax.devices("cpu")[0]
    try:
        with jax.enable_x64():
            executable = _compiled(graph.ir, tuple(array.shape for array in arguments), graph.dtype if wide else None)
            return list(map(np.asarray, executable.execute([jax.device_put(array, device) for array in arguments])))
    except jax.errors.JaxRuntimeError as error:
        raise StageError(f"XLA cannot run the model: {error}", step="reference") from None


@lru_cache(2)
def _compiled(text: str, shapes: tuple[tuple[int, ...], ...], widened: DType | None) -> Any:
    with modules.context():
        module = modules.parse(text)
        entry.forget_shapes(module)
        entry.specialise(module, "stablehlo", shapes)
        if widened and not half_precision.widen(module, widened):
            raise StageError("the model has no form in a wider type", step="reference")
        for op in modules.find(module, "stablehlo.custom_call".__eq__):
            # A callback holds an address in the process that wrote it, and LAPACK's routines are named by their type.
            if widened or not op.attributes["call_target_name"].value.startswith("lapack_"):
                raise StageError("XLA is not given a custom call", step="reference")
            _lapack.initialize()
        for op in modules.find(module, "stablehlo.sort".__eq__):
            # Of the orders that ties may have, this is the one that a program gives.
            op.attributes["is_stable"] = ir.BoolAttr.get(True)
        values = (result for op in modules.find(module, bool) for result in op.results)
        if not all(getattr(value.type, "has_static_shape", True) for value in values):
            raise StageError("XLA compiles only static shapes", step="reference")
        text = str(module)
    device = jax.devices("cpu")[0]
    return device.client.compile_and_load(text, [device], backend.get_compile_options(1, 1))
