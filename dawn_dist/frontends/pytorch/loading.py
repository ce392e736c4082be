"""A source becomes a module in evaluation mode, with its example inputs."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dawn_dist.errors import StageError, unknown
from dawn_dist.frontends import building, examples
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.pytorch import precision, values
from dawn_dist.frontends.pytorch.calls import ModuleCall, as_module
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plan.model import DType


@dataclass(frozen=True)
class LoadedModule(ModuleCall):
    original: ModuleCall | None = None
    """The model as its source has it, if this one was converted to another type."""


def load(source: Source) -> LoadedModule:
    return load_built(source, None if source.kind is Kind.CHECKPOINT else building.build(source))


def load_built(source: Source, built: object) -> LoadedModule:
    """`built` is what a Python source's function returned."""
    loaded = _load_checkpoint(source) if source.kind is Kind.CHECKPOINT else _load_python(source, built)
    return precision.convert_inputs(loaded, source.dtype) if source.dtype else loaded


def _load_python(source: Source, built: object) -> LoadedModule:
    call = _call(source, built)
    with blamed("eval()", "load", given=True):
        call.module.eval()
    original = precision.convert_module(call, source.dtype) if source.dtype else None
    return LoadedModule(call.module, call.args, call.kwargs, original=original)


def _load_checkpoint(source: Source) -> LoadedModule:
    from dawn_dist.frontends.hub import checkpoint

    with blamed(f"loading {source}", "load"):
        folder = Path(source.location)
        module, missing = checkpoint.load_checkpoint(folder, source.architecture, DType.F32)
        # Their `forward` takes any keyword, and would ignore a misspelt one.
        given = examples.by_name(examples.read(source), _parameters(module))
        _check_names(module, [*given, *(spec.name for spec in source.inputs)])
        call = ModuleCall.of(module, given or values.generate(source.inputs or checkpoint.infer_inputs(module), module))
        checkpoint.refuse_random_weights(module, missing, call.arguments)
        if source.dtype is None:
            return LoadedModule(module, call.args, call.kwargs)
        # Loaded again, since `transformers` knows which tensors must stay in float32, and `Module.to` does not.
        converted, _ = checkpoint.load_checkpoint(folder, source.architecture, source.dtype)
        return LoadedModule(converted, call.args, call.kwargs, original=call)


def _call(source: Source, built: object) -> ModuleCall:
    given = examples.read(source)
    if isinstance(built, tuple | list) and len(built) == 2:
        built = as_module(*built), built[1]
    match built:
        case torch.nn.Module() as module if source.inputs or given:
            pass
        case (torch.nn.Module() as module, example_inputs):
            if not (source.inputs or given):
                with blamed("reading the example inputs", "inputs", given=True):
                    return ModuleCall.of(module, example_inputs)
        case _:
            parts = built if isinstance(built, tuple | list) else [built]
            raise StageError(
                f"{source} returned ({', '.join(type(part).__name__ for part in parts)}); return (module, "
                "example_inputs), or only the module if the zoo file gives its `inputs`",
                step="build",
            )
    given = examples.by_name(given, _parameters(module))
    if inspect.getfullargspec(module.forward).varkw is None:
        _check_names(module, [*given, *(spec.name for spec in source.inputs)])
    return ModuleCall.of(module, given or values.generate(source.inputs, module))


def _parameters(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def _check_names(module: torch.nn.Module, names: Sequence[str]) -> None:
    known = _parameters(module)
    for name in names:
        if name not in known:
            raise StageError(f"inputs of {type(module).__name__}: {unknown('input', name, known)}", step="inputs")
