"""Tensors that any machine can make again from a name and a shape, so that a program can travel without them."""

import math
import zlib

import numpy as np

from dawn_dist.plan.model import DType
from dawn_dist.runtime.tensors import Array


def operand(name: str, shape: tuple[int, ...]) -> Array:
    """Uniform float32, with a mean of 0 and a variance of 1."""
    # numpy promises that a bit generator's raw stream never changes, and promises nothing of its distributions.
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(math.prod(shape)) >> 40
    return ((bits.astype(np.float32) - (1 << 23)) * np.float32(math.sqrt(3) / (1 << 23))).reshape(shape)


def weight(name: str, shape: tuple[int, ...]) -> Array:
    """Scaled by its fan-in, so that a layer keeps the variance of its input."""
    return operand(name, shape) * np.float32(1 / math.sqrt(math.prod(shape[1:])))


def as_bytes(values: Array, dtype: DType) -> bytes:
    """Finite float32 values, rounded to nearest even."""
    if dtype is DType.BF16:
        bits = values.view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16).tobytes()
    return values.astype(dtype.long_name).tobytes()
