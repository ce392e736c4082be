"""A kernel's Python becomes TTIR for given arguments, through Triton's own front end and for no target."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch.utils import _pytree as pytree
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.runtime.jit import MockTensor, create_function_from_signature

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch.triton import places
from dawn_dist.frontends.triton import identities, writes
from dawn_dist.plan.model import Op

_MOST_CAPABLE = GPUTarget("cuda", 90, 32)
"""Triton's front end wants a target. This one's dots default to TF32, which is turned off unless a dot asks for it."""
_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "waves_per_eu", "matrix_instr_nonkdim", "kpack")


@dataclass(frozen=True)
class Specialised:
    text: str
    ops: tuple[Op, ...]
    written: frozenset[int]
    """Places among the arguments that are not constants."""


class Reader:
    """Reads each kernel once for each way in which it is specialised."""

    def __init__(self) -> None:
        self._backend = make_backend(_MOST_CAPABLE)
        self._known: dict[object, Specialised] = {}

    def read(
        self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Specialised, list[tuple[str, Any]], dict[str, int]]:
        """Also the type and value of each argument that is no constant, and the launch's options."""
        binder = create_function_from_signature(kernel.signature, kernel.params, self._backend)
        # Triton takes a mock tensor to be aligned, and the plan passes only such.
        mock_args, mock_kwargs = pytree.tree_map_only(torch.Tensor, lambda x: MockTensor(x.dtype), (args, dict(kwargs)))
        try:
            bound, specialisation, given = binder(*mock_args, **mock_kwargs)
        except TypeError as error:
            words = str(error).removeprefix("dynamic_func() ")
            raise StageError(f"the launch of {kernel.__name__} at {places.users_line()} is wrong: {words}") from None
        options = _options(kernel, given)
        real = bound | dict(zip(kernel.arg_names, args, strict=False)) | dict(kwargs)
        kinds = tuple(kind for kind, _ in specialisation)
        arguments = list(_leaves(kinds, [real[name] for name in kernel.arg_names]))
        key = (kernel.fn, tuple(specialisation), str(specialisation), options.get("num_warps"))
        if key not in self._known:
            self._known[key] = self._specialised(kernel, bound, specialisation, options, [k for k, _ in arguments])
        return self._known[key], arguments, options

    def _specialised(
        self, kernel: Any, bound: Any, specialisation: Any, options: Mapping[str, int], kinds: Sequence[str]
    ) -> Specialised:
        backend, context = self._backend, ir.context()
        chosen = {
            "num_warps": options.get("num_warps"),
            "enable_fp_fusion": True,
            "default_dot_input_precision": "ieee",
        }
        parsed, signature, constants, attributes = kernel._pack_args(backend, chosen, bound, specialisation, {})
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(parsed), backend.get_module_map()
        try:
            module = ASTSource(kernel, signature, constants, attributes).make_ir(_MOST_CAPABLE, parsed, *hooks, context)
        except CompilationError as error:
            raise _rejection(kernel, error) from None
        manager = ir.pass_manager(context)
        passes.common.add_inliner(manager)
        manager.run(module, "inline")
        text, ops = identities.identified(module, {})
        pointers, first, written = writes.written(module), 0, set()
        for number, kind in enumerate(kinds):
            if first in pointers:
                written.add(number)
            # A descriptor is followed by its sizes and its strides.
            first += 1 + (2 * len(re.findall(r"\d+", kind.partition("[")[2])) if kind.startswith("tensordesc") else 0)
        return Specialised(text, ops, frozenset(written))


def _options(kernel: Any, given: Mapping[str, Any]) -> dict[str, int]:
    for name, value in given.items():
        if name not in _OPTIONS and value and (name, value) != ("num_ctas", 1):
            raise StageError(f"the Triton kernel {kernel.__name__} is launched with {name}, which is not supported")
    return {name: int(given[name]) for name in _OPTIONS if given.get(name) is not None}


def _leaves(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _rejection(kernel: Any, error: Any) -> StageError:
    line, cause = kernel.def_file_line_number + getattr(error.node, "lineno", 1) - 1, error
    while cause.__cause__:
        cause = cause.__cause__
    message = getattr(cause, "error_message", None) or str(cause) or type(cause).__name__
    where = f"{kernel.__name__} at {kernel.file_name}:{line}"
    return StageError(f"Triton {triton.__version__} rejects the kernel {where}: {message}", step="export")
