"""Dawn's own decompositions, at the edges that OpInfo's samples seldom reach, and with dynamic sizes."""

import math

import pytest
import torch
from torch import linalg, nn, special
from torch.export import Dim
from torch.nn import functional as F  # noqa: N812

from dawn_dist.runtime.errors import InputShapeError, KernelError
from tests.compiling import HERE, VENDORS, Function, assert_matches, check, finish, imported

r = torch.randn
EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 7.0])


class All(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def written(x, at):
    first, second, third = x.clone(), x.clone(), x.clone()
    first[:, at] = x[:, :2] * 2
    second[at, :, at] = x[0, :, 0]
    third[x[..., 0] > 0] = x[0, 0]
    return first, second, third, x.index_add(1, at.abs(), x[:, :2], alpha=2), x.masked_scatter(x > 0, x.flip(0))


def ordered(x):
    picked = (x.median(1), x.nanmedian(1), x.kthvalue(2), x.topk(3, largest=False))
    return [each.values for each in picked], *x.sort(descending=True, stable=True), *x.cummax(1)


def solved(a):
    positive = a @ a.mT + torch.eye(5)
    return linalg.solve(a, a[0]), a.det(), linalg.cholesky(positive), *linalg.qr(a), linalg.pinv(a[:, :3])


CASES = {
    "binary edges": lambda: (
        lambda x, y: [f(x, y) for f in (torch.floor_divide, torch.fmod, torch.hypot, torch.fmax, torch.copysign)],
        EDGES[:, None],
        EDGES,
    ),
    "bits": lambda: (lambda x: (x.nextafter(x.flip(0)).view(torch.int32)[1:-1], *x.frexp(), x.signbit()), EDGES),
    "order with ties and NaN": lambda: (ordered, torch.stack([EDGES, EDGES.flip(0), r(10).round()])),
    "writes": lambda: (written, r(3, 4, 5), torch.tensor([-1, 2])),
    "bags": lambda: (
        lambda w, at, starts: [F.embedding_bag(at, w, starts, mode=m, padding_idx=1) for m in ("sum", "mean", "max")],
        *(r(5, 3), torch.tensor([4, 1, 0, 2, 1]), torch.tensor([0, 3, 3, 4])),
    ),
    "convolutions": lambda: (
        All([nn.ConvTranspose3d(4, 6, 3, 2, 3, 1, groups=2, dilation=2), nn.Conv3d(4, 2, 2, padding=1, groups=2)]),
        r(4, 3, 4, 3),
    ),
    "recurrent layers": lambda: (All([nn.LSTM(3, 4, bidirectional=True), nn.GRU(3, 4), nn.RNN(3, 4)]), r(3, 2, 3)),
    "antialiasing": lambda: (
        lambda x: [F.interpolate(x, (4, 13), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")],
        r(1, 2, 11, 7),
    ),
    "linear algebra": lambda: (solved, r(2, 5, 5).double()),
    "scalars and nothing": lambda: (
        lambda x, e: (x.cumsum(0), x.softmax(0), *x.sort(), e.prod(1), e @ e.t(), e.sort().values, e.mean()),
        *(r(()), r(2, 0)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_pytorch(name):
    torch.manual_seed(0)
    check(*CASES[name]())


def test_special_functions_hold_each_element_to_ten_digits():
    functions = (
        *(torch.lgamma, torch.digamma, special.erfcx, special.i0e, special.i1e, special.scaled_modified_bessel_k1),
        *(lambda x: special.polygamma(2, x), lambda x: special.ndtri(x / 1000)),
    )
    x = torch.tensor([1e-9, 0.3, 1.7, 4.0, 30.0, 999.0], dtype=torch.float64)
    compiled = check(lambda x: [function(x) for function in functions], x)
    for function, got in zip(functions, compiled(x), strict=True):
        assert got == pytest.approx(function(x).numpy(), rel=1e-10, abs=0), function


def test_windows_sorts_and_scatters_at_dynamic_sizes():
    def function(x):
        pooled = F.max_pool1d(x, 3, 2, 1, return_indices=True), F.avg_pool1d(x, 3, 2, 1, count_include_pad=False)
        return pooled, x.unfold(1, 2, 2), x.scatter_add(1, x.argsort(), x.cumprod(1)), x.amax(0)

    compiled = check(function, r(3, 9), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},), chip=(VENDORS[0], HERE))
    assert_matches(compiled, Function(function), (r(5, 15),))


def test_special_functions_at_the_limits_of_float64():
    limit = torch.finfo(torch.float64).max
    x, powers = (
        torch.tensor([limit, -limit, math.inf, -math.inf, 0.0], dtype=torch.float64),
        torch.tensor([-2000, 9999]),
    )

    def function(x, powers):
        return x.lgamma(), x[:2].i0(), special.i1(x[:2]), x[2:].polygamma(1), x[:, None].expand(5, 2).ldexp(powers)

    for got, wanted in zip(check(function, x, powers)(x, powers), function(x, powers), strict=True):
        torch.testing.assert_close(torch.tensor(got), wanted, atol=0, rtol=1e-10, equal_nan=True)


def test_bfloat16_keeps_the_sign_of_a_nan():
    x = torch.tensor([-1, 0x7FC0, -0x7F, 0x7F81], dtype=torch.int16).view(torch.bfloat16)
    for chip in (HERE, *VENDORS):
        (got,) = finish(*imported(Function(torch.signbit), [x]), chip)(x.float())
        assert got.tolist() == [True, False, True, False]


def test_the_inverse_of_a_singular_tensor_is_an_error():
    compiled = check(linalg.tensorinv, torch.eye(6).reshape(2, 3, 6))
    with pytest.raises(KernelError):
        compiled(torch.zeros(2, 3, 6))


@pytest.mark.parametrize(
    ("function", "shapes", "allowed", "refused"),
    [
        (lambda x: F.pixel_unshuffle(x, 3), lambda n: [(1, 1, n, 6)], 9, 8),
        (lambda x: x.diagonal(1), lambda n: [(n, 9)], 8, 12),
        (lambda x, y: x.diagonal_scatter(y, 2), lambda n: [(n, 9), (n,)], 7, 8),
        (lambda x: F.conv1d(F.pad(x.t(), (x.shape[0] - 2, 3)), torch.ones(2, 4, 2)), lambda n: [(n, 4)], 1, None),
        (lambda x: torch.arange(2, x.shape[0]) * 2, lambda n: [(n,)], 9, None),
        (lambda x, y: x.select_scatter(y, 0, 2), lambda n: [(n, 4), (4,)], 3, 2),
        (lambda x: x.tile(0, 1, 1, 2), lambda n: [(n,)], 1, None),
    ],
)
def test_an_op_that_holds_only_for_some_sizes(function, shapes, allowed, refused):
    dynamic = tuple({axis: Dim.DYNAMIC for axis, size in enumerate(shape) if size == 3} for shape in shapes(3))
    compiled = check(function, *map(r, shapes(6)), dynamic_shapes=dynamic)
    assert_matches(compiled, Function(function), [*map(r, shapes(allowed))])
    if refused:
        with pytest.raises(InputShapeError):
            compiled(*map(r, shapes(refused)))


@pytest.mark.parametrize(("mode", "takes_a_short_end"), [("sum", True), ("max", False)])
def test_offsets_that_do_not_fit_their_bags_are_an_error(mode, takes_a_short_end):
    module = Function(lambda w, at, starts: F.embedding_bag(at, w, starts, mode=mode, include_last_offset=True))
    table, at = r(5, 3), torch.tensor([1, 2, 3, 4])
    compiled = check(module, table, at, torch.tensor([0, 1, 1, 4]))
    for offsets in ([1, 2, 3, 4], [0, 3, 1, 4], [0, 1, 2, 5], *([] if takes_a_short_end else [[0, 1, 2, 3]])):
        with pytest.raises(KernelError):
            compiled(table, at, torch.tensor(offsets))
    if takes_a_short_end:
        assert_matches(compiled, module, (table, at, torch.tensor([0, 1, 2, 3])))


def test_ldexp_takes_the_low_half_of_a_wide_power_in_every_type():
    def function(x, powers):
        return [x.to(kind).ldexp(powers).double() for kind in (torch.half, torch.bfloat16, torch.float, torch.double)]

    check(function, torch.ones(5), torch.tensor([2**53 + 1, 2**31, 2**32 + 3, -(2**63), 2**63 - 1]))
