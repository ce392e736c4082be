"""From a PyTorch model to all that `import` leaves: IR, signature, ops, weights and reference."""

import dataclasses
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.imported import Imported, Put
from dawn_dist.frontends.pytorch import precision, reference, triton
from dawn_dist.frontends.pytorch.calls import ModuleCall, as_module
from dawn_dist.frontends.pytorch.exporting import Exported, export_live, export_source
from dawn_dist.frontends.pytorch.graph import DTYPES, import_graph
from dawn_dist.frontends.pytorch.loading import LoadedModule
from dawn_dist.frontends.pytorch.rewrites.decompositions import decompose
from dawn_dist.frontends.pytorch.signatures import SignatureTypes, effects_of
from dawn_dist.frontends.pytorch.sizes import branches, paths
from dawn_dist.frontends.sources import Source
from dawn_dist.plan.model import Signature, StoredTensor, Weights
from dawn_dist.symbolic import solving


def import_loaded(loaded: LoadedModule, source: Source, put: Put) -> Imported:
    with _inference() as stand_ins:
        return _naming(_import(loaded, export_source(loaded, source), put, loaded.original), stand_ins)


def import_live(model: object, example_inputs: object, dynamic_shapes: Any, put: Put) -> Imported:
    model = as_module(model, example_inputs)
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise StageError(
            f"a model is a torch.nn.Module, an ExportedProgram or a jitted JAX function, not {type(model).__name__}"
        )
    with _random_state_kept(), _inference() as stand_ins:
        if isinstance(model, ExportedProgram):
            return _import(_program_call(model, example_inputs, dynamic_shapes), Exported(model, {}), put)
        with blamed("reading the example inputs", "inputs", given=True):
            call = ModuleCall.of(model, example_inputs)
        with _evaluating(model):
            return _naming(_import(call, export_live(call, dynamic_shapes), put), stand_ins)


def _naming(imported: Imported, stand_ins: set[str]) -> Imported:
    """The reference says what ran the model's Triton kernels."""
    framework = " with ".join((imported.reference.framework, *sorted(stand_ins)))
    return dataclasses.replace(imported, reference=dataclasses.replace(imported.reference, framework=framework))


def _program_call(program: ExportedProgram, example_inputs: object, dynamic_shapes: Any) -> ModuleCall:
    if dynamic_shapes is not None:
        raise StageError("an ExportedProgram has its shapes already; give dynamic_shapes to torch.export instead")
    if example_inputs is None and program.example_inputs is not None:
        return ModuleCall.from_arguments(program.module(), *program.example_inputs)
    with blamed("reading the example inputs", "inputs", given=True):
        call = ModuleCall.of(program.module(), example_inputs)
    # A program takes each argument only in the way, by position or by name, that it was exported with.
    arguments, positional = list(call.arguments.items()), program.call_spec.in_spec.child(0).num_children
    return ModuleCall(call.module, tuple(value for _, value in arguments[:positional]), dict(arguments[positional:]))


def _import(call: ModuleCall, exported: Exported, put: Put, original: ModuleCall | None = None) -> Imported:
    """`original` is the model before it was converted to half precision."""
    with blamed("decomposing the graph", "import-graph"), branches.checks_recorded() as checks:
        program = decompose(exported.program)
        call = dataclasses.replace(call, effects=effects_of(program))
    exported = dataclasses.replace(exported, taken=[*exported.taken, *checks])
    original = original and dataclasses.replace(original, effects=call.effects)
    declared = _signature_types(original) if original else None
    with blamed("importing the graph", "import-graph"):
        graph = import_graph(program, exported.names, declared)
    signature = _as_called(graph.signature, call, exported)
    activity.begin("weights")
    weights = Weights(tuple(_store(tensor, put).blob for tensor in graph.weights))
    answered = reference.make(call, original or call, exported.program, program, signature, graph.dtype, put)
    return Imported(graph.ir, signature, graph.ops, weights, answered)


def _signature_types(original: ModuleCall) -> SignatureTypes:
    with blamed("forward()", "reference"):
        outputs = precision.as_it_is(original)
    inputs = (*original.tensors, *original.first_state)
    return SignatureTypes([tensor.dtype for tensor in inputs], [tensor.dtype for tensor in outputs])


def _as_called(signature: Signature, call: ModuleCall, exported: Exported) -> Signature:
    """Gives back what export changed or left out: the inputs' names, the example's sizes and the model's branches."""
    ranks = [tensor.ndim for tensor in (*call.tensors, *call.first_state)]
    if ranks != [len(spec.shape) for spec in signature.inputs]:
        wanted = ", ".join(f"{spec.name}{list(spec.shape)}" for spec in signature.inputs)
        raise StageError(f"the example inputs are not those that the model was exported with: {wanted}", step="inputs")
    # Export may have been given larger sizes than the example's.
    sizes = solving.values_of((spec.shape for spec in signature.inputs), (x.shape for x in call.tensors))
    dimensions = tuple(dataclasses.replace(d, example=sizes.get(d.name, d.example)) for d in signature.dimensions)
    for dimension in dimensions:
        if dimension.example < dimension.minimum:
            raise StageError(
                f"the dimension {dimension.name!r} is {dimension.example} in the example inputs, and the exported "
                f"model holds only from {dimension.minimum} up; give a larger example",
                step="export",
            )
    on_paths = paths.constraints(call, exported, signature)
    if broken := [each for each in on_paths if not each.allows({d.name: d.example for d in dimensions})]:
        raise StageError(
            f"the model treats the example's sizes apart, and {broken[0].message}; give a larger example, or fix "
            "that size",
            step="export",
        )
    signature = dataclasses.replace(signature, constraints=signature.constraints + on_paths)
    names = [*call.names, *call.effects.state]
    inputs = tuple(dataclasses.replace(spec, name=name) for spec, name in zip(signature.inputs, names, strict=True))
    changed = [f"new_{name}" for name in (*(names[slot] for slot in call.effects.inputs), *call.effects.state)]
    own = len(signature.outputs) - len(changed)
    renamed = (dataclasses.replace(s, name=name) for s, name in zip(signature.outputs[own:], changed, strict=True))
    return dataclasses.replace(
        signature, inputs=inputs, outputs=(*signature.outputs[:own], *renamed), dimensions=dimensions
    )


def _store(tensor: torch.Tensor, put: Put) -> StoredTensor:
    """A row-major tensor on the CPU is not copied."""
    flat = tensor.detach().cpu().resolve_neg().contiguous()
    # Strides mean nothing at a size of 0 or 1, and `contiguous` leaves them as they are.
    raw = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return StoredTensor(DTYPES[tensor.dtype], tuple(tensor.shape), put(raw.data))


@contextmanager
def _inference() -> Iterator[set[str]]:
    # The fast path of `nn.Transformer` zeroes padded positions, unlike the path that is exported.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), warnings.catch_warnings(), triton.launches_captured() as stand_ins:
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
            # PyTorch trips over a deprecation of its own whenever it copies an exported program.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield stand_ins
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    if not any(training for _, training in modes):
        yield
        return
    try:
        with blamed("eval()", "load", given=True):
            module.eval()
        yield
    finally:
        # Through `train`, since a module may override it. Parents come first, so each child has the last word.
        for part, training in modes:
            if part.training != training:
                part.train(training)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
