"""Matmuls that upstream lacks, and linear algebra.

Factorisations are computed in float64. One whose result is only defined up to signs or order has no rule.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dawn_dist.errors import StageError
from dawn_dist.frontends.pytorch import primitives
from dawn_dist.frontends.pytorch.rules.shared import require
from dawn_dist.frontends.pytorch.rules.table import aten, borrow, rule


def _matmul(op: Callable[..., Tensor], x: Tensor, y: Tensor) -> Any:
    """Upstream's lowering crashes on bytes. A sum wraps around in int32 to the same low bits."""
    return NotImplemented if x.is_floating_point() or x.itemsize >= 4 else op(x.int(), y.int()).to(x.dtype)


rule(aten.mm.default)(functools.partial(_matmul, torch.mm))
rule(aten.bmm.default)(functools.partial(_matmul, torch.bmm))


@rule(aten.addbmm.default)
def _add_matmuls(x: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)


@rule(aten._trilinear.default)
def _trilinear(*arguments: Any) -> Tensor:
    tensors, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    x, y, z = (functools.reduce(torch.unsqueeze, sorted(a), t) for t, a in zip(tensors, missing, strict=True))
    result: Tensor = (x * y * z).sum(summed, dtype=x.dtype)
    return result


def _stacked(primitive: Callable[..., Any], matrices: Sequence[Tensor], *options: Any) -> Any:
    """Applies a primitive to matrices with any batch axes, which broadcast."""
    batch = torch.broadcast_shapes(*(each.shape[:-2] for each in matrices))  # type: ignore[no-untyped-call]
    stacks = [each.expand(*batch, *each.shape[-2:]).reshape(math.prod(batch), *each.shape[-2:]) for each in matrices]
    results = primitive(*(each.double() if each.is_floating_point() else each for each in stacks), *options)
    return pytree.tree_map(lambda result: result.reshape(*batch, *result.shape[1:]), results)


def _like(a: Tensor, *results: Tensor) -> Any:
    """PyTorch's results are column-major, which later views rely on."""
    typed = [each.to(a.dtype) if each.is_floating_point() else each for each in results]
    laid = [each.mT.contiguous().mT if each.ndim >= max(a.ndim, 2) else each for each in typed]
    return laid[0] if len(laid) == 1 else tuple(laid)


def _eye(rows: int, columns: int | None = None) -> Tensor:
    return torch.eye(rows, rows if columns is None else columns, dtype=torch.float64)


def _first_failure(is_fine: Tensor) -> Tensor:
    """LAPACK's `info`, from what is true of each element of the diagonal."""
    count = is_fine.shape[-1]
    if not count:
        return torch.zeros(is_fine.shape[:-1], dtype=torch.int32)
    first = torch.where(is_fine, count + 1, torch.arange(1, count + 1)).amin(-1)
    return torch.where(first > count, 0, first).int()


def _checked(results: Sequence[Tensor], raises: bool = True) -> Any:
    """The last result is LAPACK's `info`."""
    if raises:
        require(results[-1] == 0)
    return results


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def _substitute(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Any:
    a = torch.where(_eye(a.shape[-1]) == 1, 1, a) if unit else a
    if upper:
        return _stacked(primitives.solve_lower, [a.flip(-2, -1), b.flip(-2)]).flip(-2)
    return _stacked(primitives.solve_lower, [a, b])


@rule(aten.linalg_solve_triangular.default)
def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    x = _substitute(a, b, upper, unitriangular) if left else _substitute(a.mT, b.mT, not upper, unitriangular).mT
    return _like(b, x)


@rule(aten.triangular_solve.default)
def _triangular_solve(b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False) -> Any:
    x = _substitute(a.mT if transpose else a, b, upper != transpose, unit)
    return _like(b, x, a.expand(*x.shape[:-2], *a.shape[-2:]))


@rule(aten.linalg_cholesky_ex.default)
def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    lower = _stacked(primitives.cholesky, [a.mT if upper else a]).tril()
    return _checked(_like(a, lower.mT if upper else lower, _first_failure(_diagonal(lower) > 0)), check_errors)


@rule(aten.cholesky_solve.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    return _like(factor, _substitute(lower.mT, _substitute(lower, b, False), True))


rule(aten.cholesky.default)(lambda a, upper=False: _cholesky(a, upper=upper, check_errors=True)[0])


@rule(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    require(_diagonal(factor) != 0)
    return _cholesky_solve(_eye(factor.shape[-1]), factor, upper)


def _factor(a: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    if not pivot:
        raise StageError("an LU factorisation without pivoting is not supported")
    packed, pivots = _stacked(primitives.lu, [a])
    return packed, pivots.squeeze(-2).int() + 1, _first_failure(_diagonal(packed) != 0)


def _swapped(b: Tensor, pivots: Tensor) -> Any:
    return _stacked(primitives.swap_rows, [b, pivots.unsqueeze(-2).long() - 1])


def _solve_factored(packed: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Any:
    if not left:
        return _solve_factored(packed, pivots, b.mT, True, not adjoint).mT
    if not adjoint:
        return _substitute(packed, _substitute(packed, _swapped(b, pivots), False, unit=True), True)
    x = _substitute(packed.mT, _substitute(packed.mT, b, False), True, unit=True)
    return _swapped(_eye(packed.shape[-1]), pivots).mT @ x


@rule(aten.lu_unpack.default)
def _unpack(packed: Tensor, pivots: Tensor, data: bool = True, permutation: bool = True) -> Any:
    rows, rank, nothing = packed.shape[-2], min(packed.shape[-2:]), packed.new_zeros(0)
    lower, upper = packed[..., :rank].tril(-1) + _eye(rows, rank), packed[..., :rank, :].triu()
    swaps = _swapped(_eye(rows), pivots).mT if permutation else nothing
    return _like(packed, swaps, *((lower, upper) if data else (nothing, nothing)))


@rule(aten._linalg_solve_ex.default)
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    packed, pivots, info = _factor(a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _solve_factored(packed, pivots, b.unsqueeze(-1) if is_vector else b, left)
    return _checked(_like(a, x.squeeze(-1) if is_vector else x, packed, pivots, info), check_errors)


@rule(aten.linalg_inv_ex.default)
def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    packed, pivots, info = _factor(a)
    return _checked(_like(a, _solve_factored(packed, pivots, _eye(a.shape[-1])), info), check_errors)


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The elements of the first result multiply to the determinant."""
    packed, pivots, _ = _factor(a)
    return torch.where(pivots == torch.arange(1, a.shape[-1] + 1), 1, -1) * _diagonal(packed), packed, pivots


@rule(aten._linalg_det.default)
def _determinant(a: Tensor) -> Any:
    diagonal, *factors = _signed_diagonal(a)
    return _like(a, diagonal.prod(-1), *factors)


@rule(aten._linalg_slogdet.default)
def _log_determinant(a: Tensor) -> Any:
    diagonal, *factors = _signed_diagonal(a)
    return _like(a, diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factors)


@rule(aten.linalg_lu_factor_ex.default)
def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    return _checked(_like(a, *_factor(a, pivot)), check_errors)


rule(aten.linalg_lu.default)(lambda a, pivot=True: _like(a, *_unpack(*_factor(a, pivot)[:2])))
rule(aten.linalg_lu_solve.default)(lambda a, pivots, b, **how: _like(a, _solve_factored(a, pivots, b, **how)))
rule(aten.linalg_cholesky.default)(lambda a, **how: _cholesky(a, **how, check_errors=True)[0])
rule(aten.linalg_inv.default)(lambda a: _inverse(a, check_errors=True)[0])
rule(aten.linalg_solve.default)(lambda a, b, **how: _solve(a, b, **how, check_errors=True)[0])
rule(aten.linalg_lu_factor.default)(lambda a, **how: _lu_factor(a, **how, check_errors=True)[:2])
rule(aten._linalg_check_errors.default)(lambda info, *_, **__: require(info == 0))
borrow(aten.addmv.default, aten.linalg_slogdet.default)


@rule(aten.linalg_tensorinv.default)
def _tensor_inverse(a: Tensor, ind: int = 2) -> Any:
    """PyTorch's own leaves out its check for a singular matrix while it is traced."""
    square = a.reshape(math.prod(a.shape[:ind]), math.prod(a.shape[ind:]))
    return torch.linalg.inv(square).reshape(*a.shape[ind:], *a.shape[:ind])


@rule(aten.geqrf.default)
def _reflections(a: Tensor) -> Any:
    packed, scales = _stacked(primitives.qr, [a])
    return _like(a, packed, scales.squeeze(-2))


@rule(aten.ormqr.default)
def _reflected(packed: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Any:
    result = _stacked(primitives.reflect, [x if left else x.mT, packed, scales.unsqueeze(-2)], left != transpose)
    return _like(packed, result if left else result.mT)


rule(aten.linalg_householder_product.default)(lambda a, scales: _reflected(a, scales, _eye(*a.shape[-2:])))


@rule(aten.linalg_qr.default)
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    packed, scales = _reflections(a.double())
    rank = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    q = a.new_zeros(0) if mode == "r" else _reflected(packed, scales, _eye(a.shape[-2], rank))
    return _like(a, q, packed[..., :rank, :].triu())


def _singular_values(a: Tensor) -> Any:
    columns = _stacked(primitives.orthogonalize, [a if a.shape[-2] >= a.shape[-1] else a.mT], 0)
    return (columns * columns).sum(-2).sqrt().sort(descending=True).values


def _symmetric(a: Tensor, lower: bool = True) -> Tensor:
    a = a if lower else a.mT
    return a.tril() + a.tril(-1).mT


@rule(aten.linalg_svdvals.default)
def _checked_singular_values(a: Tensor, **_: Any) -> Any:
    require(a == a)
    return _singular_values(a).to(a.dtype)


@rule(aten.linalg_eigvalsh.default)
def _eigenvalues(a: Tensor, triangle: str = "L") -> Any:
    """The eigenvalues of a matrix that is shifted until none is negative are its singular values."""
    whole = _symmetric(a.double(), triangle.upper() == "L")
    shift = (whole * whole).sum((-2, -1), keepdim=True).sqrt()
    values = _singular_values(whole + shift * _eye(a.shape[-1])).flip(-1) - shift.squeeze(-1)
    return values.to(a.dtype)


@rule(aten.linalg_pinv.atol_rtol_tensor)
def _pseudoinverse(a: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    rows, count = a.shape[-2:]
    if not a.numel():
        return torch.zeros_like(a.mT)
    if rows < count:
        return _like(a, _pseudoinverse(a.mT, atol=atol, rtol=rtol).mT)
    atol = torch.zeros(()) if atol is None else atol
    rtol = torch.where(atol > 0, 0, torch.finfo(a.dtype).eps * rows) if rtol is None else rtol
    stack = torch.cat([_eye(count).expand(*a.shape[:-2], count, count), _symmetric(a) if hermitian else a], -2)
    right, left = _stacked(primitives.orthogonalize, [stack], count).split([count, rows], -2)
    values = (left * left).sum(-2).sqrt()
    least = torch.maximum(atol, rtol * values.amax(-1)).unsqueeze(-1)
    return _like(a, (right * torch.where(values > least, values**-2, 0).unsqueeze(-2)) @ left.mT)
