"""DLPack capsules for memory on a GPU, which numpy neither reads nor describes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from dataclasses import dataclass
from typing import Any

import numpy as np

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
SIMULATED = 12
"""DLPack leaves this type of device to its users."""
ON_HOST = frozenset({CPU, CUDA_HOST, ROCM_HOST})
VERSION = (1, 0)
NO_STREAM = -1

_PLACES = {CUDA: "NVIDIA GPU", CUDA_MANAGED: "NVIDIA GPU", ROCM: "AMD GPU", SIMULATED: "simulated GPU"}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_EXCHANGE_API = b"dlpack_exchange_api"

# Prototypes of our own, since those in `ctypes.pythonapi` are shared with every library in the process.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("other_entries", c_void_p * 5),
        ("current_work_stream", ctypes.PYFUNCTYPE(ctypes.c_int, c_int32, c_int32, POINTER(c_void_p))),
    )


@dataclass(frozen=True)
class DeviceView:
    """An array in a device's memory, which stays there for as long as `owner` is referred to."""

    address: int
    place: tuple[int, int]
    """DLPack's type of device, and the device's number."""
    type_name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements. None is row-major."""
    owner: object

    @property
    def is_dense(self) -> bool:
        if self.strides is None or 0 in self.shape:
            return True
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return True


def describe(place: tuple[int, int]) -> str:
    kind, number = place
    return f"{_PLACES[kind]} {number}" if kind in _PLACES else f"device {number} of DLPack's type {kind}"


def work_stream(array: object, place: tuple[int, int]) -> int | None:
    """The stream in which the array's library now works, if it has DLPack's C exchange API to say so."""
    capsule = getattr(type(array), "__dlpack_c_exchange_api__", None)
    if capsule is None or not _is_named(capsule, _EXCHANGE_API):
        return None
    api, stream = _ExchangeApi.from_address(_pointer(capsule, _EXCHANGE_API)), c_void_p()
    if api.major != VERSION[0] or api.current_work_stream(*place, stream):
        return None
    return stream.value or 0


def borrow(array: Any, stream: int) -> DeviceView:
    """The producer makes `stream` wait for the work that fills the array, unless it is `NO_STREAM`.

    The capsule is left unconsumed, so it calls the producer's deleter itself when the view is dropped.
    """
    try:
        capsule = array.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:  # A producer from before version 1.
        capsule = array.__dlpack__(stream=stream)
    tensor = _tensor(capsule)
    name = "bool" if (tensor.code, tensor.bits) == (_BOOL, 8) else f"{_KINDS.get(tensor.code, 'opaque')}{tensor.bits}"
    return DeviceView(
        (tensor.data or 0) + tensor.byte_offset,
        (tensor.device_type, tensor.device_id),
        name if tensor.lanes == 1 else f"{name}x{tensor.lanes}",
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        capsule,
    )


def lend(view: DeviceView, max_version: tuple[int, int] | None, *, read_only: bool = False) -> object:
    """A capsule of a view, which holds the view's owner until the consumer is done.

    numpy makes it, from an array that is never read, and only the device is then put right. Its deleter is in C,
    so unlike a callback into Python it is safe in any thread, during an exception and at exit.
    """
    capsule = np.asarray(_Disguise(view, read_only)).__dlpack__(max_version=max_version)
    tensor = _tensor(capsule)
    tensor.device_type, tensor.device_id = view.place
    return capsule


class _Disguise:
    def __init__(self, view: DeviceView, read_only: bool) -> None:
        self._view = view
        dtype = np.dtype(view.type_name)
        self.__array_interface__ = {
            "version": 3,
            "data": (view.address, read_only),
            "shape": view.shape,
            "strides": None if view.strides is None else tuple(step * dtype.itemsize for step in view.strides),
            "typestr": dtype.str,
        }


def _tensor(capsule: object) -> _Tensor:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor"))
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError("__dlpack__ did not return an unused DLPack capsule")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"its capsule is of DLPack {managed.major}.{managed.minor}, not {VERSION[0]}")
    tensor: _Tensor = managed.tensor
    return tensor
