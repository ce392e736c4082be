"""`flex_attention`. Its two functions are traced over whole tensors, and `partition` fuses them into the kernel."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Graph
from torch.nn.attention.flex_attention import BlockMask, noop_mask
from torch.utils import _pytree as pytree

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rewrites import control

# By its full name, since the package has an op of the same name.
upstream = importlib.import_module("torch._higher_order_ops.flex_attention")

_ENDLESS = 1 << 30
"""The size of the one block that stands for no `BlockMask`."""


@dataclass(frozen=True)
class _BlockMask:
    lists: tuple[Tensor, ...]
    size: tuple[int, int]
    mask_mod: Callable[..., Tensor]

    @classmethod
    def of(cls, flattened: Sequence[Any]) -> Self:
        *_, rows, columns, mask_mod = flattened
        lists = (part for part in flattened[2:6] if part is not None and min(rows, columns) < _ENDLESS)
        return cls(tuple(lists), (rows, columns), mask_mod)


def allow_as_inputs(arguments: object) -> None:
    """Lets export see the tensors in a `BlockMask`, if there is one among a model's arguments."""
    leaves = pytree.tree_leaves(arguments, is_leaf=lambda leaf: isinstance(leaf, BlockMask))
    masks = [leaf for leaf in leaves if isinstance(leaf, BlockMask)]
    if any(mask.mask_mod is not noop_mask for mask in masks):
        raise StageError(
            "an input is a BlockMask with a mask_mod, and a program takes only tensors, so it could not follow that "
            "function; keep the mask as an attribute of the model, or make it in forward() from tensors",
            step="inputs",
        )
    if masks and BlockMask not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(
            BlockMask,
            BlockMask._flatten,  # type: ignore[arg-type]
            BlockMask._unflatten,  # type: ignore[arg-type]
            flatten_with_keys_fn=BlockMask._flatten_with_keys,  # type: ignore[arg-type]
            serialized_type_name=f"{BlockMask.__module__}.BlockMask",
        )


class _Spelt(HigherOrderOperator):
    """Export lets only a higher-order op take functions. Tracing goes straight through this one."""

    def __call__(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _attend(*args)


_SPELT = _Spelt("dawn_flex_attention")  # type: ignore[no-untyped-call]


@contextmanager
def as_primitives(graph: Graph) -> Iterator[None]:
    """While this lasts, tracing the graph again gives `dawn.flex` for each `flex_attention`."""
    every = (node for each in control.with_bodies(graph) for node in each.nodes)
    nodes = [node for node in every if node.target is upstream.flex_attention]
    try:
        for node in nodes:
            node.target = _SPELT
        yield
    finally:
        for node in nodes:
            node.target = upstream.flex_attention


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    blocks, scores = _BlockMask.of(block_mask), primitives.scores(query, key)
    index = [torch.arange(size) for size in scores.shape]

    def modified(raw: Tensor) -> Tensor:
        return _everywhere(lambda *at: score_mod(*at, *score_captures), index, raw).to(raw.dtype)

    mask = _everywhere(lambda *at: blocks.mask_mod(*at, *mask_captures), index)
    result = primitives.flex([query, key, value, mask, modified(scores)], blocks.lists, blocks.size, scale)
    # The last result is each row's highest score, which PyTorch refuses to give on a CPU, where models are traced.
    if not options.get("OUTPUT_LOGSUMEXP"):
        return result, result.new_empty(0), result.new_empty(0)
    # The kernel does not give its totals, so they come from stored scores.
    keys = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    stored = modified(query.to(scores.dtype) @ keys.to(scores.dtype).mT * scale)
    sees = _sees(blocks, key.shape[-2])
    stored = stored.masked_fill(~_everywhere(lambda *at: sees(*at, *mask_captures), index), -math.inf)
    return result, stored.logsumexp(-1) / math.log(2), result.new_empty(0)


def _everywhere(function: Callable[..., Tensor], index: Sequence[Tensor], *whole: Tensor) -> Tensor:
    """Applies a function of the scalars of `whole` and of their batch, head, query and key."""
    for axis in reversed(range(len(index))):
        mapped = (0 if other == axis else None for other in range(len(index)))
        function = torch.vmap(function, in_dims=(*[0] * len(whole), *mapped))
    return function(*whole, *index)


def _sees(blocks: _BlockMask, keys: int) -> Callable[..., Tensor]:
    """A `mask_mod` that also goes by the lists: a full block is seen, and one that is in neither list is not."""
    if not blocks.lists:
        return blocks.mask_mod
    columns = torch.arange((keys + blocks.size[1] - 1) // blocks.size[1])
    tables = [_table(*pair, columns) for pair in zip(blocks.lists[::2], blocks.lists[1::2], strict=True)]

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor, *captures: Any) -> Tensor:
        def listed(table: Tensor) -> Tensor:
            place = batch % table.shape[0], head % table.shape[1], query // blocks.size[0], key // blocks.size[1]
            found: Tensor = torch.ops.aten.index(table, list(place))
            return found

        partial, *full = map(listed, tables)
        seen = partial & blocks.mask_mod(batch, head, query, key, *captures)
        return seen | full[0] if full else seen

    return sees


def _table(counts: Tensor, indices: Tensor, columns: Tensor) -> Tensor:
    """Whether each block is listed."""
    is_used = torch.arange(indices.shape[-1]) < counts[..., None]
    return ((indices[..., None, :] == columns[:, None]) & is_used[..., None, :]).any(-1)


@contextmanager
def eager_by_the_lists() -> Iterator[None]:
    """Eager PyTorch looks only at a `BlockMask`'s function, where its compiled kernels and its manual go by the lists.

    The two differ for a mask from `from_kv_blocks`. While this lasts, eager PyTorch goes by the lists too.
    """
    original = upstream._math_attention_inner

    def inner(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, *rest: Any) -> Any:
        sees = _sees(_BlockMask.of(block_mask), key.shape[-2])
        return original(query, key, value, score_mod, (*block_mask[:-1], sees), *rest)

    # Without the flag, even an eager call goes through Dynamo.
    untraced = mock.patch("torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    with untraced, mock.patch.object(upstream, "_math_attention_inner", inner):
        yield
