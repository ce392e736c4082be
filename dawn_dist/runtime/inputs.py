"""From a caller's arguments to arrays that kernels can read, and from their shapes to the program's dimensions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dawn_dist.errors import unknown
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension, Signature, TensorSpec
from dawn_dist.runtime import capacity
from dawn_dist.runtime.errors import InputShapeError, InputTypeError, LoadError
from dawn_dist.runtime.gpu import dlpack
from dawn_dist.runtime.tensors import Array, numpy_type

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Input: TypeAlias = Array | dlpack.DeviceView
Borrow: TypeAlias = Callable[[TensorSpec, object, tuple[int, int]], dlpack.DeviceView]
"""Takes an input that is not on the host, and DLPack's name for where it is."""


def host_only(spec: TensorSpec, value: object, place: tuple[int, int]) -> dlpack.DeviceView:
    raise InputTypeError(f"input {spec.name!r} is on {dlpack.describe(place)}, but the program runs on the host")


def gather(
    specs: Sequence[TensorSpec], positional: Sequence[object], named: Mapping[str, object], borrow: Borrow = host_only
) -> list[Input]:
    """The arguments as arrays of the right type, in the signature's order. Nothing is copied."""
    if named or len(positional) != len(specs):
        positional = _in_order([spec.name for spec in specs], positional, named)
    return [_array(spec, value, borrow) for spec, value in zip(specs, positional, strict=True)]


def dense(array: Array) -> Array:
    """`array`, or a copy if it is not row-major, aligned and in this machine's byte order."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    capacity.require(array.nbytes)
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def bind(signature: Signature, given: Shapes) -> dict[str, int]:
    """The value of each dimension for inputs of these shapes, which are checked against the signature."""
    for spec, shape in zip(signature.inputs, given, strict=True):
        fixed = ((size, found) for size, found in zip(spec.shape, shape, strict=False) if isinstance(size, int))
        if len(shape) != len(spec.shape) or any(size != found for size, found in fixed):
            raise InputShapeError(f"input {spec.name!r} has shape {shape}, but the program takes {spec.shape}")
    axes = [
        (size, shape[axis], f"axis {axis} of input {spec.name!r}")
        for spec, shape in zip(signature.inputs, given, strict=True)
        for axis, size in enumerate(spec.shape)
        if isinstance(size, shapes.Expr)
    ]
    values, sources = {}, {}
    for dimension in signature.dimensions:
        values[dimension.name], sources[dimension.name] = _solve(dimension, axes)
    for size, found, where in axes:
        if (expected := shapes.evaluate(size, values)) != found:
            known = ", ".join(f"{name} = {values[name]} from {sources[name]}" for name in sorted(size.symbols))
            raise InputShapeError(f"{where} has size {found}, but must be {size}, which is {expected} ({known})")
    return values


def describe(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def _solve(dimension: Dimension, axes: Sequence[tuple[shapes.Expr, int, str]]) -> tuple[int, str]:
    name = dimension.name
    for size, found, where in axes:
        if size.terms.keys() - {()} != {(name,)}:
            continue
        value, rest = divmod(found - size.terms.get((), 0), size.terms[name,])
        if rest:
            plainly = "" if () in size.terms else f"; it must be a multiple of {size.terms[name,]}"
            raise InputShapeError(
                f"{where} has size {found}, which is {size} for no whole value of dimension {name!r}{plainly}"
            )
        if value < dimension.minimum:
            raise InputShapeError(f"dimension {name!r} is {value} ({where}), but must be at least {dimension.minimum}")
        if dimension.maximum is not None and value > dimension.maximum:
            raise InputShapeError(f"dimension {name!r} is {value} ({where}), but must be at most {dimension.maximum}")
        return value, where
    raise LoadError(f"no input of the program gives the value of dimension {name!r}")


def _in_order(names: Sequence[str], positional: Sequence[object], named: Mapping[str, object]) -> list[object]:
    takes = f"the program takes {len(names)} input{'' if len(names) == 1 else 's'} ({', '.join(names)})"
    if len(positional) > len(names):
        raise InputTypeError(f"{takes}, but was given {len(positional) + len(named)}")
    for name in named:
        if name not in names:
            raise InputTypeError(unknown("input", name, names))
        if name in names[: len(positional)]:
            raise InputTypeError(f"input {name!r} is given both by position and by name")
    rest = names[len(positional) :]
    if missing := [name for name in rest if name not in named]:
        raise InputTypeError(f"{takes}, but was not given {', '.join(map(repr, missing))}")
    return [*positional, *(named[name] for name in rest)]


def _array(spec: TensorSpec, value: Any, borrow: Borrow) -> Input:
    array: Array | None
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        # PyTorch negates some views lazily, and DLPack would give their elements without that sign.
        if hasattr(value, "is_neg") and value.is_neg():
            raise InputTypeError(f"input {spec.name!r} is a view that PyTorch negates lazily; call resolve_neg() on it")
        try:
            kind, number = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (dlpack.CPU, 0)
            array = np.from_dlpack(value) if kind in dlpack.ON_HOST else None
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputTypeError(f"input {spec.name!r} cannot be read through DLPack: {error}") from None
        if array is None:
            return borrow(spec, value, (int(kind), int(number)))
    else:
        raise InputTypeError(
            f"input {spec.name!r} must be a numpy or DLPack array of {spec.dtype.long_name}, not {type(value).__name__}"
        )
    wanted = numpy_type(spec.dtype)
    if array.dtype != wanted and array.dtype != wanted.newbyteorder():
        raise InputTypeError(f"input {spec.name!r} has type {array.dtype}, but the program takes {wanted}")
    return array
