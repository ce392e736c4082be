"""Runs `torch.export` on a call, with the dynamic dimensions that a zoo file or a caller asks for."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast
from unittest import mock

import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export import dynamic_shapes as export_shapes
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dawn_dist.errors import StageError
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.pytorch import attention, values
from dawn_dist.frontends.pytorch.calls import ModuleCall, tensors_in
from dawn_dist.frontends.pytorch.sizes import branches
from dawn_dist.frontends.sources import Source

Axes: TypeAlias = list[dict[int, Any]]
"""For each tensor of a call, the `Dim` or the hint, such as `Dim.AUTO`, of each axis that has one."""

_TRACED_SIZE = 3
"""Export takes a size of 0 or 1 for a constant, so such a dimension is traced at this size instead."""
_SPECIALISED = re.compile(r"You marked L\[('\w+')\]\.size\(\)\[(\d+)\] as dynamic but your code specialized it")


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    names: dict[tuple[int, int], str]
    """The names of the dynamic dimensions, by the input's place and the axis."""
    taken: Sequence[branches.Branch] = ()
    """What the model's Python asked about sizes."""

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        """The traced inputs, which have symbolic sizes."""
        nodes = {node.name: node for node in self.program.graph.find_nodes(op="placeholder")}
        names = self.program.graph_signature.user_inputs
        return tensors_in([nodes[name].meta["val"] for name in names if name in nodes])


def export_source(call: ModuleCall, source: Source) -> Exported:
    """The dimensions of `source.dynamic` have no bounds but those that the model itself sets."""
    shapes = {name: tuple(tensor.shape) for name, tensor in zip(call.names, call.tensors, strict=True)}
    if misfit := source.misfit(shapes):
        raise StageError(misfit, step="export")
    dims = {entry.dimension: Dim(entry.dimension) for entry in source.dynamic}
    axes = [{entry.axis: dims[entry.dimension] for entry in source.dynamic if entry.input == name} for name in shapes]
    with blamed("torch.export", "export"):
        try:
            return export(call, axes)
        except _ConstrainedError as error:
            return _export_within_bounds(call, axes, error)


def export_live(call: ModuleCall, dynamic_shapes: Any) -> Exported:
    with blamed("reading dynamic_shapes", "export", given=True):
        axes = _flatten(call, dynamic_shapes)
    with blamed("torch.export", "export"):
        return export(call, axes)


class _ConstrainedError(StageError):
    """Export could not show that the model holds for all the sizes that were asked for."""

    def __init__(self, causes: Sequence[str], fixes: Sequence[str]) -> None:
        detail = f"export suggests {'; '.join(fixes).replace(', max=oo', '')}" if fixes else " ".join(causes[:2])
        super().__init__(f"the model holds only for some sizes of its dynamic dimensions: {detail}", step="export")
        self.fixes = fixes


def _export_within_bounds(call: ModuleCall, axes: Axes, refusal: _ConstrainedError) -> Exported:
    """Tries again with the bounds that export suggests, as for a table of positions, or with those that it infers."""
    if refusal.fixes:
        suggestion = "\n".join(["Suggested fixes:", *refusal.fixes])
        refined = export_shapes.refine_dynamic_shapes_from_suggested_fixes(suggestion, axes)
        with suppress(_ConstrainedError):
            return export(call, cast(Axes, refined))
    # A named dimension is refused even where a size computed from it might be 1, as after any convolution.
    exported = export(call, [dict.fromkeys(dims, Dim.DYNAMIC) for dims in axes])
    names, inputs = _names(axes), exported.inputs
    sizes = {(name, str(inputs[slot].shape[axis])) for (slot, axis), name in names.items()}
    if len(sizes) > len(set(names.values())):
        raise refusal
    return replace(exported, names=names)


def export(call: ModuleCall, axes: Axes) -> Exported:
    def trace() -> ExportedProgram:
        traced = call.with_tensors(map(_traceable, call.tensors, axes)).on_copies()
        collection = ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor, dims in zip(traced.tensors, axes, strict=True):
            collection[tensor] = dims
        return torch.export.export(
            call.module,
            traced.args,
            traced.kwargs,
            dynamic_shapes=collection if any(axes) else None,  # type: ignore[arg-type]
            strict=False,
        )

    try:
        # `flex_attention` goes through Dynamo. To say why it traces again, Dynamo compares the sizes with those of
        # each earlier call in this process, which fixes a dynamic size whose example is equal to one.
        with (
            mock.patch("torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons", return_value=[]),
            branches.recorded() as taken,
        ):
            program = attention.at_any_length(trace)
    except GuardOnDataDependentSymNode as error:
        cause = "a branch or a size depends on a tensor's values; compute both sides and choose with torch.where"
        raise ValueError(cause).with_traceback(error.__traceback__) from error
    except UserError as error:
        if error.error_type is UserErrorType.CONSTRAINT_VIOLATION:
            raise _explain(str(error)) from error
        raise
    except AssertionError as error:
        # PyTorch fails so while it words a refusal whose bound is a fraction, as in "7/3 <= n".
        if bound := re.fullmatch(r"Expected op to be '==', got \S+ for (.+)", str(error)):
            raise _ConstrainedError([f"export needs {bound[1]}"], ()) from error
        raise
    return Exported(program, _names(axes), taken)


def _names(axes: Axes) -> dict[tuple[int, int], str]:
    return {
        (slot, axis): getattr(dim, "root", dim).__name__
        for slot, dims in enumerate(axes)
        for axis, dim in dims.items()
        if isinstance(dim, Dim)
    }


def _traceable(tensor: torch.Tensor, dims: dict[int, Any]) -> torch.Tensor:
    shape = list(tensor.shape)
    for axis, dim in dims.items():
        if isinstance(dim, Dim):
            root, size_at = getattr(dim, "root", dim), getattr(dim, "fn", int)
            if any(shape[axis] == size_at(small) for small in range(root.min, 2)):
                shape[axis] = size_at(int(min(_TRACED_SIZE, root.max)))
        elif shape[axis] <= 1 and dim.type is Dim.DYNAMIC.type:
            shape[axis] = min(_TRACED_SIZE, dim.max or _TRACED_SIZE)
    return values.resize(tensor, shape)


def _explain(message: str) -> StageError:
    causes, _, suggested = message.partition("Suggested fixes:")
    fixes = re.findall(r"^\s+(\w+ = .+)$", suggested, re.MULTILINE)
    fixed = [f"the dimension {match[1]!r}" for fix in fixes if (match := re.fullmatch(r"(\w+) = (\d+)", fix))]
    fixed += [f"axis {axis} of {name}" for name, axis in _SPECIALISED.findall(causes)]
    if fixed:
        return StageError(
            f"{fixed[0]} cannot be dynamic: the model fixes its size, as a reshape to a constant, a weight of that "
            "size, an input that is not marked dynamic or a loop over it, like nn.LSTM's, does",
            step="export",
        )
    return _ConstrainedError(re.findall(r"^\s+- (.+)$", causes, re.MULTILINE) or [causes.strip()], fixes)


def _flatten(call: ModuleCall, dynamic_shapes: Any) -> Axes:
    """Takes any form of `dynamic_shapes` that `torch.export` does."""
    if isinstance(dynamic_shapes, ShapesCollection | export_shapes.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(call.module, call.args, call.kwargs)  # type: ignore[no-untyped-call]
    if not dynamic_shapes:
        return [{} for _ in call.tensors]
    export_shapes._check_dynamic_shapes(call.arguments, dynamic_shapes)
    axes: Axes = []

    def collect(_path: object, leaf: object, spec: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            given = spec.items() if isinstance(spec, dict) else enumerate(spec or ())
            axes.append({axis % leaf.ndim: dim for axis, dim in given if not isinstance(dim, int | None)})

    by_name = isinstance(dynamic_shapes, dict)
    ordered = [dynamic_shapes[name] for name in call.arguments] if by_name else list(dynamic_shapes)
    export_shapes._tree_map_with_path(collect, list(call.arguments.values()), ordered, tree_name="inputs")
    return axes
