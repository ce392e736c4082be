"""Ops that no program can match PyTorch on, whatever their lowering."""

import torch
from torch.fx import Node

from dawn_dist.frontends.pytorch.calls import tensors_in

aten = torch.ops.aten

_COPIES = (torch.ops.prims.convert_element_type.default, aten.to.dtype, aten.clone.default, aten.view.default)


def reason(node: Node) -> str | None:
    tensors = tensors_in([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    if any(tensor.is_complex() for tensor in tensors):
        return "complex numbers are not supported"
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return "sparse tensors are not supported"
    if _is_random(node):
        return "it draws random numbers; call eval() on the model, or pass the numbers as an input"
    if node.target is aten.empty.memory_format and _is_returned(node):
        return "the model returns memory that it never wrote"
    return None


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" or (user.target in _COPIES and _is_returned(user)) for user in node.users)


def _is_random(node: Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    is_primitive = getattr(node.target, "namespace", None) == "dawn"
    return not is_primitive and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
