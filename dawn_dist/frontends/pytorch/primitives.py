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


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _primitive(
    schema: str, results: Callable[..., Any] = _like, on_constants: Callable[..., Tensor] | None = None
) -> Callable[..., Any]:
    """`results` takes the op's arguments, and gives tensors like its results.

    Tracing works out at once whatever depends only on a small constant, unless the op is tagged as random. An op on the
    way to a size needs `on_constants`, as for `x[:, torch.tensor([True, False])]`.
    """
    name = _LIBRARY.define(schema, tags=() if on_constants else (torch.Tag.nondeterministic_seeded,))  # type: ignore[no-untyped-call]
    if on_constants:
        torch.library.impl(f"dawn::{name}", "cpu", on_constants, lib=_LIBRARY)
    torch.library.register_fake(f"dawn::{name}", results, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.dawn, name).default
    return op


def _applied(operands: Sequence[Tensor], _op: str, element: str) -> Tensor:
    return torch.empty_like(operands[0], dtype=next(kind for kind, name in ELEMENTS.items() if name == element))


def _reduced(x: Tensor, axes: Sequence[int], _kind: str) -> Tensor:
    return x.new_empty([size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduce_constant(x: Tensor, axes: Sequence[int], kind: str) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = getattr(torch, kind)(x, axis).to(x.dtype)
    return x.clone()


def _taken(x: Tensor, axis: int, places: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])


def _resized(x: Tensor, lengths: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(*x.shape[: -len(lengths)], *lengths)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _diagonal_like(a: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], 1, min(a.shape[1:]))


apply = _primitive("apply(Tensor[] operands, str op, str element) -> Tensor", _applied)
"""An op of MLIR's `arith` or `math` on each element."""
reduce = _primitive("reduce(Tensor x, int[] axes, str kind) -> Tensor", _reduced, _reduce_constant)
scan = _primitive("scan(Tensor x, int axis, str kind) -> Tensor")
argsort = _primitive("argsort(Tensor x, int axis, bool descending) -> Tensor", lambda x, *_: _like(x).long())
"""Stable, with NaN as the largest."""
affine = _primitive("affine(Tensor x, SymInt[] shape, int[] steps) -> Tensor", lambda x, shape, _: x.new_empty(shape))
"""The element at `i` is that of `x` at `steps @ i`, where `steps` is a matrix in row-major order."""
take = _primitive("take(Tensor x, int axis, Tensor places) -> Tensor", _taken, torch.index_select)
"""As `index_select`. A place out of range is an error, a negative one too."""
scatter = _primitive(
    "scatter(Tensor target, Tensor updates, Tensor[] indices, int[] axes, str kind) -> Tensor",
    lambda target, *_: torch.empty_like(target),
)
"""All have one rank. An update goes to its own index, but on `axes`, where `indices` broadcast to say the place."""
require = _primitive("require(Tensor condition) -> ()", lambda _: None)
"""The call fails if its one element is zero. Rules write `shared.require`, which tracing keeps."""
measure = _primitive(
    "measure(Tensor count, str dimension, str size) -> SymInt", lambda *_: torch.library.get_ctx().new_dynamic_size()
)
"""`count.item()`, as that dimension. `size` is its name too, or else an earlier size that it must equal."""
true_places = _primitive(
    "true_places(Tensor mask, SymInt count) -> Tensor",
    lambda mask, count: mask.new_empty(count, dtype=torch.int64),
    lambda mask, _: mask.nonzero().flatten(),
)
"""The positions of the `count` true elements of a vector."""

# Windows slide along the last axes, and resizing changes those. A place in resizing is a float.

_SLIDES = "SymInt[] lengths, int[] kernel, int[] stride, int[] dilation, int[] padding, bool ceil_mode"
max_pool = _primitive(
    f"max_pool(Tensor x, {_SLIDES}) -> (Tensor, Tensor)", lambda *given: (_resized(*given), _resized(*given).long())
)
"""With the first place that has each maximum, counted through the pooled axes."""
sum_pool = _primitive(f"sum_pool(Tensor x, {_SLIDES}, str kind) -> Tensor", _resized)
"""The kind is "sum", "mean", or "padded mean", whose divisor counts the padding."""
convolve = _primitive(
    "convolve(Tensor x, SymInt[] lengths, Tensor weight, int[] stride, int[] dilation, int[] padding, int groups, "
    "bool transposed) -> Tensor",
    lambda *given: _widened(_resized(*given)),
)
"""`lengths` start with the number of filters."""
resize_linear = _primitive(
    "resize_linear(Tensor x, Tensor[] places) -> Tensor", lambda x, places: _resized(x, [p.shape[0] for p in places])
)
resize_filtered = _primitive(
    "resize_filtered(Tensor x, int axis, Tensor places, SymInt width, Tensor stretch, bool cubic) -> Tensor", _taken
)
"""Reads one axis through a filter that is `stretch` times as wide, and covers at most `width` elements."""
sample = _primitive(
    "sample(Tensor x, Tensor[] places, str mode) -> Tensor", lambda x, places, _: _resized(x, places[0].shape[1:])
)
"""`places` has a `[batch, ...]` for each axis of space. The mode is "linear" or "nearest", with zeros outside."""

scores = _primitive(
    "scores(Tensor query, Tensor key) -> Tensor", lambda query, key: _widened(_resized(query, key.shape[-2:-1]))
)
"""See `calls.SCORES`."""
flex = _primitive(
    "flex(Tensor[] operands, Tensor[] lists, int[] block, float scale) -> Tensor",
    lambda operands, *_: _resized(operands[0], operands[2].shape[-1:]),
)
"""The operands are query, key, value, mask and modified scores. `lists` are the counts and indices of a `BlockMask`'s
partial blocks, and then those of its full ones, if any."""

# The rest take float64 matrices in stacks, of rank 3. A vector is a matrix of one row.

lu = _primitive("lu(Tensor a) -> (Tensor, Tensor)", lambda a: (_like(a), _diagonal_like(a).long()))
"""As LAPACK's `getrf`, with pivots that count from 0."""
swap_rows = _primitive("swap_rows(Tensor a, Tensor pivots) -> Tensor")
cholesky = _primitive("cholesky(Tensor a) -> Tensor")
"""Reads and replaces the lower triangle."""
solve_lower = _primitive("solve_lower(Tensor lower, Tensor right) -> Tensor", lambda _, right: _like(right))
qr = _primitive("qr(Tensor a) -> (Tensor, Tensor)", lambda a: (_like(a), _diagonal_like(a)))
"""As LAPACK's `geqrf`."""
reflect = _primitive("reflect(Tensor x, Tensor vectors, Tensor scales, bool backwards) -> Tensor")
"""Applies the reflections that `qr` gave. Backwards, that is `Q @ x`."""
orthogonalize = _primitive("orthogonalize(Tensor a, int carried) -> Tensor")
"""Rotates pairs of columns until all are orthogonal. The first `carried` rows are rotated too, but set no angle."""
