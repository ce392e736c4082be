"""A launch as a node of the exported graph, and its kernel's ops as ops of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.triton import identities
from dawn_dist.plan import codec
from dawn_dist.plan.model import Op
from dawn_dist.plan.triton_calls import TritonCall

_PREFIX = "triton_launch"


@dataclass(frozen=True)
class Traced:
    call: TritonCall
    source: str
    """The line that launches it."""
    ops: tuple[Op, ...]
    """One for each position, with no id yet."""


def launch(operands: Sequence[torch.Tensor], written: int, traced: Traced) -> Sequence[torch.Tensor]:
    """The new values of the last `written` operands."""
    results = _primitive(written)(list(operands), codec.encode(traced).decode())
    return [results] if written == 1 else list(results)


@cache
def _primitive(written: int) -> Callable[..., Any]:
    """Upstream's importer takes an op with several results, and not one that gives a list."""

    def results(operands: Sequence[torch.Tensor], _call: str) -> object:
        made = tuple(each.new_empty(each.shape) for each in operands[-written:])
        return made[0] if written == 1 else made

    tensors = ", ".join(["Tensor"] * written)
    return primitives._primitive(f"{_PREFIX}{written}(Tensor[] operands, str call) -> ({tensors})", results)


def number(ops: dict[Node, Op]) -> list[Op]:
    """The ops inside kernels, whose ids follow the model's own. Each launch in `ops` is told them, and is renamed."""
    inner: list[Op] = []
    names = identities.Names()
    for node, op in ops.items():
        if str(node.target).startswith(f"dawn.{_PREFIX}"):
            traced, first = codec.decode(str(node.args[1]).encode(), Traced), len(ops) + len(inner) + 1
            name = traced.call.name
            ops[node] = replace(
                op, name=names.unused(_PREFIX), kind="triton.launch", source=traced.source, part_of=name
            )
            inner += identities.as_launched(traced.ops, ops[node], first, names)
            call = replace(traced.call, ops=tuple(range(first, first + len(traced.ops))))
            node.args = (node.args[0], codec.encode(call).decode())
    return inner
