"""A loop whose number of steps follows from shapes, which carries tensors along and stacks what each step puts out."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeAlias

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value
from dawn_dist.lowerings.linalg import tensors
from dawn_dist.lowerings.ops import arrays, sizes
from dawn_dist.lowerings.ops.tensors import Tensor, empty, extent, extents, scratch
from dawn_dist.plan.shapes import Size

Step: TypeAlias = Callable[[int | Value, list[Tensor]], list[Tensor]]
"""From a step's number and the state, to the new state and then the step's outputs."""

_most_unrolled = ContextVar("most_unrolled", default=256)
"""Unrolled steps take the tuned kernels, and a loop takes the general path. Nested loops share this many."""


def repeat(count: Size, state: Sequence[Tensor], step: Step) -> list[Tensor]:
    """The last state, and then each output with a new first axis."""
    allowed = _most_unrolled.get()
    token = _most_unrolled.set(allowed // max(count, 1) if isinstance(count, int) else 0)
    try:
        if isinstance(count, int) and 0 < count <= allowed:
            return _unrolled(count, list(state), step)
        return _rolled(count, list(state), step)
    finally:
        _most_unrolled.reset(token)


def same_types(old: Sequence[Tensor], new: Sequence[Tensor]) -> list[Tensor]:
    if [x.dtype for x in old] != [x.dtype for x in new] or any(
        sizes.common_shape(before.shape, after.shape) is None for before, after in zip(old, new, strict=True)
    ):
        raise ValueError("a tensor changes its shape from one iteration to the next, and a loop's shapes must stay")
    return [arrays.conformed(after, before.shape) for before, after in zip(old, new, strict=True)]


def holding(like: Sequence[Tensor], values: Sequence[ir.Value]) -> list[Tensor]:
    return [Tensor(x.shape, x.dtype, value) for x, value in zip(like, values, strict=True)]


def _unrolled(count: int, state: list[Tensor], step: Step) -> list[Tensor]:
    outputs = []
    for number in range(count):
        results = step(number, state)
        state = same_types(state, results[: len(state)])
        outputs.append(results[len(state) :])
    return [*state, *map(arrays.stack, zip(*outputs, strict=True))]


def _rolled(count: Size, state: list[Tensor], step: Step) -> list[Tensor]:
    with scratch():
        shapes = [((count, *x.shape), x.dtype) for x in step(builder.constant(0), state)[len(state) :]]
    carried = [*state, *(empty(*each) for each in shapes)]

    def body(number: Value, values: list[Value]) -> list[Value]:
        now = holding(carried, [value.raw for value in values])
        results = step(number, now[: len(state)])
        kept = [x.value for x in same_types(state, results[: len(state)])]
        filled = [_with_row(rows, number, x) for rows, x in zip(now[len(state) :], results[len(state) :], strict=True)]
        return list(map(Value.of, kept + filled))

    if count == 0:
        return carried
    return holding(
        carried, [x.raw for x in builder.fold(0, extent(count), 1, [Value.of(x.value) for x in carried], body)]
    )


def _with_row(rows: Tensor, number: Value, row: Tensor) -> ir.Value:
    offsets, shape = [number, *extents([0] * row.rank)], extents([1, *row.shape])
    return tensors.on_slice("tensor.insert_slice", [row.value, rows.value], [rows.type], offsets, shape).result
