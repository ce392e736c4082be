"""Models that launch Triton kernels in the ways that the examples do not."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 64}, num_warps=2), triton.Config({"BLOCK": 256}, num_warps=8)], key=["n"])
@triton.heuristics({"WHOLE": lambda given: given["n"] % given["BLOCK"] == 0})
@triton.jit
def axpy(x, y, n, factor, BLOCK: tl.constexpr, WHOLE: tl.constexpr):  # noqa: N803
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (index < n) | WHOLE
    scaled = tl.load(x + index, inside) * factor
    tl.store(y + index, scaled + tl.load(y + index, inside), inside)


@triton.jit
def row_sums(x, out, row_stride, column_stride, COLUMNS: tl.constexpr):  # noqa: N803
    row = tl.load(x + tl.program_id(0) * row_stride + tl.arange(0, COLUMNS) * column_stride)
    tl.store(out + tl.program_id(0), tl.sum(row))


@triton.jit
def walk(x, out, steps):
    """Both pointers are carried by the loop."""
    x, out = x + tl.arange(0, 1), out + tl.arange(0, 1)
    for _ in range(steps):
        tl.store(out, tl.load(x) * 2)
        x, out = x + 1, out + 1


@triton.jit
def negate_tiles(x, out, rows):
    """Makes its descriptors on the device, and rounds as it stores."""
    source = tl.make_tensor_descriptor(x, [rows, 32], [32, 1], [8, 32])
    target = tl.make_tensor_descriptor(out, [rows, 32], [32, 1], [8, 32])
    top = tl.program_id(0) * 8
    target.store([top, 0], (source.load([top, 0]).to(tl.float32) * -1.25).to(tl.float16))


@triton.jit
def odd_range(out):
    tl.store(out + tl.arange(0, 3), 1.0)


@torch.library.triton_op("dawn_tests::sums", mutates_args=())
def sums(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(x))
    torch.library.wrap_triton(row_sums)[(len(x),)](x, out, *x.stride(), COLUMNS=x.shape[1])
    return out


class Mixed(torch.nn.Module):
    """Writes in place to a tensor that it still needs, launches on weights alone, and passes a transposed view."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(16 * 10.0).reshape(16, 10) / 100)

    def forward(self, x):
        before = x.tanh()
        after = before.clone()
        axpy[lambda meta: (triton.cdiv(160, meta["BLOCK"]),)](self.weight, after, 160, -1.5)
        axpy[(3,)](after, after, 160, 0.25)
        return sums((after * before).t()) + sums(self.weight.t())


def mixed():
    return Mixed(), (torch.randn(16, 10),)


def tiles():
    def into_a_view(x):
        """It writes all but the first rows of a transposed view."""
        out = torch.ones(32, 24, dtype=x.dtype).t().contiguous().t()
        negate_tiles[(3,)](x, out[:, 4:], 20)
        return out

    return into_a_view, (torch.randn(20, 32).half(),)


def doubled(x):
    out = torch.empty_like(x)
    walk[(1,)](x, out, len(x))
    return out


def doubling():
    return doubled, (torch.randn(5),)


def rejected(x):
    out = torch.empty_like(x)
    odd_range[(1,)](out)
    return out


def with_gaps(x):
    return doubled(x[::2])


def overlapping(x):
    x = x.clone()
    walk[(1,)](x[:4], x[2:], 4)
    return x


def overrunning(x):
    out = torch.empty_like(x)
    walk[(1,)](x, out[:4], len(x))
    return out


def lacking_an_argument(x):
    walk[(1,)](x, x)


def with_a_bare_grid(x):
    walk[1](x, x, 1)


def clustered(x):
    out = torch.empty_like(x)
    walk[(2,)](x, out, 6, num_ctas=2)
    return out
