"""Modes of eager PyTorch for the reference: one settles the order among ties, and one makes sums exact."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dawn_dist.frontends import rounding
from dawn_dist.frontends.pytorch.calls import tensors_in

aten = torch.ops.aten

_ORDERS = frozenset({"sort", "argsort", "topk", "kthvalue", "mode"})
_SUMS = frozenset({
    "sum", "nansum", "mean", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm", "dist", "trace",
    "dot", "vdot", "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", "_cdist_forward",
    "prod", "cumprod", "cumsum", "logsumexp", "logcumsumexp", "_softmax", "_safe_softmax", "_log_softmax",
    "native_layer_norm", "native_group_norm", "native_batch_norm", "renorm", "_weight_norm_interface",
    "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d",
    "mse_loss", "smooth_l1_loss", "huber_loss", "nll_loss_forward", "nll_loss2d_forward",
    "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "index_add", "scatter_add", "scatter_reduce", "_embedding_bag", "_embedding_bag_forward_only",
    "_scaled_dot_product_flash_attention_for_cpu",
})  # fmt: skip
_SPELT_SUMS = _SUMS | {"reduce", "scan", "scaled_dot_product_attention"}
"""The same ops, under the names that a decomposed graph has for them."""
_SMALL = 1 << 20
"""A model with so few elements in all its tensors runs in a millisecond or two."""


def _name(op: object) -> str:
    return str(getattr(getattr(op, "overloadpacket", op), "__name__", ""))


def _nodes(program: ExportedProgram) -> Iterator[Node]:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _shapes(nodes: Sequence[Node]) -> list[list[int]]:
    """At the example's sizes, which a symbol has as its hint."""
    tensors = tensors_in([node.meta.get("val") for node in nodes])
    return [[size if isinstance(size, int) else size.node.hint or 1 for size in tensor.shape] for tensor in tensors]


def has_ties(exported: ExportedProgram) -> bool:
    """Whether PyTorch leaves the order of some op's results open."""
    return any(_name(node.target) in _ORDERS for node in _nodes(exported))


def needs_exact_sums(decomposed: ExportedProgram) -> bool:
    """A long sum may be off by more than the tolerance. So may a short one that cancels, which is looked for where
    that costs next to nothing.
    """
    nodes = list(_nodes(decomposed))
    sums = [node for node in nodes if _name(node.target) in _SPELT_SUMS and _shapes([node])]
    if sums and sum(map(math.prod, _shapes(nodes))) <= _SMALL:
        return True
    return any(rounding.is_long_sum(_shapes(node.all_input_nodes), _shapes([node])[0]) for node in sums)


def stable_ties(is_wanted: bool) -> AbstractContextManager[object]:
    return _StableTies() if is_wanted else nullcontext()  # type: ignore[no-untyped-call]


class _StableTies(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Of the answers that PyTorch allows, gives the one of its stable sort, which is the one that a program gives."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        if _name(func) not in _ORDERS or not args[0].ndim or not args[0].numel():
            return results
        parameters = func._schema.arguments
        given = {p.name: p.default_value for p in parameters} | dict(kwargs or {})
        given |= {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
        x, axis = args[0], given["dim"]
        descending = bool(given.get("descending") or given.get("largest"))
        order = torch.sort(x, dim=axis, descending=descending, stable=True).indices
        if _name(func) == "topk":
            order = order.narrow(axis, 0, given["k"])
        elif _name(func) == "kthvalue":
            order = order.narrow(axis, given["k"] - 1, 1)
        elif _name(func) == "mode":
            mode = results[0] if given["keepdim"] else results[0].unsqueeze(axis)
            order = ((x == mode) | (x.isnan() & mode.isnan())).cumsum(axis).argmax(axis, keepdim=True)
        if isinstance(results, torch.Tensor):
            return results.copy_(order)
        for result, settled in zip(results, (x.gather(axis, order), order), strict=True):
            result.copy_(settled.reshape(result.shape))
        return results


class ExactSums(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Each float32 op that sums does so in float64, and rounds once. Every tensor keeps its type, so a model means
    what it did.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _name(func) not in _SUMS or func._schema.is_mutable:
            return func(*args, **kwargs)
        kinds = {getattr(leaf, "dtype", leaf) for leaf in pytree.tree_leaves((args, kwargs))}
        # Batch norm writes to its running statistics, though its schema does not say so.
        if torch.float64 in kinds or (func is aten.native_batch_norm.default and args[3] is not None):
            return func(*args, **kwargs)
        wide_args, wide_kwargs = _retyped((args, kwargs), torch.float32, torch.float64)
        return _retyped(func(*wide_args, **wide_kwargs), torch.float64, torch.float32)


def _retyped(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    def retyped(leaf: Any) -> Any:
        return leaf.to(new) if isinstance(leaf, torch.Tensor) and leaf.dtype is old else new if leaf is old else leaf

    return pytree.tree_map(retyped, tree)
