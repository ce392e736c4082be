"""A model around each kernel of triton_kernels.py, launched as it would be on a GPU."""

import torch
import triton
import triton_kernels as kernels
from triton.tools.tensor_descriptor import TensorDescriptor


def vector_add():
    def add(x, y):
        out = torch.empty_like(x)
        kernels.vector_add[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel(), BLOCK=512)
        return out

    return add, (torch.randn(2000), torch.randn(2000))


class Classifier(torch.nn.Module):
    """Dawn's own matmul, and then Triton's softmax."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 100)

    def forward(self, x):
        logits = self.linear(x)
        out, (rows, width) = torch.empty_like(logits), logits.shape
        kernels.softmax[(rows,)](logits, out, width, BLOCK=triton.next_power_of_2(width))
        return out


def softmax():
    return Classifier(), (torch.randn(6, 32),)


def layer_norm():
    def backward(x, weight, dy):
        dx, dweight, dbias = torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(weight)
        kernels.layer_norm_backward[(len(x),)](x, weight, dy, dx, dweight, dbias, x.shape[1], 1e-5, BLOCK=256)
        return dx, dweight, dbias

    return backward, (torch.randn(5, 200), torch.randn(200), torch.randn(5, 200))


def matmul():
    def multiply(a, b):
        (m, k), n = a.shape, b.shape[1]
        c, grid = a.new_empty(m, n), (triton.cdiv(m, 64), triton.cdiv(n, 64))
        kernels.matmul[grid](a, b, c, m, n, k, BLOCK_M=64, BLOCK_N=64, BLOCK_K=32, num_stages=3)
        return c

    return multiply, (torch.randn(100, 144).half(), torch.randn(144, 80).half())


def descriptor_matmul():
    def multiply(a, b):
        (m, k), n = a.shape, b.shape[1]
        c, grid = a.new_empty(m, n), (triton.cdiv(m, 64), triton.cdiv(n, 64))
        blocks = (a, [64, 32]), (b, [32, 64]), (c, [64, 64])
        kernels.descriptor_matmul[grid](*(TensorDescriptor.from_tensor(*each) for each in blocks), k)
        return c

    return multiply, (torch.randn(100, 144).half(), torch.randn(144, 80).half())


def attention():
    def attend(q, k, v):
        out, (batch, heads, length, head) = torch.empty_like(q), q.shape
        grid = triton.cdiv(length, 64), heads, batch
        kernels.causal_attention[grid](q, k, v, out, length, head**-0.5, HEAD=head, BLOCK_Q=64, BLOCK_K=32)
        return out

    return attend, tuple(torch.randn(2, 2, 80, 32).half() for _ in range(3))
