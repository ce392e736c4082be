"""From a jitted JAX function to all that `import` leaves: IR, signature, ops, weights and reference."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np

from dawn_dist.errors import StageError
from dawn_dist.frontends import resizing
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.imported import Imported, Put
from dawn_dist.frontends.jax import calls, guards, polymorphism, tracing, xla
from dawn_dist.frontends.jax.polymorphism import Polymorphic
from dawn_dist.frontends.mlir import entry
from dawn_dist.frontends.mlir.graph import ImportedFunction, import_graph, with_others
from dawn_dist.frontends.sources import Source
from dawn_dist.ir.mlir import modules
from dawn_dist.plan.model import Reference
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime.tensors import Array
from dawn_dist.symbolic import solving

_ON_BOUNDS = (
    "a function must be right for every size, unless constraints of `jax.export.symbolic_shape` in `dynamic_shapes` "
    "say which can occur; a size that is not named there or in `dynamic` keeps the example's value"
)


def import_live(
    function: object, example_inputs: object, dynamic_shapes: Any, put: Put, source: Source | None = None
) -> Imported:
    """The `dynamic` of a source goes before `dynamic_shapes`."""
    with jax.default_device(jax.devices("cpu")[0]):
        with blamed("reading the example inputs", "inputs", given=True):
            call = calls.FunctionCall.of(function, example_inputs)
            inputs = calls.on_host(call.arrays)
        with blamed("reading the dynamic shapes", "inputs", given=True):
            wanted = polymorphism.of_source(source, call) if source and source.dynamic else None
            wanted = wanted or (None if dynamic_shapes is None else polymorphism.by_input(dynamic_shapes, call))
            polymorphic = polymorphism.polymorphic(wanted, inputs) if wanted else None
        graph, shapes = _dynamic_graph(call, inputs, polymorphic) if polymorphic else _graph(call, inputs)
        with blamed("running the function", "reference"):
            reference = _reference(call, graph, inputs, put)
        others = resizing.answers(graph.signature, inputs, lambda resized: _reference(call, graph, resized, put))
        reference = with_others(reference, (other for _, other in others))
    return graph.imported(reference, shapes, put)


def _graph(
    call: calls.FunctionCall, inputs: Sequence[Array], polymorphic: Polymorphic | None = None
) -> tuple[ImportedFunction, list[tuple[Size, ...]]]:
    """The traced function, and the shapes of its outputs."""
    with blamed("tracing the function", "export"):
        text, weights, outputs = tracing.to_stablehlo(call, polymorphic.inputs if polymorphic else inputs)
    with modules.context() as context:
        context.allow_unregistered_dialects = True
        module = modules.parse(text)
        entry.isolate(module)
        if polymorphic:
            polymorphism.adapt(module, polymorphic.shapes)
        if len(entry.body(module).arguments) != len(weights) + len(inputs):
            raise StageError("the function has a side effect, such as a callback or a print", step="export")
        return import_graph(module, "stablehlo", call.names, weights), list(map(polymorphism.shape_of, outputs))


def _dynamic_graph(
    call: calls.FunctionCall, inputs: Sequence[Array], polymorphic: Polymorphic
) -> tuple[ImportedFunction, list[tuple[Size, ...]]]:
    try:
        with guards.recorded(polymorphic) as assumed:
            graph, outputs = _graph(call, inputs, polymorphic)
    except StageError as error:
        if error.__cause__ is None:
            raise
        raise StageError(f"{str(error).rstrip('.')}; {_ON_BOUNDS}", step=error.step) from error.__cause__
    sizes, given = polymorphic.shapes, [array.shape for array in inputs]
    return graph.sized(sizes, solving.values_of(sizes, given), (*polymorphic.constraints, *assumed), given), outputs


def _reference(call: calls.FunctionCall, graph: ImportedFunction, inputs: Sequence[Array], put: Put) -> Reference:
    # XLA compiles only static shapes.
    static = cache(lambda: _graph(call, inputs)[0] if graph.dimensions else graph)

    def own(arrays: Sequence[Array]) -> list[Array]:
        if "is_stable = false" in graph.ir:
            with suppress(StageError):
                return xla.answer(static(), arrays)
        typed = (array.astype(like.dtype, copy=False) for array, like in zip(arrays, inputs, strict=True))
        return _as_in_signature(calls.on_host(call(*typed)))

    def exact(arrays: Sequence[Array]) -> list[Array]:
        """A function sets its own types, so XLA is given its StableHLO with those widened."""
        return xla.answer(static(), arrays, wide=True)

    given = _as_in_signature(inputs)
    return graph.reference(given, own(given), f"jax {jax.__version__}", (own, exact), put)


def _as_in_signature(arrays: Sequence[Array]) -> list[Array]:
    return [array.astype(np.float32) if array.dtype.name == "bfloat16" else array for array in arrays]
