"""The decompositions and kernels that plugins have for PyTorch's ops."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from dawn_dist import plugins
from dawn_dist.errors import StageError
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.pytorch.rewrites import experts
from dawn_dist.plugins import TensorType

_ELEMENTS = {torch.bool: "i1", torch.bfloat16: "bf16"}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """With Dawn's own for other libraries' ops, where no plugin has a word to say."""
    own = {op: rule for op, rule in _by_overload(experts.RULES).items() if op not in kernels()}
    return own | _by_overload(plugins.REGISTERED.decompositions)


def kernels() -> dict[Any, Callable[..., Any]]:
    return _by_overload(plugins.REGISTERED.kernels)


def kernel_text(node: Node, write: Callable[..., str]) -> str:
    args, kwargs = [], {}
    for place, parameter in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        given = node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
        value = _described(given, f"the argument {parameter.name!r} of {node.target}")
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    with blamed(f"the kernel function for {node.target}", "import-graph", given=True):
        text = write(*args, **kwargs)
    if not isinstance(text, str):
        raise StageError(f"the kernel function for {node.target} must return MLIR as a string, not {text!r}")
    return text


def _described(value: object, what: str) -> object:
    if isinstance(value, Node) and isinstance(tensor := value.meta.get("val"), torch.Tensor):
        element = _ELEMENTS.get(tensor.dtype) or f"{'if'[tensor.is_floating_point()]}{tensor.dtype.itemsize * 8}"
        return TensorType(tuple(size if isinstance(size, int) else None for size in tensor.shape), element)
    if any(isinstance(each, Node) for each in (value if isinstance(value, list | tuple) else [value])):
        raise StageError(f"{what} is neither a tensor nor a constant, so a hand-written kernel cannot take it")
    return value


def _by_overload(table: Mapping[str, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """A name without an overload stands for all of them. One that no loaded library defines is not in the model."""
    found: dict[Any, Callable[..., Any]] = {}
    for name, function in table.items():
        namespace, _, rest = name.replace("::", ".").partition(".")
        op, _, overload = rest.partition(".")
        if op and (packet := getattr(getattr(torch.ops, namespace), op, None)):
            found |= {getattr(packet, each): function for each in packet.overloads() if overload in ("", each)}
    return found
