"""From a file of MLIR to all that `import` leaves: IR, signature, ops, weights and reference."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dawn_dist import extras
from dawn_dist.errors import StageError, unknown
from dawn_dist.frontends import examples, resizing
from dawn_dist.frontends.imported import Imported, Put
from dawn_dist.frontends.mlir import entry, files, types
from dawn_dist.frontends.mlir.graph import ImportedFunction, import_graph, with_others
from dawn_dist.frontends.sources import UNFUSED, Input, Source
from dawn_dist.ir.mlir import modules
from dawn_dist.plan import shapes
from dawn_dist.plan.model import OWN_LOWERING, DType, Reference, TensorSpec
from dawn_dist.runtime.tensors import Array

_AT_OTHER_SIZES = (StageError, ValueError, OverflowError, MemoryError)
"""Where a window is wider than its axis, upstream's unsigned arithmetic gives a size that cannot be allocated."""


def preload() -> None:
    _unfused()


def _unfused() -> Any:
    return importlib.import_module(UNFUSED)


def import_source(source: Source, put: Put) -> Imported:
    given = examples.read(source)
    with modules.context() as context:
        context.allow_unregistered_dialects = True
        module = files.read(Path(source.location))
        entry.isolate(module)
        dialect, names, arguments = files.dialect(module), entry.argument_names(module), entry.body(module).arguments
        stated = {
            name: types.in_signature(name, argument.type) for name, argument in zip(names, arguments, strict=True)
        }
        inputs = _inputs(stated, source, given)
        kinds = _pinned({name: kind for name, (_, kind) in stated.items()}, inputs, source)
        entry.specialise(module, dialect, [kind.shape for kind in kinds.values()])
        graph = import_graph(module, dialect, names, file=source.location)
    sizes = None
    if not all(kind.is_static for kind in kinds.values()):
        graph, sizes = _unfused().settle(graph, kinds, source.dynamic, {n: array.shape for n, array in inputs.items()})
    arrays = [inputs[spec.name] if spec.name in inputs else _made_up(spec, graph) for spec in graph.inputs]
    uses_xla = dialect == "stablehlo" and not extras.missing("jax")
    if outputs := _expected(graph, {name: array for name, array in given.items() if name.startswith("output")}):
        reference = graph.reference(arrays, outputs, f"the outputs in {Path(str(source.examples)).name}", None, put)
    elif (answered := _reference(graph, arrays, uses_xla, put)) is not None:
        reference = answered
    else:
        known = sizes or [kind.known_sizes for _, kind in graph.outputs]
        return graph.imported(Reference((), OWN_LOWERING), known, put)
    sizes = sizes or [output.shape for output in reference.examples[0].outputs]
    answers = resizing.answers(graph.signature, arrays, lambda x: _reference(graph, x, uses_xla, put), _AT_OTHER_SIZES)
    others = [other for _, other in answers if other]
    if reference.framework != OWN_LOWERING and (rest := {other.framework for other in others} - {reference.framework}):
        reference = replace(
            reference, framework=f"{reference.framework}, or at other sizes {' or '.join(sorted(rest))}"
        )
    return graph.imported(with_others(reference, others), sizes, put)


def _reference(graph: ImportedFunction, arrays: Sequence[Array], uses_xla: bool, put: Put) -> Reference | None:
    def by(answer: Callable[..., list[Array]], name: str) -> Reference | None:
        runs = partial(answer, graph), partial(answer, graph, wide=True)
        return graph.reference(arrays, outputs, name, runs, put) if (outputs := answer(graph, arrays)) else None

    if uses_xla:
        from dawn_dist.frontends.jax import xla

        with suppress(StageError):
            return by(xla.answer, xla.NAME)
    return by(_unfused().answer, OWN_LOWERING)


def _inputs(
    stated: Mapping[str, tuple[DType, types.TensorType]], source: Source, given: Mapping[str, Array]
) -> dict[str, Array]:
    """The inputs that the examples file has, and made-up ones where the zoo file gives a shape."""
    names = list(stated)
    # `numpy.savez` names arrays that it is given by position.
    places = {f"arr_{number}": name for number, name in enumerate(names)}
    arrays = {places.get(name, name): a for name, a in given.items() if name in names or not name.startswith("output")}
    for name in (*arrays, *(spec.name for spec in source.inputs)):
        if name not in names:
            raise StageError(f"inputs of {source}: {unknown('input', name, names)}", step="inputs")
    lacking = [name for name in names if name not in arrays]
    if lacking and any(each.startswith("output") and each not in names for each in given):
        raise StageError(f"{source.examples} has expected outputs, but not the input {lacking[0]}", step="inputs")
    arrays = {spec.name: examples.generate(spec) for spec in source.inputs} | arrays
    return {name: _fitting(name, arrays[name], *stated[name]) for name in names if name in arrays}


def _pinned(
    kinds: Mapping[str, types.TensorType], inputs: Mapping[str, Array], source: Source
) -> dict[str, types.TensorType]:
    """An input that has an example takes its sizes, but for those that `dynamic` names."""
    for each in source.dynamic:
        if each.input not in kinds:
            raise StageError(f"dynamic: {unknown('input', each.input, kinds)}", step="inputs")
        if kinds[each.input].shape[each.axis : each.axis + 1] != (None,):
            where = f"axis {each.axis} of {each.input}"
            raise StageError(f"dynamic: {each.dimension!r} is {where}, and the file has no `?` there", step="inputs")
    named = {(each.input, each.axis) for each in source.dynamic}
    return dict(kinds) | {
        name: replace(kinds[name], shape=tuple(None if (name, a) in named else n for a, n in enumerate(array.shape)))
        for name, array in inputs.items()
    }


def _made_up(spec: TensorSpec, graph: ImportedFunction) -> Array:
    example = graph.signature.example_sizes
    return examples.generate(Input(spec.name, spec.dtype, tuple(shapes.evaluate(size, example) for size in spec.shape)))


def _expected(graph: ImportedFunction, given: Mapping[str, Array]) -> list[Array]:
    """Empty if the examples file has no outputs."""
    names = sorted(given.keys() - {spec.name for spec in graph.inputs})
    if names and names != sorted(graph.output_names):
        wanted = ", ".join(graph.output_names)
        raise StageError(f"the examples have {', '.join(names)}, and the model's outputs are {wanted}", step="inputs")
    outputs = zip(graph.output_names, graph.outputs, strict=True)
    return [_fitting(name, given[name], *output) for name, output in outputs if names]


def _fitting(name: str, array: Array, dtype: DType, kind: types.TensorType) -> Array:
    wanted = "float32" if dtype is DType.BF16 else dtype.long_name
    if array.dtype.name != wanted or not kind.admits(array.shape):
        sizes = ", ".join("?" if size is None else str(size) for size in kind.shape)
        found = f"{array.dtype.name}{list(array.shape)}"
        raise StageError(f"the example of {name} is {found}, and the model has {wanted}[{sizes}]", step="inputs")
    return np.asarray(array, wanted, order="C")
