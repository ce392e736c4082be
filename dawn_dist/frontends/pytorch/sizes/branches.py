"""Records each test that a model's Python makes of a dynamic size while it is exported.

Export answers as if every dimension were at least 2, and leaves no guard where that settles the answer. So its guards
do not show `if x.shape[0] == 1`, nor an op's own check that a size is at least 2.
"""

import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files
from torch.utils import _pytree as pytree

from dawn_dist.frontends.pytorch.rewrites import control
from dawn_dist.frontends.pytorch.sizes.symbols import expression

aten = torch.ops.aten

_COMPARISONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
_MESSENGERS = re.compile(rf"torch|torch\.fx\.experimental\.(sym_node|symbolic_shapes)|{re.escape(__name__)}")
"""Modules whose frames only forward a comparison of sizes, and never make one."""
_TRACER = re.compile(r"dawn_dist\.|torch\.(?!nn\.|functional$|distributions\.|_dynamo\.variables\.tensor$)")
"""These choose between layouts, which are all the same at a size of 1. The exceptions are written on top of the ops, as
a model is. Dynamo asks for the model inside `torch.cond` and `flex_attention`."""
_SQUEEZES = (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
_VIEWS_OR_COPIES = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


@dataclass(frozen=True)
class Branch:
    condition: sympy.Basic
    """What was true of the sizes while the model was traced."""
    place: str
    is_required: bool = False
    """Where it does not hold, PyTorch raises an error."""


@contextmanager
def checks_recorded() -> Iterator[list[Branch]]:
    """Only what `torch._check` and its C++ twin are asked, by anyone."""
    checks: list[Branch] = []
    expect = SymNode.expect_true

    def expecting(node: SymNode, file: str, line: int) -> bool:
        condition = node.expr
        if (holds := expect(node, file, line)) and node.hint is not None and condition.free_symbols:
            checks.append(Branch(condition, _asker(sys._getframe()) or "a check of PyTorch's", is_required=True))
        return holds

    # Each guard names the first frame that is not among these, which must not be a wrapper of this module's.
    uninteresting_files().add(__file__)
    with mock.patch.object(SymNode, "expect_true", expecting):
        yield checks


@contextmanager
def recorded() -> Iterator[list[Branch]]:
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
        branches: list[Branch] = stack.enter_context(checks_recorded())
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


def squeezes(graph: Graph) -> Iterator[Branch]:
    """A squeeze tests each of its axes for a size of 1."""
    for node in _nodes(graph):
        if getattr(node.target, "overloadpacket", None) in _SQUEEZES and (shape := node.args[0].meta["val"].shape):
            asked = node.args[1] if node.args[1:] else range(len(shape))
            yield from _not_one([shape[axis] for axis in ([asked] if isinstance(asked, int) else asked)], "squeeze()")


def copies(graph: Graph) -> Iterator[Branch]:
    """At a size of 1, `contiguous` or `reshape` may give a view where it made a copy. A later write can tell."""
    changed = set(written(graph))
    for node in _nodes(graph) if changed else ():
        if getattr(node.target, "overloadpacket", None) in _VIEWS_OR_COPIES:
            storages = {_storage(node), _storage(node.args[0])}
            if len(storages) > 1 and storages & changed:
                yield from _not_one(node.args[0].meta["val"].shape, f"{node.target.overloadpacket.__name__}()")


def requirements(graph: Graph) -> Iterator[Branch]:
    """The requirements of Python's division, and of a circular pad, whose C++ makes a plain test and not a check."""
    for node in _nodes(graph):
        if node.target is aten.pad.default and node.args[2:3] == ("circular",):
            for place, amount in enumerate(node.args[1]):
                size = node.args[0].meta["val"].shape[-1 - place // 2]
                yield Branch(sympy.Le(expression(amount), expression(size), evaluate=False), "pad()", is_required=True)
        divisor = node.args[1] if node.target in _DIVISIONS else None
        if isinstance(divisor, Node) and isinstance(size := divisor.meta.get("val"), torch.SymInt):
            yield Branch(sympy.Ne(expression(size), 0, evaluate=False), "a division", is_required=True)


def written(graph: Graph) -> Iterator[int]:
    """The storages that it writes to."""
    for node in _nodes(graph):
        # Export detaches each constant in place, which changes no element.
        is_op = hasattr(node.target, "_schema") and node.target is not aten.detach_.default
        parameters = node.target._schema.arguments if is_op else ()
        given = dict(zip((each.name for each in parameters), node.args, strict=False)) | node.kwargs
        for each in parameters:
            if each.alias_info and each.alias_info.is_write:
                yield from map(_storage, pytree.tree_leaves(given.get(each.name) or ()))


def _not_one(sizes: Iterable[Any], place: str) -> Iterator[Branch]:
    return (Branch(sympy.Ne(expression(n), 1, evaluate=False), place) for n in sizes if expression(n).free_symbols)


def _storage(node: Node) -> int:
    tensor = node.meta["val"]
    # Under `vmap`, as in a mask's function, a tensor only wraps the one that has the storage.
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    address: int = tensor.untyped_storage()._cdata
    return address


def _nodes(graph: Graph) -> list[Any]:
    return [node for each in control.with_bodies(graph) for node in each.nodes]
