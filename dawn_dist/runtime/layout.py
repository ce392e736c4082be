"""What every device works out alike from a plan: where buffers lie, and how much each launch needs."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import KernelReport
from dawn_dist.plan.launches import Plan, Space
from dawn_dist.plan.model import TensorSpec
from dawn_dist.runtime.tensors import numpy_type
from dawn_dist.runtime.validation import Sizes


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def lay_out(sizes: Iterable[tuple[int, int]], alignment: int) -> tuple[dict[int, int], int]:
    """For pairs of a buffer and its size, an aligned offset for each in one block, and the size of that block."""
    offsets, end = {}, 0
    for buffer, nbytes in sizes:
        offsets[buffer] = end
        end += round_up(max(nbytes, 0), alignment)
    return offsets, end


def slots(plan: Plan, space: Space) -> list[tuple[int, int]]:
    """Pairs of a place in the signature and its buffer, in the signature's order."""
    return sorted((buffer.slot or 0, index) for index, buffer in enumerate(plan.buffers) if buffer.space is space)


def output_form(spec: TensorSpec, sizes: Sizes) -> Form:
    shape, dtype = tuple([sizes[size] for size in spec.shape]), numpy_type(spec.dtype)
    return Form(shape, dtype, math.prod(shape) * dtype.itemsize)


def output_forms(plan: Plan, sizes: Sizes) -> list[Form]:
    return [output_form(spec, sizes) for spec in plan.signature.outputs]


@lru_cache(maxsize=256)
def needs(report: KernelReport, dims: tuple[shapes.Size, ...]) -> tuple[shapes.Size, shapes.Size]:
    """A launch's tiles and scratch bytes, over the program's dimensions."""
    values = {f"s{index}": dim for index, dim in enumerate(dims)}
    return shapes.substitute(report.tiles, values), shapes.substitute(report.scratch, values)
