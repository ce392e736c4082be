"""Example inputs: those in a user's file, and seeded values where only a name, a shape and a type are known."""

import inspect
import math
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dawn_dist import extras
from dawn_dist.errors import StageError
from dawn_dist.frontends import formats
from dawn_dist.frontends.sources import Input, Source
from dawn_dist.plan import limits
from dawn_dist.plan.model import DType
from dawn_dist.runtime import capacity
from dawn_dist.runtime.errors import OutOfMemoryError
from dawn_dist.runtime.tensors import Array

SMALL_INDEX = 10
"""Integers stay below this in a model that has no table to index."""


def read(source: Source) -> dict[str, Array]:
    """By name, in the file's order. Empty if the source names no file."""
    if source.examples is None:
        return {}
    path = Path(source.examples)
    formats.check(path)
    try:
        if path.suffix == ".npz":
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                return dict(archive)
        extras.require("hub", path.name)
        from safetensors import SafetensorError, numpy

        try:
            return dict(numpy.load(path.read_bytes()))
        except (SafetensorError, KeyError) as error:
            raise ValueError(error) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise StageError(f"{path} is cut short, damaged or not of plain arrays: {error}", step="inputs") from None


def by_name(given: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
    """`numpy.savez` names the arrays that it is given by position. Those are the inputs of these `names`, in order."""
    places = {f"arr_{number}": name for number, name in enumerate(names) if f"arr_{number}" not in names}
    if (extra := f"arr_{len(names)}") in given and extra not in names:
        raise StageError(
            f"there are more example inputs than the model's {len(names)}: {', '.join(names)}", step="inputs"
        )
    return {places.get(name, name): array for name, array in given.items()}


def as_arguments(example_inputs: object, is_array: bool, wanted: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From a tuple or list of arguments, a mapping of keywords, or one array. `wanted` starts the error otherwise."""
    if is_array:
        return (example_inputs,), {}
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    raise StageError(f"{wanted}, not {type(example_inputs).__name__}", step="inputs")


def bind(name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the function `name`, by parameter."""
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        message = f"the example inputs do not fit {name}({', '.join(signature.parameters)}): {error}"
        raise StageError(message, step="inputs") from None


def unused(name: str, taken: Collection[str]) -> str:
    """A name for an input or a dimension, with as many underscores added as it takes to be new."""
    return unused(f"{name}_", taken) if name in taken else name


def generate(spec: Input, below: int = SMALL_INDEX, *, token_types: int = 2, pad: int | None = None) -> Array:
    """An input is seeded by its name, which also says what kind of values it takes. bfloat16 comes as float32."""
    kind = np.dtype("float32" if spec.dtype is DType.BF16 else spec.dtype.long_name)
    if excess := limits.tensor_excess(spec.shape):
        raise StageError(f"the input {spec.name} {excess}", step="inputs")
    try:
        capacity.require(math.prod(spec.shape) * kind.itemsize)
    except OutOfMemoryError as error:
        raise StageError(f"the input {spec.name} is too large for this machine: {error}", step="inputs") from None
    return np.array(_values(spec, below, token_types, pad), kind, order="C")


def _values(spec: Input, below: int, token_types: int, pad: int | None) -> Array:
    random = np.random.default_rng(zlib.crc32(spec.name.encode()))
    words = set(spec.name.lower().split("_"))
    if "mask" in words and spec.shape:
        return _padding_mask(spec.shape)
    if spec.dtype.is_float:
        return random.standard_normal(spec.shape, np.float32)
    if spec.dtype is DType.BOOL:
        return random.integers(2, size=spec.shape)
    if words & {"position", "positions"} and spec.shape:
        return np.broadcast_to(np.arange(spec.shape[-1]), spec.shape)
    if words & {"type", "segment"}:
        return random.integers(token_types, size=spec.shape)
    largest = np.iinfo(spec.dtype.long_name).max
    ids = random.integers(min(below, largest), size=spec.shape)
    if spec.name == "input_ids" and spec.shape and pad is not None and 0 <= pad < largest:
        return np.where(_padding_mask(spec.shape), ids, pad)
    return ids


def _padding_mask(shape: tuple[int, ...]) -> Array:
    """The first row loses an eighth to padding, and the next three a little more each."""
    length = shape[-1]
    rows = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
    kept = (length - max(1, length // 8) * (1 + rows % 4)).clip(min=1)
    mask: Array = np.arange(length) < kept
    return mask
