"""Records each test that a model's Python makes of a dynamic size while it is exported.

Export answers as if every dimension were at least 2, and leaves no guard where that settles the answer. So its guards
do not show `if x.shape[0] == 1`.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dawn_dist.frontends.pytorch.rewrites import control
from dawn_dist.frontends.pytorch.sizes.symbols import expression

aten = torch.ops.aten

_COMPARISONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
_MESSENGERS = re.compile(rf"torch|torch\.fx\.experimental\.(sym_node|symbolic_shapes)|{re.escape(__name__)}")
"""Modules that only pass a question on."""
_TRACER = re.compile(r"dawn_dist\.|torch\.(?!nn\.|functional$|distributions\.|_dynamo\.variables\.tensor$)")
"""These choose between layouts, which are all the same at a size of 1. The exceptions are written on top of the ops, as
a model is. Dynamo asks for the model inside `torch.cond` and `flex_attention`."""
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)


@dataclass(frozen=True)
class Branch:
    condition: sympy.Basic
    """It held in the trace."""
    place: str


@contextmanager
def recorded() -> Iterator[list[Branch]]:
    branches: list[Branch] = []
    evaluate = ShapeEnv.evaluate_sym_node

    def note(condition: Any, *, held: bool) -> None:
        if place := _asker(sys._getframe()):
            negated = condition.negated if condition.is_Relational else sympy.Not(condition)
            branches.append(Branch(condition if held else negated, place))

    def evaluating(environment: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> sympy.Basic:
        # Answering may rewrite the node's expression.
        condition = node.expr
        answer = evaluate(environment, node, *args, **kwargs)
        if node.is_bool() and node.hint is not None and condition.free_symbols:
            note(condition, held=bool(answer))
        return answer

    def comparing(compare: Callable[..., Any], relation: Any) -> Callable[..., Any]:
        def compared(size: torch.SymInt, other: object) -> Any:
            result = compare(size, other)
            # Sympy itself settles `n > 0`, since to it every size is positive.
            is_settled = isinstance(result, torch.SymBool) and not result.node.expr.free_symbols
            if is_settled and isinstance(other, int | torch.SymInt) and size.node.hint is not None:
                note(relation(expression(size), expression(other), evaluate=False), held=bool(result.node.expr))
            return result

        return compared

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ShapeEnv, "evaluate_sym_node", evaluating))
        for name, relation in _COMPARISONS.items():
            method = comparing(getattr(torch.SymInt, f"__{name}__"), relation)
            stack.enter_context(mock.patch.object(torch.SymInt, f"__{name}__", method))
        yield branches


def _asker(frame: FrameType) -> str | None:
    """The model's line, unless tracing asks for itself."""
    while frame.f_back and _MESSENGERS.fullmatch(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    if _TRACER.match(frame.f_globals.get("__name__", "")):
        return None
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


def squeezes(graph: Graph) -> list[Branch]:
    """A squeeze tests each of its axes for a size of 1."""
    sizes = (size for _, axes in _squeezed(graph) for size in axes.values() if size.free_symbols)
    return [Branch(sympy.Ne(size, 1, evaluate=False), "squeeze()") for size in sizes]


def fix_squeezes(module: GraphModule) -> None:
    """Makes each drop the axes that it dropped in the trace, whatever their sizes, as the program will."""
    for node, axes in _squeezed(module.graph):
        dropped = [axis for axis, size in axes.items() if size == 1]
        node.target, node.args = node.target.overloadpacket.dims, (node.args[0], dropped)
    module.recompile()


def _squeezed(graph: Graph) -> Iterator[tuple[Any, dict[int, sympy.Expr]]]:
    """Each squeeze, and the sizes of the axes that it asks about."""
    nodes: list[Any] = [node for each in control.with_bodies(graph) for node in each.nodes]
    for node in nodes:
        if getattr(node.target, "overloadpacket", None) in _SQUEEZES and (shape := node.args[0].meta["val"].shape):
            asked = node.args[1] if node.args[1:] else range(len(shape))
            yield node, {axis: expression(shape[axis]) for axis in ([asked] if isinstance(asked, int) else asked)}
