"""A launch in an eager run, for the reference: the kernel's own reference function, or else Triton's interpreter."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch.triton import places

_ADVICE = "set `{}.reference` to a function of the same arguments that writes its results with PyTorch"
_ACCESSES = {"load": (0, 1), "store": (0, 2), "atomic_rmw": (1, 3), "atomic_cas": (0, None)}
"""The interpreter's native functions that touch memory, with the places of their addresses and of their mask."""


def run(kernel: Any, reference: Any, grid: tuple[int, ...], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Returns the name of what ran."""
    kwargs = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    if reference:
        reference(*args, **kwargs)
        return "reference functions"
    # The exact answer for a half-precision model comes from a mode in which every op gives float32, as a view does.
    is_widened = torch.empty(0, dtype=torch.float16).dtype is torch.float32
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
    given = [getattr(leaf, "base", leaf) for leaf in pytree.tree_leaves((args, kwargs))]
    if any(isinstance(each, torch.Tensor) and each.dtype is torch.bfloat16 for each in given):
        raise StageError(f"Triton's interpreter is wrong in bfloat16; {_ADVICE.format(kernel.__name__)}")
    with ExitStack() as stack, torch._C.DisableTorchFunction(), _disable_current_modes():
        if is_widened:
            semantic = interpreter.interpreter_semantic
            stack.enter_context(mock.patch.object(semantic, "cast", partial(_cast_wide, semantic.cast)))
        _keep_inside(kernel.__name__, [places.span(each) for each in given if isinstance(each, torch.Tensor)], stack)
        try:
            _interpret(kernel, grid, args, kwargs, stack)
        except interpreter.InterpreterError as error:
            if isinstance(error.__cause__, StageError):
                raise error.__cause__ from None
            advice = _ADVICE.format(kernel.__name__)
            raise StageError(f"Triton's interpreter cannot run {kernel.__name__}: {error}; {advice}") from None
    return f"the interpreter of Triton {triton.__version__}"


def _keep_inside(name: str, spans: Sequence[range], stack: ExitStack) -> None:
    """The interpreter checks no address, so a kernel that lacks a mask would overwrite this process's memory."""

    def checked(access: Any, addresses_at: int, mask_at: int | None, *args: Any) -> Any:
        addresses = args[addresses_at]
        is_safe = np.zeros(addresses.shape, bool) if mask_at is None else np.logical_not(args[mask_at])
        for span in spans:
            is_safe = is_safe | ((addresses >= span.start) & (addresses < span.stop))
        if not is_safe.all():
            where, block = places.users_line(), interpreter.interpreter_builder.grid_idx
            raise StageError(f"the Triton kernel {name} reaches outside its tensors at {where}, in block {block}")
        return access(*args)

    native = interpreter._interpreter
    for function, layout in _ACCESSES.items():
        stack.enter_context(mock.patch.object(native, function, partial(checked, getattr(native, function), *layout)))


def _cast_wide(cast: Any, value: Any, kind: Any, *rounding: Any, **named: Any) -> Any:
    if kind.scalar.is_fp16() or kind.scalar.is_bf16():
        return cast(value, triton.language.float32)
    return cast(value, kind, *rounding, **named)


def _interpret(
    kernel: Any, grid: tuple[int, ...], args: Sequence[Any], kwargs: Mapping[str, Any], stack: ExitStack
) -> None:
    """The interpreter patches `triton.language` for each function that is called, and would leave it so."""
    patched: set[str] = set()

    def prepared(function: Any) -> Any:
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            stack.callback(interpreter._patch_lang(function.fn).restore)
        return interpreter.InterpretedFunction(function.fn)

    stack.enter_context(mock.patch.object(JITFunction, "__call__", lambda f, *a, **k: prepared(f).rewrite()(*a, **k)))
    prepared(kernel).run(*args, grid=grid, warmup=False, **kwargs)
