"""What is empty, or is computed from empty tensors alone, becomes a constant. Upstream takes few empty tensors."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true


def fold(graph: Graph) -> None:
    for node in list(graph.nodes):
        tensor = node.meta.get("val")
        if node.op != "call_function" or not isinstance(tensor, torch.Tensor) or has_free_unbacked_symbols(tensor):
            continue
        is_empty = any(isinstance(size, int) and size == 0 for size in tensor.shape)
        if (value := 0 if is_empty else _from_nothing(node) if _is_static(tensor) else None) is not None:
            with graph.inserting_before(node):
                shape = list(tensor.shape) if _is_static(tensor) else graph.materialize_symints(tensor.shape)
            node.target, node.args = torch.ops.aten.full.default, (shape, value)
            node.kwargs = {"dtype": tensor.dtype}


def _is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape)


def _is_empty(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _is_static(value) and statically_known_true(value.numel() == 0)


def _from_nothing(node: Node) -> Any:
    """The one value of all its elements, if its operands are all empty."""
    operands = [source.meta.get("val") for source in node.all_input_nodes]
    if getattr(node.target, "namespace", None) != "aten" or not operands or not all(map(_is_empty, operands)):
        return None
    args, kwargs = map_arg(
        (node.args, node.kwargs), lambda n: torch.zeros(n.meta["val"].shape, dtype=n.meta["val"].dtype)
    )
    result = node.target(*args, **kwargs).flatten()  # type: ignore[operator]
    return result[0].item() if result.isclose(result[0], 0, 0, equal_nan=True).all() else None
