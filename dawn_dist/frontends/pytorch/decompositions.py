"""Which PyTorch ops are rewritten into simpler ones before import."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from dawn_dist.frontends.pytorch import control, custom_ops, empties, flex
from dawn_dist.frontends.pytorch.attention import ATTENTION, at_any_length
from dawn_dist.frontends.pytorch.rules import RULES
from dawn_dist.frontends.pytorch.widening import widen

aten = torch.ops.aten

_CHECKS = (aten._assert_tensor_metadata.default, aten._assert_async.msg)
_ON_SIZES = {torch.sym_min: torch.ops.prim.min.int, torch.sym_max: torch.ops.prim.max.int}
"""Upstream's importer knows only the second of each."""


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A functional copy of `program` in the ops that `linalg` can lower."""
    handwritten = custom_ops.kernels()
    # Attention is a kernel of its own, and a branch or a loop is one kernel.
    is_nested = any(graph.find_nodes(op="call_function", target=ATTENTION) for graph in control.bodies(program.graph))
    whole = {*handwritten, *([] if is_nested else [ATTENTION])}
    table = {op: rule for op, rule in _table().items() if op not in whole}
    if ATTENTION in table:
        # Two branches must lay their results out alike.
        table[ATTENTION] = lambda *args, **kwargs: _table()[ATTENTION](*args, **kwargs).contiguous()
    with flex.as_primitives(program.graph):
        decomposed: ExportedProgram = at_any_length(
            lambda: program.run_decompositions(table | custom_ops.decompositions())
        )
    for graph in control.with_bodies(decomposed.graph):
        for target in _CHECKS:
            for node in graph.find_nodes(op="call_function", target=target):
                graph.erase_node(node)
        for function, op in _ON_SIZES.items():
            for node in graph.find_nodes(op="call_function", target=function):
                node.target = op
        empties.fold(graph)
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or node.meta.get("val") is None)
        widen(graph)
    return decomposed


def prepare() -> None:
    """Does beforehand what the first `decompose` of a process would."""
    _table()


@cache
def _table() -> dict[Any, Callable[..., Any]]:
    return dict(get_decomposition_table()) | RULES
