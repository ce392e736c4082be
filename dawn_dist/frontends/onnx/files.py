"""Reads a model, and the external data that it names."""

import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from dawn_dist.errors import StageError
from dawn_dist.frontends import formats

_POINTER = b"version https://git-lfs"
_LARGE = 1 << 10
"""A tensor of fewer bytes is loaded at once, since shape inference reads its elements."""


def load(path: Path) -> ModelProto:
    """Large external data is checked, and stays in its file until it is wanted: see `mapped` and `take_in`."""
    data = path.read_bytes()
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        found = f"its {len(data)} bytes, which start {data[:8].hex()}, are no whole ONNX model"
        raise _failure(f"{path} is cut short or damaged: {found}") from None
    lacks = "graph" if not model.HasField("graph") else "opset" if not model.opset_import else None
    if lacks:
        raise _failure(f"{path} is cut short, or a protocol buffer of another kind: it has no {lacks}")
    if not model.graph.output:
        raise _failure(f"{path} has no outputs")
    sizes: dict[str, int] = {}
    for tensor in filter(is_external, tensors(model)):
        _locate(tensor, path, sizes)
        if length(tensor) < _LARGE:
            take_in(tensor)
    return model


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def length(tensor: TensorProto) -> int:
    """The bytes of its raw data, in a model that `load` gave."""
    return int(tensor.external_data[-1].value) if is_external(tensor) else len(tensor.raw_data)


def mapped(tensor: TensorProto) -> memoryview:
    """The bytes of an external tensor of a model that `load` gave, without a copy."""
    location, *numbers = (entry.value for entry in tensor.external_data)
    offset, size = map(int, numbers)
    if not size:
        return memoryview(b"")
    before = offset % mmap.ALLOCATIONGRANULARITY
    with Path(location).open("rb", buffering=0) as file:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        pages = mmap.mmap(file.fileno(), before + size, flags, mmap.PROT_READ, offset=offset - before)
    return memoryview(pages)[before:]


def take_in(tensor: TensorProto) -> None:
    if is_external(tensor):
        tensor.raw_data = bytes(mapped(tensor))
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def all_nodes(model: ModelProto) -> list[NodeProto]:
    return list(nested([*model.graph.node, *(node for function in model.functions for node in function.node)]))


def all_graphs(model: ModelProto) -> list[GraphProto]:
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    yield from (attribute.t for attribute in attributes if attribute.HasField("t"))
    sparse = [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    if sparse:
        raise _failure("sparse tensors are not supported")


def _locate(tensor: TensorProto, model: Path, sizes: dict[str, int]) -> None:
    """Gives the tensor a whole path, an offset and a length. `sizes` are of the files seen so far."""
    stated = {entry.key: entry.value for entry in tensor.external_data}
    location = stated.get("location", "")
    what = f"the data of {tensor.name!r} is in {location!r}, which"
    try:
        if location not in sizes:
            sizes[location] = _checked_size(location, model, what)
        size, offset = sizes[location], int(stated.get("offset", 0))
        end = offset + int(stated["length"]) if "length" in stated else size
    except (OSError, RuntimeError, ValueError) as error:
        raise _failure(f"{what} cannot be read: {error}") from None
    if not 0 <= offset <= end <= size:
        raise _failure(f"{what} is cut short: it has {size} bytes, and the data is from {offset} to {end}")
    del tensor.external_data[:]
    for key, value in (("location", model.absolute().parent / location), ("offset", offset), ("length", end - offset)):
        tensor.external_data.add(key=key, value=str(value))


def _checked_size(location: str, model: Path, what: str) -> int:
    path = (model.parent / location).resolve()
    # The hub's cache keeps a repository's files as links into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    if not formats.stays_inside(location) or not any(map(path.is_relative_to, folders)):
        raise _failure(f"{what} is outside the model's folder; put it in {model.parent}")
    if not path.is_file():
        raise _failure(f"{what} is not a file in {model.parent}")
    with (model.parent / location).open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise _failure(f"{what} is a Git LFS pointer, and not the file itself; run `git lfs pull`")
        return file.seek(0, os.SEEK_END)


def _failure(message: str) -> StageError:
    return StageError(message, step="load")
