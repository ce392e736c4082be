"""Takes the place of Triton's launcher: a launch on traced tensors joins the graph, and one on real ones is run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch._library.triton import set_wrap_triton_enabled
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch.graph import DTYPES
from dawn_dist.frontends.pytorch.triton import autotuning, nodes, places
from dawn_dist.plan.launches import Parameter
from dawn_dist.plan.model import DType, Op
from dawn_dist.plan.triton_calls import Alternative, TritonCall
from dawn_dist.targets.triton.texts import Header

_SCALARS = {"i1": DType.BOOL, "u1": DType.BOOL} | {
    dtype.replace("f", "fp"): dtype for dtype in DType if dtype is not DType.BF16
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@contextmanager
def captured() -> Iterator[set[str]]:
    launcher, autotune, heuristics = _Launcher(), Autotuner.run, Heuristics.run

    def with_first_configuration(tuner: Any, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        allowed = tuner.prune_configs(kwargs) if tuner.early_config_prune else tuner.configs
        with (
            mock.patch.object(tuner, "configs", allowed[:1]),
            launcher.through(tuner),
            launcher.autotuned(tuner, allowed, args, kwargs),
        ):
            autotune(tuner, *args, **kwargs)

    def with_heuristics(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        with launcher.through(wrapper):
            heuristics(wrapper, *args, **kwargs)

    with (
        mock.patch.object(JITFunction, "run", lambda *args, **kwargs: launcher.run(*args, **kwargs)),
        mock.patch.object(Autotuner, "run", with_first_configuration),
        mock.patch.object(Heuristics, "run", with_heuristics),
        set_wrap_triton_enabled(False),
    ):
        yield launcher.stand_ins


@dataclass(frozen=True)
class _Read:
    call: TritonCall
    ops: tuple[Op, ...]
    operands: tuple[tuple[int, ...], tuple[int, ...]]
    """The ids of the tensors that it only reads, and of those that it writes."""


@dataclass
class _Autotuned:
    name: str = ""
    """Of the configuration that is being launched."""
    is_first: bool = False
    others: dict[str, _Read | str] = field(default_factory=dict)
    """A string says why that configuration cannot be tried."""

    def alternatives(self, first: _Read) -> Iterator[Alternative]:
        for name, other in self.others.items():
            if isinstance(other, str):
                yield Alternative(name, dropped=other)
            elif other.operands != first.operands:
                yield Alternative(name, dropped="it reads or writes other tensors than the first configuration")
            else:
                text = autotuning.with_positions_of(first.ops, other.call.text, other.ops)
                yield Alternative(name, text, other.call.grid, other.call.parameters)


class _Launcher:
    def __init__(self) -> None:
        self.stand_ins: set[str] = set()
        self._reader: Any = None
        self._reference: Any = None
        self._autotuned: _Autotuned | None = None

    @contextmanager
    def autotuned(self, tuner: Any, configs: Sequence[Any], args: Any, kwargs: Any) -> Iterator[None]:
        """Reads the other configurations for a traced launch of the first. Of nested tuners, the outermost counts."""
        if self._autotuned or not any(is_fake(_tensor_of(leaf)) for leaf in pytree.tree_leaves((args, kwargs))):
            yield
            return
        found, first = _Autotuned(), autotuning.name(configs[0])
        with mock.patch.object(self, "_autotuned", found):
            for config in configs[1:]:
                found.name = autotuning.name(config)
                if found.name == first or found.name in found.others:
                    continue
                found.others[found.name] = "it has no blocks, or writes nothing"
                try:
                    given, named = autotuning.prepared(tuner, config, args, kwargs)
                    tuner.fn.run(*given, **named)
                except Exception as error:  # The user's grid, heuristics and hooks may raise anything.
                    found.others[found.name] = autotuning.cause(error)
            found.name, found.is_first = first, True
            yield

    @contextmanager
    def through(self, wrapper: Any) -> Iterator[None]:
        """A reference function may be set on the outermost of a kernel's decorators."""
        with mock.patch.object(self, "_reference", self._reference or getattr(wrapper, "reference", None)):
            yield

    def run(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        # These load Triton's compiler and interpreter. PyTorch imports Triton even for a model that has no kernels.
        from dawn_dist.frontends.pytorch.triton import interpreting, ttir

        name, leaves = kernel.__name__, pytree.tree_leaves((args, kwargs))
        if warmup or kernel.is_gluon() or kernel.pre_run_hooks:
            raise StageError(f"the kernel {name} uses warmup(), Gluon or a pre-run hook, which are not supported")
        defaults = {each.name: each.default for each in kernel.params if each.has_default}
        given = grid(defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs) if callable(grid) else grid
        if not isinstance(given, Sequence):
            raise StageError(f"the grid of the Triton kernel {name} must be a tuple of integers, not {given}")
        tensors = [each for leaf in leaves if isinstance(each := _tensor_of(leaf), torch.Tensor)]
        if any(isinstance(each, _SYMBOLIC) for each in (*leaves, *given, *(n for x in tensors for n in x.shape))):
            raise StageError(f"the Triton kernel {name} is given a dynamic size, which is not supported; fix the size")
        if not 1 <= len(given) <= 3 or not all(isinstance(size, int) and size >= 0 for size in given):
            raise StageError(f"the grid of the Triton kernel {name} must be one to three integers, not {given}")
        if 0 in (blocks := (*given, 1, 1)[:3]):
            return
        self._reader = self._reader or ttir.Reader()
        specialised, arguments, options = self._reader.read(kernel, args, kwargs)
        values = [_tensor_of(value) for _, value in arguments]
        written = {id(values[place]): values[place] for place in sorted(specialised.written)}
        reads = {id(x): x for x in values if isinstance(x, torch.Tensor) and id(x) not in written}
        if not any(map(is_fake, tensors)):
            _refuse_overlap(name, reads, written)
            reference = self._reference or getattr(kernel, "reference", None)
            self.stand_ins.add(interpreting.run(kernel, reference, blocks, args, kwargs))
        elif written:
            views = [*reads, *written]
            parameters = tuple(_parameter(name, kind, value, views) for kind, value in arguments)
            operands, tuned = (*reads.values(), *written.values()), self._autotuned
            is_small = all(_reach(x) < 1 << 31 for x in operands)
            header = Header(triton.__version__, options, is_small, configuration=tuned.name if tuned else None)
            call = TritonCall(name, header.above(specialised.text), blocks, parameters, ())
            read = _Read(call, specialised.ops, (tuple(reads), tuple(written)))
            if tuned and not tuned.is_first:
                tuned.others[tuned.name] = read
                return
            call = replace(call, alternatives=tuple(tuned.alternatives(read)) if tuned else ())
            dense = [_in_memory_order(name, x) for x in operands]
            results = nodes.launch(dense, len(written), nodes.Traced(call, places.users_line(), specialised.ops))
            for tensor, result in zip(dense[len(reads) :], results, strict=True):
                tensor.copy_(result)


def _tensor_of(value: Any) -> Any:
    return value.base if hasattr(value, "block_shape") else value


def _reach(tensor: torch.Tensor) -> int:
    """The bytes of a tensor that has no gaps, without its repeats."""
    return tensor.itemsize * math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _parameter(name: str, kind: str, value: Any, views: Sequence[int]) -> Parameter:
    tensor = _tensor_of(value)
    if isinstance(tensor, torch.Tensor) and tensor.dtype in DTYPES:
        if tensor is value:
            return Parameter(view=views.index(id(tensor)))
        if value.padding != "zero" or value.round_f32_to_tf32:
            raise StageError(f"a tensor descriptor of {name} pads with NaN or rounds to TF32, which is not supported")
        return Parameter(DTYPES[tensor.dtype], 0, views.index(id(tensor)), tuple(value.shape), tuple(value.strides))
    if kind not in _SCALARS:
        raise StageError(f"the Triton kernel {name} has an argument of type {kind}, which is not supported")
    return Parameter(_SCALARS[kind], int.from_bytes(np.array(value, _SCALARS[kind].long_name).tobytes(), "little"))


def _in_memory_order(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A row-major view of what the kernel finds at its pointer, to which it applies the strides that it was given."""
    for axis in range(tensor.ndim):
        if tensor.stride(axis) == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not tensor.is_contiguous() or not tensor.numel():
        raise StageError(f"the Triton kernel {name} is given an empty tensor, or one with gaps; pass it contiguous()")
    return tensor


def _refuse_overlap(name: str, reads: Mapping[int, torch.Tensor], written: Mapping[int, torch.Tensor]) -> None:
    """Each tensor gets memory of its own in a program, where a write to one would not show in the other."""
    spans = {key: places.span(x) for key, x in {**reads, **written}.items()}
    for one, other in combinations(spans, 2):
        if other in written and spans[one].start < spans[other].stop and spans[other].start < spans[one].stop:
            raise StageError(f"the Triton kernel {name} writes a tensor that overlaps another; pass the same one twice")
