"""The ops that rules are written in, where PyTorch has none that upstream lowers well.

`lowerings/torch/primitives.py` lowers them. They know nothing of signs, broadcasting, promotion or negative axes. A
`kind` is "sum", "prod", "amax" or "amin", or else "replace" in a scatter and "logaddexp" in a scan.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("dawn", "DEF")  # type: ignore[no-untyped-call]
ELEMENTS = {
    **{kind: f"i{kind.itemsize * 8}" for kind in (torch.int8, torch.int16, torch.int32, torch.int64)},
    torch.bool: "i1",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


def _primitive(
    schema: str, on_constants: Callable[..., Tensor] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function gives tensors like the op's results.

    Tracing works out at once whatever depends only on a small constant, unless the op is tagged as random. An op on the
    way to a size needs `on_constants`, as for `x[:, torch.tensor([True, False])]`.
    """

    def define(results: Callable[..., Any]) -> Callable[..., Any]:
        tags = () if on_constants else (torch.Tag.nondeterministic_seeded,)
        _LIBRARY.define(results.__name__ + schema, tags=tags)  # type: ignore[no-untyped-call]
        if on_constants:
            torch.library.impl(f"dawn::{results.__name__}", "cpu", on_constants, lib=_LIBRARY)
        torch.library.register_fake(f"dawn::{results.__name__}", results, lib=_LIBRARY)
        op: Callable[..., Any] = getattr(torch.ops.dawn, results.__name__).default
        return op

    return define


@_primitive("(Tensor[] operands, str op, str element) -> Tensor")
def apply(operands: Sequence[Tensor], op: str, element: str) -> Tensor:
    """An op of MLIR's `arith` or `math` on each element."""
    return torch.empty_like(operands[0], dtype=next(kind for kind, name in ELEMENTS.items() if name == element))


def _reduce_constant(x: Tensor, axes: Sequence[int], kind: str) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = getattr(torch, kind)(x, axis).to(x.dtype)
    return x.clone()


@_primitive("(Tensor x, int[] axes, str kind) -> Tensor", _reduce_constant)
def reduce(x: Tensor, axes: Sequence[int], kind: str) -> Tensor:
    return x.new_empty([size for axis, size in enumerate(x.shape) if axis not in axes])


@_primitive("(Tensor x, SymInt[] shape, int[] steps) -> Tensor")
def affine(x: Tensor, shape: Sequence[int], steps: Sequence[int]) -> Tensor:
    """The element at `i` is that of `x` at `steps @ i`, where `steps` is a matrix in row-major order."""
    return x.new_empty(shape)


@_primitive("(Tensor x, int axis, Tensor places) -> Tensor", torch.index_select)
def take(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """As `index_select`. A place out of range is an error, a negative one too."""
    return x.new_empty(*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])


_SLIDES = "SymInt[] counts, int[] kernel, int[] stride, int[] dilation, int[] padding, bool ceil_mode"
"""Windows that slide along the last axes. `counts` are the result's sizes there."""


@_primitive(f"(Tensor x, {_SLIDES}) -> (Tensor, Tensor)")
def max_pool(x: Tensor, counts: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    """With the first place that has each maximum, counted through the pooled axes."""
    return _resized(x, counts), _resized(x, counts).long()


@_primitive(f"(Tensor x, str kind, {_SLIDES}) -> Tensor")
def sum_pool(x: Tensor, kind: str, counts: Sequence[int], *_: Any) -> Tensor:
    """The kind is "sum", "mean", or "padded mean", whose divisor counts the padding."""
    return _resized(x, counts)


@_primitive(
    "(Tensor x, Tensor weight, SymInt[] counts, int[] stride, int[] dilation, int[] padding, int groups, "
    "bool transposed) -> Tensor"
)
def convolve(x: Tensor, weight: Tensor, counts: Sequence[int], *options: Any) -> Tensor:
    """In float32, for half precision."""
    *_, groups, transposed = options
    is_half = x.dtype in (torch.float16, torch.bfloat16)
    filters = weight.shape[1] * groups if transposed else weight.shape[0]
    return x.new_empty(x.shape[0], filters, *counts, dtype=torch.float32 if is_half else x.dtype)


@_primitive("(Tensor x, Tensor[] places) -> Tensor")
def resize_linear(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """Reads the last axes at those places, which are vectors of floats."""
    return _resized(x, [each.shape[0] for each in places])


@_primitive("(Tensor x, int axis, Tensor places, SymInt width, Tensor stretch, bool cubic) -> Tensor")
def resize_filtered(x: Tensor, axis: int, places: Tensor, *_: Any) -> Tensor:
    """Reads one axis through a filter that is `stretch` times as wide, and covers at most `width` elements."""
    return x.new_empty(*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])


@_primitive("(Tensor x, Tensor[] places, str mode) -> Tensor")
def sample(x: Tensor, places: Sequence[Tensor], mode: str) -> Tensor:
    """`places` has a `[batch, ...]` for each axis of space. The mode is "linear" or "nearest", with zeros outside."""
    return x.new_empty(*x.shape[:2], *places[0].shape[1:])


def _resized(x: Tensor, lengths: Sequence[int]) -> Tensor:
    return x.new_empty(*x.shape[: -len(lengths)], *lengths)


@_primitive("(Tensor x, int axis, str kind) -> Tensor")
def scan(x: Tensor, axis: int, kind: str) -> Tensor:
    return x.new_empty(x.shape)


@_primitive("(Tensor x, int axis, bool descending) -> Tensor")
def argsort(x: Tensor, axis: int, descending: bool) -> Tensor:
    """Stable, with NaN as the largest."""
    return x.new_empty(x.shape, dtype=torch.int64)


@_primitive("(Tensor target, Tensor updates, Tensor[] indices, int[] axes, str kind) -> Tensor")
def scatter(target: Tensor, updates: Tensor, indices: Sequence[Tensor], axes: Sequence[int], kind: str) -> Tensor:
    """All have one rank. An update goes to its own index, but on `axes`, where `indices` broadcast to say the place."""
    return torch.empty_like(target)


@_primitive("(Tensor condition) -> ()")
def require(condition: Tensor) -> None:
    """The call fails if its one element is zero. Rules write `shared.require`, which tracing keeps."""


@_primitive("(Tensor count, str dimension, str size) -> SymInt")
def measure(count: Tensor, dimension: str, size: str) -> Any:
    """`count.item()`, as that dimension. `size` is its name too, or else an earlier size that it must equal."""
    return torch.library.get_ctx().new_dynamic_size()


@_primitive("(Tensor mask, SymInt count) -> Tensor", lambda mask, _: mask.nonzero().flatten())
def true_places(mask: Tensor, count: int) -> Tensor:
    """The positions of the `count` true elements of a vector."""
    return mask.new_empty(count, dtype=torch.int64)


@_primitive("(Tensor query, Tensor key) -> Tensor")
def scores(query: Tensor, key: Tensor) -> Tensor:
    """See `calls.SCORES`."""
    return query.new_empty(*query.shape[:-1], key.shape[-2], dtype=torch.promote_types(query.dtype, torch.float32))


@_primitive("(Tensor[] operands, Tensor[] lists, int[] block, float scale) -> Tensor")
def flex(operands: Sequence[Tensor], lists: Sequence[Tensor], block: Sequence[int], scale: float) -> Tensor:
    """The operands are query, key, value, mask and modified scores.

    `lists` are the counts and indices of a `BlockMask`'s partial blocks, and then those of its full ones, if any.
    """
    return operands[0].new_empty(*operands[0].shape[:-1], operands[2].shape[-1])


# The rest take stacks of float64 matrices, of rank 3. A vector is a matrix of one row.


@_primitive("(Tensor a) -> (Tensor, Tensor)")
def lu(a: Tensor) -> tuple[Tensor, Tensor]:
    """As LAPACK's `getrf`, with pivots that count from 0."""
    return a.new_empty(a.shape), _diagonal_like(a).long()


@_primitive("(Tensor a, Tensor pivots) -> Tensor")
def swap_rows(a: Tensor, pivots: Tensor) -> Tensor:
    return a.new_empty(a.shape)


@_primitive("(Tensor a) -> Tensor")
def cholesky(a: Tensor) -> Tensor:
    """Reads and replaces the lower triangle."""
    return a.new_empty(a.shape)


@_primitive("(Tensor lower, Tensor right) -> Tensor")
def solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    return right.new_empty(right.shape)


@_primitive("(Tensor a) -> (Tensor, Tensor)")
def qr(a: Tensor) -> tuple[Tensor, Tensor]:
    """As LAPACK's `geqrf`."""
    return a.new_empty(a.shape), _diagonal_like(a)


@_primitive("(Tensor x, Tensor vectors, Tensor scales, bool backwards) -> Tensor")
def reflect(x: Tensor, vectors: Tensor, scales: Tensor, backwards: bool) -> Tensor:
    """Applies the reflections that `qr` gave. Backwards, that is `Q @ x`."""
    return x.new_empty(x.shape)


@_primitive("(Tensor a, int carried) -> Tensor")
def orthogonalize(a: Tensor, carried: int) -> Tensor:
    """Rotates pairs of columns until all are orthogonal. The first `carried` rows turn along, and have no say."""
    return a.new_empty(a.shape)


def _diagonal_like(a: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], 1, min(a.shape[1:]))
