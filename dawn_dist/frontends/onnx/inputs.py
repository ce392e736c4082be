"""A model's example inputs."""

import re
from collections.abc import Mapping, Sequence

from onnx import GraphProto, ValueInfoProto

from dawn_dist.errors import StageError, unknown
from dawn_dist.frontends import examples
from dawn_dist.frontends.imported import dtype_of as dtype_of_array
from dawn_dist.frontends.sources import Input
from dawn_dist.lowerings.onnx.nodes import dtype_of
from dawn_dist.plan.model import DType
from dawn_dist.runtime.tensors import Array

_BY_NAME = (("batch", 1), ("channel", 3), ("height|width", 224), ("samples", 16_000), ("seq|len|time|token", 128))
_IMAGE, _LENGTH = (1, 3, 224, 224), 128
_PASSING = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""These ops keep the values of indices, so a table that their result indexes also bounds their operand."""


def names(graph: GraphProto) -> list[str]:
    """An input that has an initializer is a weight."""
    weights = {tensor.name for tensor in graph.initializer}
    return [each.name for each in graph.input if each.name not in weights]


def choose(graph: GraphProto, specs: Sequence[Input], given: Mapping[str, Array]) -> dict[str, Array]:
    """An example for each input, in the graph's order."""
    wanted = set(names(graph))
    declared = {each.name: each for each in graph.input if each.name in wanted}
    outputs = [each.name for each in graph.output]
    stated = {spec.name: spec for spec in specs}
    stated |= {n: Input(n, dtype_of_array(a), a.shape) for n, a in given.items() if n in declared or n not in outputs}
    sizes: dict[str, int] = {}
    for name, spec in stated.items():
        if name not in declared:
            raise _failure(f"inputs: {unknown('input', name, declared)}")
        _check(declared[name], spec, sizes)
    if not given.keys().isdisjoint(set(outputs) - set(declared)) and (lacking := declared.keys() - given.keys()):
        raise _failure(f"the examples file has expected outputs, but not the input {', '.join(sorted(lacking))}")
    tables = _table_sizes(graph)

    def made_up(name: str) -> Array:
        spec = stated.get(name) or _default(declared[name], sizes)
        rows = tables.get(name)
        return examples.generate(spec, rows or examples.SMALL_INDEX, token_types=min(rows or 2, 2))

    return {name: given[name] if name in given else made_up(name) for name in declared}


def at_shapes(
    graph: GraphProto, arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Made up again, where a default size has had to change."""
    specs = [Input(name, dtype_of_array(arrays[name]), shape) for name, shape in shapes.items()]
    return choose(graph, specs, {name: array for name, array in arrays.items() if array.shape == shapes[name]})


def signature_type(value: ValueInfoProto) -> DType:
    if not value.type.HasField("tensor_type"):
        kind = str(value.type.WhichOneof("value")).removesuffix("_type")
        raise _failure(f"{value.name!r} is of the kind {kind}, and a program takes and gives only tensors")
    if (dtype := dtype_of(value.type.tensor_type.elem_type)) is DType.BF16:
        raise _failure(f"{value.name!r} is bfloat16, which numpy lacks; cast it to or from float32 in the model")
    return dtype


def _check(value: ValueInfoProto, spec: Input, sizes: dict[str, int]) -> None:
    """Also notes the sizes that `spec` gives to symbolic dimensions."""
    dtype, axes = signature_type(value), value.type.tensor_type.shape.dim
    fits = not value.type.tensor_type.HasField("shape") or (
        len(axes) == len(spec.shape)
        and all(axis.dim_value <= 0 or axis.dim_value == size for axis, size in zip(axes, spec.shape, strict=True))
    )
    if dtype is not spec.dtype or not fits:
        wanted = ", ".join(axis.dim_param or str(axis.dim_value or "?") for axis in axes)
        raise _failure(f"the model takes {spec.name} as {dtype}[{wanted}], not as {spec.dtype}{list(spec.shape)}")
    sizes.update((axis.dim_param, size) for axis, size in zip(axes, spec.shape, strict=False) if axis.dim_param)


def _default(value: ValueInfoProto, sizes: dict[str, int]) -> Input:
    dtype, axes, shape = signature_type(value), value.type.tensor_type.shape.dim, []
    if not value.type.tensor_type.HasField("shape"):
        raise _failure(
            f'the model has no shape for {value.name}; give one: inputs = {{ {value.name} = "1x...x{dtype}" }}'
        )
    for place, axis in enumerate(axes):
        by_place = _IMAGE[place] if len(axes) == len(_IMAGE) else _LENGTH if place else 1
        size = next((size for words, size in _BY_NAME if re.search(words, axis.dim_param.lower())), by_place)
        if axis.HasField("dim_value") and axis.dim_value >= 0:
            size = axis.dim_value
        shape.append(sizes.setdefault(axis.dim_param, size) if axis.dim_param else size)
    return Input(value.name, dtype, tuple(shape))


def _table_sizes(graph: GraphProto) -> dict[str, int]:
    """For each value that is used as an index, the rows of the smallest table that it indexes."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    rows: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and len(node.input) == 2 and shapes.get(node.input[0]):
            name, count = node.input[1], shapes[node.input[0]][0]
        elif node.op_type in _PASSING and node.input and not rows.keys().isdisjoint(node.output[:1]):
            name, count = node.input[0], rows[node.output[0]]
        else:
            continue
        rows[name] = min(rows.get(name, count), count)
    return rows


def _failure(message: str) -> StageError:
    return StageError(message, step="inputs")
