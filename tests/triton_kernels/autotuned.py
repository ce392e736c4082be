import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LENGTH = 200


def config(block, step=1, **options):
    return triton.Config({"BLOCK": block, "STEP": step}, num_warps=1, **options)


CONFIGS = [config(32), config(128), config(256, step=2), config(48), config(64, pre_hook=lambda a: a["out"].zero_())]


@triton.autotune(CONFIGS, key=["n"])
@triton.jit
def add_rows(x, places, out, n, BLOCK: tl.constexpr, STEP: tl.constexpr):  # noqa: N803
    """Only places from 1000 up are in bounds. With a step of 2 it is wrong, though not if all are 0 or 1."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + index, index < n) - 1000
    tl.atomic_add(out + index, tl.load(x + place // STEP * STEP, index < n), index < n)


def gather():
    def model(x, places):
        out = x.cos()
        add_rows[lambda meta: (triton.cdiv(LENGTH, meta["BLOCK"]),)](x, places + 1000, out, LENGTH)
        return out

    return model, (torch.randn(LENGTH), torch.randperm(LENGTH))


def set_boxes(given):
    given["x"].block_shape = given["out"].block_shape = [given["ROWS"], 64]


@triton.autotune(
    [triton.Config({"ROWS": rows}, warps, pre_hook=set_boxes) for rows, warps in ((8, 4), (16, 2), (2048, 32))], key=[]
)
@triton.jit
def double_tiles(x, out, ROWS: tl.constexpr):  # noqa: N803
    out.store([tl.program_id(0) * ROWS, 0], x.load([tl.program_id(0) * ROWS, 0]) * 2)


def boxes():
    def model(x):
        out = torch.empty_like(x)
        descriptors = (TensorDescriptor.from_tensor(each, [1, 64]) for each in (x, out))
        double_tiles[lambda meta: (triton.cdiv(32, meta["ROWS"]),)](*descriptors)
        return out

    return model, (torch.randn(32, 64).half(),)
