"""Tensors to a program's arrays and back without a copy, and whether a frozen parameter has changed."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from dawn_dist.runtime.tensors import Array

_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def _is_static(value: object) -> bool:
    """Whether the value is a tensor whose size does not depend on data."""
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in (*value.shape, *value.stride()))


def _axes(value: Any) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    axes = range(getattr(value, "ndim", 0))
    if not _is_static(value) or value.is_contiguous():
        return list(axes)
    return sorted(axes, key=lambda axis: -value.stride()[axis])


def inverse(axes: Sequence[int]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]


def permuted(value: Any, axes: list[int]) -> Any:
    return value if axes == sorted(axes) else value.permute(axes)


def is_dense(value: Any) -> bool:
    """Whether its elements fill their memory, each once."""
    return not _is_static(value) or bool(permuted(value, _axes(value)).is_contiguous())


def _address(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, this does not count as a write."""
    return tensor.const_data_ptr()  # type: ignore[attr-defined, no-any-return]


def _array(tensor: torch.Tensor, element: str) -> Array:
    """After `Tensor.numpy`, PyTorch could never resize the user's tensor again."""
    layout = {"shape": tuple(tensor.shape), "strides": tuple(step * tensor.itemsize for step in tensor.stride())}
    interface = {"version": 3, "data": (_address(tensor), True), "typestr": element, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def has_hidden_alias(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
    """Whether a written tensor overlaps one of another storage. Only a storage on borrowed memory can do that."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    if all(storage.resizable() for storage in storages):
        return False
    arrays = {place: _array(x, f"|V{x.itemsize}") for place, x in enumerate(tensors) if x.numel()}
    earlier: list[tuple[int, int]] = []
    for (start, end), place in sorted((byte_bounds(array), place) for place, array in arrays.items()):
        earlier = [(its_end, other) for its_end, other in earlier if its_end > start]
        for _, other in earlier:
            is_hidden = storages[place]._cdata != storages[other]._cdata and (place in written or other in written)
            is_hidden &= not (storages[place].resizable() and storages[other].resizable())  # Those copy on a write.
            if is_hidden and np.shares_memory(arrays[place], arrays[other]):
                return True
        earlier.append((end, place))
    return False


class TorchInput:
    """One input of a program. Its tensors all have one type, shape and layout."""

    def __init__(self, example: torch.Tensor) -> None:
        self.axes = _axes(example)
        self._is_direct = is_dense(example) and example.dtype is not torch.bfloat16 and example.numel() > 0
        self._is_direct &= not example.is_neg()
        self._last: tuple[int, Array] | None = None

    def of(self, tensor: torch.Tensor) -> Array:
        """Valid for as long as `tensor` is. A weight's address seldom changes, so its array is kept."""
        if (last := self._last) and last[0] == _address(tensor):
            return last[1]
        ordered = permuted(tensor, self.axes)
        if not self._is_direct:
            kind = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
            return ordered.to(kind, memory_format=torch.contiguous_format, copy=True).numpy(force=True)  # type: ignore[no-any-return]
        self._last = last = _address(tensor), _array(ordered, np.dtype(str(tensor.dtype).removeprefix("torch.")).str)
        return last[1]


class TorchOutput:
    """One output of a program. The code after a graph break may rely on eager's strides, as `view` does."""

    def __init__(self, like: Any) -> None:
        self.axes = _axes(like)
        self._back, self._dtype = inverse(self.axes), like.dtype if isinstance(like, torch.Tensor) else None

    def of(self, array: Array) -> object:
        if self._dtype is None:
            return array.item()
        tensor = torch.from_numpy(array).contiguous().to(self._dtype)
        # To autograd, a tensor that is a view of another may not be written to once a function has returned it.
        return tensor if self._back == sorted(self._back) else tensor.permute(self._back).detach()


def can_freeze(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter and is_dense(tensor)


class SavedValue:
    """The value that a dense tensor had.

    A tensor's version misses writes through `.data`. Copy-on-write does not: while the snapshot shares the tensor's
    memory, any write moves the tensor to another address first. Where they do not share it, their bytes are compared.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = _shared_copy(tensor)
        if self._copy is None:
            self._copy = tensor.detach().clone()

    def matches(self, tensor: torch.Tensor) -> bool:
        copy = self._copy
        assert copy is not None
        if (address := _address(tensor)) == _address(copy):
            return True
        if _memcmp(address, _address(copy), tensor.nbytes):
            return False
        if (shared := _shared_copy(tensor)) is not None:
            self._copy = shared
        return True


def _shared_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """None where something else, such as a numpy array, may hold a pointer that writes behind PyTorch's back."""
    storage = tensor.untyped_storage()
    # The storage's two users are the tensor and `storage`.
    is_alone = torch._C._storage_Use_Count(storage._cdata) == 2
    # DLPack holds the tensor itself, and refuses one that requires a gradient.
    is_alone &= tensor.requires_grad or tensor._use_count() == 1  # type: ignore[attr-defined]
    if is_alone and storage.resizable() and not storage.is_shared():
        with suppress(RuntimeError):
            return torch._lazy_clone(tensor.detach())
    return None
