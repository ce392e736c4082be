"""Half precision: converting a model to it, and running a model with and without it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Graph
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.pytorch.calls import ModuleCall, tensors_in
from dawn_dist.plan.model import DType

aten = torch.ops.aten
AnyCall = TypeVar("AnyCall", bound=ModuleCall)

HALVES = (torch.float16, torch.bfloat16)
_MATMULS = {op.default for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.convolution)}


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.long_name)
    return found


def convert_module(call: ModuleCall, dtype: DType) -> ModuleCall:
    """Converts the module in place, and returns a call that still answers with the weights that it had."""
    state = {
        name: tensor.detach()
        for path, part in call.module.named_modules()
        for named in (part.named_parameters, part.named_buffers)
        for name, tensor in named(path, recurse=False, remove_duplicate=False)
    }
    with blamed(f"converting the model to {dtype}", "load"):
        call.module.to(torch_type(dtype))
    return dataclasses.replace(call, state=state)


def convert_inputs(call: AnyCall, dtype: DType) -> AnyCall:
    return call.with_tensors(t.to(torch_type(dtype)) if t.is_floating_point() else t for t in call.tensors)


def narrowest(graph: Graph) -> DType:
    """The narrowest floating type that a graph computes in."""
    used = (node for node in graph.nodes if node.users)
    found = {tensor.dtype for tensor in tensors_in([node.meta.get("val") for node in used])}
    return next((dtype for dtype in DType if dtype.is_float and torch_type(dtype) in found), DType.F32)


def in_signature(dtype: torch.dtype) -> torch.dtype:
    """The type in which a program takes or gives such a tensor. numpy has no bfloat16."""
    return torch.float32 if dtype is torch.bfloat16 else dtype


def widened(value: Any) -> Any:
    """float32 for a half-precision type or tensor. Anything else is left as it is."""
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALVES else value
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALVES else value


def as_it_is(call: ModuleCall) -> tuple[torch.Tensor, ...]:
    """The outputs in the model's own types."""
    with _QuickMatmuls():  # type: ignore[no-untyped-call]
        return call.outputs()


def in_float32(call: ModuleCall) -> tuple[torch.Tensor, ...]:
    """The outputs with no half precision anywhere, the model's own casts included. The module is not changed."""
    wide = call.with_tensors(map(widened, call.tensors))
    with _Widening():
        outputs = wide.outputs()
    return tuple(map(widened, outputs))


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, keywords = pytree.tree_map(widened, (args, kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return (torch.Tensor.float if func in (torch.Tensor.half, torch.Tensor.bfloat16) else func)(
                *args, **keywords
            )


class _QuickMatmuls(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """PyTorch's half-precision matmuls sum in float32 and round once, but on most CPUs they do so in scalar loops.

    This does the same arithmetic through the float32 BLAS, so only the order of the sums differs.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _MATMULS:
            first, *others = {tensor.dtype for tensor in tensors_in(args)}
            # Mixed types are PyTorch's to refuse.
            if first in HALVES and not others:
                return func(*map(widened, args), **kwargs).to(first)
        return func(*args, **kwargs)
