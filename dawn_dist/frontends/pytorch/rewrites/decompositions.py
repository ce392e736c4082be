"""Which PyTorch ops are rewritten into simpler ones before import."""

import operator
import typing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.attention import ATTENTION, at_any_length
from dawn_dist.frontends.pytorch.precision import HALVES
from dawn_dist.frontends.pytorch.rewrites import control, custom_ops, empties, flex
from dawn_dist.frontends.pytorch.rewrites.widening import widen
from dawn_dist.frontends.pytorch.rules import RULES

aten = torch.ops.aten

_CASTS = (aten.to, aten._to_copy, aten.type_as, aten.copy, aten.copy_)
_ON_SIZES: dict[Any, Any] = {
    torch.sym_min: torch.ops.prim.min.int,
    torch.sym_max: torch.ops.prim.max.int,
    torch.sym_float: aten.Float.Scalar,
}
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
    # PyTorch registers 11,000 kernels meanwhile. Each evaluates an annotation, which only `typing`'s class caches.
    cached_annotations = mock.patch("torch._ops.Callable", typing.Callable)
    with flex.as_primitives(program.graph), _rules_before_autograd(), cached_annotations:
        decomposed: ExportedProgram = at_any_length(
            lambda: program.run_decompositions(table | custom_ops.decompositions(), decompose_custom_triton_ops=True)
        )
    for graph in control.with_bodies(decomposed.graph):
        for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
            graph.erase_node(node)
        _keep_asserts(graph)
        _spell_sums(graph)
        for function, op in _ON_SIZES.items():
            for node in graph.find_nodes(op="call_function", target=function):
                node.target = op
        empties.fold(graph)
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or node.meta.get("val") is None)
        widen(graph)
        _mark_casts(graph)
    return decomposed


@contextmanager
def _rules_before_autograd() -> Iterator[None]:
    """PyTorch decomposes a few ops as they pass autograd, before it looks at any table."""
    key = torch._C.DispatchKey.Autograd
    early = [op for op in RULES if key in op.py_kernels]
    with ExitStack() as stack:
        for op in early:
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: _or_else(RULES[op], op.py_kernels[key])}))
            op._dispatch_cache.clear()
        yield


def _or_else(rule: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        return own(*args, **kwargs) if result is NotImplemented else result

    return decomposed


def _keep_asserts(graph: Graph) -> None:
    for target in (aten._assert_async.default, aten._assert_async.msg):
        for node in graph.find_nodes(op="call_function", target=target):
            node.target, node.args, node.kwargs = primitives.require, node.args[:1], {}


def _spell_sums(graph: Graph) -> None:
    """Upstream's importer adds only two sizes at a time."""
    for node in graph.find_nodes(op="call_function", target=torch.sym_sum):
        total, *terms = pytree.tree_leaves(node.args)
        for term in terms:
            value = sum(each.meta["val"] if isinstance(each, Node) else each for each in (total, term))
            with graph.inserting_before(node):
                total = graph.call_function(operator.add, (total, term))
            total.meta = {**node.meta, "val": value}
        node.replace_all_uses_with(total)
        graph.erase_node(node)


def _mark_casts(graph: Graph) -> None:
    """A cast to a half that the model writes becomes a `to`, which always rounds. Decompositions have their own."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        is_written = getattr(node.meta.get("original_aten"), "overloadpacket", None) in _CASTS
        if is_written and node.args[1] in HALVES:
            node.target = aten.to.dtype


def prepare() -> None:
    """Does beforehand what the first `decompose` of a process would."""
    _table()
    torch.export.default_decompositions()


@cache
def _table() -> dict[Any, Callable[..., Any]]:
    return dict(get_decomposition_table()) | RULES
