"""What a program takes and gives. It writes to none of its arguments, so what a model changes becomes results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import precision
from dawn_dist.frontends.pytorch.calls import Effects, type_of_number
from dawn_dist.frontends.pytorch.rewrites.widening import converted


@dataclass(frozen=True)
class SignatureTypes:
    """The types of a model's inputs and outputs before it was converted to half precision."""

    inputs: Sequence[torch.dtype]
    outputs: Sequence[torch.dtype]


def effects_of(program: ExportedProgram) -> Effects:
    """What a program changes in place. It must have been decomposed."""
    signature = program.graph_signature
    changed = {spec.target for spec in signature.output_specs if spec.kind is OutputKind.USER_INPUT_MUTATION}
    tensors = [
        node.name for node, spec in _arguments(program) if spec.kind is InputKind.USER_INPUT and _is_tensor(node)
    ]
    own = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    return Effects(
        tuple(slot for slot, name in enumerate(tensors) if name in changed),
        tuple(str(spec.target) for spec in signature.output_specs if spec.kind in own),
    )


def keep_tensor_arguments(
    program: ExportedProgram, effects: Effects
) -> tuple[dict[Node, tuple[str, torch.Tensor]], list[Node]]:
    """Drops unused weights, and the plain values that export has already written into the graph.

    State becomes the last inputs. It is a weight too, which nothing reads, and which holds its first value.
    """
    stored, graph = {**program.state_dict, **program.constants}, program.graph
    weights, inputs = {}, []
    for node, spec in _arguments(program):
        if spec.kind is InputKind.USER_INPUT and _is_tensor(node):
            inputs.append(node)
        elif not node.users and spec.target not in effects.state:
            graph.erase_node(node)
        elif _is_tensor(node) and spec.target is not None:
            weights[node] = (spec.target, stored[spec.target].detach())
        else:
            raise StageError(f"the input {node.name!r} is not a tensor; pass it as one, or fix its value")
    for name in effects.state:
        first = next(node for node, (target, _) in weights.items() if target == name)
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            inputs.append(graph.placeholder(name.replace(".", "_")))
        inputs[-1].meta = dict(first.meta)
        first.replace_all_uses_with(inputs[-1])
    return weights, inputs


def store_state_as_taken(weights: dict[Node, tuple[str, torch.Tensor]], inputs: list[Node], effects: Effects) -> None:
    """In half precision, an input may be wider than what the model has."""
    taken = dict(zip(effects.state[::-1], inputs[::-1], strict=False))
    for node, (name, tensor) in weights.items():
        if name in taken:
            node.meta, weights[node] = dict(taken[name].meta), (name, tensor.to(taken[name].meta["val"].dtype))


def keep_tensor_results(program: ExportedProgram, inputs: Sequence[Node], effects: Effects) -> list[Node]:
    """The model's own, then the inputs that it changed, and then its state."""
    output = program.graph.output_node()
    results, changed = [], {}
    for value, spec in zip(output.args[0], program.graph_signature.output_specs, strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT:
            changed[spec.target] = value
        elif value is not None:
            results.append(value if _is_tensor(value) else _boxed(program.graph, value))
    results += [changed[name] for name in (*(inputs[slot].name for slot in effects.inputs), *effects.state)]
    if not results:
        raise StageError("the model returns no tensor")
    output.args = (tuple(results),)
    return results


def _arguments(program: ExportedProgram) -> list[tuple[Node, Any]]:
    return list(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))


def _is_tensor(value: object) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def _boxed(graph: Graph, value: Any) -> Node:
    if (kind := type_of_number(value.meta.get("val") if isinstance(value, Node) else value)) is None:
        raise StageError(f"the model returns {value!r}; return tensors and numbers only")
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(torch.ops.aten.full.default, ([], value), {"dtype": kind})
    node.meta["val"] = torch._subclasses.FakeTensorMode().from_tensor(torch.empty((), dtype=kind))
    return node


def convert_signature(
    graph: Graph, inputs: list[Node], results: list[Node], declared: SignatureTypes | None
) -> list[Node]:
    """Converts inputs and results between the signature's types and the graph's. Returns the new results."""
    declared = declared or SignatureTypes(*([node.meta["val"].dtype for node in nodes] for nodes in (inputs, results)))
    if len(declared.outputs) != len(results):
        raise StageError(f"the model returns {len(declared.outputs)} tensors, but {len(results)} in half precision")
    output = graph.output_node()
    with graph.inserting_before(output):
        results = [
            node if node.meta["val"].dtype is outer else converted(graph, node, outer, node)
            for node, outer in zip(results, map(precision.in_signature, declared.outputs), strict=True)
        ]
    output.args = (tuple(results),)
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node, outer in zip(inputs, map(precision.in_signature, declared.inputs), strict=True):
        if (inner := node.meta["val"].dtype) is outer:
            continue
        node.meta["val"] = node.meta["val"].to(outer)
        node.meta.pop("tensor_meta", None)
        if users := list(node.users):
            with graph.inserting_before(first):
                narrowed = converted(graph, node, inner, node)
            for user in users:
                user.replace_input_with(node, narrowed)
    return list(output.args[0])  # type: ignore[arg-type]
