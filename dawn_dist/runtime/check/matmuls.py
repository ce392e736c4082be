"""Recognises the plain matmuls among a plan's launches, from the shapes of their views: a program holds no IR."""

import math
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from dawn_dist.plan.launches import Argument, KernelClass, Launch, Plan
from dawn_dist.plan.model import DType
from dawn_dist.runtime.validation import Sizes


@dataclass(frozen=True)
class Matmul:
    """`batch` times a matrix of `rows` by `depth` with one of `depth` by `columns`."""

    dtype: DType
    result: DType
    """`dtype`, or float32 where a matmul of halves is stored so."""
    batch: int
    rows: int
    columns: int
    depth: int
    left_along_depth: bool
    """Whether neighbours in memory are neighbours along the depth, like the next."""
    right_along_depth: bool

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.rows * self.columns * self.depth


def contractions(plan: Plan) -> list[Launch]:
    kinds = {kernel.id: kernel.kind for kernel in plan.kernels}
    return [launch for launch in plan.call if kinds.get(launch.kernel) is KernelClass.CONTRACTION]


def recognise(launch: Launch, sizes: Sizes) -> Matmul | None:
    """A convolution is the matmul of its patches with its filters. None if the kernel pads it.

    A view has an axis for each loop that moves it: first those of the result, in its order, then those of the sum.
    So the factors are the two reads that end in the same axes, and whose other axes make up the result between them.
    """
    if len(launch.writes) != 1:
        return None
    result = _Axes.of(launch.writes[0], sizes)
    found = []
    for left, right in permutations([_Axes.of(view, sizes) for view in launch.reads], 2):
        for summed in range(1, min(len(left.shape), len(right.shape)) + 1):
            if matmul := _matmul(left, right, summed, result):
                # Where sizes coincide, an epilogue's operands fit too. A read with an axis of its own cannot be one.
                doubtful = sum(_make_up(result.shape, result.shape, factor.shape) for factor in (left, right))
                found.append(((doubtful, matmul.batch), matmul))
    return min(found, key=lambda ranked: ranked[0])[1] if found else None


class _Axes(NamedTuple):
    """A view without its axes of size 1."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(view: Argument, sizes: Sizes) -> "_Axes":
        axes = [(sizes[n], sizes[stride]) for n, stride in zip(view.shape, view.strides, strict=True) if sizes[n] != 1]
        return _Axes(view.dtype, tuple(n for n, _ in axes), tuple(stride for _, stride in axes))


def _matmul(left: _Axes, right: _Axes, summed: int, written: _Axes) -> Matmul | None:
    result = written.shape
    lefts, rights, depths = left.shape[:-summed], right.shape[:-summed], left.shape[-summed:]
    if left.dtype is not right.dtype or not left.dtype.is_float or depths != right.shape[-summed:]:
        return None
    if 0 in (*depths, *result) or result[-1:] != rights[-1:] or not _make_up(result, lefts, rights):
        return None
    batch = math.prod(lefts) * math.prod(rights) // math.prod(result)
    rows, columns = math.prod(lefts) // batch, math.prod(rights) // batch
    along = (1 in factor.strides[-summed:] for factor in (left, right))
    stored = DType.F32 if left.dtype.is_half and written.dtype is DType.F32 else left.dtype
    return Matmul(left.dtype, stored, batch, rows, columns, math.prod(depths), *along) if columns > 1 else None


def _make_up(result: tuple[int, ...], lefts: tuple[int, ...], rights: tuple[int, ...]) -> bool:
    """Whether each axis of the result is the next of the left factor, of the right, or of both, with none left."""
    if not result:
        return not lefts and not rights
    return any(
        lefts[:i] == result[:i] and rights[:j] == result[:j] and _make_up(result[1:], lefts[i:], rights[j:])
        for i, j in ((1, 0), (0, 1), (1, 1))
    )
