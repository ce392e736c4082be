"""A rule takes its op's arguments, and computes it with other ops. If it returns `NotImplemented`, the op stays."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

RULES: dict[Any, Callable[..., Any]] = {}

Rule = TypeVar("Rule", bound=Callable[..., Any])


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def borrow(*ops: Any) -> None:
    """Takes PyTorch's own decomposition, which upstream's table leaves out."""
    for op in ops:
        RULES[op] = decomposition_table.get(op) or functools.partial(op._op_dk, _COMPOSITE)


def checks(*ops: Any) -> Callable[[Rule], Rule]:
    """For a function that only checks an op's arguments. PyTorch's own decomposition follows it."""

    def register(check: Rule) -> Rule:
        def checked(decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            check(*args, **kwargs)
            return decomposition(*args, **kwargs)

        borrow(*ops)
        RULES.update({op: functools.partial(checked, RULES[op]) for op in ops})
        return check

    return register
