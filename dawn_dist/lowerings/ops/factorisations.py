"""Factorisations as plain loops, for small matrices. Every tensor is a stack of them, with any batch axes."""

import operator
from collections.abc import Callable, Collection, Iterator
from functools import reduce

from torch_mlir import ir

from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Operand, Value, apply, create, fold, minimum, select
from dawn_dist.lowerings.linalg import generics, tensors

_Line = Callable[[Value], Value]
"""A row or a column."""

_SWEEPS = 16
"""Jacobi's method converges quadratically, and takes about ten sweeps for a thousand columns."""


class _Stack:
    """A tensor that is written as if it were memory. An index is a matrix's number, a row and a column."""

    def __init__(self, tensor: ir.Value, *, transposed: bool = False, from_last: Collection[int] = ()) -> None:
        """`from_last` has 0 if the rows are counted backwards, and 1 if the columns are."""
        self.tensor, self._transposed, self._from_last = tensor, transposed, from_last
        *self._batch, rows, columns = map(builder.index, generics.sizes_of(tensor))
        self.batch = reduce(operator.mul, self._batch) if self._batch else 1
        self.rows, self.columns = (columns, rows) if transposed else (rows, columns)

    def _place(self, b: Operand, i: Operand, j: Operand) -> list[Operand]:
        i = self.rows - 1 - i if 0 in self._from_last else i
        j = self.columns - 1 - j if 1 in self._from_last else j
        return [*builder.unravel(builder.index(b), self._batch), *((j, i) if self._transposed else (i, j))]

    def __getitem__(self, index: tuple[Operand, Operand, Operand]) -> Value:
        return generics.element(self.tensor, self._place(*index))

    def __setitem__(self, index: tuple[Operand, Operand, Operand], value: Value) -> None:
        self.tensor = tensors.with_element(self.tensor, self._place(*index), value)


def _each(start: Operand, stop: Operand, *written: _Stack) -> Iterator[Value]:
    """Yields once, inside a loop that carries the stacks that its body writes."""
    bounds = [builder.index(bound).raw for bound in (start, stop, 1)]
    kinds = [stack.tensor.type for stack in written]
    loop = create("scf.for", [*bounds, *(stack.tensor for stack in written)], kinds, regions=1)
    block = loop.regions[0].blocks.append(ir.IndexType.get(), *kinds)
    with ir.InsertionPoint(block):
        for stack, tensor in zip(written, block.arguments[1:], strict=True):
            stack.tensor = tensor
        yield Value.of(block.arguments[0])
        create("scf.yield", [stack.tensor for stack in written])
    for stack, tensor in zip(written, loop.results, strict=True):
        stack.tensor = tensor


def _dot(start: Operand, stop: Operand, left: _Line, right: _Line) -> Value:
    """The dot product is summed in float64."""

    def add(i: Value, total: list[Value]) -> list[Value]:
        return [total[0] + left(i).to_float("f64") * right(i).to_float("f64")]

    return fold(start, stop, 1, [builder.constant(0, "f64")], add)[0]


def _row(stack: _Stack, b: Value, i: Value) -> _Line:
    return lambda j: stack[b, i, j]


def _column(stack: _Stack, b: Value, j: Value) -> _Line:
    return lambda i: stack[b, i, j]


def _largest(start: Value, stop: Value, line: _Line) -> Value:
    def better(i: Value, best: list[Value]) -> list[Value]:
        return [select(apply("math.absf", line(i)) > apply("math.absf", line(best[0])), i, best[0])]

    return fold(start, stop, 1, [start], better)[0]


def _swap(a: _Stack, b: Value, one: Value, other: Value) -> None:
    for j in _each(0, a.columns, a):
        a[b, one, j], a[b, other, j] = a[b, other, j], a[b, one, j]


def _diagonal_like(tensor: ir.Value, element: str) -> _Stack:
    *batch, rows, columns = generics.sizes_of(tensor)
    length = min(rows, columns) if isinstance(rows, int) and isinstance(columns, int) else minimum(rows, columns)
    return _Stack(tensors.blank([*batch, 1, length], element))


def lu(tensor: ir.Value) -> list[ir.Value]:
    a, pivots = _Stack(tensor), _diagonal_like(tensor, "i64")
    for b in _each(0, a.batch, a, pivots):
        for k in _each(0, pivots.columns, a, pivots):
            pivot = _largest(k, a.rows, _column(a, b, k))
            pivots[b, 0, k] = pivot.cast("index_cast", "i64")
            _swap(a, b, k, pivot)
            for i in _each(k + 1, a.rows, a):
                a[b, i, k] = factor = a[b, i, k] / select(a[b, k, k].equals(0.0), 1.0, a[b, k, k])
                for j in _each(k + 1, a.columns, a):
                    a[b, i, j] -= factor * a[b, k, j]
    return [a.tensor, pivots.tensor]


def swap_rows(tensor: ir.Value, pivots: ir.Value) -> ir.Value:
    a, partners = _Stack(tensor), _Stack(pivots)
    for b in _each(0, a.batch, a):
        for k in _each(0, partners.columns, a):
            _swap(a, b, k, partners[b, 0, k].cast("index_cast", "index"))
    return a.tensor


def cholesky(tensor: ir.Value, *, upper: bool = False) -> ir.Value:
    """The other triangle is neither read nor changed. A matrix that is not positive definite ends in NaN."""
    a = _Stack(tensor, transposed=upper)
    for b in _each(0, a.batch, a):
        for i in _each(0, a.rows, a):
            for j in _each(0, i + 1, a):
                rest = _less(a[b, i, j], _dot(0, j, _row(a, b, i), _row(a, b, j)))
                a[b, i, j] = select(i.equals(j), apply("math.sqrt", rest), rest / a[b, j, j])
    return a.tensor


def solve_triangular(
    triangle: ir.Value,
    sides: ir.Value,
    *,
    left: bool = True,
    lower: bool = True,
    unit: bool = False,
    transposed: bool = False,
) -> ir.Value:
    """By forward substitution. `x a = b` is solved as its transpose, and an upper triangle from its last row."""
    flipped = transposed == left
    backwards = lower == flipped
    a = _Stack(triangle, transposed=flipped, from_last=(0, 1) if backwards else ())
    x = _Stack(sides, transposed=not left, from_last=(0,) if backwards else ())
    for b in _each(0, x.batch, x):
        for i in _each(0, x.rows, x):
            for j in _each(0, x.columns, x):
                rest = _less(x[b, i, j], _dot(0, i, _row(a, b, i), _column(x, b, j)))
                x[b, i, j] = rest if unit else rest / a[b, i, i]
    return x.tensor


def _less(element: Value, total: Value) -> Value:
    return (element.to_float(total.element) - total).to_float(element.element)


def _reflect(x: _Stack, b: Value, first: Operand, k: Value, vector: _Line, tau: Value) -> None:
    """Householder's reflection `k`, on the columns from `first` on. Its vector is 1 at `k`, and 0 before."""
    for j in _each(first, x.columns, x):
        share = tau * (x[b, k, j] + _dot(k + 1, x.rows, vector, _column(x, b, j)))
        x[b, k, j] -= share
        for i in _each(k + 1, x.rows, x):
            x[b, i, j] -= share * vector(i)


def qr(tensor: ir.Value) -> list[ir.Value]:
    a, taus = _Stack(tensor), _diagonal_like(tensor, "f64")
    for b in _each(0, a.batch, a, taus):
        for k in _each(0, taus.columns, a, taus):
            column, head = _column(a, b, k), a[b, k, k]
            tail = _dot(k + 1, a.rows, column, column)
            norm, is_done = -apply("math.copysign", apply("math.sqrt", head * head + tail), head), tail.equals(0.0)
            taus[b, 0, k] = tau = select(is_done, 0.0, (norm - head) / norm)
            a[b, k, k] = select(is_done, head, norm)
            for i in _each(k + 1, a.rows, a):
                a[b, i, k] /= select(is_done, 1.0, head - norm)
            _reflect(a, b, k + 1, k, column, tau)
    return [a.tensor, taus.tensor]


def reflect(tensor: ir.Value, vectors: ir.Value, scales: ir.Value, backwards: bool) -> ir.Value:
    x, a, taus = _Stack(tensor), _Stack(vectors), _Stack(scales)
    for b in _each(0, x.batch, x):
        for step in _each(0, taus.columns, x):
            k = taus.columns - 1 - step if backwards else step
            _reflect(x, b, 0, k, _column(a, b, k), taus[b, 0, k])
    return x.tensor


def orthogonalize(tensor: ir.Value, carried: int) -> ir.Value:
    a = _Stack(tensor)
    for b in _each(0, a.batch, a):
        for _ in _each(0, _SWEEPS, a):
            for p in _each(0, a.columns, a):
                for q in _each(p + 1, a.columns, a):
                    one, other = _column(a, b, p), _column(a, b, q)
                    pairs = ((one, one), (other, other), (one, other))
                    first, second, shared = (_dot(carried, a.rows, *pair) for pair in pairs)
                    ratio = (second - first) / (shared * 2.0)
                    away = ratio + apply("math.copysign", apply("math.sqrt", ratio * ratio + 1.0), ratio)
                    tangent = select(shared.equals(0.0), 0.0, 1.0 / away)
                    cosine = 1.0 / apply("math.sqrt", tangent * tangent + 1.0)
                    for i in _each(0, a.rows, a):
                        x, y = one(i), other(i)
                        a[b, i, p], a[b, i, q] = cosine * (x - tangent * y), cosine * (y + tangent * x)
    return a.tensor
